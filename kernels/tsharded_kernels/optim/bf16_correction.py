"""A weight of 24 bits: the nearest bf16, and a signed byte that counts 256ths of its last bit.

The byte is relative to the bf16 value. So if that is edited, the old byte still moves it by no
more than half of its last bit, and does not move a zero.
"""

import torch
import triton
import triton.language as tl

_NAN = tl.constexpr(0x7FC00000)
_PER_DRAW = tl.constexpr(2.0**-24)


@triton.jit
def join(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """The fp32 weight, from the bits of the bf16 one and of its correction."""
    high = high.to(tl.int32)
    low = tl.where((high & 0x7FFF) == 0, 0, low.to(tl.int8, bitcast=True).to(tl.int32))
    return ((high << 16) + (low << 8)).to(tl.float32, bitcast=True)


@triton.jit
def add_and_split(weight: tl.tensor, change: tl.tensor, noise: tl.tensor) -> tl.tuple:
    total = weight + change
    bits = tl.where(total != total, _NAN, total.to(tl.int32, bitcast=True) & -256)
    inner = bits.to(tl.float32, bitcast=True)
    gap = tl.abs((bits + 256).to(tl.float32, bitcast=True) - inner)
    rest = (weight - inner) + change
    rest = tl.where(bits < 0, -rest, rest)
    draw = ((noise >> 8) & 0xFFFFFF).to(tl.float32) * _PER_DRAW
    bits = (bits >> 8) + (rest > draw * gap).to(tl.int32) - (rest < (draw - 1) * gap).to(tl.int32)
    return ((bits + 128) >> 8).to(tl.uint16), bits.to(tl.uint8)


def join_twin(high: torch.Tensor, low: torch.Tensor) -> torch.Tensor:
    bits = high.float().view(torch.int32)
    return (bits + (low.int() << 8) * (bits & 0x7FFF0000).clamp(max=1)).view(torch.float32)


def add_and_split_twin(
    weight: torch.Tensor, change: torch.Tensor, noise: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """`weight + change`, rounded stochastically to 24 bits, as its bf16 and int8 parts."""
    total = weight + change
    bits = (total.view(torch.int32) & -256).masked_fill_(total.isnan(), _NAN.value)
    inner = bits.view(torch.float32)  # The neighbour on the side of zero.
    gap = ((bits + 256).view(torch.float32) - inner).abs()
    # Not `total - inner`: a change too small for fp32 to add must count as well.
    rest = (weight - inner) + change
    rest = (rest.view(torch.int32) ^ (bits & -(2**31))).view(torch.float32)  # Outwards.
    draw = ((noise >> 8) & 0xFFFFFF).float() * _PER_DRAW.value
    bits = (bits >> 8) + (rest > draw * gap).int() - (rest < (draw - 1) * gap).int()
    return ((bits + 128) >> 8).short().view(torch.bfloat16), bits.to(torch.int8)
