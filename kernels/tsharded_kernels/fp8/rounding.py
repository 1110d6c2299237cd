"""From an amax to a scale, and from a scaled value to a byte: device code and its twins."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from tsharded_kernels._triton import INTERPRETED

# Four floats into one register. Each `cvt` puts its last operand in the low byte.
_CAST = """{{
    .reg .b16 low, high;
    cvt.rn.satfinite.{0}x2.f32 low, $2, $1;
    cvt.rn.satfinite.{0}x2.f32 high, $4, $3;
    mov.b32 $0, {{low, high}};
}}"""
_TO_E4M3, _TO_E5M2 = (tl.constexpr(_CAST.format(name)) for name in ("e4m3", "e5m2"))

# The bits of two fp32 numbers. Those of infinity are also the mask of the exponent.
_ONE = tl.constexpr(0x3F800000)
_INFINITY = tl.constexpr(0x7F800000)


class Scaling(NamedTuple):
    """scale = the format's largest value / max(amax, `floor`).

    An amax that is not finite gives a scale of 0 or NaN, so a matmul's result is not finite
    either, and the optimizer skips the step.
    """

    dtype: torch.dtype
    power_of_two: bool  # Whether the scale is rounded down to one.
    floor: float

    @property
    def cap(self) -> float:
        """The largest scale."""
        return float(np.float32(torch.finfo(self.dtype).max / self.floor))

    @property
    def e5m2(self) -> bool:
        return self.dtype == torch.float8_e5m2

    def scale(self, amax: torch.Tensor) -> torch.Tensor:
        scale = (torch.finfo(self.dtype).max / amax.double().clamp(min=self.floor)).float()
        if self.power_of_two:
            exponent = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
            scale = torch.where(scale.isnan(), scale, exponent)
        return scale


@triton.jit
def magnitude(values: tl.tensor) -> tl.tensor:
    """The bits of |values|. As integers they keep their order, with NaN above infinity."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def divide(numerator: tl.constexpr, values: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(values.shape, numerator, tl.float32), values)


@triton.jit
def scale_of(
    amax: tl.tensor, cap: tl.tensor, E5M2: tl.constexpr, POWER_OF_TWO: tl.constexpr
) -> tl.tensor:
    """`Scaling.scale` of a `magnitude`. One fp32 division rounds as the twin's fp64 one does."""
    LARGEST: tl.constexpr = 57344.0 if E5M2 else 448.0
    limit = tl.full(amax.shape, cap, tl.float32)
    if POWER_OF_TWO:
        # A thread may need a scale for every few elements, so divisions would be most of its work.
        # Subtracting the bits of two floats leaves the exponent of their quotient, rounded down.
        quotient = magnitude(tl.full(amax.shape, LARGEST, tl.float32)) - amax
        bits = (tl.minimum(quotient, magnitude(limit) - _ONE) + _ONE) & _INFINITY
        bits = tl.where(amax < _INFINITY, bits, tl.where(amax == _INFINITY, 0, amax))
        scale = bits.to(tl.float32, bitcast=True)
    else:
        scale = divide(LARGEST, amax.to(tl.float32, bitcast=True))
        scale = tl.where(scale > limit, limit, scale)
    return scale


@triton.jit
def inverse_of(scale: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """1 / scale."""
    if POWER_OF_TWO:
        bits = tl.where(scale == 0, _INFINITY, -magnitude(scale) + 2 * _ONE)
        inverse = tl.where(scale != scale, scale, bits.to(tl.float32, bitcast=True))
    else:
        inverse = divide(1.0, scale)
    return inverse


@triton.jit
def encode(values: tl.tensor, E5M2: tl.constexpr) -> tl.tensor:
    """The fp8 bytes of fp32 values, rounded to nearest even. Too large a value saturates."""
    if INTERPRETED:
        result = (
            _encode_by_hand(values, 2, 15, 0x7B) if E5M2 else _encode_by_hand(values, 3, 7, 0x7E)
        )
    elif not tl.target_info.cuda_capability_geq(9, 0):
        # Before Triton 3.9, the cast on sm_89 goes by way of fp16, and so rounds twice.
        assembly: tl.constexpr = _TO_E5M2 if E5M2 else _TO_E4M3
        result = tl.inline_asm_elementwise(assembly, "=r,f,f,f,f", [values], tl.uint8, True, 4)
    elif E5M2:
        result = values.to(tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        result = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    return result


@triton.jit
def _encode_by_hand(values: tl.tensor, digits: int, bias: int, largest: int) -> tl.tensor:
    """Cast to fp8 with integers, because the interpreter's cast rounds unlike the hardware's."""
    bits = magnitude(values).to(tl.int64)
    dropped = 23 - digits
    rounded = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    normal = tl.minimum(rounded - ((127 - bias) << digits), largest)
    # Adding a number whose last digit is worth one subnormal step lets the adder round.
    anchor = tl.full(values.shape, (128 - bias + dropped) << 23, tl.int32)
    total = tl.abs(values) + anchor.to(tl.float32, bitcast=True)
    subnormal = total.to(tl.int32, bitcast=True) - anchor
    code = tl.where(bits < ((128 - bias) << 23), subnormal, normal)
    code = tl.where(values != values, 0x7F, code)
    return (code + tl.where(values.to(tl.int32, bitcast=True) < 0, 0x80, 0)).to(tl.uint8)


def encode_twin(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)
