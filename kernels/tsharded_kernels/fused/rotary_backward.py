"""Take the gradients of q, k and v back through `rotary`, into one stacked 16-bit matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tsharded_kernels._triton import ADD
from tsharded_kernels.cost import Meter, total_bytes
from tsharded_kernels.fused.heads import (
    Angles,
    HeadNorms,
    Heads,
    HeadTile,
    angle_arguments,
    angle_bytes,
    as_argument,
    by_norm,
    clip_flags,
    load_angles,
    load_pairs,
    load_weights,
    norm_arguments,
    norm_mean,
    outer_strides,
    pair_columns,
    store_pairs,
    token_offsets,
    turn,
    turn_twin,
)
from tsharded_kernels.launch import Kernel, check_dense
from tsharded_kernels.registry import register

# Fewer than in forward, so that more tokens share each partial sum of a weight's gradient.
_HEADS_PER_STEP = 2


class NormInputs(NamedTuple):
    """What the backward of the norms of q and k reads."""

    norms: HeadNorms
    product: torch.Tensor  # As `rotary` was given it.
    needs_weight_grads: bool


@triton.jit
def _load_gradient(
    grad: tl.tuple,
    unclipped: tl.tensor,
    angles: tl.tuple,
    rows: tl.tensor,
    heads: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The gradient of these heads from before the clip and the rotation."""
    starts, head_stride = grad
    first, second = load_pairs(starts + heads.to(tl.int64) * head_stride, live, TILE.size, TILE)
    if TILE.queries + TILE.keys > FIRST:
        first, second = turn(first, second, angles, True, TILE)
    if unclipped is not None:
        pointers, exists = clip_flags(unclipped, rows, FIRST + heads, live, TILE)
        flags = tl.load(pointers, exists, 0)
        first = tl.where((flags & 1) != 0, first, 0.0)
        second = tl.where((flags & 2) != 0, second, 0.0)
    return first, second


