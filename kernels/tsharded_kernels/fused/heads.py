"""The heads of a stacked q, k and v, and the code that the rotary kernels and their twins share.

Note [Pairs]
A kernel sees a head as `size / 2` pairs of columns, and holds the pairs' first and second members
in two tiles of [tokens, heads, pairs]. So the two columns that a rotation mixes are in one thread.
Interleaved, pair i is columns 2i and 2i + 1. Otherwise it is columns i and i + rotated / 2, and the
columns that are not rotated are split in half in the same way, to make the last pairs.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tsharded_kernels._triton import ADD
from tsharded_kernels.access import load_floats, store_floats
from tsharded_kernels.fp8.emit import as_bits


@dataclass(frozen=True)
class Heads:
    """The columns of a stacked product: `queries` heads of q, then `keys` heads each of k and v."""

    queries: int
    keys: int
    size: int
    interleaved: bool = False  # Whether the rotation mixes neighbours, and not a head's halves.
    clip: float | None = None  # q, k and v are clamped to this, after the norms.

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.queries, self.keys, self.keys

    @property
    def width(self) -> int:
        return sum(self.counts) * self.size


class Angles(NamedTuple):
    """Each is [batch or 1, length, rotated]. They have the same strides, and the last one is 1."""

    cos: torch.Tensor
    sin: torch.Tensor


class HeadNorms(NamedTuple):
    """RMS norms of q and k: of each head, or of all heads as one if the weights are that long."""

    q_weight: torch.Tensor
    k_weight: torch.Tensor
    eps: float
    weight_offset: float


@dataclass(frozen=True)
class HeadTile:
    """What a rotary kernel is compiled for."""

    queries: int
    keys: int
    size: int
    span: int  # The columns of a head that are read.
    rotated: int
    interleaved: bool
    joint_norm: bool  # Whether a norm is over all heads.
    rows: int  # The tile's shape, in powers of two.
    heads: int
    pairs: int

    @property
    def run(self) -> int:
        """The pairs whose members lie side by side, up to one 16-byte access. See Note [Pairs]."""
        return math.gcd(self.rotated // 2, self.span // 2, 8)

    @staticmethod
    def of(
        heads: Heads,
        angles: Angles | None,
        norms: HeadNorms | None,
        span: int,
        block: int,
        step: int,
    ) -> "HeadTile":
        """Return the tile that has `block` elements in `step` heads."""
        pairs = 1 << (span // 2 - 1).bit_length()
        return HeadTile(
            queries=heads.queries,
            keys=heads.keys,
            size=heads.size,
            span=span,
            rotated=rotated_size(angles),
            interleaved=heads.interleaved,
            joint_norm=norms is not None and norms.q_weight.numel() != heads.size,
            rows=max(block // (step * 2 * pairs), 1),
            heads=step,
            pairs=pairs,
        )


def rotated_size(angles: Angles | None) -> int:
    return 0 if angles is None else angles.cos.shape[-1]


def as_argument(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """`as_bits` of a tensor that may be None."""
    return None if tensor is None else as_bits(tensor)


def outer_strides(tensor: torch.Tensor) -> list[int]:
    """Return all strides but the last, with 0 for a dimension of one.

    Such a dimension may have any stride, and an odd one would cost the kernel its wide accesses.
    """
    if tensor.stride(-1) != 1:
        raise ValueError(f"a rotary kernel needs a last stride of 1, not {tensor.stride()}")
    pairs = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return [stride if size > 1 else 0 for size, stride in pairs]


def angle_arguments(angles: Angles | None) -> tuple[torch.Tensor | int | None, ...]:
    """Return a kernel's cos, sin, and their strides between sequences and between tokens."""
    if angles is None:
        return None, None, 0, 0
    return as_argument(angles.cos), as_argument(angles.sin), *outer_strides(angles.cos)


def norm_arguments(norms: HeadNorms | None) -> tuple[torch.Tensor | float | None, ...]:
    if norms is None:
        return None, None, 0.0, 0.0
    weights = as_argument(norms.q_weight), as_argument(norms.k_weight)
    return *weights, float(norms.eps), float(norms.weight_offset)


def angle_bytes(angles: Angles | None, tokens: int) -> int:
    """Return the bytes in one read of cos and sin for each token."""
    if angles is None:
        return 0
    return tokens * rotated_size(angles) * (angles.cos.itemsize + angles.sin.itemsize)


# Device code


