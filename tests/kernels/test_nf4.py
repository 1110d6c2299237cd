"""The NF4 kernel against its twin, and the twin's records against bitsandbytes."""

import math
import random

import pytest
import torch

from tests.kernels.samples import FLOATS, assert_same_bits, device, values
from tests.pairs import slow
from tsharded.runtime.layout import pack
from tsharded_kernels.nf4.expand import EXPAND_NF4
from tsharded_kernels.nf4.records import CODE_BYTES, dequantize, quantize

# Around the sizes of a byte, a block and a record, and of whole blocks of the GPU's tiling.
SIZES = [1, 63, 64, 257, 512, 4096, 3 * 4096 + 1, 20001]


def all_gathered(records, world):
    """The spans of `records`, and the buffer that `world` ranks would fill with them."""
    layout = pack(tuple((each.shape, 1) for each in records), world)
    buffer = torch.full((world, layout.size), 0xFF, dtype=torch.uint8, device=device())
    for each, span in zip(records, layout.spans, strict=True):
        for rank in range(world):
            start, length = span.part(rank)
            buffer[rank, span.offset : span.offset + length] = each.view(-1)[start : start + length]
    return layout.spans, buffer


@pytest.mark.cuda
@pytest.mark.usefixtures("tiling")
@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("margin", [8, 1], ids=["aligned", "misaligned"])
def test_expanding_gives_each_weight_and_writes_nothing_else(dtype, ranks, margin):
    rng = random.Random(ranks)
    weights = [torch.randn(size) * 10.0 ** rng.randint(-6, 4) for size in SIZES]
    weights.append(values(rng, (300,), torch.float32))  # With NaNs, infinities and subnormals.
    records = [quantize(weight, device()) for weight in weights]
    spans, buffer = all_gathered(records, ranks)
    expected = [buffer.new_full((len(each) + 2 * margin,), 7, dtype=dtype) for each in weights]
    blanks = [each.clone() for each in expected]
    for each, padded in zip(records, expected, strict=True):
        dequantize(each, padded[margin:-margin])

    for expand in (EXPAND_NF4.launcher, EXPAND_NF4.twin):
        results = [each.clone() for each in blanks]
        expand([buffer] * len(spans), spans, [each[margin:-margin] for each in results])
        for result, padded in zip(results, expected, strict=True):
            assert_same_bits(result, padded)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("size", [64, 150_016, *slow(1001)])  # The second takes several chunks.
def test_codes_scales_and_values_are_those_of_bitsandbytes(size, dtype):
    from bitsandbytes import functional

    weight = torch.randn(size, generator=torch.Generator().manual_seed(size)).to(dtype)
    codes, state = functional.quantize_4bit(weight.view(1, -1), blocksize=64, quant_type="nf4")
    records = quantize(weight, weight.device)
    assert torch.equal(records[:, :CODE_BYTES].flatten()[: size // 2], codes.view(-1)[: size // 2])
    scales = records[:, CODE_BYTES:].contiguous().view(torch.float32).flatten()
    assert torch.equal(scales[: math.ceil(size / 64)], state.absmax)
    dequantize(records, result := torch.empty_like(weight))
    assert torch.equal(result, functional.dequantize_4bit(codes, state).view(-1))


@pytest.mark.cuda
def test_zeros_stay_zeros_and_a_nan_spoils_only_its_block():
    weight = torch.cat([torch.zeros(64), torch.full((64,), math.nan), torch.ones(64)])
    dequantize(quantize(weight, device()), result := torch.empty_like(weight, device=device()))
    assert_same_bits(result.cpu(), weight)


@pytest.mark.cpu
def test_a_span_that_is_not_the_weights_is_refused():
    spans, buffer = all_gathered([quantize(torch.ones(512), device())], 1)
    with pytest.raises(ValueError, match="does not describe the records of 513 elements"):
        EXPAND_NF4.launcher([buffer], spans, [torch.empty(513, device=device())])