@triton.jit
def _stack_heads(
    grad: tl.tuple,
    place: tl.tuple,
    unclipped: tl.tensor,
    angles: tl.tuple,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Do `COUNT` heads that have no norm, and start at head `FIRST` of the product."""
    stacked, row_starts, rows, live_rows = place
    for start in range(0, COUNT, TILE.heads):
        heads = start + tl.arange(0, TILE.heads)[None, :, None]
        live = live_rows & (heads < COUNT)
        first, second = _load_gradient(grad, unclipped, angles, rows, heads, live, FIRST, TILE)
        store_pairs(stacked + row_starts + (FIRST + heads) * TILE.size, first, second, live, TILE)


@triton.jit
def _stack_normalized_heads(
    grad: tl.tuple,
    place: tl.tuple,
    unclipped: tl.tensor,
    angles: tl.tuple,
    norm: tl.tuple,
    partial_sums: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """As `_stack_heads`, with a norm. This program's share of dweight goes to `partial_sums`."""
    stacked, row_starts, rows, live_rows = place
    product, weight, eps, offset = norm
    row_starts += FIRST * TILE.size
    step = tl.arange(0, TILE.heads)[None, :, None]
    zeros = tl.full((TILE.rows, TILE.heads, TILE.pairs), 0, tl.float32)
    if TILE.joint_norm:
        squares = zeros
        dots = zeros
        for start in range(0, COUNT, TILE.heads):
            heads = start + step
            live = live_rows & (heads < COUNT)
            g1, g2 = _load_gradient(grad, unclipped, angles, rows, heads, live, FIRST, TILE)
            x1, x2 = load_pairs(product + row_starts + heads * TILE.size, live, TILE.size, TILE)
            w1, w2 = load_weights(weight, offset, heads, COUNT, TILE)
            squares += x1 * x1 + x2 * x2
            dots += g1 * w1 * x1 + g2 * w2 * x2
        mean_square = norm_mean(squares, COUNT, TILE)
        mean_dot = norm_mean(dots, COUNT, TILE)
    else:
        only_head = tl.full((1, 1, 1), 0, tl.int32)
        w1, w2 = load_weights(weight, offset, only_head, COUNT, TILE)
        dw1 = zeros
        dw2 = zeros

    program = tl.program_id(0).to(tl.int64)
    for start in range(0, COUNT, TILE.heads):
        heads = start + step
        live = live_rows & (heads < COUNT)
        starts = row_starts + heads * TILE.size
        g1, g2 = _load_gradient(grad, unclipped, angles, rows, heads, live, FIRST, TILE)
        x1, x2 = load_pairs(product + starts, live, TILE.size, TILE)
        if TILE.joint_norm:
            w1, w2 = load_weights(weight, offset, heads, COUNT, TILE)
        else:
            mean_square = norm_mean(x1 * x1 + x2 * x2, COUNT, TILE)
            mean_dot = norm_mean(g1 * w1 * x1 + g2 * w2 * x2, COUNT, TILE)
        # With an eps of 0, the rows that pad the tile would put NaN into the weight's gradient.
        rstd = tl.where(live, tl.rsqrt(mean_square + eps), 0.0)
        x1 *= rstd
        x2 *= rstd
        along_x = mean_dot * rstd
        dx1 = (g1 * w1 - x1 * along_x) * rstd
        dx2 = (g2 * w2 - x2 * along_x) * rstd
        store_pairs(stacked + starts, dx1, dx2, live, TILE)
        if partial_sums is not None:
            if TILE.joint_norm:
                sums = partial_sums + (program * (TILE.queries + TILE.keys) + FIRST) * TILE.size
                sum1 = tl.reduce(g1 * x1, 0, ADD)[None, :, :]
                sum2 = tl.reduce(g2 * x2, 0, ADD)[None, :, :]
                store_pairs(sums + heads * TILE.size, sum1, sum2, heads < COUNT, TILE)
            else:
                dw1 += g1 * x1
                dw2 += g2 * x2

    if partial_sums is not None:  # noqa: SIM102
        if not TILE.joint_norm:
            sums = partial_sums + (program * 2 + (1 if FIRST > 0 else 0)) * TILE.size
            sum1 = tl.reduce(tl.reduce(dw1, 0, ADD), 0, ADD)[None, None, :]
            sum2 = tl.reduce(tl.reduce(dw2, 0, ADD), 0, ADD)[None, None, :]
            store_pairs(sums + only_head, sum1, sum2, only_head == 0, TILE)


@triton.jit(do_not_specialize=["tokens", "length"])
def _rotary_backward(
    dq: tl.tensor,
    dq_sequence_stride: tl.tensor,
    dq_head_stride: tl.tensor,
    dq_token_stride: tl.tensor,
    dk: tl.tensor,
    dk_sequence_stride: tl.tensor,
    dk_head_stride: tl.tensor,
    dk_token_stride: tl.tensor,
    dv: tl.tensor,
    dv_sequence_stride: tl.tensor,
    dv_head_stride: tl.tensor,
    dv_token_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_sequence_stride: tl.tensor,
    angle_token_stride: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    product: tl.tensor,
    unclipped: tl.tensor,
    stacked: tl.tensor,
    partial_sums: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """g = g * cos - rotate_half(g * sin) for q and k; g = 0 where forward clipped.

    Under a norm, with n = x / rms(x) and w = offset + weight:
    g = (g * w - n * mean(g * w * n)) / rms(x), and dweight = the sum of g * n.
    4 bytes move for each element, 6 under a norm of one head, and 11 under one of all heads.
    """
    rows = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)[:, None, None]
    live = rows < tokens
    offsets = token_offsets(rows, length, angle_sequence_stride, angle_token_stride)
    angles = load_angles(cos, sin, offsets, live, TILE)
    q = (dq + token_offsets(rows, length, dq_sequence_stride, dq_token_stride), dq_head_stride)
    k = (dk + token_offsets(rows, length, dk_sequence_stride, dk_token_stride), dk_head_stride)
    v = (dv + token_offsets(rows, length, dv_sequence_stride, dv_token_stride), dv_head_stride)
    rows = rows.to(tl.int64)
    place = (stacked, rows * ((TILE.queries + 2 * TILE.keys) * TILE.size), rows, live)

    if product is None:
        _stack_heads(q, place, unclipped, angles, 0, TILE.queries, TILE)
        _stack_heads(k, place, unclipped, angles, TILE.queries, TILE.keys, TILE)
    else:
        q_norm = (product, q_weight, eps, offset)
        k_norm = (product, k_weight, eps, offset)
        _stack_normalized_heads(
            q, place, unclipped, angles, q_norm, partial_sums, 0, TILE.queries, TILE
        )
        _stack_normalized_heads(
            k, place, unclipped, angles, k_norm, partial_sums, TILE.queries, TILE.keys, TILE
        )
    _stack_heads(v, place, unclipped, angles, TILE.queries + TILE.keys, TILE.keys, TILE)


KERNEL = Kernel(_rotary_backward)


def rotary_backward(
    grads: Sequence[torch.Tensor],
    heads: Heads,
    angles: Angles | None,
    unclipped: torch.Tensor | None,
    inputs: NormInputs | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the gradient of the product, as [tokens, heads.width], and that of the norms' weights.

    `grads` are those of q, k and v, each [batch, heads, length, size] with a last stride of 1.
    The second result is in fp32, and has q's weight and then k's.
    """
    batch, _, length, _ = grads[0].shape
    tokens = batch * length
    device = grads[0].device
    norms = None if inputs is None else inputs.norms
    product = None if inputs is None else inputs.product
    for saved in (product, unclipped):
        if saved is not None:
            check_dense(saved, device)
    tile = HeadTile.of(heads, angles, norms, heads.size, KERNEL.tiling.block, _HEADS_PER_STEP)
    programs = triton.cdiv(tokens, tile.rows)
    stacked = grads[0].new_empty(tokens, heads.width)
    partial_sums = _empty_partial_sums(inputs, programs)
    if tokens:
        KERNEL.run(
            device,
            (programs,),
            *gradient_arguments(grads),
            *angle_arguments(angles),
            *norm_arguments(norms),
            as_argument(product),
            unclipped,
            as_argument(stacked),
            partial_sums,
            tokens,
            length,
            tile,
        )
    return stacked, None if partial_sums is None else partial_sums.sum(0)


def gradient_arguments(grads: Sequence[torch.Tensor]) -> list[torch.Tensor | int | None]:
    """Return each gradient, followed by its strides between sequences, heads and tokens."""
    return [value for grad in grads for value in (as_argument(grad), *outer_strides(grad))]


def _empty_partial_sums(inputs: NormInputs | None, programs: int) -> torch.Tensor | None:
    if inputs is None or not inputs.needs_weight_grads:
        return None
    columns = inputs.norms.q_weight.numel() + inputs.norms.k_weight.numel()
    return inputs.product.new_empty(programs, columns, dtype=torch.float32)


def rotary_backward_twin(
    grads: Sequence[torch.Tensor],
    heads: Heads,
    angles: Angles | None,
    unclipped: torch.Tensor | None,
    inputs: NormInputs | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    values = rotated_back(grads, heads, angles)
    if unclipped is not None:
        first, second = pair_columns(heads, angles, values.device)
        inside = torch.empty_like(values, dtype=torch.bool)
        inside[..., first] = (unclipped & 1) != 0
        inside[..., second] = (unclipped & 2) != 0
        values = torch.where(inside, values, 0)
    weight_grads = None
    if inputs is not None:
        norms = inputs.norms
        dq, dk, dv = values.split(heads.counts, 2)
        q, k, _ = inputs.product.unflatten(2, (-1, heads.size)).split(heads.counts, 2)
        dq, dq_weight = _norm_backward_twin(dq, q, norms.q_weight, norms)
        dk, dk_weight = _norm_backward_twin(dk, k, norms.k_weight, norms)
        values = torch.cat([dq, dk, dv], 2)
        if inputs.needs_weight_grads:
            weight_grads = torch.cat([dq_weight, dk_weight])
    return values.to(grads[0].dtype).view(-1, heads.width), weight_grads


def rotated_back(
    grads: Sequence[torch.Tensor], heads: Heads, angles: Angles | None
) -> torch.Tensor:
    """Return the gradient from before the rotation, in fp32, as [batch, length, heads, size]."""
    dq, dk, dv = (grad.transpose(1, 2).float() for grad in grads)
    turned = [turn_twin(grad, angles, heads.interleaved, back=True) for grad in (dq, dk)]
    return torch.cat([*turned, dv], 2).contiguous()


def _norm_backward_twin(
    grad: torch.Tensor, values: torch.Tensor, weight: torch.Tensor, norms: HeadNorms
) -> tuple[torch.Tensor, torch.Tensor]:
    x = by_norm(values.float(), weight)
    g = by_norm(grad, weight)
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + norms.eps)
    normalized = x * rstd
    weighted = g * (weight.float() + norms.weight_offset)
    dx = (weighted - normalized * (weighted * normalized).mean(-1, keepdim=True)) * rstd
    return dx.reshape(grad.shape), (g * normalized).sum((0, 1, 2))


def rotary_backward_cost(
    meter: Meter,
    grads: Sequence[torch.Tensor],
    heads: Heads,
    angles: Angles | None,
    unclipped: torch.Tensor | None,
    inputs: NormInputs | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    batch, _, length, _ = grads[0].shape
    tokens = batch * length
    norms = None if inputs is None else inputs.norms
    tile = HeadTile.of(heads, angles, norms, heads.size, KERNEL.tiling.block, _HEADS_PER_STEP)
    programs = triton.cdiv(tokens, tile.rows)
    stacked = grads[0].new_empty(tokens, heads.width)
    partial_sums = _empty_partial_sums(inputs, programs)
    moved = 2 * stacked.nbytes + angle_bytes(angles, tokens)
    moved += total_bytes([unclipped, partial_sums])
    if norms is not None:
        q_and_k = total_bytes(grads[:2])
        weights = programs * total_bytes([norms.q_weight, norms.k_weight])
        moved += 3 * q_and_k + 2 * weights if tile.joint_norm else q_and_k + weights
    meter.move(moved)
    if partial_sums is None:
        return stacked, None
    weight_grads = partial_sums.new_empty(partial_sums.shape[1])
    meter.move(partial_sums.nbytes + weight_grads.nbytes)
    return stacked, weight_grads


ROTARY_BACKWARD = register(rotary_backward, rotary_backward_twin, rotary_backward_cost)
