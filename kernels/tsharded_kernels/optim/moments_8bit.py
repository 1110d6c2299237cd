"""A moment in one byte, with a one-byte scale for each group of 32 along a row.

A code is a float with three bits of exponent, subnormals included, and a value below 128. The
first moment has a sign and four bits of fraction. Of the second, the square root is kept, with
five. A scale is the exponent field of an fp32 power of two.

Rounding is stochastic, or a decay of 0.1% would always be rounded away. Scales are powers of two
so that a new scale moves no code's value: any other would round the whole group afresh in each
step, and that noise would add up over the thousand steps that the second moment remembers.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from tsharded_kernels._triton import MAX

GROUP = tl.constexpr(32)

_ONE = tl.constexpr(0x3F800000)  # The bits of 1.0.


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    """The fp32 values of `codes`, which has a group in each row. `scales` has one column."""
    codes = codes.to(tl.int32)
    lifted = _as_float(((codes & 127) << 19 if SIGNED else codes << 18) + _ONE)
    values = tl.minimum(lifted - 1, lifted * 0.5) * _as_float(scales.to(tl.int32) << 23)
    if SIGNED:
        values = _as_float(values.to(tl.int32, bitcast=True) | ((codes & 128) << 24))
    return values


@triton.jit
def encode(values: tl.tensor, noise: tl.tensor, SIGNED: tl.constexpr) -> tl.tuple:
    DROPPED: tl.constexpr = 19 if SIGNED else 18
    bits = values.to(tl.int32, bitcast=True)
    sizes = bits & 0x7FFFFFFF
    largest = tl.reduce(sizes, 1, MAX)[:, None] + ((1 << DROPPED) - 1)
    scales = tl.maximum((largest >> 23) - 6, 1)
    scaled = _as_float(sizes) * _as_float((254 - scales) << 23)
    lifted = tl.maximum(scaled + 1, scaled * 2).to(tl.int32, bitcast=True) - _ONE
    codes = (lifted + ((noise >> (32 - DROPPED)) & ((1 << DROPPED) - 1))) >> DROPPED
    codes = codes | ((bits >> 24) & 128) if SIGNED else tl.maximum(codes, tl.minimum(sizes, 1))
    return codes.to(tl.uint8), scales.to(tl.uint8)


def decode_twin(codes: torch.Tensor, scales: torch.Tensor, signed: bool) -> torch.Tensor:
    """The fp32 values of `codes`, which is [rows, width]. `scales` is [rows, groups]."""
    grouped = _in_groups(codes).int()
    lifted = (((grouped & 127) << 19 if signed else grouped << 18) + _ONE.value).view(torch.float32)
    values = torch.minimum(lifted - 1, lifted * 0.5)
    values *= (scales.int() << 23).view(torch.float32)[..., None]
    if signed:
        values = values.copysign(grouped << 24)
    return values.flatten(1)[:, : codes.shape[1]]


def encode_twin(
    values: torch.Tensor, noise: torch.Tensor, signed: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and scales of fp32 `values`. A `noise` of -2^31 rounds to nearest."""
    dropped = 19 if signed else 18
    sizes = _in_groups(values).abs()
    # There must be room for the largest to be rounded up.
    largest = sizes.amax(2).view(torch.int32) + ((1 << dropped) - 1)
    scales = ((largest >> 23) - 6).clamp(min=1)
    sizes *= ((254 - scales) << 23).view(torch.float32)[..., None]
    # This puts the subnormal codes in [1, 2), where fp32's steps are even too.
    lifted = torch.maximum(sizes + 1, sizes * 2).view(torch.int32) - _ONE.value
    lifted = lifted.flatten(1)[:, : values.shape[1]]
    codes = (lifted + ((noise >> (32 - dropped)) & ((1 << dropped) - 1))) >> dropped
    if signed:
        codes |= (values.view(torch.int32) >> 24) & 128
    else:  # A divisor that was rounded to zero would blow the next update up.
        codes = torch.maximum(codes, values.view(torch.int32).clamp(0, 1))
    return codes.to(torch.uint8), scales.to(torch.uint8)


def _in_groups(matrix: torch.Tensor) -> torch.Tensor:
    if lacking := -matrix.shape[1] % GROUP.value:
        matrix = F.pad(matrix, (0, lacking))
    return matrix.unflatten(1, (-1, GROUP.value))
