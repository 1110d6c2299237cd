"""Lets a kernel write its result as a matmul wants it: in 16 bits, or in fp8 in either layout.

A *producer* is a kernel that computes tiles of a [tokens, width] matrix in fp32, and hands each to
`emit`. It need not know the recipe:

    @triton.jit(do_not_specialize=["tokens"])
    def _double(x, target, tokens, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
        tile = this_tile(tokens, width, ROWS, COLUMNS)
        emit(target, 2 * read_tile(x, width, tile, ROWS, COLUMNS), tile)

    def double(x, request):
        tokens, width = x.shape
        output = Output(tokens, width, x.dtype, x.device, request)
        rows, columns = output.tile(64, 128)
        grid = tile_grid(tokens, width, rows, columns)
        for target in output.passes():
            KERNEL.run(x.device, grid, as_bits(x), target, tokens, width, rows, columns)
        return output.operand

    def double_twin(x, request):
        return emit_twin(2 * x.float(), x.dtype, request)

    def double_cost(meter, x, request):
        return emit_cost(meter, x.nbytes, Output(*x.shape, x.dtype, x.device, request))

Tensorwise and rowwise scales need the amax before the first byte, so the kernel runs twice: an amax
pass, in which `target.TAKES_AMAX` is true, and a write pass. Whatever else it stores belongs under
`if not target.TAKES_AMAX`. There is only a write pass for 16 bits, for a known amax, and for
blockwise scales, whose blocks each lie within one tile.

In fp8, zeros pad the tokens to a multiple of 16. Tiles of fewer than 16 rows must therefore cover
`padded_tokens`. Columns come in multiples of 16, and blockwise tiles start at multiples of 128.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tsharded_kernels._triton import MAX
from tsharded_kernels.access import BF16, bf16_bits, widen
from tsharded_kernels.cost import Meter
from tsharded_kernels.fp8.rounding import (
    Scaling,
    encode,
    encode_twin,
    inverse_of,
    magnitude,
    scale_of,
)
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE, SIDE, Quantized, ScaleGranularity

# In a kernel, a granularity is its index in `_GRANULARITIES`.
_TENSOR, _ROW = (tl.constexpr(code) for code in range(2))
_GRANULARITIES = (ScaleGranularity.TENSOR, ScaleGranularity.ROW, ScaleGranularity.BLOCK_1x128)
_SIDE = tl.constexpr(SIDE)

# A weight's scales make a folded matrix much smaller than the recipe's floor allows for.
FOLDED_FLOOR = 1e-30


class Fp8Request(NamedTuple):
    """What a matmul wants a producer to write. `granularity` applies to each layout's own rows."""

    granularity: ScaleGranularity
    scaling: Scaling
    plain: bool
    transposed: bool
    fold: Tensor | None = None  # Multiplies the plain layout's columns. It needs rowwise scales.
    rebuild_follows: bool = False  # Take the transposed layout's amax, even if it is not written.
    amax: Tensor | None = (
        None  # Of an earlier `Fp8Operand` of the same values: saves the amax pass.
    )
    zeros: Tensor | None = None  # Memory for the amax, from `share_zero_fill`.

    @property
    def blockwise(self) -> bool:
        return self.granularity is ScaleGranularity.BLOCK_1x128

    @property
    def needs_amax_pass(self) -> bool:
        return self.amax is None and not self.blockwise

    @property
    def plain_scaling(self) -> Scaling:
        return self.scaling if self.fold is None else self.scaling._replace(floor=FOLDED_FLOOR)


class Fp8Operand(NamedTuple):
    """A [tokens, width] matrix in fp8. A layout that was not asked for is None."""

    plain: Quantized | None
    transposed: Quantized | None
    # The `magnitude` of the largest element, or of each padded row's and then of each column's.
    # Blockwise scales have none.
    amax: Tensor | None


# A producer that is given no request returns a 16-bit [tokens, width] matrix.
Operand = Tensor | Fp8Operand


class Target(NamedTuple):
    """The argument that tells a kernel's `emit` what to do in one pass."""

    width: int
    TAKES_AMAX: tl.constexpr
    unquantized: Tensor | None = None
    plain: Tensor | None = None
    plain_scales: Tensor | None = None
    transposed: Tensor | None = None
    transposed_scales: Tensor | None = None
    amax: Tensor | None = None
    fold: Tensor | None = None
    padded: int | None = None
    plain_cap: float | None = None
    cap: float | None = None
    GRANULARITY: tl.constexpr | None = None
    E5M2: tl.constexpr | None = None
    POWER_OF_TWO: tl.constexpr | None = None
    ROW_AMAX: tl.constexpr | None = None
    COLUMN_AMAX: tl.constexpr | None = None


