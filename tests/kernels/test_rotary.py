"""The rotary kernels equal their twins. tests/fused/test_attention.py holds both to a reference."""

from typing import NamedTuple

import pytest
import torch

from perf.traffic import counting
from tests.fp8.support import error, needs_fp8
from tests.pool import DEVICE
from tsharded_kernels.fp8.emit import Fp8Request
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import ScaleGranularity
from tsharded_kernels.fused.heads import Angles, HeadNorms, Heads
from tsharded_kernels.fused.rotary import ROTARY
from tsharded_kernels.fused.rotary_backward import ROTARY_BACKWARD, NormInputs
from tsharded_kernels.fused.rotary_backward_fp8 import ROTARY_BACKWARD_FP8

pytestmark = pytest.mark.cuda


class Case(NamedTuple):
    heads: Heads
    rotated: int
    norm: str | None = None
    dtype: torch.dtype = torch.bfloat16
    other_dtype: torch.dtype = torch.bfloat16  # Of the angles and the norms' weights.
    batch: int = 2
    length: int = 7
    angle_batch: int = 1


CASES = {
    "grouped": Case(Heads(6, 2, 128), 128, angle_batch=2),
    "partial": Case(Heads(3, 3, 80), 32, dtype=torch.float16, other_dtype=torch.float32),
    "interleaved": Case(Heads(2, 1, 96, interleaved=True), 48, batch=1, length=1),
    "norm of a head": Case(Heads(5, 1, 256), 256, "head", length=3),
    "norm of all heads": Case(Heads(6, 2, 64), 64, "all", other_dtype=torch.float32, length=9),
    "clip alone": Case(Heads(1, 1, 64, clip=1.0), 0),
    "odd sizes": Case(Heads(3, 2, 22, clip=1.0), 6, "head"),
    "interleaved norm": Case(Heads(3, 2, 48, True, 1.0), 16, "all", torch.float16, torch.float16),
    "norm alone": Case(Heads(2, 2, 32), 0, "head"),
    "no tokens": Case(Heads(2, 1, 32), 32, "head", length=0),
}


def random(*shape, dtype):
    return torch.randn(shape).to(DEVICE, dtype)


def angles_of(case):
    """Their halves differ, and they lie in a wider tensor."""
    if case.rotated == 0:
        return None
    both = random(case.angle_batch, case.length, 2 * case.rotated, dtype=case.other_dtype)
    return Angles(*both.chunk(2, -1))


def norms_of(case):
    if case.norm is None:
        return None
    counts = case.heads.counts[:2] if case.norm == "all" else (1, 1)
    weights = [random(count * case.heads.size, dtype=case.other_dtype) for count in counts]
    return HeadNorms(*weights, eps=0.1, weight_offset=1.0)


def gradients_of(case):
    """That of q has tokens first in memory, that of k has heads first, and that of v has gaps."""
    heads = case.heads
    dq = random(case.batch, case.length, heads.queries, heads.size, dtype=case.dtype)
    dk = random(case.batch, heads.keys, case.length, heads.size, dtype=case.dtype)
    dv = random(case.batch, heads.keys, case.length + 1, 2 * heads.size, dtype=case.dtype)
    return dq.transpose(1, 2), dk, dv[:, :, 1:, : heads.size]


def assert_same(found, expected, exactly):
    """A norm's sums depend on their order, so its results may round to a neighbour."""
    torch.testing.assert_close(found, expected, **({"rtol": 0, "atol": 0} if exactly else {}))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_forward_and_backward_equal_their_twins(case):
    torch.manual_seed(0)
    heads = case.heads
    angles = angles_of(case)
    norms = norms_of(case)
    exactly = norms is None
    product = random(case.batch, case.length, heads.width, dtype=case.dtype)
    twins_product = product.clone()
    found = ROTARY.launcher(product, heads, angles, norms)
    expected = ROTARY.twin(twins_product, heads, angles, norms)
    assert_same(product, twins_product, exactly=True)
    assert_same(found, expected, exactly)

    inputs = None if norms is None else NormInputs(norms, product, needs_weight_grads=True)
    arguments = (gradients_of(case), heads, angles, found.unclipped, inputs)
    assert_same(ROTARY_BACKWARD.launcher(*arguments), ROTARY_BACKWARD.twin(*arguments), exactly)


def test_a_clip_keeps_nan_and_the_columns_that_do_not_turn_keep_infinity_to_themselves():
    case = Case(Heads(1, 1, 32, clip=float("inf")), 16, batch=1, length=1)
    product = torch.ones(1, 1, 96, dtype=torch.bfloat16, device=DEVICE)
    product[..., 16] = torch.inf
    product[..., 64] = torch.nan
    ROTARY.launcher(product, case.heads, angles_of(case), None)
    assert product.isinf().nonzero()[:, 2].tolist() == [16]
    assert product.isnan().nonzero()[:, 2].tolist() == [64]


FP8_CASES = {
    "tensorwise": (ScaleGranularity.TENSOR, Case(Heads(9, 1, 128), 128, length=35, angle_batch=2)),
    "rowwise": (ScaleGranularity.ROW, Case(Heads(4, 2, 64, interleaved=True), 32)),
    "blockwise": (ScaleGranularity.BLOCK_1x128, Case(Heads(2, 2, 64), 64, length=67)),
    "fp32 angles": (ScaleGranularity.ROW, Case(Heads(2, 1, 128), 128, other_dtype=torch.float32)),
    "no rotation": (ScaleGranularity.TENSOR, Case(Heads(4, 4, 32), 0, batch=1, length=1)),
}


@needs_fp8
@pytest.mark.parametrize(("granularity", "case"), FP8_CASES.values(), ids=FP8_CASES)
def test_the_gradient_in_fp8_equals_its_twin(granularity, case):
    torch.manual_seed(0)
    tensorwise = granularity is ScaleGranularity.TENSOR
    scaling = Scaling(
        torch.float8_e5m2 if tensorwise else torch.float8_e4m3fn, not tensorwise, 1e-12
    )
    fold = None
    if granularity is ScaleGranularity.ROW:
        fold = random(1, case.heads.width, dtype=torch.float32).abs()
    request = Fp8Request(granularity, scaling, True, True, fold)
    arguments = (gradients_of(case), case.heads, angles_of(case), request, True)
    found, sums = ROTARY_BACKWARD_FP8.launcher(*arguments)
    expected, expected_sums = ROTARY_BACKWARD_FP8.twin(*arguments)
    for ours, twins in zip(found[:2], expected[:2], strict=True):
        assert torch.equal(ours.data.view(torch.uint8), twins.data.view(torch.uint8))
        assert torch.equal(ours.scales, twins.scales)
    assert error(sums, expected_sums) < 1e-6


@pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter counts accesses")
def test_cos_and_sin_are_read_once_for_all_heads():
    case = Case(Heads(12, 2, 64), 64, batch=1, length=16)
    angles = angles_of(case)
    product = random(1, 16, case.heads.width, dtype=case.dtype)
    grads = gradients_of(case)
    with counting() as traffic:
        ROTARY.launcher(product, case.heads, angles, None)
        ROTARY_BACKWARD.launcher(grads, case.heads, angles, None, None)
    once = angles.cos.nbytes + angles.sin.nbytes
    assert traffic.bytes["_rotary"] == 2 * (grads[0].nbytes + grads[1].nbytes) + once
    assert traffic.bytes["_rotary_backward"] == 2 * product.nbytes + once
