"""Launches one kernel source either compiled for a GPU or under Triton's interpreter.

Note [Tables and arguments]
One launch reaches many tensors. What is the same in every step goes in a table on the device:
sizes, offsets, formats, and the addresses of what the optimizer updates. The table is uploaded
once, and then found by its contents. The address of anything that a step allocates (a gradient, a
buffer, a gathered weight, an offloaded shard's copy) goes in the launch's own arguments. The
caching allocator does not repeat its addresses, so with one of those in a table, most launches
would pin and upload a new table.
"""

import itertools
import json
import operator
import types
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import driver
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import KernelInterface

# Kernel code reads this as true under the interpreter: see `_interpretable`.
INTERPRETED = tl.constexpr(False)

# With TRITON_INTERPRET set, `triton.jit` makes functions that can only be interpreted.
CAN_COMPILE = not triton.knobs.runtime.interpret

# The interpreter runs a reduction in numpy only if it is given these very functions. `tl.sum` and
# `tl.max` pass them, but cannot be called unless the process was started with TRITON_INTERPRET.
ADD = tl.standard._sum_combine
MAX = tl.standard._elementwise_max


@dataclass(frozen=True)
class Tiling:
    block: int  # Elements for each program.
    edge: int  # Elements for each masked step through a block that is short or misaligned.
    warps: int = 4


# `python -m perf.sweep` writes this file. Tuning at run time would stall the other ranks, and
# would rerun kernels that write in place.
TILINGS = Path(__file__).with_name("tilings.json")
_TILINGS = json.loads(TILINGS.read_text(encoding="utf-8"))

# The interpreter pays for each operation and hardly for each element.
INTERPRETER_TILING = Tiling(block=1 << 18, edge=1 << 13)

# The most tensors in one launch. Every launch pads its arguments to that many, so each kernel is
# compiled for one length, and a longer list takes several launches.
UNIT_ROWS = 32  # For kernels over the tensors of one unit.
MODEL_ROWS = 128  # For kernels over those of a whole model.

_DTYPE = operator.attrgetter("dtype")

# Triton specialises on each integer of a tuple, even under `do_not_specialize`: on whether it is 1,
# is a multiple of 16, or fits in 32 bits. Code that is compiled for this one takes any int64.
_ANY_INT64 = 2**62 + 1

Rows = Iterable[tuple[int, Sequence[int]]]  # For each tensor, its length and its cells in a table.


class Kernel:
    """A Triton kernel over a table with one row of 64-bit integers for each tensor.

    The kernel's first parameters are the table, its number of rows, and a tuple of `max_rows`
    integers for each column that varies: see Note [Tables and arguments]. Its last two are `BLOCK`
    and `EDGE`. Column 0 of the table holds the row's first program: see `blocks.locate`.
    """

    def __init__(self, source: Any, max_rows: int = UNIT_ROWS) -> None:
        self.source = source
        self.max_rows = max_rows
        self.name: str = source.fn.__name__
        self.tiling = Tiling(**_TILINGS[self.name])
        self._variants: dict[tuple[Any, ...], Any] = {}

    @property
    def options(self) -> dict[str, Any]:
        # Fusing a multiply with an add rounds otherwise than the interpreter and the twins do,
        # and gains nothing in a kernel that waits for memory.
        return {"num_warps": self.tiling.warps, "enable_fp_fusion": False}

    def tiling_on(self, device: torch.device) -> Tiling:
        return INTERPRETER_TILING if device.type == "cpu" else self.tiling

    def __call__(
        self,
        device: torch.device,
        rows: Rows,
        varying: Sequence[Iterable[int]],
        *args: Any,
        slots: int = 1,
    ) -> None:
        """`Table.launch`, for a table that is not kept."""
        Table(self, device, rows).launch(varying, *args, slots=slots)

    def run(self, device: torch.device, grid: tuple[int, ...], *args: Any) -> None:
        if device.type == "cpu":
            tiling = self.tiling_on(device)
            with np.errstate(all="ignore"):  # Overflow and NaN are ordinary data here.
                self._interpreted[grid](*args, tiling.block, tiling.edge)
        else:
            with torch.cuda.device(device.index):
                self.run_compiled(device, grid, *args)

    def run_compiled(self, device: torch.device, grid: tuple[int, ...], *args: Any) -> None:
        """Triton takes longer to choose a variant than to launch it, so it chooses each once."""
        tiling = self.tiling
        args = (*args, tiling.block, tiling.edge)
        kinds = zip(args, self._is_constant, strict=True)
        key = (device, tiling.warps, *[arg if constant else _kind(arg) for arg, constant in kinds])
        if (variant := self._variants.get(key)) is None:
            general = [
                (_ANY_INT64,) * len(arg) if type(arg) is tuple and not constant else arg
                for arg, constant in zip(args, self._is_constant, strict=True)
            ]
            variant = self.source.warmup(*general, grid=grid, **self.options)
            self._variants[key] = variant
        variant[(*grid, 1, 1)[:3]](*args)

    def spills(self) -> bool:
        """Whether any variant that has run with the present tiling lacks registers."""
        tiling = self.tiling
        return any(
            variant.n_spills
            for key, variant in self._variants.items()
            if (key[1], *key[-2:]) == (tiling.warps, tiling.block, tiling.edge)
        )

    @cached_property
    def _is_constant(self) -> list[bool]:
        if not CAN_COMPILE:
            raise RuntimeError(
                f"{self.name} cannot run on a GPU under TRITON_INTERPRET, because the interpreter "
                "cannot follow addresses into device memory. Unset it, or use the kernel's twin."
            )
        return [param.is_constexpr for param in self.source.params]

    @cached_property
    def _interpreted(self) -> Any:
        return InterpretedFunction(_interpretable(self.source.fn))


