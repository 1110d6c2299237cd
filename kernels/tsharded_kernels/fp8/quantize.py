"""Quantize an activation or an output gradient, in both layouts from one read."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from tsharded_kernels._triton import MAX
from tsharded_kernels.access import BF16, widen
from tsharded_kernels.cost import Meter
from tsharded_kernels.fp8.rounding import Scaling, divide, encode, encode_twin, magnitude, scale_of
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE, SIDE, Quantized, ScaleGranularity
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import register

# In a kernel, a granularity is its index in `_GRANULARITIES`.
TENSOR, ROW = (tl.constexpr(code) for code in range(2))
_GRANULARITIES = (ScaleGranularity.TENSOR, ScaleGranularity.ROW, ScaleGranularity.BLOCK_1x128)

# A weight's scales make a folded matrix much smaller than the recipe's floor allows for.
FOLDED_FLOOR = 1e-30


@triton.jit
def _read(source: tl.tensor, tokens: tl.tensor, width: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """This program's tile in fp32, with zeros outside the matrix, and its rows and columns."""
    across = (width + SIZE - 1) // SIZE
    rows = tl.program_id(0) // across * SIZE + tl.arange(0, SIZE)
    columns = tl.program_id(0) % across * SIZE + tl.arange(0, SIZE)
    live = (rows < tokens)[:, None] & (columns < width)[None, :]
    bits = tl.load(source + rows.to(tl.int64)[:, None] * width + columns[None, :], live, 0)
    return widen(bits, BF16), rows, columns


