"""Kernels that cover a list of tensors in one launch, and how a program finds its tensor.

Note [Tables and arguments]
What is the same in every step goes in a table on the device, with a row for each tensor: sizes,
offsets, formats, and the addresses of what the optimizer updates. The table is uploaded once, and
then found by its contents. The address of anything that a step allocates (a gradient, a buffer, a
gathered weight, an offloaded shard's copy) goes in the launch's own arguments. The caching
allocator does not repeat its addresses, so with one of those in a table, most launches would pin
and upload a new table.
"""

import itertools
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tsharded_kernels._triton import INTERPRETED, current_stream, python_int
from tsharded_kernels.launch import Kernel, Tiling

# The most tensors in one launch. Every launch pads its arguments to that many, so each kernel is
# compiled for one length, and a longer list takes several launches.
UNIT_ROWS = 32  # For kernels over the tensors of one unit.
MODEL_ROWS = 128  # For kernels over those of a whole model.

# The interpreter pays for each operation and hardly for each element.
INTERPRETER_TILING = Tiling(block=1 << 18, edge=1 << 13)

Row = tuple[int, Sequence[int]]  # A tensor's length, and its value in each column of a table.


class MultiTensorKernel(Kernel):
    """A kernel with one program for each `BLOCK` elements of each tensor in a `Table`.

    Its first parameters are the table, the number of rows, and a tuple of `max_rows` integers for
    each column that varies: see Note [Tables and arguments]. Its last two are `BLOCK` and `EDGE`.
    """

    def __init__(self, source: triton.KernelInterface, max_rows: int = UNIT_ROWS) -> None:
        super().__init__(source)
        self.max_rows = max_rows

    def tiling_on(self, device: torch.device) -> Tiling:
        return INTERPRETER_TILING if device.type == "cpu" else self.tiling


class TileKernel(MultiTensorKernel):
    """A kernel with one program for each square tile of each matrix in a `Table`.

    The table's lengths count tiles, so `BLOCK` is 1. `EDGE` is the tile's side, which decides what
    shares a scale, and so must be the same under the interpreter.
    """

    def tiling_on(self, device: torch.device) -> Tiling:
        return self.tiling


class _Part(NamedTuple):
    """The rows of a table that one launch takes."""

    cells: bytes
    rows: int
    programs: int


class Table:
    """A kernel's rows of 64-bit integers. It can be kept, and launched with other addresses.

    Before each row's own columns it stores the number of the row's first program, for `locate`.
    """

    def __init__(
        self, kernel: MultiTensorKernel, device: torch.device, rows: Iterable[Row]
    ) -> None:
        self._kernel = kernel
        self._device = device
        self._tiling = kernel.tiling_on(device)
        self._parts: list[_Part] = []
        self._rows = 0
        block = self._tiling.block
        rows = iter(rows)
        while batch := list(itertools.islice(rows, kernel.max_rows)):
            cells: list[int] = []
            programs = 0
            for length, columns in batch:
                # An empty row shares its first program with the next, which is the one found.
                cells += (programs, *columns)
                programs += -(-length // block)
            self._parts.append(_Part(as_cells(cells), len(batch), programs))
            self._rows += len(batch)

    def launch(self, varying: Sequence[Iterable[int]], *args: Any, slots: int = 1) -> None:
        """Launch over all rows, `slots` times along the grid's second axis.

        Each column of `varying` has an integer for each row, which the kernel reads with `pick`.
        `args` are the kernel's parameters between those columns and `BLOCK`.
        """
        kernel = self._kernel
        columns = list(map(tuple, varying))
        for column in columns:
            if len(column) != self._rows:
                raise ValueError(f"this table of {kernel.name} is for {self._rows} tensors")
        args += (self._tiling.block, self._tiling.edge)
        first = 0
        for cells, rows, programs in self._parts:
            if programs:
                padding = (0,) * (kernel.max_rows - rows)
                padded = [column[first : first + rows] + padding for column in columns]
                table = upload(cells, self._device)
                kernel.run(self._device, (programs, slots), table, rows, *padded, *args)
            first += rows


def as_cells(values: Sequence[int]) -> bytes:
    return array("q", values).tobytes()


def upload(cells: bytes, device: torch.device) -> torch.Tensor:
    """A table on the device, to be read only. Only its first use copies it, and without a wait."""
    stream = None if device.type == "cpu" else current_stream(device.index)
    return _uploaded(cells, device, stream)


@lru_cache(maxsize=4096)
def _uploaded(cells: bytes, device: torch.device, stream: int | None) -> torch.Tensor:
    """Copy a table to the device. Each stream gets a copy of its own, so none needs an event."""
    table = torch.frombuffer(bytearray(cells), dtype=torch.int64)
    if device.type == "cpu":
        return table
    # torch's pinned allocator does not reuse this block until the copy has run.
    return table.pin_memory().to(device, non_blocking=True)


@triton.jit
def locate(
    table: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Find this program's row of a table of `COLUMNS` columns, by bisection.

    Returns a pointer to the row, the row's index, and the first element of this program's block.
    """
    program = tl.program_id(0)
    low = 0
    high = rows
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * (COLUMNS + 1)) <= program
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    row = table + low * (COLUMNS + 1)
    return row + 1, low, (program.to(tl.int64) - tl.load(row)) * BLOCK


@triton.jit
def pick(column: tl.tuple, index: tl.tensor) -> tl.tensor:
    """column[index], for a kernel argument whose length is a power of two.

    Triton can index a tuple only by a constant. So this halves it with a branch for each bit of
    the index, which all threads of a program take alike.
    """
    if INTERPRETED:  # The interpreter runs in Python, and would pay for every branch.
        element = column[python_int(index)]
        value = element.to(tl.int64)
    else:
        value = _pick_from(column, index, 0)
    return value


@triton.jit
def _pick_from(part: tl.tuple, index: tl.tensor, FIRST: tl.constexpr) -> tl.tensor:
    HALF: tl.constexpr = len(part) // 2
    if HALF == 1:
        value = tl.where((index & 1) == 0, part[0].to(tl.int64), part[1].to(tl.int64))
        # LLVM merges branches that have the same code, and every program would then read every
        # element. It cannot merge moves whose comments differ.
        MOVE: tl.constexpr = f"mov.b64 $0, $1; // {FIRST}"
        value = tl.inline_asm_elementwise(MOVE, "=l,l", [value], tl.int64, False, 1)
    elif (index & HALF) == 0:
        value = _pick_from(part[:HALF], index, FIRST)
    else:
        value = _pick_from(part[HALF:], index, FIRST + HALF)
    return value
