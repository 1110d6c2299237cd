"""A norm's forward, with the residual sum before or after it, into 16 bits or fp8.

The *row pass* finds the sum and its statistics. It also writes the output, unless that needs more
than a row: a tensorwise scale, or the transposed layout. Then it only takes the amax, and the *tile
pass* of `norm_output.py` writes the bytes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tsharded_kernels._triton import MAX
from tsharded_kernels.cost import Meter, total_bytes
from tsharded_kernels.fp8.emit import (
    Fp8Request,
    Operand,
    Output,
    Target,
    emit,
    emit_twin,
    padded_tokens,
)
from tsharded_kernels.fp8.rounding import divide, encode, magnitude, scale_of
from tsharded_kernels.fp8.scaled_tensor import SIDE, ScaleGranularity
from tsharded_kernels.fused.norm import (
    Norm,
    NormStats,
    RowTiling,
    affine_args,
    affine_twin,
    bits,
    check_operands,
    load,
    load_affine,
    row_statistics,
    row_sums,
    standardize_twin,
    store,
    strided,
)
from tsharded_kernels.fused.norm_output import count_tile_pass, run_tile_pass
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import register

_SIDE = tl.constexpr(SIDE)

# The rows of a program, which share one read of the weight, or one atomic for each column's amax.
_LEAST_ROWS = 8
_LEAST_ROWS_FOR_COLUMN_AMAX = 32


class Normalized(NamedTuple):
    summed: Tensor  # What was normalized. Without a branch, it is `x` itself.
    output: Operand
    stats: NormStats


@triton.jit
def _load_sum(
    x: tl.tensor,
    x_stride: tl.tensor,
    branch: tl.tensor,
    branch_stride: tl.tensor,
    scale: tl.tensor,
    summed: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """A tile of x, or of the sum as it is stored: backward sees only the rounded values."""
    values = load(x + rows * x_stride * UNIT + columns, live)
    if branch is not None:
        values += load(branch + rows * branch_stride * UNIT + columns, live) * scale
        values = store(summed + rows * WIDTH + columns, values, live)
    return values


@triton.jit
def _quantize_rows(
    target: tl.tuple, values: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Write whole rows in the plain layout, with the rowwise or blockwise scales that they give."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    BLOCK: tl.constexpr = _SIDE if target.amax is None else COLUMNS
    blocks = tl.reshape(values, (ROWS, COLUMNS // BLOCK, BLOCK))
    amax = tl.reduce(magnitude(blocks), 2, MAX)
    scale = scale_of(amax, target.plain_cap, target.E5M2, target.POWER_OF_TWO)
    codes = tl.reshape(encode(blocks * scale[:, :, None], target.E5M2), (ROWS, COLUMNS))
    inside = rows < target.padded
    tl.store(target.plain + rows * WIDTH + columns, codes, inside & (columns < WIDTH))
    strips = tl.arange(0, COLUMNS // BLOCK)[None, :]
    offsets = strips.to(tl.int64) * target.padded + rows
    tl.store(target.plain_scales + offsets, divide(1.0, scale), inside & (strips * BLOCK < WIDTH))
    if target.amax is not None:
        tl.store(target.amax + rows, amax, inside)


@triton.jit(do_not_specialize=["tokens", "end", "x_stride", "branch_stride", "residual_stride"])
def _norm_forward(
    x: tl.tensor,
    x_stride: tl.tensor,
    branch: tl.tensor,
    branch_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    offset: tl.tensor,
    summed: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    each_tile: tl.tuple,
    all_tiles: tl.tuple,
    tokens: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    HAS_EACH_TILE: tl.constexpr,  # Triton 3.6 cannot compare a `Target` with None.
    HAS_ALL_TILES: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """summed = x + scale * branch and output = norm(summed), or residual + scale * norm(x).

    `each_tile` and `all_tiles` are as in `_RowPass`, and rows up to `end` are fp8's padding.
    2 bytes move for each element of each 16-bit matrix, and 1 for an fp8 output.
    """
    columns = tl.arange(0, COLUMNS)[None, :]
    gain, shift = load_affine(weight, bias, offset, columns, WIDTH)
    largest = tl.full((ROWS, COLUMNS), 0, tl.int32)
    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < end:
        rows = (first + tl.arange(0, ROWS))[:, None]
        live = (rows < tokens) & (columns < WIDTH)
        if residual is not None:
            stream = load(residual + rows * residual_stride * UNIT + columns, live)
        values = _load_sum(
            x, x_stride, branch, branch_stride, scale, summed, rows, columns, live, WIDTH, UNIT
        )
        if means is not None:
            mean = row_sums(values) * (1.0 / WIDTH)
            tl.store(means + rows, mean, rows < tokens)
            values = tl.where(live, values - mean, 0.0)
        rstd = tl.rsqrt(row_sums(values * values) * (1.0 / WIDTH) + eps)
        tl.store(rstds + rows, rstd, rows < tokens)

        output = values * rstd * gain + shift
        if residual is not None:
            output = stream + output * scale
        if HAS_EACH_TILE:
            if each_tile.unquantized is not None:
                store(each_tile.unquantized + rows * WIDTH + columns, output, live)
            elif each_tile.TAKES_AMAX:
                emit(each_tile, output, (first, 0, tokens, WIDTH))
            else:
                _quantize_rows(each_tile, tl.where(live, output, 0.0), rows, columns, WIDTH)
        if HAS_ALL_TILES:
            largest = tl.maximum(largest, tl.where(live, magnitude(output), 0))
        first += tl.num_programs(0) * ROWS
    if HAS_ALL_TILES:
        emit(all_tiles, largest.to(tl.float32, bitcast=True), (0, 0, ROWS, WIDTH))


@triton.jit(do_not_specialize=["tokens", "x_stride", "branch_stride"])
def _norm_split_statistics(
    x: tl.tensor,
    x_stride: tl.tensor,
    branch: tl.tensor,
    branch_stride: tl.tensor,
    summed: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """summed = x + scale * branch, and its statistics, for rows that do not fit in registers.

    2 bytes move for each element, or 6 with a branch.
    """
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    mean = tl.full((ROWS, 1), 0.0, tl.float32)
    squares = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    between_steps = tl.full((ROWS, 1), 0.0, tl.float32)
    start = 0
    while start < WIDTH:
        columns = (tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS))[None, :]
        live = (rows < tokens) & (columns < WIDTH)
        values = _load_sum(
            x, x_stride, branch, branch_stride, scale, summed, rows, columns, live, WIDTH, UNIT
        )
        if means is not None:
            # Each step is centered on its own mean, and merged by Chan's formula. A difference of
            # raw moments would lose the variance of a row whose mean is large.
            count = tl.minimum(WIDTH - start, COLUMNS).to(tl.float32)
            step_mean = row_sums(values) / count
            values = tl.where(live, values - step_mean, 0.0)
            delta = step_mean - mean
            share = count / (start + count)
            mean += delta * share
            between_steps += delta * delta * share * start
        squares += values * values
        start += COLUMNS
    if means is not None:
        tl.store(means + rows, mean, rows < tokens)
    variance = (row_sums(squares) + between_steps) * (1.0 / WIDTH)
    tl.store(rstds + rows, tl.rsqrt(variance + eps), rows < tokens)


KERNEL = Kernel(_norm_forward)
SPLIT_KERNEL = Kernel(_norm_split_statistics)


class _RowPass(NamedTuple):
    """What the row pass does towards an output, and what it leaves to the tile pass."""

    each_tile: Target | None  # Is given each tile of the output.
    all_tiles: Target | None  # Is given a program's largest magnitude in each column, once.
    tile_passes: list[Target]

    @staticmethod
    def of(output: Output, tiling: RowTiling) -> "_RowPass":
        request = output.request
        if tiling.splits > 1:
            return _RowPass(None, None, output.passes())
        write = output.write_target()
        if request is None:
            return _RowPass(write, None, [])

        row_amax = shared_amax = None
        if output.needs_amax_pass:
            amax = output.amax_target()
            if amax.ROW_AMAX:
                row_amax = amax._replace(COLUMN_AMAX=tl.constexpr(False))
            if amax.COLUMN_AMAX or request.granularity is ScaleGranularity.TENSOR:
                shared_amax = amax._replace(ROW_AMAX=tl.constexpr(False))
        if _rows_suffice(request, tiling):
            return _RowPass(write, shared_amax, [])
        return _RowPass(row_amax, shared_amax, [write])

    @property
    def computes_output(self) -> bool:
        return self.each_tile is not None or self.all_tiles is not None

    @property
    def takes_column_amax(self) -> bool:
        return self.all_tiles is not None and bool(self.all_tiles.COLUMN_AMAX)

    def programs(self, tokens: int, tiling: RowTiling) -> int:
        least_rows = _LEAST_ROWS_FOR_COLUMN_AMAX if self.takes_column_amax else _LEAST_ROWS
        return tiling.programs(tokens, least_rows)


def _rows_suffice(request: Fp8Request, tiling: RowTiling) -> bool:
    """Whether `_quantize_rows` can write all that is asked for."""
    if request.transposed or not request.plain or request.fold is not None:
        return False
    if request.blockwise:
        return tiling.columns >= SIDE
    return request.granularity is ScaleGranularity.ROW and request.amax is None


def normalize(
    x: Tensor,
    branch: Tensor | None,
    scale: float,
    norm: Norm,
    request: Fp8Request | None,
    residual: Tensor | None = None,
) -> Normalized:
    """norm(x + scale * branch) for matrices, as `request` says, or else in the sum's dtype.

    With a `residual` in place of the branch, the output is residual + scale * norm(x).
    """
    check_operands(x, norm, branch, residual)
    tokens, width = x.shape
    summed, output, stats = _allocate(x, branch, norm, request, residual)
    if tokens == 0:
        return _result(summed, output, stats)
    tiling = RowTiling.of(width, KERNEL.tiling.block)
    row_pass = _RowPass.of(output, tiling)
    sources = (*strided(x, tiling.unit), *strided(branch, tiling.unit))
    results = (None if branch is None else bits(summed), stats.mean, stats.rstd)
    numbers = (float(scale), float(norm.spec.eps))
    if tiling.splits > 1:
        steps = tiling.in_steps(SPLIT_KERNEL.tiling.block)
        grid = (steps.programs(tokens, 1),)
        SPLIT_KERNEL.run(x.device, grid, *sources, *results, tokens, *numbers, *steps)
    else:
        KERNEL.run(
            x.device,
            (row_pass.programs(tokens, tiling),),
            *sources,
            *strided(residual, tiling.unit),
            *affine_args(norm if row_pass.computes_output else Norm(norm.spec)),
            *results,
            *(row_pass.each_tile, row_pass.all_tiles),
            *(tokens, tokens if request is None else padded_tokens(tokens)),
            *numbers,
            *(row_pass.each_tile is not None, row_pass.all_tiles is not None),
            *tiling,
        )
    for target in row_pass.tile_passes:
        run_tile_pass(summed, stats, norm, output, target, residual, scale)
    return _result(summed, output, stats)


def _allocate(
    x: Tensor,
    branch: Tensor | None,
    norm: Norm,
    request: Fp8Request | None,
    residual: Tensor | None,
) -> tuple[Tensor, Output, NormStats]:
    tokens, width = x.shape
    dtype = _output_dtype(x, branch, residual)
    summed = x if branch is None else x.new_empty((tokens, width), dtype=dtype)
    rstd = x.new_empty(tokens, dtype=torch.float32)
    mean = torch.empty_like(rstd) if norm.spec.centered else None
    return summed, Output(tokens, width, dtype, x.device, request), NormStats(mean, rstd)


def _output_dtype(x: Tensor, branch: Tensor | None, residual: Tensor | None) -> torch.dtype:
    if branch is not None and residual is not None:
        raise ValueError("a norm adds a branch to its input or a residual to its output, not both")
    other = residual if branch is None else branch
    if other is None or other.dtype == x.dtype:
        return x.dtype
    return torch.promote_types(x.dtype, other.dtype)


def _result(summed: Tensor, output: Output, stats: NormStats) -> Normalized:
    return Normalized(summed, output.operand, _with_amax(stats, output.operand, output.request))


def _with_amax(stats: NormStats, output: Operand, request: Fp8Request | None) -> NormStats:
    """Keep an amax that serves the transposed layout. The rows' own would scale it wrongly."""
    if request is None or isinstance(output, Tensor):
        return stats
    rowwise = request.granularity is ScaleGranularity.ROW
    if rowwise and not (request.transposed or request.rebuild_follows):
        return stats
    return stats._replace(amax=output.amax)


