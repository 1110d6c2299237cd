"""Random bits for stochastic rounding, as a hash of the step and an element's index.

The index is in the whole parameter, so the bits are the same on any number of ranks, on replicas,
and after a resume. Only the high bits of a result are good.
"""

import torch
import triton
import triton.language as tl

# Odd, as int32: 2^32 over the golden ratio, and the multipliers of MurmurHash3's finalizer.
_GOLDEN, _FIRST, _SECOND = map(tl.constexpr, (-0x61C88647, -0x7A143595, -0x3D4D51CB))


@triton.jit
def noise(index: tl.tensor, step: tl.tensor) -> tl.tuple:
    """Three int32 draws for each element. Products wrap around."""
    bits = index.to(tl.int32) + step.to(tl.int32) * _GOLDEN
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * _FIRST
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * _SECOND
    bits = bits ^ ((bits >> 16) & 0xFFFF)
    return bits, bits * _FIRST, bits * _GOLDEN


def noise_twin(index: torch.Tensor, step: torch.Tensor) -> tuple[torch.Tensor, ...]:
    bits = index.int() + step.int() * _GOLDEN.value
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * _FIRST.value
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * _SECOND.value
    bits = bits ^ ((bits >> 16) & 0xFFFF)
    return bits, bits * _FIRST.value, bits * _GOLDEN.value
