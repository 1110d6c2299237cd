"""Seeded random shapes and awkward values, and the comparison of bits."""

import math

import torch

from tests.pool import DEVICE

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]

_SPECIAL = [
    *(0.0, -0.0, math.nan, math.inf, -math.inf),
    *(1e-45, -1e-40, 9.2e-41, 6e-8, 2.9e-8, -3e-6),  # Subnormal in fp32, bf16 or fp16.
    *(65504.0, 65519.9, 65520.0, 3.39e38, 3.4e38),  # About where fp16 and bf16 overflow.
    *(1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11),  # Halfway between two results.
]


def device():
    return torch.empty(0, device=DEVICE).device


def shapes(rng):
    small = [(), (0,), (0, 5), (3, 0), (1,), (2, 1), (rng.randint(1, 40), rng.randint(1, 40), 3)]
    # Long enough for whole blocks of the GPU's tiling, both aligned and not.
    large = [(rng.randint(1, 9), 4096 + rng.choice([0, 1, 8])), (rng.randint(9000, 20000),)]
    return rng.sample([*rng.sample(small, 4), *large], 6)


def values(rng, shape, dtype):
    """Values of every magnitude, sometimes at an address that is not a multiple of 16."""
    count, skip = math.prod(shape), rng.choice([0, 0, 1])
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    bits = torch.randint(-(2**31), 2**31, (count + skip,), generator=generator, dtype=torch.int32)
    if not dtype.is_floating_point:
        return bits.to(DEVICE, dtype)[skip:].view(shape)
    special = torch.tensor(_SPECIAL)[bits % len(_SPECIAL)]
    usual = torch.randn(count + skip, generator=generator)
    kind = torch.randint(3, bits.shape, generator=generator)
    mixed = torch.where(kind == 0, special, torch.where(kind == 1, usual, bits.view(torch.float32)))
    return mixed.to(DEVICE, dtype)[skip:].view(shape)


def matrix(rng, shape, kind, dtype=torch.bfloat16):
    if kind == "anything":
        return values(rng, shape, dtype).clone()
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    result = torch.randn(shape, generator=generator).clamp(-3.3, 3.3)
    result *= {"zero": 0, "tiny": 1e-20, "subnormal": 1e-39, "huge": 1e38}.get(kind, 1)
    if kind == "outliers":  # Spans the subnormals of both formats.
        result *= 2.0 ** torch.randint(-40, 1, shape, generator=generator)
    if kind in ("infinite", "nan") and result.numel():
        result[-1, -1] = -math.inf if kind == "infinite" else -math.nan
    return result.to(DEVICE, dtype)


def assert_same_fp8(actual, expected):
    assert actual.dtype == expected.dtype
    assert_same_bits(actual.float(), expected.float())


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.is_floating_point():
        assert torch.equal(actual.isnan(), expected.isnan())
        actual, expected = actual[~actual.isnan()], expected[~expected.isnan()]
    assert torch.equal(_bytes(actual), _bytes(expected))


def _bytes(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
