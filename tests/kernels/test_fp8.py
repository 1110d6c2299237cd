"""The fp8 kernels equal their twins bit for bit, and both equal torchao."""

import math
import random

import pytest
import torch

from tests.fp8.references import torchao_quantized
from tests.fp8.support import needs_fp8
from tests.kernels.samples import assert_same_bits, assert_same_fp8, device, matrix
from tests.pool import DEVICE
from tsharded.runtime.layout import pack
from tsharded_kernels.fp8.emit import Fp8Request, share_zero_fill
from tsharded_kernels.fp8.quantize import QUANTIZE
from tsharded_kernels.fp8.quantize_pack import QUANTIZE_PACK
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import ScaleGranularity
from tsharded_kernels.fp8.scales import SCALES
from tsharded_kernels.fp8.shard_amax import SHARD_AMAX
from tsharded_kernels.fp8.unflatten_transposed import UNFLATTEN_TRANSPOSED
from tsharded_kernels.fp8.weight_shard import WeightShard
from tsharded_kernels.registry import KERNEL_SETS

pytestmark = [needs_fp8, pytest.mark.cuda]

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
GRANULARITIES = [ScaleGranularity.TENSOR, ScaleGranularity.ROW, ScaleGranularity.BLOCK_1x128]
KINDS = ["usual", "zero", "tiny", "subnormal", "huge", "outliers", "infinite", "nan", "anything"]


def quantized(x, *request, kernels="triton"):
    operand = KERNEL_SETS[kernels][QUANTIZE](x, Fp8Request(*request))
    return operand.plain, operand.transposed


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("granularity", GRANULARITIES, ids=lambda granularity: granularity.name)
def test_quantize_equals_its_twin(granularity, kind):
    rng = random.Random(f"{granularity}{kind}")
    for layouts in [(True, True), rng.choice([(True, False), (False, True)])]:
        x = matrix(rng, (rng.choice([1, 16, 37, 129, 256]), rng.choice([16, 128, 272])), kind)
        usual = granularity is ScaleGranularity.TENSOR
        scaling = Scaling(rng.choice([E4M3, E5M2]) if usual else E4M3, not usual, 1e-12)
        folds = granularity is ScaleGranularity.ROW and layouts[0] and rng.random() < 0.5
        fold = matrix(rng, (1, x.shape[1]), "outliers", torch.float32).abs() / 4 if folds else None
        results = [
            quantized(x, granularity, scaling, *layouts, fold, kernels=name) for name in KERNEL_SETS
        ]
        for wanted, ours, twin in zip(layouts, *results, strict=True):
            assert (ours is not None) == (twin is not None) == wanted
            if wanted:
                assert_same_fp8(ours.data, twin.data)
                assert_same_bits(ours.scales, twin.scales)
                assert ours.scales.stride() == twin.scales.stride()
                # A value that is not finite must show, and nothing else may give a NaN.
                assert ours.dequantize().isnan().any() == (not x.isfinite().all())


@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize("granularity", GRANULARITIES, ids=lambda granularity: granularity.name)
def test_the_transposed_layout_is_rebuilt_from_an_earlier_amax(granularity, kernels):
    x = matrix(random.Random(0), (37, 144), "outliers")
    quantize = KERNEL_SETS[kernels][QUANTIZE]
    both = Fp8Request(granularity, Scaling(E4M3, False, 1e-12), True, True)
    wanted = [(None, 16), (both, 32), (both._replace(transposed=False, rebuild_follows=True), 144)]
    *_, first = share_zero_fill(wanted, len(x), x.device)
    rebuild = both._replace(plain=False, amax=quantize(x, first).amax)
    assert not rebuild.needs_amax_pass
    rebuilt = quantize(x, rebuild).transposed
    expected = quantize(x, both).transposed
    assert_same_fp8(rebuilt.data, expected.data)
    assert_same_bits(rebuilt.scales, expected.scales)


def test_scales_are_rounded_down_to_the_twins_power_of_two():
    """The kernel subtracts exponents, which borrows just above the mantissa of 448."""
    mantissas = torch.tensor([0, 1, 0x5FFFFF, 0x600000, 0x600001, 0x7FFFFF], dtype=torch.int32)
    exponents = torch.arange(256, dtype=torch.int32)[:, None] << 23
    amax = (exponents | mantissas).flatten().view(torch.float32).to(DEVICE)
    scaling = Scaling(E4M3, True, 1e-30)
    scales = amax.clone()
    KERNEL_SETS["triton"][SCALES](scales, torch.empty_like(scales), scaling)
    assert_same_bits(scales, scaling.scale(amax))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_bf16_value_rounds_as_torch_rounds_it(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).to(DEVICE)
    x = torch.where(every.abs() <= torch.finfo(dtype).max, every, 0).view(256, 256)
    result, _ = quantized(x, ScaleGranularity.TENSOR, Scaling(dtype, False, 1e-12), True, False)
    assert result.scales.item() == 1
    assert_same_fp8(result.data, x.float().to(dtype))


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=lambda granularity: granularity.name)
def test_padding_is_zero(granularity):
    x = torch.ones(3, 16, dtype=torch.bfloat16, device=DEVICE)
    plain, transposed = quantized(x, granularity, Scaling(E4M3, True, 1e-12), True, True)
    expected = torch.cat([x.float(), x.new_zeros(13, 16)])
    assert torch.equal(plain.dequantize(), expected)
    assert torch.equal(transposed.dequantize(), expected.t())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("granularity", "dtype"),
    [
        (ScaleGranularity.TENSOR, E4M3),
        (ScaleGranularity.TENSOR, E5M2),
        (ScaleGranularity.ROW, E4M3),
    ],
)
def test_quantize_equals_torchao(granularity, dtype, kind):
    x = matrix(random.Random(kind), (144, 160), kind)
    scaling = Scaling(dtype, granularity is ScaleGranularity.ROW, 1e-12)
    results = quantized(x, granularity, scaling, True, True)
    for ours, source in zip(results, (x, x.t()), strict=True):
        data, scales = torchao_quantized(source, dtype, rowwise=granularity is ScaleGranularity.ROW)
        assert_same_fp8(ours.data, data)
        assert_same_bits(ours.scales, scales)