class Output:
    """Allocates a producer's result: as `request` says, or without one in `dtype`."""

    def __init__(
        self,
        tokens: int,
        width: int,
        dtype: torch.dtype,
        device: torch.device,
        request: Fp8Request | None,
    ) -> None:
        self.tokens = tokens
        self.width = width
        self.request = request
        self.operand: Operand
        if request is None:
            self.operand = torch.empty((tokens, width), dtype=dtype, device=device)
        else:
            self.operand = _empty_operand(tokens, width, request, device)

    @property
    def needs_amax_pass(self) -> bool:
        return self.request is not None and self.request.needs_amax_pass

    @property
    def written_bytes(self) -> int:
        """Of the write pass, less the scales."""
        if isinstance(self.operand, Tensor):
            return self.operand.nbytes
        layouts = (self.operand.plain, self.operand.transposed)
        return sum(layout.data.nbytes for layout in layouts if layout is not None)

    def tile(self, rows: int, columns: int) -> tuple[int, int]:
        """The given shape of a tile, with each side that a block lies along set to 128."""
        request = self.request
        if request is None or not request.blockwise:
            return rows, columns
        return SIDE if request.transposed else rows, SIDE if request.plain else columns

    def passes(self) -> list[Target]:
        """The targets to launch the producer with, in order. Without tokens there are none."""
        if self.tokens == 0:
            return []
        if self.needs_amax_pass:
            return [self.amax_target(), self.write_target()]
        return [self.write_target()]

    def amax_target(self) -> Target:
        request = self.request
        assert request is not None
        assert isinstance(self.operand, Fp8Operand)
        rowwise = request.granularity is ScaleGranularity.ROW
        return Target(
            self.width,
            TAKES_AMAX=tl.constexpr(True),
            amax=self.operand.amax,
            fold=request.fold,
            padded=padded_tokens(self.tokens),
            GRANULARITY=tl.constexpr(_GRANULARITIES.index(request.granularity)),
            ROW_AMAX=tl.constexpr(rowwise and request.plain),
            COLUMN_AMAX=tl.constexpr(rowwise and (request.transposed or request.rebuild_follows)),
        )

    def write_target(self) -> Target:
        if isinstance(self.operand, Tensor):
            return Target(self.width, tl.constexpr(False), unquantized=as_bits(self.operand))
        request = self.request
        assert request is not None
        plain, transposed, amax = self.operand
        return Target(
            self.width,
            TAKES_AMAX=tl.constexpr(False),
            plain=None if plain is None else plain.data.view(torch.uint8),
            plain_scales=None if plain is None else plain.scales,
            transposed=None if transposed is None else transposed.data.view(torch.uint8),
            transposed_scales=None if transposed is None else transposed.scales,
            amax=amax,
            fold=request.fold,
            padded=padded_tokens(self.tokens),
            plain_cap=request.plain_scaling.cap,
            cap=request.scaling.cap,
            GRANULARITY=tl.constexpr(_GRANULARITIES.index(request.granularity)),
            E5M2=tl.constexpr(request.scaling.e5m2),
            POWER_OF_TWO=tl.constexpr(request.scaling.power_of_two),
        )


def padded_tokens(tokens: int) -> int:
    return tokens + -tokens % MULTIPLE


