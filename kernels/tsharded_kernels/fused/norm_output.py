"""A norm's output from statistics that are known, tile by tile, in any layout.

Forward calls this for what its row pass cannot write, and backward to rebuild what was not saved.
"""

import triton
import triton.language as tl
from torch import Tensor

from tsharded_kernels.cost import Meter, total_bytes
from tsharded_kernels.fp8.emit import (
    Fp8Request,
    Operand,
    Output,
    Target,
    emit,
    emit_twin,
    this_tile,
    tile_grid,
)
from tsharded_kernels.fp8.scaled_tensor import SIDE
from tsharded_kernels.fused.norm import (
    Norm,
    NormStats,
    affine_args,
    affine_twin,
    check_operands,
    load,
    load_affine,
    standardize,
    standardize_twin,
    stride_unit,
    strided,
)
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import register


@triton.jit(do_not_specialize=["tokens", "x_stride", "residual_stride"])
def _norm_output(
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    offset: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    target: tl.tuple,
    tokens: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """output = norm(x), or residual + scale * norm(x). For one fp8 layout, 3 bytes move."""
    tile = this_tile(tokens, WIDTH, ROWS, COLUMNS)
    rows = (tile[0] + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tile[1] + tl.arange(0, COLUMNS))[None, :]
    live = (rows < tokens) & (columns < WIDTH)
    values = load(x + rows * x_stride * UNIT + columns, live)
    gain, shift = load_affine(weight, bias, offset, columns, WIDTH)
    normalized, _ = standardize(values, means, rstds, rows, tokens)
    output = normalized * gain + shift
    if residual is not None:
        output = load(residual + rows * residual_stride * UNIT + columns, live) + output * scale
    emit(target, output, tile)


KERNEL = Kernel(_norm_output)


def _tile(output: Output) -> tuple[int, int]:
    """A tile is long in the direction that it is written in, so that it fills 128-byte lines."""
    short = KERNEL.tiling.block // SIDE
    if output.request is not None and output.request.transposed:
        return output.tile(SIDE, short)
    return output.tile(short, SIDE)


def run_tile_pass(
    x: Tensor,
    stats: NormStats,
    norm: Norm,
    output: Output,
    target: Target,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> None:
    """Launch one of `output.passes()`."""
    tokens, width = x.shape
    unit = stride_unit(width)
    tile = _tile(output)
    KERNEL.run(
        x.device,
        tile_grid(tokens, width, *tile),
        *strided(x, unit),
        *strided(residual, unit),
        *affine_args(norm),
        *(stats.mean, stats.rstd),
        *(target, tokens, float(scale)),
        *(width, unit, *tile),
    )


def count_tile_pass(
    meter: Meter,
    x: Tensor,
    stats: NormStats,
    norm: Norm,
    output: Output,
    target: Target,
    residual: Tensor | None = None,
) -> None:
    rows, columns = _tile(output)
    moved = total_bytes([x, residual])
    moved += -(-output.tokens // rows) * total_bytes([norm.weight, norm.bias])
    moved += -(-output.width // columns) * stats.row_bytes
    meter.move(moved if target.TAKES_AMAX else moved + output.written_bytes)


def renormalize(x: Tensor, stats: NormStats, norm: Norm, request: Fp8Request | None) -> Operand:
    """norm(x) for a matrix with these statistics, as `request` says, or else in its dtype."""
    check_operands(x, norm)
    output = _output_like(x, request)
    for target in output.passes():
        run_tile_pass(x, stats, norm, output, target)
    return output.operand


def _output_like(x: Tensor, request: Fp8Request | None) -> Output:
    tokens, width = x.shape
    return Output(tokens, width, x.dtype, x.device, request)


def renormalize_twin(
    x: Tensor, stats: NormStats, norm: Norm, request: Fp8Request | None
) -> Operand:
    check_operands(x, norm)
    return emit_twin(affine_twin(standardize_twin(x.float(), stats), norm), x.dtype, request)


def renormalize_cost(
    meter: Meter, x: Tensor, stats: NormStats, norm: Norm, request: Fp8Request | None
) -> Operand:
    output = _output_like(x, request)
    for target in output.passes():
        count_tile_pass(meter, x, stats, norm, output, target)
    return output.operand


RENORMALIZE = register(renormalize, renormalize_twin, renormalize_cost)