def test_strips_without_rounded_scales_equal_torchaos():
    theirs = pytest.importorskip("torchao.prototype.blockwise_fp8_training.kernels")
    x = matrix(random.Random(0), (128, 256), "outliers")
    results = quantized(x, ScaleGranularity.BLOCK_1x128, Scaling(E4M3, False, 1e-12), True, True)
    for ours, source in zip(results, (x, x.t().contiguous()), strict=True):
        data, scales = theirs.torch_blockwise_scale_act_quant_lhs(source)
        assert_same_fp8(ours.data, data)
        assert_same_bits(ours.scales, scales)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_packed_as_their_twins_pack_them(kind):
    rng = random.Random(kind)
    specs = []
    for granularity in [
        ScaleGranularity.TENSOR,
        ScaleGranularity.ROW,
        ScaleGranularity.COLUMN,
        ScaleGranularity.BLOCK,
        ScaleGranularity.BLOCK,
    ]:
        shape = (rng.choice([0, 1, 43, 128, 150]), rng.choice([16, 128, 144]))
        dtype = rng.choice([torch.float32, torch.bfloat16] + [torch.float16] * (kind != "huge"))
        skip = rng.randrange(128) if granularity is ScaleGranularity.BLOCK and shape[0] else 0
        specs.append((matrix(rng, shape, kind, dtype), granularity, skip))
    shapes = [
        granularity.grid(skip + len(shard), shard.shape[1]) for shard, granularity, skip in specs
    ]
    sizes = [math.prod(shape) for shape in shapes]
    layout = pack(tuple((tuple(shard.shape), 1) for shard, _, _ in specs), 1)
    scaling = Scaling(E4M3, rng.random() < 0.5, 1e-12)

    def run(kernels):
        scales, inverses = torch.zeros(2, sum(sizes), device=DEVICE)
        grids = map(torch.Tensor.view, scales.split(sizes), shapes)
        pieces = [WeightShard(*spec, grid) for spec, grid in zip(specs, grids, strict=True)]
        kernels[SHARD_AMAX](pieces, device())
        amax = scales.clone()
        assert (amax.view(torch.int32) >= 0).all()  # Ranks compare these as integers.
        kernels[SCALES](scales, inverses, scaling)
        slot = torch.full((layout.size,), 0x55, dtype=torch.uint8, device=DEVICE)
        kernels[QUANTIZE_PACK](pieces, layout.spans, [slot] * len(pieces))
        return amax, scales, inverses, slot.view(E4M3).float()

    ours, twins = map(run, KERNEL_SETS.values())
    for actual, expected in zip(ours, twins, strict=True):
        assert_same_bits(actual, expected)
    if all(shard.isfinite().all() for shard, _, _ in specs):
        assert all(result.isfinite().all() for result in ours)


@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize("world", [1, 3, 20])
def test_unflatten_transposed(kernels, world):
    shapes = [(16, 16), (144, 272), (256, 128)]
    matrices = [torch.randint(256, shape, dtype=torch.uint8, device=DEVICE) for shape in shapes]
    layout = pack(tuple((shape, 1) for shape in shapes), world)
    buffer = torch.zeros(world, layout.size, dtype=torch.uint8, device=DEVICE)
    for source, span in zip(matrices, layout.spans, strict=True):
        for slot, rows in zip(buffer, source.chunk(world), strict=False):
            slot[span.offset :][: rows.numel()] = rows.flatten()
    targets = [source.new_zeros(source.shape[::-1]) for source in matrices]
    wider = matrices[1].new_zeros(272, 32 + 144 + 16)
    targets[1] = wider[:, 32:-16]
    KERNEL_SETS[kernels][UNFLATTEN_TRANSPOSED]([buffer] * 3, layout.spans, targets)
    assert all(torch.equal(t, source.t()) for t, source in zip(targets, matrices, strict=True))
    assert not wider[:, :32].any()
    assert not wider[:, -16:].any()


@pytest.mark.parametrize("world", [1, 2, 4])
@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_unflatten_transposed_turns_each_matrix_of_a_batch(kernels, world):
    batch = torch.randint(256, (3, 144, 160), dtype=torch.uint8, device=DEVICE)
    layout = pack(((batch.shape, 1),), world)
    buffer = batch.new_zeros(world, layout.size)
    for slot, matrices in zip(buffer, batch.chunk(world), strict=False):
        slot[: matrices.numel()] = matrices.flatten()
    target = batch.new_zeros(3, 160, 144)
    KERNEL_SETS[kernels][UNFLATTEN_TRANSPOSED]([buffer], layout.spans, [target])
    assert torch.equal(target, batch.mT)