def tile_grid(tokens: int, width: int, rows: int, columns: int) -> tuple[int]:
    """The grid of a kernel that calls `this_tile`."""
    return (-(-tokens // rows) * -(-width // columns),)


def as_bits(tensor: Tensor) -> Tensor:
    """A float tensor as `read_tile` takes it: bf16 as its bits, for the interpreter's sake."""
    return tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor


def share_zero_fill(
    wanted: Sequence[tuple[Fp8Request | None, int]], tokens: int, device: torch.device
) -> list[Fp8Request | None]:
    """Give several requests, each with its matrix's width, zeroed amaxes from one launch."""
    sizes = [
        _amax_size(request, tokens, width) if request and request.needs_amax_pass else 0
        for request, width in wanted
    ]
    if not any(sizes):
        return [request for request, _ in wanted]
    spans = [size + -size % 4 for size in sizes]  # A misaligned amax would compile new variants.
    parts = torch.zeros(sum(spans), dtype=torch.int32, device=device).split(spans)
    return [
        request._replace(zeros=part[:size]) if request and size else request
        for (request, _), part, size in zip(wanted, parts, sizes, strict=True)
    ]


def _amax_size(request: Fp8Request, tokens: int, width: int) -> int:
    return 1 if request.granularity is ScaleGranularity.TENSOR else padded_tokens(tokens) + width


def _empty_operand(
    tokens: int, width: int, request: Fp8Request, device: torch.device
) -> Fp8Operand:
    if width % MULTIPLE:
        raise ValueError(f"an fp8 matrix needs a multiple of {MULTIPLE} columns, not {width}")
    amax = request.amax
    if request.needs_amax_pass:
        amax = request.zeros
        if amax is None:
            amax = torch.zeros(_amax_size(request, tokens, width), dtype=torch.int32, device=device)
    padded = padded_tokens(tokens)
    plain = _empty_layout(padded, width, request, device) if request.plain else None
    transposed = _empty_layout(width, padded, request, device) if request.transposed else None
    return Fp8Operand(plain, transposed, amax)


def _empty_layout(rows: int, columns: int, request: Fp8Request, device: torch.device) -> Quantized:
    data = torch.empty((rows, columns), dtype=request.scaling.dtype, device=device)
    shape = request.granularity.grid(rows, columns)
    # cuBLAS reads blockwise scales in column-major order.
    strides = (1, rows) if request.blockwise else (1, 1)
    scales = torch.empty_strided(shape, strides, dtype=torch.float32, device=device)
    return Quantized(data, scales, request.granularity)


def emit_twin(values: Tensor, dtype: torch.dtype, request: Fp8Request | None) -> Operand:
    """What a producer returns for the fp32 matrix `values`."""
    if request is None:
        return values.to(dtype, memory_format=torch.contiguous_format)
    tokens, width = values.shape
    operand = _empty_operand(tokens, width, request._replace(zeros=None), values.device)
    if tokens == 0:
        return operand
    padded = padded_tokens(tokens)
    if padded > tokens:
        values = F.pad(values, (0, 0, 0, padded - tokens))
    folded = values if request.fold is None else values * request.fold

    row_amax = column_amax = None
    if operand.amax is not None:
        row_amax = column_amax = operand.amax.view(torch.float32).view(-1, 1)
        if request.granularity is ScaleGranularity.ROW:
            row_amax, column_amax = row_amax.split([padded, width])
        if request.needs_amax_pass and request.granularity is ScaleGranularity.TENSOR:
            row_amax.copy_(values.abs().amax())
        elif request.needs_amax_pass:
            if request.plain:
                row_amax.copy_(folded.abs().amax(1, keepdim=True))
            if request.transposed or request.rebuild_follows:
                column_amax.copy_(values.abs().amax(0)[:, None])

    if operand.plain is not None:
        _fill_twin(operand.plain, folded, row_amax, request.plain_scaling)
    if operand.transposed is not None:
        _fill_twin(operand.transposed, values.t(), column_amax, request.scaling)
    return operand


def _fill_twin(layout: Quantized, values: Tensor, amax: Tensor | None, scaling: Scaling) -> None:
    scales = scaling.scale(layout.granularity.amax(values) if amax is None else amax)
    scaled = values * layout.granularity.spread(scales, *values.shape)
    layout.data.copy_(encode_twin(scaled, scaling.dtype))
    layout.scales.copy_(scales.reciprocal())


def emit_cost(meter: Meter, read_bytes: int, output: Output) -> Operand:
    """Count the passes of a producer that reads `read_bytes` in each, and has only this output."""
    if output.tokens:
        if output.needs_amax_pass:
            meter.move(read_bytes)
        meter.move(read_bytes + output.written_bytes)
    return output.operand


# In device code, a `tile` is the tuple (first row, first column, tokens, end). Its rows from
# `tokens` on and its columns from `end` on lie outside the matrix. To write into a range of a wider
# matrix's columns, pass `emit` a `shifted` tile.


@triton.jit
def this_tile(
    tokens: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """This program's tile of a [tokens, width] matrix, in a grid from `tile_grid`."""
    across = (width + COLUMNS - 1) // COLUMNS
    return tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS, tokens, width


@triton.jit
def shifted(tile: tl.tuple, columns: tl.tensor) -> tl.tuple:
    first_row, first_column, tokens, end = tile
    return first_row, first_column + columns, tokens, end + columns


@triton.jit
def _indices(tile: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The tile's rows and columns, and which of its elements are inside the matrix."""
    first_row, first_column, tokens, end = tile
    rows = first_row + tl.arange(0, ROWS)
    columns = first_column + tl.arange(0, COLUMNS)
    return rows, columns, (rows < tokens)[:, None] & (columns < end)[None, :]


@triton.jit
def read_tile(
    source: tl.tensor, stride: tl.tensor, tile: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """A tile of an `as_bits` matrix whose rows are `stride` apart, in fp32, with zeros outside."""
    rows, columns, live = _indices(tile, ROWS, COLUMNS)
    loaded = tl.load(source + rows.to(tl.int64)[:, None] * stride + columns[None, :], live, 0)
    return widen(loaded, BF16) if loaded.dtype == tl.uint16 else loaded.to(tl.float32)


@triton.jit
def emit(target: tl.tuple, values: tl.tensor, tile: tl.tuple) -> None:
    """Take the amax of a tile's fp32 `values`, or write them, as `target` says.

    Values outside the matrix are ignored. Blockwise scales need the shape that `Output.tile` gives.
    """
    rows, columns, live = _indices(tile, values.shape[0], values.shape[1])
    if target.unquantized is not None:
        pointers = target.unquantized + rows.to(tl.int64)[:, None] * target.width + columns[None, :]
        if target.unquantized.dtype.element_ty == tl.uint16:
            tl.store(pointers, bf16_bits(values), live)
        else:
            tl.store(pointers, values.to(target.unquantized.dtype.element_ty), live)
    elif target.TAKES_AMAX:
        _take_amax(target, tl.where(live, values, 0.0), rows, columns, tile)
    else:
        _write_layouts(target, tl.where(live, values, 0.0), rows, columns, tile)


@triton.jit
def _folded(target: tl.tuple, values: tl.tensor, columns: tl.tensor, end: tl.tensor) -> tl.tensor:
    if target.fold is not None:
        values *= tl.load(target.fold + columns, columns < end, 0)[None, :]
    return values


@triton.jit
def _take_amax(
    target: tl.tuple, values: tl.tensor, rows: tl.tensor, columns: tl.tensor, tile: tl.tuple
) -> None:
    _first_row, _first_column, tokens, end = tile
    if target.GRANULARITY == _TENSOR:
        largest = tl.reduce(tl.reduce(magnitude(values), 1, MAX), 0, MAX)
        tl.atomic_max(target.amax, largest, sem="relaxed")
    if target.ROW_AMAX:
        by_row = tl.reduce(magnitude(_folded(target, values, columns, end)), 1, MAX)
        tl.atomic_max(target.amax + rows, by_row, rows < tokens, sem="relaxed")
    if target.COLUMN_AMAX:
        by_column = tl.reduce(magnitude(values), 0, MAX)
        tl.atomic_max(
            target.amax + target.padded + columns, by_column, columns < end, sem="relaxed"
        )


@triton.jit
def _write_layouts(
    target: tl.tuple, values: tl.tensor, rows: tl.tensor, columns: tl.tensor, tile: tl.tuple
) -> None:
    first_row, first_column, _tokens, end = tile
    # Each axis has its indices, the first of them, their limit, and the whole matrix's size.
    down = (rows, first_row, target.padded, target.padded)
    across = (columns, first_column, end, target.width)
    if target.plain is not None:
        layout = (target.plain, target.plain_scales, target.plain_cap)
        _write(target, layout, _folded(target, values, columns, end), down, across, False)
    if target.transposed is not None:
        flipped = (target.transposed, target.transposed_scales, target.cap)
        _write(target, flipped, values, across, down, True)


@triton.jit
def _write(
    target: tl.tuple,
    layout: tl.tuple,
    values: tl.tensor,
    down: tl.tuple,
    across: tl.tuple,
    FLIP: tl.constexpr,
) -> None:
    """Write a tile, or with `FLIP` its transpose, and its dequantizing scales.

    `down` and `across` are the axes of the layout that is written.
    """
    data, inverses, cap = layout
    rows, first_row, row_limit, height = down
    columns, first_column, column_limit, width = across
    live = rows < row_limit
    if target.GRANULARITY == _TENSOR:
        amax = tl.load(target.amax + tl.arange(0, 1))
        scale = scale_of(amax, cap, target.E5M2, target.POWER_OF_TWO)
        if (first_row == 0) & (first_column == 0):
            tl.store(inverses + tl.arange(0, 1), inverse_of(scale, target.POWER_OF_TWO))
    elif target.GRANULARITY == _ROW:
        amax = tl.load(target.amax + (target.padded if FLIP else 0) + rows, live, 0)
        scale = scale_of(amax, cap, target.E5M2, target.POWER_OF_TWO)
        if first_column == 0:
            tl.store(inverses + rows, inverse_of(scale, target.POWER_OF_TWO), live)
    else:
        tl.static_assert(columns.shape[0] == _SIDE, "a tile must be as long as a block")
        amax = tl.reduce(magnitude(values), 0 if FLIP else 1, MAX)
        scale = scale_of(amax, cap, target.E5M2, target.POWER_OF_TWO)
        strip = tl.cast(first_column // _SIDE, tl.int64)
        tl.store(inverses + strip * height + rows, inverse_of(scale, target.POWER_OF_TWO), live)
    if FLIP:  # Transposing goes through shared memory, so it waits until the tile is bytes.
        codes = tl.trans(encode(values * scale[None, :], target.E5M2))
    else:
        codes = encode(values * scale[:, None], target.E5M2)
    offsets = rows.to(tl.int64)[:, None] * width + columns[None, :]
    tl.store(data + offsets, codes, live[:, None] & (columns < column_limit)[None, :])
