"""Executes the sm_90 PTX that Triton compiles, on host memory.

    program = ptx.Program(text)
    footprint = program.launch(params, grid, threads, shared_bytes, is_mapped)

The text passes through these files in order:

    parser.py       splits it into declarations and statements
    program.py      decodes each statement by its opcode's rule, and launches the result
    arithmetic.py, accesses.py and control.py
                    are the rules: each fills in a draft.py, and names a handler
    native.py       builds and loads interpreter/, whose handlers execute a warp at a time

Whatever they do not know is a `PtxError`. Nothing here calls torch, so a launch may run inside
torch's dispatcher.

How the results can differ from a GPU's:
- Approximate instructions, such as ex2.approx and div.full, are correctly rounded here.
- ptxas may fuse a mul and an add that name no rounding. Here each one rounds.
- Blocks run in order, so atomics add in one order, and a race between blocks goes unseen.
- A warp's lanes move together, so a missing bar.warp.sync goes unseen.
"""

from .errors import PtxError
from .program import Footprint, Program

__all__ = ["Footprint", "Program", "PtxError"]
