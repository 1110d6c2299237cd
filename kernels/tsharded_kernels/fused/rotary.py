"""Normalize, clip and rotate the queries and keys in a stacked product of q, k and v."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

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
    pair_columns,
    rotated_size,
    store_pairs,
    token_offsets,
    turn,
    turn_twin,
)
from tsharded_kernels.launch import Kernel, check_dense
from tsharded_kernels.registry import register

_HEADS_PER_STEP = 4


class Rotated(NamedTuple):
    # q and k, as [batch, length, columns]. A norm's backward needs its input, so with norms they
    # get this memory of their own. With None they are in the product.
    normalized: torch.Tensor | None
    # With a clip, a byte for each pair of q, k and v, as [batch, length, heads, pairs]. Bits 0 and
    # 1 say that its first and its second member lie strictly inside the clip. Of the values that
    # round to a bound such as 8, two in three were beyond it, so the bound passes no gradient.
    unclipped: torch.Tensor | None


@triton.jit
def _clamp(values: tl.tensor, clip: tl.tensor) -> tl.tensor:
    """As torch's clamp, this keeps a NaN."""
    return tl.where(values > clip, clip, tl.where(values < -clip, -clip, values))


@triton.jit
def _rotate_heads(
    places: tl.tuple,
    unclipped: tl.tensor,
    weight: tl.tensor,
    angles: tl.tuple,
    settings: tl.tuple,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Do the `COUNT` heads of q, k or v, which start at head `FIRST` of the product."""
    source, target, rows, live_rows = places
    eps, offset, clip = settings
    source += FIRST * TILE.size
    target += FIRST * TILE.size
    step = tl.arange(0, TILE.heads)[None, :, None]
    if weight is not None:
        if TILE.joint_norm:
            squares = tl.full((TILE.rows, TILE.heads, TILE.pairs), 0, tl.float32)
            for start in range(0, COUNT, TILE.heads):
                heads = start + step
                live = live_rows & (heads < COUNT)
                first, second = load_pairs(source + heads * TILE.size, live, TILE.span, TILE)
                squares += first * first + second * second
            rstd = tl.rsqrt(norm_mean(squares, COUNT, TILE) + eps)
        else:
            only_head = tl.full((1, 1, 1), 0, tl.int32)
            first_weight, second_weight = load_weights(weight, offset, only_head, COUNT, TILE)

    for start in range(0, COUNT, TILE.heads):
        heads = start + step
        live = live_rows & (heads < COUNT)
        first, second = load_pairs(source + heads * TILE.size, live, TILE.span, TILE)
        if weight is not None:
            if TILE.joint_norm:
                first_weight, second_weight = load_weights(weight, offset, heads, COUNT, TILE)
            else:
                rstd = tl.rsqrt(norm_mean(first * first + second * second, COUNT, TILE) + eps)
            first = first * rstd * first_weight
            second = second * rstd * second_weight
        if unclipped is not None:
            flags = tl.where(tl.abs(first) < clip, 1, 0) + tl.where(tl.abs(second) < clip, 2, 0)
            pointers, exists = clip_flags(unclipped, rows, FIRST + heads, live, TILE)
            tl.store(pointers, flags.to(tl.uint8), exists)
            first = _clamp(first, clip)
            second = _clamp(second, clip)
        if TILE.queries + TILE.keys > FIRST:
            first, second = turn(first, second, angles, False, TILE)
        store_pairs(target + heads * TILE.size, first, second, live, TILE)


@triton.jit(do_not_specialize=["tokens", "length"])
def _rotary(
    product: tl.tensor,
    normalized: tl.tensor,
    unclipped: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_sequence_stride: tl.tensor,
    angle_token_stride: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    clip: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """x = clamp(x / rms(x) * (offset + weight)); x = x * cos + rotate_half(x) * sin, for q and k.

    v is only clamped. 4 bytes move for each element that changes, and 2 more under a norm over all
    heads. A program does all heads of its tokens, so it reads their cos and sin once.
    """
    rows = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)[:, None, None]
    live = rows < tokens
    offsets = token_offsets(rows, length, angle_sequence_stride, angle_token_stride)
    angles = load_angles(cos, sin, offsets, live, TILE)
    rows = rows.to(tl.int64)
    source = product + rows * ((TILE.queries + 2 * TILE.keys) * TILE.size)
    target = source
    if normalized is not None:
        target = normalized + rows * ((TILE.queries + TILE.keys) * TILE.size)

    places = (source, target, rows, live)
    settings = (eps, offset, clip)
    _rotate_heads(places, unclipped, q_weight, angles, settings, 0, TILE.queries, TILE)
    _rotate_heads(places, unclipped, k_weight, angles, settings, TILE.queries, TILE.keys, TILE)
    if unclipped is not None:
        in_place = (source, source, rows, live)
        V_START: tl.constexpr = TILE.queries + TILE.keys
        _rotate_heads(in_place, unclipped, None, angles, settings, V_START, TILE.keys, TILE)


KERNEL = Kernel(_rotary)


def rotary(
    product: torch.Tensor, heads: Heads, angles: Angles | None, norms: HeadNorms | None
) -> Rotated:
    """Normalize, clip and rotate a 16-bit `product` of [batch, length, heads.width].

    It is changed in place, except where `Rotated` says otherwise.
    """
    check_dense(product, product.device)
    batch, length, _ = product.shape
    tokens = batch * length
    result = _empty_result(product, heads, norms)
    span = _span(heads, angles, norms)
    if tokens == 0 or span == 0:
        return result
    tile = HeadTile.of(heads, angles, norms, span, KERNEL.tiling.block, _HEADS_PER_STEP)
    KERNEL.run(
        product.device,
        (triton.cdiv(tokens, tile.rows),),
        as_argument(product),
        as_argument(result.normalized),
        result.unclipped,
        *angle_arguments(angles),
        *norm_arguments(norms),
        float(heads.clip or 0),
        tokens,
        length,
        tile,
    )
    torch.autograd.graph.increment_version(product)
    return result


def _span(heads: Heads, angles: Angles | None, norms: HeadNorms | None) -> int:
    """Return how many columns of a head of q or k change."""
    return rotated_size(angles) if norms is None and heads.clip is None else heads.size


def _empty_result(product: torch.Tensor, heads: Heads, norms: HeadNorms | None) -> Rotated:
    batch, length, _ = product.shape
    normalized = unclipped = None
    if norms is not None:
        normalized = product.new_empty(batch, length, (heads.queries + heads.keys) * heads.size)
    if heads.clip is not None:
        shape = (batch, length, sum(heads.counts), heads.size // 2)
        unclipped = product.new_empty(shape, dtype=torch.uint8)
    return Rotated(normalized, unclipped)


def rotary_twin(
    product: torch.Tensor, heads: Heads, angles: Angles | None, norms: HeadNorms | None
) -> Rotated:
    result = _empty_result(product, heads, norms)
    if _span(heads, angles, norms) == 0:
        return result
    by_head = product.unflatten(2, (-1, heads.size))
    v_start = heads.queries + heads.keys
    target = by_head[:, :, :v_start]
    v = by_head[:, :, v_start:]
    values = target.float()
    if norms is not None:
        assert result.normalized is not None
        target = result.normalized.view(target.shape)
        q, k = values.split([heads.queries, heads.keys], 2)
        parts = [_norm_twin(q, norms.q_weight, norms), _norm_twin(k, norms.k_weight, norms)]
        values = torch.cat(parts, 2)
    if heads.clip is not None:
        assert result.unclipped is not None
        inside = torch.cat([values, v.float()], 2).abs() < heads.clip
        first, second = pair_columns(heads, angles, product.device)
        result.unclipped.copy_(inside[..., first] + 2 * inside[..., second])
        values = values.clamp(-heads.clip, heads.clip)
        v.clamp_(-heads.clip, heads.clip)
    target.copy_(turn_twin(values, angles, heads.interleaved))
    return result


def _norm_twin(values: torch.Tensor, weight: torch.Tensor, norms: HeadNorms) -> torch.Tensor:
    x = by_norm(values, weight)
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + norms.eps)
    return (x * rstd * (weight.float() + norms.weight_offset)).view(values.shape)


def rotary_cost(
    meter: Meter,
    product: torch.Tensor,
    heads: Heads,
    angles: Angles | None,
    norms: HeadNorms | None,
) -> Rotated:
    batch, length, _ = product.shape
    tokens = batch * length
    result = _empty_result(product, heads, norms)
    span = _span(heads, angles, norms)
    if tokens == 0 or span == 0:
        return result
    tile = HeadTile.of(heads, angles, norms, span, KERNEL.tiling.block, _HEADS_PER_STEP)
    passes = 3 if tile.joint_norm else 2
    columns = passes * (heads.queries + heads.keys) * span
    if heads.clip is not None:
        columns += 2 * heads.keys * span
    moved = tokens * columns * product.itemsize + angle_bytes(angles, tokens)
    if norms is not None:
        moved += triton.cdiv(tokens, tile.rows) * total_bytes([norms.q_weight, norms.k_weight])
    meter.move(moved + total_bytes([result.unclipped]))
    return result


ROTARY = register(rotary, rotary_twin, rotary_cost)