@triton.jit
def token_offsets(
    rows: tl.tensor, length: tl.tensor, sequence_stride: tl.tensor, token_stride: tl.tensor
) -> tl.tensor:
    """Where each row starts. In this form, a loop keeps no register for a row's position."""
    gap = sequence_stride - length.to(tl.int64) * token_stride
    return rows.to(tl.int64) * token_stride + (rows // length).to(tl.int64) * gap


@triton.jit
def _halves(SPAN: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The two columns of each pair that is not interleaved, and which pairs exist."""
    pairs = tl.arange(0, TILE.pairs)[None, None, :]
    if TILE.rotated == 0 or TILE.rotated == SPAN:
        first = pairs
        second = pairs + SPAN // 2
    else:
        turns = pairs < TILE.rotated // 2
        first = pairs + tl.where(turns, 0, TILE.rotated // 2)
        second = pairs + tl.where(turns, TILE.rotated // 2, SPAN // 2)
        # The compiler cannot see that these come in aligned runs, and would access single elements.
        RUN: tl.constexpr = TILE.run
        first = tl.max_contiguous(tl.multiple_of(first, (1, 1, RUN)), (1, 1, RUN))
        second = tl.max_contiguous(tl.multiple_of(second, (1, 1, RUN)), (1, 1, RUN))
    return first, second, pairs < SPAN // 2


@triton.jit
def load_pairs(
    starts: tl.tensor, live: tl.tensor, SPAN: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The pairs of the `SPAN` columns from each of `starts` on, in fp32 and padded with zeros."""
    if TILE.interleaved:
        columns = tl.arange(0, 2 * TILE.pairs)[None, None, :]
        values = load_floats(starts + columns, live & (columns < SPAN))
        values = tl.reshape(values, (values.shape[0], values.shape[1], TILE.pairs, 2))
        first, second = tl.split(values)
    else:
        first_columns, second_columns, exists = _halves(SPAN, TILE)
        first = load_floats(starts + first_columns, live & exists)
        second = load_floats(starts + second_columns, live & exists)
    return first, second


@triton.jit
def store_pairs(
    starts: tl.tensor, first: tl.tensor, second: tl.tensor, live: tl.tensor, TILE: tl.constexpr
) -> None:
    if TILE.interleaved:
        columns = tl.arange(0, 2 * TILE.pairs)[None, None, :]
        values = tl.join(first, second)
        values = tl.reshape(values, (first.shape[0], first.shape[1], 2 * TILE.pairs))
        store_floats(starts + columns, values, live & (columns < TILE.span))
    else:
        first_columns, second_columns, exists = _halves(TILE.span, TILE)
        store_floats(starts + first_columns, first, live & exists)
        store_floats(starts + second_columns, second, live & exists)


@triton.jit
def load_angles(
    cos: tl.tensor, sin: tl.tensor, offsets: tl.tensor, live: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """cos and sin for the first members of the pairs, and then for the second ones."""
    if cos is None:
        first_cos = tl.full((1, 1, 1), 0, tl.float32)
        first_sin = first_cos
        second_cos = first_cos
        second_sin = first_cos
    else:
        first_cos, second_cos = load_pairs(cos + offsets, live, TILE.rotated, TILE)
        first_sin, second_sin = load_pairs(sin + offsets, live, TILE.rotated, TILE)
    return first_cos, first_sin, second_cos, second_sin


@triton.jit
def turn(
    first: tl.tensor, second: tl.tensor, angles: tl.tuple, BACK: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Rotate the pairs, or with `BACK` multiply them by the rotation's transpose."""
    first_cos, first_sin, second_cos, second_sin = angles
    if TILE.rotated > 0:
        if BACK:
            new_first = first * first_cos + second * second_sin
            new_second = second * second_cos - first * first_sin
        else:
            new_first = first * first_cos - second * first_sin
            new_second = second * second_cos + first * second_sin
        if TILE.rotated < TILE.span:
            turns = tl.arange(0, TILE.pairs)[None, None, :] < TILE.rotated // 2
            new_first = tl.where(turns, new_first, first)
            new_second = tl.where(turns, new_second, second)
        first = new_first
        second = new_second
    return first, second


@triton.jit
def clip_flags(
    unclipped: tl.tensor, rows: tl.tensor, heads: tl.tensor, live: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The pointers and the mask of these heads' bytes in `Rotated.unclipped`."""
    pairs = tl.arange(0, TILE.pairs)[None, None, :]
    starts = (rows * (TILE.queries + 2 * TILE.keys) + heads) * (TILE.size // 2)
    return unclipped + starts + pairs, live & (pairs < TILE.size // 2)


@triton.jit
def load_weights(
    weight: tl.tensor,
    offset: tl.tensor,
    heads: tl.tensor,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """What a norm multiplies the pairs of these `heads` by."""
    first, second = load_pairs(weight + heads * TILE.size, heads < COUNT, TILE.size, TILE)
    return first + offset, second + offset


@triton.jit
def norm_mean(values: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The mean over each norm's columns, of `values` that are sums over a pair."""
    total = tl.reduce(values, 2, ADD)
    if TILE.joint_norm:
        mean = tl.reduce(total, 1, ADD)[:, None, None] * (1 / (COUNT * TILE.size))
    else:
        mean = total[:, :, None] * (1 / TILE.size)
    return mean


# PyTorch code. Its tensors are [batch, length, heads, size].


def turn_twin(
    values: torch.Tensor, angles: Angles | None, interleaved: bool, back: bool = False
) -> torch.Tensor:
    """Rotate fp32 `values`, or with `back` multiply them by the rotation's transpose."""
    if angles is None:
        return values
    cos = angles.cos[:, :, None]
    sin = angles.sin[:, :, None]
    rotated = rotated_size(angles)
    part = values[..., :rotated]
    if back:
        turned = part * cos - _quarter_turn(part * sin, interleaved)
    else:
        turned = part * cos + _quarter_turn(part, interleaved) * sin
    if rotated == values.shape[-1]:
        return turned
    return torch.cat([turned, values[..., rotated:]], -1)


def _quarter_turn(values: torch.Tensor, interleaved: bool) -> torch.Tensor:
    if interleaved:
        return torch.stack([-values[..., 1::2], values[..., 0::2]], -1).flatten(-2)
    first, second = values.chunk(2, -1)
    return torch.cat([-second, first], -1)


def pair_columns(heads: Heads, angles: Angles | None, device: torch.device) -> torch.Tensor:
    """Return the first and the second column of each pair, as [2, pairs]. See Note [Pairs]."""
    columns = torch.arange(heads.size, device=device)
    if heads.interleaved:
        return columns.view(-1, 2).t()
    rotated = rotated_size(angles)
    parts = columns.split([rotated, heads.size - rotated])
    return torch.cat([part.view(2, len(part) // 2) for part in parts], 1)


def by_norm(values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Reshape q or k so that its last dimension is what the norm with this `weight` is over."""
    return values.flatten(2).unflatten(2, (-1, weight.numel()))
