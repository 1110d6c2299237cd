"""A norm's backward, with the residual stream's gradient added and the output rebuilt."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tsharded_kernels._triton import ADD
from tsharded_kernels.cost import Meter, total_bytes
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
    row_sums,
    standardize,
    standardize_twin,
    store,
    strided,
)
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import register

# Each program writes a row of partial sums for the weight's gradient, and one for the bias's.
# Neither number depends on the device, so that every GPU adds in the same order.
_LEAST_ROWS = 16
_MOST_PROGRAMS = 264  # Two for each SM of an H100.

# A longer bias would spill if it stayed in registers, so each row reads it again, from the cache.
_LONGEST_HELD_BIAS = tl.constexpr(4096)

_LINE = 32  # The partial sums in 128 bytes.
_FEW_PROGRAMS = 8


class NormGradients(NamedTuple):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    output: Tensor | None  # Not a gradient: forward's output, rebuilt.


@triton.jit(do_not_specialize=["tokens", "grad_stride", "x_stride", "residual_stride"])
def _norm_backward(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    offset: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    split_sums: tl.tensor,
    grad_x: tl.tensor,
    rebuilt: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """grad_x = (g - n * mean(g * n) - mean(g)) * rstd + residual, where g = scale * grad * gain.

    n is the normalized x, and RMSNorm has no mean(g). The partials are this program's column sums
    of scale * grad * n, and of scale * grad. 6 bytes move for each element, and 2 more for each
    of `residual` and `rebuilt`.
    """
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    if COLUMNS <= _LONGEST_HELD_BIAS:
        gain, shift = load_affine(weight, bias, offset, columns, WIDTH)
    else:
        gain, _ = load_affine(weight, None, offset, columns, WIDTH)
    weight_sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    bias_sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < tokens:
        rows = (first + tl.arange(0, ROWS))[:, None]
        live = (rows < tokens) & (columns < WIDTH)
        # No load can move past the barrier in a row's sum, so all are issued before it.
        values = load(x + rows * x_stride * UNIT + columns, live)
        incoming = load(grad + rows * grad_stride * UNIT + columns, live) * scale
        if residual is not None:
            passed_on = load(residual + rows * residual_stride * UNIT + columns, live)
        normalized, rstd = standardize(values, means, rstds, rows, tokens)
        if rebuilt is not None:
            if COLUMNS > _LONGEST_HELD_BIAS:
                _, shift = load_affine(None, bias, offset, columns, WIDTH)
            store(rebuilt + rows * WIDTH + columns, normalized * gain + shift, live)
        if weight_partials is not None:
            weight_sums += incoming * normalized
        if bias_partials is not None:
            bias_sums += incoming

        incoming *= gain
        if split_sums is None:
            dot = row_sums(incoming * normalized)
        else:
            dot = tl.load(split_sums + 2 * rows, rows < tokens, 0)
        if means is not None:
            if split_sums is None:
                total = row_sums(incoming)
            else:
                total = tl.load(split_sums + 2 * rows + 1, rows < tokens, 0)
            incoming -= total * (1.0 / WIDTH)
        result = (incoming - normalized * (dot * (1.0 / WIDTH))) * rstd
        if residual is not None:
            result += passed_on
        store(grad_x + rows * WIDTH + columns, result, live)
        first += tl.num_programs(0) * ROWS

    own = tl.program_id(0).to(tl.int64) * WIDTH + columns
    if weight_partials is not None:
        tl.store(weight_partials + own, tl.reduce(weight_sums, 0, ADD)[None, :], columns < WIDTH)
    if bias_partials is not None:
        tl.store(bias_partials + own, tl.reduce(bias_sums, 0, ADD)[None, :], columns < WIDTH)


@triton.jit(do_not_specialize=["tokens", "grad_stride", "x_stride"])
def _norm_split_sums(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    offset: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    split_sums: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each row's sum(g * n) and sum(g), for `_norm_backward`. 4 bytes move for each element."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    dots = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    totals = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    start = 0
    while start < WIDTH:
        columns = (tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS))[None, :]
        live = (rows < tokens) & (columns < WIDTH)
        gain, _ = load_affine(weight, None, offset, columns, WIDTH)
        values = load(x + rows * x_stride * UNIT + columns, live)
        incoming = load(grad + rows * grad_stride * UNIT + columns, live) * scale * gain
        normalized, _ = standardize(values, means, rstds, rows, tokens)
        dots += incoming * normalized
        totals += incoming
        start += COLUMNS
    tl.store(split_sums + 2 * rows, row_sums(dots), rows < tokens)
    tl.store(split_sums + 2 * rows + 1, row_sums(totals), rows < tokens)


@triton.jit
def _sum_columns(
    partials: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    first = 0
    while first < count:
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        live = (rows < count) & (columns < width)[None, :]
        sums += tl.load(partials + rows * width + columns[None, :], live, 0)
        first += ROWS
    store(total + columns, tl.reduce(sums, 0, ADD), columns < width)


@triton.jit(do_not_specialize=["count"])
def _norm_param_grads(
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """grad = the sum of `count` rows of partials, in a fixed order. 4 bytes move for each."""
    if grad_weight is not None:
        _sum_columns(weight_partials, grad_weight, count, width, ROWS, COLUMNS)
    if grad_bias is not None:
        _sum_columns(bias_partials, grad_bias, count, width, ROWS, COLUMNS)


KERNEL = Kernel(_norm_backward)
SPLIT_KERNEL = Kernel(_norm_split_sums)
PARAM_KERNEL = Kernel(_norm_param_grads)


def normalize_backward(
    grad: Tensor,
    x: Tensor,
    stats: NormStats,
    norm: Norm,
    residual_grad: Tensor | None,
    needs: tuple[bool, bool],
    rebuild: bool,
    scale: float = 1.0,
) -> NormGradients:
    """The gradients of scale * norm(x), for a matrix `x` whose statistics are `stats`.

    Args:
        residual_grad: Is added to the gradient of `x`.
        needs: Whether the weight and the bias need a gradient, if the norm has them.
        rebuild: Also return norm(x), which costs no further read.
    """
    check_operands(x, norm, grad, residual_grad)
    tokens, width = x.shape
    device = x.device
    tiling = RowTiling.of(width, KERNEL.tiling.block)
    programs = _programs(tiling, tokens)
    result = _empty_gradients(x, norm, needs, rebuild)
    partials = _empty_partials(result, programs)
    sources = (*strided(grad, tiling.unit), *strided(x, tiling.unit))
    weight, bias, offset = affine_args(norm)
    sizes = (tokens, float(scale))

    split_sums = None
    if tiling.splits > 1:
        split_sums = torch.empty((tokens, 2), dtype=torch.float32, device=device)
        steps = tiling.in_steps(SPLIT_KERNEL.tiling.block)
        inputs = (*sources, weight, offset, stats.mean, stats.rstd)
        SPLIT_KERNEL.run(device, (steps.programs(tokens, 1),), *inputs, split_sums, *sizes, *steps)

    KERNEL.run(
        device,
        (programs, tiling.splits),
        *sources,
        *strided(residual_grad, tiling.unit),
        *(weight, bias if rebuild else None, offset),
        *(stats.mean, stats.rstd, split_sums),
        *(bits(result.input), bits(result.output), *partials),
        *sizes,
        *tiling,
    )
    if result.weight is not None or result.bias is not None:
        block = PARAM_KERNEL.tiling.block
        # Narrow tiles spread many rows of partials over all SMs. With few they would be empty.
        columns = _LINE if programs > _FEW_PROGRAMS else block // _FEW_PROGRAMS
        totals = (bits(result.weight), bits(result.bias))
        grid = (triton.cdiv(width, columns),)
        PARAM_KERNEL.run(
            device, grid, *partials, *totals, programs, width, block // columns, columns
        )
    return result


def _programs(tiling: RowTiling, tokens: int) -> int:
    return min(tiling.programs(tokens, _LEAST_ROWS), _MOST_PROGRAMS)


def _empty_gradients(
    x: Tensor, norm: Norm, needs: tuple[bool, bool], rebuild: bool
) -> NormGradients:
    def empty(like: Tensor | None, needed: bool) -> Tensor | None:
        if like is None or not needed:
            return None
        return torch.empty(x.shape[-like.ndim :], dtype=like.dtype, device=x.device)

    grad_weight = empty(norm.weight, needs[0])
    grad_bias = empty(norm.bias, needs[1])
    return NormGradients(x.new_empty(x.shape), grad_weight, grad_bias, empty(x, rebuild))


def _empty_partials(result: NormGradients, programs: int) -> list[Tensor | None]:
    return [
        None if grad is None else grad.new_empty((programs, len(grad)), dtype=torch.float32)
        for grad in (result.weight, result.bias)
    ]


def normalize_backward_twin(
    grad: Tensor,
    x: Tensor,
    stats: NormStats,
    norm: Norm,
    residual_grad: Tensor | None,
    needs: tuple[bool, bool],
    rebuild: bool,
    scale: float = 1.0,
) -> NormGradients:
    check_operands(x, norm, grad, residual_grad)
    result = _empty_gradients(x, norm, needs, rebuild)
    normalized = standardize_twin(x.float(), stats)
    incoming = grad.float() * scale
    if result.output is not None:
        result.output.copy_(affine_twin(normalized, norm))
    if result.weight is not None:
        result.weight.copy_((incoming * normalized).sum(0))
    if result.bias is not None:
        result.bias.copy_(incoming.sum(0))

    incoming = affine_twin(incoming, norm._replace(bias=None))
    dot = (incoming * normalized).mean(1, keepdim=True)
    if norm.spec.centered:
        incoming = incoming - incoming.mean(1, keepdim=True)
    grad_x = (incoming - normalized * dot) * stats.rstd[:, None]
    if residual_grad is not None:
        grad_x += residual_grad.float()
    result.input.copy_(grad_x)
    return result


def normalize_backward_cost(
    meter: Meter,
    grad: Tensor,
    x: Tensor,
    stats: NormStats,
    norm: Norm,
    residual_grad: Tensor | None,
    needs: tuple[bool, bool],
    rebuild: bool,
    scale: float = 1.0,
) -> NormGradients:
    tokens, width = x.shape
    tiling = RowTiling.of(width, KERNEL.tiling.block)
    programs = _programs(tiling, tokens)
    result = _empty_gradients(x, norm, needs, rebuild)
    partials = _empty_partials(result, programs)
    if tiling.splits > 1:
        readers = tiling.in_steps(SPLIT_KERNEL.tiling.block).programs(tokens, 1)
        meter.move(grad.nbytes + x.nbytes + readers * total_bytes([norm.weight]))
    streams = total_bytes([grad, x, residual_grad, result.input, result.output, *partials])
    affine = programs * total_bytes([norm.weight])
    if rebuild and norm.bias is not None:
        held = tiling.columns <= _LONGEST_HELD_BIAS.value
        affine += (programs if held else tokens) * norm.bias.nbytes
    meter.move(streams + affine + stats.row_bytes)
    if result.weight is not None or result.bias is not None:
        meter.move(total_bytes([*partials, result.weight, result.bias]))
    return result


NORMALIZE_BACKWARD = register(normalize_backward, normalize_backward_twin, normalize_backward_cost)