def normalize_twin(
    x: Tensor,
    branch: Tensor | None,
    scale: float,
    norm: Norm,
    request: Fp8Request | None,
    residual: Tensor | None = None,
) -> Normalized:
    check_operands(x, norm, branch, residual)
    dtype = _output_dtype(x, branch, residual)
    summed = x
    if branch is not None:
        summed = (x.float() + branch.float() * scale).to(dtype).contiguous()
    values = summed.float()
    stats = row_statistics(values, norm.spec)
    values = affine_twin(standardize_twin(values, stats), norm)
    if residual is not None:
        values = residual.float() + values * scale
    output = emit_twin(values, dtype, request)
    return Normalized(summed, output, _with_amax(stats, output, request))


def normalize_cost(
    meter: Meter,
    x: Tensor,
    branch: Tensor | None,
    scale: float,
    norm: Norm,
    request: Fp8Request | None,
    residual: Tensor | None = None,
) -> Normalized:
    tokens, width = x.shape
    summed, output, stats = _allocate(x, branch, norm, request, residual)
    if tokens == 0:
        return _result(summed, output, stats)
    tiling = RowTiling.of(width, KERNEL.tiling.block)
    row_pass = _RowPass.of(output, tiling)
    programs = row_pass.programs(tokens, tiling)
    moved = x.nbytes + stats.row_bytes
    if branch is not None:
        moved += branch.nbytes + summed.nbytes
    if row_pass.computes_output:
        moved += total_bytes([residual]) + programs * total_bytes([norm.weight, norm.bias])
    if row_pass.takes_column_amax:
        moved += programs * 2 * width * torch.int32.itemsize
    if not row_pass.tile_passes:
        moved += output.written_bytes
    meter.move(moved)
    for target in row_pass.tile_passes:
        count_tile_pass(meter, summed, stats, norm, output, target, residual)
    return _result(summed, output, stats)


NORMALIZE = register(normalize, normalize_twin, normalize_cost)