class _Part(NamedTuple):
    """The rows of a table that one launch takes."""

    cells: bytes
    rows: int
    programs: int


class Table:
    """A kernel's rows. It can be kept, and launched again with other addresses."""

    def __init__(self, kernel: Kernel, device: torch.device, rows: Rows) -> None:
        self._kernel = kernel
        self._device = device
        self._parts: list[_Part] = []
        block = kernel.tiling_on(device).block
        rows = iter(rows)
        while batch := list(itertools.islice(rows, kernel.max_rows)):
            cells: list[int] = []
            programs = 0
            for length, columns in batch:
                # An empty row shares its first program with the next, which is the one found.
                cells += (programs, *columns)
                programs += -(-length // block)
            self._parts.append(_Part(as_cells(cells), len(batch), programs))
        self._rows = sum(part.rows for part in self._parts)

    def launch(self, varying: Sequence[Iterable[int]], *args: Any, slots: int = 1) -> None:
        """Launch over all rows, `slots` times along the grid's second axis.

        Each column of `varying` has an integer for each row, which `blocks.pick` reads.
        """
        columns = list(map(tuple, varying))
        if any(len(column) != self._rows for column in columns):
            raise ValueError(f"this table of {self._kernel.name} is for {self._rows} tensors")
        first = 0
        for cells, rows, programs in self._parts:
            if programs:
                padding = (0,) * (self._kernel.max_rows - rows)
                padded = [column[first : first + rows] + padding for column in columns]
                table = upload(cells, self._device)
                self._kernel.run(self._device, (programs, slots), table, rows, *padded, *args)
            first += rows


class TileKernel(Kernel):
    """A kernel with one program for each square tile of a matrix. `EDGE` is the tile's side.

    The lengths in its table count tiles.
    """

    def tiling_on(self, device: torch.device) -> Tiling:
        return self.tiling


def _kind(arg: Any) -> Any:
    """All that Triton specialises a kernel on, of an argument that is not a constexpr."""
    if type(arg) is int:
        return arg == 1, arg % 16 == 0, -(2**31) <= arg < 2**31
    if type(arg) is tuple:
        return tuple, len(arg)
    if arg is None or type(arg) is float:
        return type(arg)
    return arg.dtype, arg.data_ptr() % 16 == 0


def as_cells(values: Sequence[int]) -> bytes:
    return array("q", values).tobytes()


def upload(cells: bytes, device: torch.device) -> torch.Tensor:
    """A table on the device, to be read only. Only its first use copies it, and without a wait."""
    stream = None if device.type == "cpu" else driver.active.get_current_stream(device.index)
    return _uploaded(cells, device, stream)


@lru_cache(maxsize=4096)
def _uploaded(cells: bytes, device: torch.device, stream: int | None) -> torch.Tensor:
    """A table serves only the stream that copied it, so it needs no event."""
    table = torch.frombuffer(bytearray(cells), dtype=torch.int64)
    if device.type == "cpu":
        return table
    # torch's pinned allocator does not reuse this block until the copy has run.
    return table.pin_memory().to(device, non_blocking=True)


def address(tensor: torch.Tensor, device: torch.device) -> int:
    """The address of a tensor that passes `check_dense`."""
    check_dense(tensor, device)
    return tensor.data_ptr()


def check_dense(tensor: torch.Tensor, device: torch.device) -> None:
    """Raise unless a kernel on `device` may treat `tensor` as a flat array."""
    if tensor.device != device or not tensor.is_contiguous():
        raise ValueError(
            f"a kernel on {device} needs contiguous tensors on that device, but got one on "
            f"{tensor.device} with shape {tuple(tensor.shape)} and strides {tensor.stride()}"
        )


def check_flat(
    tensors: Sequence[torch.Tensor],
    dtype: torch.dtype,
    device: torch.device,
    counts: list[int] | None = None,
) -> None:
    """`check_dense` for a whole model's tensors, and a check of their dtype and sizes."""
    # Reading `.device` takes longer than all the rest.
    if device.type == "cuda":
        there = set(map(torch.Tensor.get_device, tensors)) <= {device.index}
    else:
        there = all(map(operator.attrgetter(f"is_{device.type}"), tensors))
    if not (there and set(map(_DTYPE, tensors)) <= {dtype}):
        kinds = ", ".join({f"{tensor.dtype} on {tensor.device}" for tensor in tensors})
        raise ValueError(f"this kernel takes {dtype} tensors on {device}, not {kinds}")
    if not all(map(torch.Tensor.is_contiguous, tensors)):
        raise ValueError("this kernel takes contiguous tensors")
    if counts is not None and list(map(torch.Tensor.numel, tensors)) != counts:
        raise ValueError("this kernel got a tensor that has not the size of its parameter")


def _interpretable(function: Any) -> Callable[..., Any]:
    """A copy of `function` whose Triton helpers are interpreted too.

    Triton chooses between compiling and interpreting for the whole process, when a kernel is
    defined. Copies with globals of their own let the device choose, and change nothing in Triton.
    """
    scope = dict(function.__globals__, INTERPRETED=tl.constexpr(True), triton=triton, tl=tl)
    for name in function.__code__.co_names:
        helper = scope.get(name)
        if not isinstance(helper, KernelInterface) or helper is ADD or helper is MAX:
            continue
        if helper.fn is not function:  # Only compiled code calls itself.
            scope[name] = InterpretedFunction(_interpretable(helper.fn)).rewrite()
    copy = types.FunctionType(function.__code__, scope, function.__name__)
    copy.__annotations__ = function.__annotations__
    return copy
