"""Launches one kernel source either compiled for a GPU or under Triton's interpreter."""

import json
import operator
import types
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import driver
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import KernelInterface

# Kernel code reads this as true under the interpreter: see `_interpretable`.
INTERPRETED = tl.constexpr(False)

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


_DTYPE = operator.attrgetter("dtype")


class Kernel:
    """A Triton kernel over a table with one row of 64-bit integers for each tensor.

    The kernel's first parameters are the table and its number of rows, and its last two are
    `BLOCK` and `EDGE`. Column 0 holds the row's first program: see `blocks.locate`.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.name: str = source.fn.__name__
        self.tiling = Tiling(**_TILINGS[self.name])
        self._is_constant = [param.is_constexpr for param in source.params]
        self._variants: dict[tuple[Any, ...], Any] = {}

    @property
    def options(self) -> dict[str, Any]:
        # Fusing a multiply with an add rounds otherwise than the interpreter and the twins do,
        # and gains nothing in a kernel that waits for memory.
        return {"num_warps": self.tiling.warps, "enable_fp_fusion": False}

    def tiling_on(self, device: torch.device) -> Tiling:
        return INTERPRETER_TILING if device.type == "cpu" else self.tiling

    def programs(self, device: torch.device, lengths: Iterable[int]) -> int:
        block = self.tiling_on(device).block
        return sum(-(-length // block) for length in lengths)

    def __call__(
        self,
        device: torch.device,
        rows: Iterable[tuple[int, Sequence[int]]],
        *args: Any,
        slots: int = 1,
    ) -> None:
        """Launch over `rows` of (elements, columns), `slots` times along the grid's second axis."""
        Table(self, device, rows).launch(*args, slots=slots)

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
            self._variants[key] = self.source[grid](*args, **self.options)
        else:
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
    def _interpreted(self) -> Any:
        return InterpretedFunction(_interpretable(self.source.fn))


class Table:
    """A kernel's rows. It can be kept, and launched again with other addresses."""

    def __init__(
        self, kernel: Kernel, device: torch.device, rows: Iterable[tuple[int, Sequence[int]]]
    ) -> None:
        self._kernel, self._device = kernel, device
        cells: list[int] = []
        self._programs = self._count = 0
        block = kernel.tiling_on(device).block
        for length, columns in rows:
            # An empty row shares its first program with the next, which is the one that is found.
            cells += (self._programs, *columns)
            self._count += 1
            self._programs += -(-length // block)
        self._cells = array("q", cells)

    def __setitem__(self, column: int, values: Iterable[int]) -> None:
        if self._count:
            self._cells[column + 1 :: len(self._cells) // self._count] = array("q", values)

    def launch(self, *args: Any, slots: int = 1) -> None:
        if self._programs:
            table = upload(self._cells, self._device)
            self._kernel.run(self._device, (self._programs, slots), table, self._count, *args)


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
    if arg is None or type(arg) is float:
        return type(arg)
    return arg.dtype, arg.data_ptr() % 16 == 0


def upload(cells: Sequence[int], device: torch.device) -> torch.Tensor:
    """Integers on the device, to be read only. They get there without a wait for it.

    The allocator soon gives each step the same addresses, so most tables are there already.
    """
    stream = None if device.type == "cpu" else driver.active.get_current_stream(device.index)
    cells = cells if isinstance(cells, array) else array("q", cells)
    return _uploaded(cells.tobytes(), device, stream)


@lru_cache(maxsize=4096)
def _uploaded(cells: bytes, device: torch.device, stream: int | None) -> torch.Tensor:
    """A table serves only the stream that copied it, so it needs no event."""
    table = torch.frombuffer(bytearray(cells), dtype=torch.int64)
    if device.type == "cpu":
        return table
    # torch's pinned allocator does not reuse this block until the copy has run.
    return table.pin_memory().to(device, non_blocking=True)


def address(tensor: torch.Tensor, device: torch.device) -> int:
    """The address of a tensor that a kernel on `device` may treat as a flat array."""
    if tensor.device != device or not tensor.is_contiguous():
        raise ValueError(
            f"a kernel on {device} needs contiguous tensors on that device, but got one on "
            f"{tensor.device} with shape {tuple(tensor.shape)} and strides {tensor.stride()}"
        )
    return tensor.data_ptr()


def check_flat(
    tensors: Sequence[torch.Tensor],
    dtype: torch.dtype,
    device: torch.device,
    counts: list[int] | None = None,
) -> None:
    """The check of `address` for a whole model's tensors, and that of their dtype and sizes."""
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
        if isinstance(helper, KernelInterface) and helper is not ADD and helper is not MAX:
            scope[name] = InterpretedFunction(_interpretable(helper.fn)).rewrite()
    copy = types.FunctionType(function.__code__, scope, function.__name__)
    copy.__annotations__ = function.__annotations__
    return copy
