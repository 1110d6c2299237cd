"""Quantize an activation or an output gradient, in both layouts from one read."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from tsharded_kernels.fp8.rounding import Scaling, divide, encode, encode_twin, magnitude, scale_of
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE, Quantized, ScaleGranularity
from tsharded_kernels.launch import MAX, TileKernel
from tsharded_kernels.multi_tensor import BF16, widen

TENSOR, ROW, BLOCK_1x128 = (tl.constexpr(code) for code in range(3))
_GRAINS = (ScaleGranularity.TENSOR, ScaleGranularity.ROW, ScaleGranularity.BLOCK_1x128)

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
    GRAIN: tl.constexpr,
    PLAIN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """The amax of all, or that of each row and then of each column. 2 bytes move an element."""
    values, rows, columns = _read(source, tokens, width, EDGE)
    if GRAIN == TENSOR:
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
    GRAIN: tl.constexpr,
    E5M2: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    FLIP: tl.constexpr,
) -> None:
    """Write a tile, or with `FLIP` its transpose, at `place`, and its dequantizing scales."""
    rows, columns, strip, height, width = place
    data, inverses = targets
    live = rows < height
    if GRAIN == TENSOR:
        scale = scale_of(tl.load(amax + tl.arange(0, 1)), cap, E5M2, POWER_OF_TWO)
        if tl.program_id(0) == 0:
            tl.store(inverses + tl.arange(0, 1), divide(1.0, scale))
    elif GRAIN == ROW:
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
    GRAIN: tl.constexpr,
    E5M2: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """data = fp8(source * scale), for each layout that is not None. 4 bytes move an element."""
    values, rows, columns = _read(source, tokens, width, EDGE)
    across = (width + EDGE - 1) // EDGE
    if plain is not None:
        place = (rows, columns, tl.program_id(0) % across, padded, width)
        folded = _folded(values, fold, columns, width)
        _write(
            folded, place, (plain, plain_scales), amax, plain_cap, GRAIN, E5M2, POWER_OF_TWO, False
        )
    if transposed is not None:
        if GRAIN == ROW:
            amax += padded
        flipped = (columns, rows, tl.program_id(0) // across, width, padded)
        targets = (transposed, transposed_scales)
        _write(values, flipped, targets, amax, cap, GRAIN, E5M2, POWER_OF_TWO, True)


AMAX_KERNEL = TileKernel(_amax)
KERNEL = TileKernel(_quantize)


def quantize(
    matrix: torch.Tensor,
    grain: ScaleGranularity,
    scaling: Scaling,
    plain: bool,
    transposed: bool,
    fold: torch.Tensor | None = None,
) -> tuple[Quantized | None, Quantized | None]:
    """A bf16 matrix of one or more tokens, and its transpose, each if it is asked for.

    Both are scaled by `grain` along their own rows, and zeros pad the tokens to a multiple of 16.
    The columns of the plain one are first multiplied by `fold`, which needs `ScaleGranularity.ROW`.
    """
    (tokens, width), device = matrix.shape, matrix.device
    if matrix.dtype != torch.bfloat16 or width % MULTIPLE or not matrix.is_contiguous():
        raise ValueError(f"cannot quantize {matrix.dtype} with strides {matrix.stride()}")
    padded = tokens + -tokens % MULTIPLE
    down, across = ScaleGranularity.BLOCK.grid(tokens, width)
    source, grid, code = matrix.view(torch.uint16), (down * across,), _GRAINS.index(grain)
    sizes, amax = (tokens, padded, width), None
    if (
        grain is not ScaleGranularity.BLOCK_1x128
    ):  # A strip lies within a tile, so its amax needs no second read.
        count = 1 if grain is ScaleGranularity.TENSOR else padded + width
        amax = torch.zeros(count, dtype=torch.int32, device=device)
        AMAX_KERNEL.run(device, grid, source, fold, amax, *sizes, code, plain, transposed)

    first = empty_quantized(padded, width, grain, scaling, device) if plain else None
    second = empty_quantized(width, padded, grain, scaling, device) if transposed else None
    targets = (*_targets(first), *_targets(second))
    caps = (_plain_scaling(scaling, fold).cap, scaling.cap)
    constants = (code, scaling.e5m2, scaling.power_of_two)
    KERNEL.run(device, grid, source, fold, amax, *targets, *sizes, *caps, *constants)
    return first, second


def empty_quantized(
    rows: int, columns: int, grain: ScaleGranularity, scaling: Scaling, device: torch.device
) -> Quantized:
    data = torch.empty((rows, columns), dtype=scaling.dtype, device=device)
    shape = grain.grid(rows, columns)
    strides = (
        (1, rows) if grain is ScaleGranularity.BLOCK_1x128 else (1, 1)
    )  # As cuBLAS reads them.
    scales = torch.empty_strided(shape, strides, dtype=torch.float32, device=device)
    return Quantized(data, scales, grain)


def _targets(result: Quantized | None) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    return (None, None) if result is None else (result.data.view(torch.uint8), result.scales)


def _plain_scaling(scaling: Scaling, fold: torch.Tensor | None) -> Scaling:
    return scaling if fold is None else scaling._replace(floor=FOLDED_FLOOR)


def quantize_twin(
    matrix: torch.Tensor,
    grain: ScaleGranularity,
    scaling: Scaling,
    plain: bool,
    transposed: bool,
    fold: torch.Tensor | None = None,
) -> tuple[Quantized | None, Quantized | None]:
    def along_rows(values: torch.Tensor, scaling: Scaling) -> Quantized:
        rows, columns = values.shape
        result, scales = (
            empty_quantized(rows, columns, grain, scaling, values.device),
            scaling.scale(grain.amax(values)),
        )
        result.data.copy_(encode_twin(values * grain.spread(scales, rows, columns), scaling.dtype))
        result.scales.copy_(scales.reciprocal())
        return result

    values = F.pad(matrix.float(), (0, 0, 0, -len(matrix) % MULTIPLE))
    folded = values if fold is None else values * fold
    return (
        along_rows(folded, _plain_scaling(scaling, fold)) if plain else None,
        along_rows(values.t().contiguous(), scaling) if transposed else None,
    )