@triton.jit
def _folded(values: tl.tensor, fold: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    if fold is not None:
        values *= tl.load(fold + columns, columns < width, 0)[None, :]
    return values


@triton.jit(do_not_specialize=["tokens"])
def _amax(
    source: tl.tensor,
    fold: tl.tensor,
    amax: tl.tensor,
    tokens: tl.tensor,
    padded: tl.tensor,
    width: tl.tensor,
    GRANULARITY: tl.constexpr,
    PLAIN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """amax = max |source|, of the whole matrix, or of each row and then of each column.

    2 bytes move for each element.
    """
    values, rows, columns = _read(source, tokens, width, SIZE)
    if GRANULARITY == TENSOR:
        tl.atomic_max(amax, tl.reduce(tl.reduce(magnitude(values), 0, MAX), 0, MAX), sem="relaxed")
    else:
        if PLAIN:
            by_row = tl.reduce(magnitude(_folded(values, fold, columns, width)), 1, MAX)
            tl.atomic_max(amax + rows, by_row, rows < tokens, sem="relaxed")
        if TRANSPOSED:
            by_column = tl.reduce(magnitude(values), 0, MAX)
            tl.atomic_max(amax + padded + columns, by_column, columns < width, sem="relaxed")


@triton.jit
def _write(
    values: tl.tensor,
    place: tl.tuple,
    targets: tl.tuple,
    amax: tl.tensor,
    cap: tl.tensor,
    GRANULARITY: tl.constexpr,
    E5M2: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    FLIP: tl.constexpr,
) -> None:
    """Write a tile, or with `FLIP` its transpose, at `place`, and its dequantizing scales."""
    rows, columns, strip, height, width = place
    data, inverses = targets
    live = rows < height
    if GRANULARITY == TENSOR:
        scale = scale_of(tl.load(amax + tl.arange(0, 1)), cap, E5M2, POWER_OF_TWO)
        if tl.program_id(0) == 0:
            tl.store(inverses + tl.arange(0, 1), divide(1.0, scale))
    elif GRANULARITY == ROW:
        scale = scale_of(tl.load(amax + rows, live, 0), cap, E5M2, POWER_OF_TWO)
        if strip == 0:
            tl.store(inverses + rows, divide(1.0, scale), live)
    else:
        largest = tl.reduce(magnitude(values), 0 if FLIP else 1, MAX)
        scale = scale_of(largest, cap, E5M2, POWER_OF_TWO)
        tl.store(inverses + strip.to(tl.int64) * height + rows, divide(1.0, scale), live)
    if FLIP:  # Transposing goes through shared memory, so it waits until the tile is bytes.
        codes = tl.trans(encode(values * scale[None, :], E5M2))
    else:
        codes = encode(values * scale[:, None], E5M2)
    offsets = rows.to(tl.int64)[:, None] * width + columns[None, :]
    tl.store(data + offsets, codes, live[:, None] & (columns < width)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    source: tl.tensor,
    fold: tl.tensor,
    amax: tl.tensor,
    plain: tl.tensor,
    plain_scales: tl.tensor,
    transposed: tl.tensor,
    transposed_scales: tl.tensor,
    tokens: tl.tensor,
    padded: tl.tensor,
    width: tl.tensor,
    plain_cap: tl.tensor,
    cap: tl.tensor,
    GRANULARITY: tl.constexpr,
    E5M2: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """data = fp8(source * scale), for each layout that is not None.

    With both layouts, 4 bytes move for each element.
    """
    values, rows, columns = _read(source, tokens, width, SIZE)
    across = (width + SIZE - 1) // SIZE
    if plain is not None:
        place = (rows, columns, tl.program_id(0) % across, padded, width)
        folded = _folded(values, fold, columns, width)
        targets = (plain, plain_scales)
        _write(folded, place, targets, amax, plain_cap, GRANULARITY, E5M2, POWER_OF_TWO, False)
    if transposed is not None:
        if GRANULARITY == ROW:
            amax += padded
        flipped = (columns, rows, tl.program_id(0) // across, width, padded)
        targets = (transposed, transposed_scales)
        _write(values, flipped, targets, amax, cap, GRANULARITY, E5M2, POWER_OF_TWO, True)


AMAX_KERNEL = Kernel(_amax)
KERNEL = Kernel(_quantize)


def quantize(
    matrix: torch.Tensor,
    granularity: ScaleGranularity,
    scaling: Scaling,
    plain: bool,
    transposed: bool,
    fold: torch.Tensor | None = None,
) -> tuple[Quantized | None, Quantized | None]:
    """Quantize a bf16 matrix of one or more tokens, and its transpose, each if it is asked for.

    `granularity` applies to each one's own rows, and zeros pad the tokens to a multiple of 16.
    The columns of the plain one are first multiplied by `fold`, which needs `ScaleGranularity.ROW`.
    """
    tokens, width = matrix.shape
    device = matrix.device
    if matrix.dtype != torch.bfloat16 or width % MULTIPLE or not matrix.is_contiguous():
        raise ValueError(f"cannot quantize {matrix.dtype} with strides {matrix.stride()}")
    padded = _padded(tokens)
    sizes = (tokens, padded, width)
    down, across = ScaleGranularity.BLOCK.grid(tokens, width)
    grid = (down * across,)
    source = matrix.view(torch.uint16)
    code = _GRANULARITIES.index(granularity)

    amax = None
    if _needs_amax_pass(granularity):
        count = 1 if granularity is ScaleGranularity.TENSOR else padded + width
        amax = torch.zeros(count, dtype=torch.int32, device=device)
        AMAX_KERNEL.run(device, grid, source, fold, amax, *sizes, code, plain, transposed, SIDE)

    first = empty_quantized(padded, width, granularity, scaling, device) if plain else None
    second = empty_quantized(width, padded, granularity, scaling, device) if transposed else None
    targets = (*_targets(first), *_targets(second))
    caps = (_plain_scaling(scaling, fold).cap, scaling.cap)
    constexprs = (code, scaling.e5m2, scaling.power_of_two, SIDE)
    KERNEL.run(device, grid, source, fold, amax, *targets, *sizes, *caps, *constexprs)
    return first, second


def _padded(tokens: int) -> int:
    return tokens + -tokens % MULTIPLE


def _needs_amax_pass(granularity: ScaleGranularity) -> bool:
    """A 1x128 block lies within one tile, so the program that quantizes it can find its amax."""
    return granularity is not ScaleGranularity.BLOCK_1x128


def empty_quantized(
    rows: int, columns: int, granularity: ScaleGranularity, scaling: Scaling, device: torch.device
) -> Quantized:
    data = torch.empty((rows, columns), dtype=scaling.dtype, device=device)
    shape = granularity.grid(rows, columns)
    # cuBLAS reads blockwise scales in column-major order.
    strides = (1, rows) if granularity is ScaleGranularity.BLOCK_1x128 else (1, 1)
    scales = torch.empty_strided(shape, strides, dtype=torch.float32, device=device)
    return Quantized(data, scales, granularity)


def _targets(result: Quantized | None) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    return (None, None) if result is None else (result.data.view(torch.uint8), result.scales)


def _plain_scaling(scaling: Scaling, fold: torch.Tensor | None) -> Scaling:
    return scaling if fold is None else scaling._replace(floor=FOLDED_FLOOR)


def quantize_twin(
    matrix: torch.Tensor,
    granularity: ScaleGranularity,
    scaling: Scaling,
    plain: bool,
    transposed: bool,
    fold: torch.Tensor | None = None,
) -> tuple[Quantized | None, Quantized | None]:
    def along_rows(values: torch.Tensor, scaling: Scaling) -> Quantized:
        rows, columns = values.shape
        result = empty_quantized(rows, columns, granularity, scaling, values.device)
        scales = scaling.scale(granularity.amax(values))
        scaled = values * granularity.spread(scales, rows, columns)
        result.data.copy_(encode_twin(scaled, scaling.dtype))
        result.scales.copy_(scales.reciprocal())
        return result

    values = F.pad(matrix.float(), (0, 0, 0, -len(matrix) % MULTIPLE))
    folded = values if fold is None else values * fold
    return (
        along_rows(folded, _plain_scaling(scaling, fold)) if plain else None,
        along_rows(values.t().contiguous(), scaling) if transposed else None,
    )


def quantize_cost(
    meter: Meter,
    matrix: torch.Tensor,
    granularity: ScaleGranularity,
    scaling: Scaling,
    plain: bool,
    transposed: bool,
    fold: torch.Tensor | None = None,
) -> tuple[Quantized | None, Quantized | None]:
    if _needs_amax_pass(granularity):
        meter.move(matrix.nbytes)
    layouts = [plain, transposed].count(True)
    meter.move(matrix.nbytes + layouts * matrix.numel())
    tokens, width = matrix.shape
    padded = _padded(tokens)
    first = empty_quantized(padded, width, granularity, scaling, matrix.device) if plain else None
    second = (
        empty_quantized(width, padded, granularity, scaling, matrix.device) if transposed else None
    )
    return first, second


QUANTIZE = register(quantize, quantize_twin, quantize_cost)
