"""The norm kernels against their twins."""

import pytest
import torch

from tests.fp8.support import needs_fp8
from tests.kernels.samples import assert_same_bits
from tests.pool import DEVICE
from tsharded_kernels.fp8.emit import Fp8Request
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import ScaleGranularity
from tsharded_kernels.fused import norm_backward
from tsharded_kernels.fused.norm import Norm, NormSpec
from tsharded_kernels.fused.norm_backward import NORMALIZE_BACKWARD
from tsharded_kernels.fused.norm_forward import NORMALIZE
from tsharded_kernels.fused.norm_output import RENORMALIZE

pytestmark = pytest.mark.cuda

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TENSOR, ROW, BLOCK = ScaleGranularity.TENSOR, ScaleGranularity.ROW, ScaleGranularity.BLOCK_1x128


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def matrix(tokens, width, dtype=BF16, gap=0):
    """Rows of unlike sizes and means, with `gap` elements of NaN after each."""
    values = (torch.randn(tokens, width) + torch.randn(tokens, 1)) * torch.randn(tokens, 1).exp()
    whole = torch.full((tokens, width + gap), torch.nan, dtype=dtype, device=DEVICE)
    return whole[:, :width].copy_(values)


def norm_of(kind, width, dtype=BF16):
    weight, bias = torch.randn(2, width).to(DEVICE, dtype)
    return {
        "rms": Norm(NormSpec(False, 1e-2), weight.clone()),
        "gemma": Norm(NormSpec(False, 1e-6, 1.0), weight.clone()),
        "layer": Norm(NormSpec(True, 1e-2), weight.clone(), bias.clone()),
        "bare": Norm(NormSpec(True, 1e-5)),
    }[kind]


def assert_close(actual, expected):
    """Sums are taken in another order, so a result may round to its neighbour."""
    assert (actual is None) == (expected is None)
    if expected is not None:
        step = max(torch.finfo(expected.dtype).eps, 1e-5)
        noise = 2e-6 * expected.abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(actual, expected, rtol=step, atol=noise)


def assert_same_operand(actual, expected):
    for ours, theirs in zip(actual[:2], expected[:2], strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            assert_same_bits(ours.data.view(torch.uint8), theirs.data.view(torch.uint8))
            assert_same_bits(ours.scales, theirs.scales)


@pytest.mark.parametrize(
    ("kind", "tokens", "width", "gap", "dtype", "weight_dtype"),
    [
        ("rms", 37, 512, 0, BF16, BF16),
        ("layer", 19, 333, 2, FP16, FP32),
        ("gemma", 4099, 8, 16, BF16, FP32),
        ("layer", 3, 8200, 0, BF16, BF16),  # Split between programs.
        slow("bare", 5, 72, 8, BF16, BF16),
        slow("layer", 5, 8192, 8, BF16, BF16),
        slow("rms", 9, 4099, 1, FP16, FP16),
        slow("gemma", 1, 16384, 3, BF16, BF16),
        slow("layer", 2, 1, 0, FP32, FP32),
    ],
)
def test_forward_and_backward_equal_their_twins(kind, tokens, width, gap, dtype, weight_dtype):
    torch.manual_seed(0)
    x, branch, grad, residual = (matrix(tokens, width, dtype, gap) for _ in range(4))
    norm = norm_of(kind, width, weight_dtype)

    summed, output, stats = NORMALIZE.launcher(x, branch, 0.3, norm, None)
    expected = NORMALIZE.twin(x, branch, 0.3, norm, None)
    assert_same_bits(summed, expected.summed)
    assert_close(stats.mean, expected.stats.mean)
    assert_close(stats.rstd, expected.stats.rstd)
    assert_same_bits(output, RENORMALIZE.twin(summed, stats, norm, None))
    assert_same_bits(output, RENORMALIZE.launcher(summed, stats, norm, None))

    arguments = (grad, summed, stats, norm, residual, (True, True), True, 0.7)
    gradients = NORMALIZE_BACKWARD.launcher(*arguments)
    assert_same_bits(gradients.output, output)
    for ours, theirs in zip(gradients, NORMALIZE_BACKWARD.twin(*arguments), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("width", [40, slow(8200)])
def test_a_residual_is_added_after_the_norm(width):
    torch.manual_seed(0)
    arguments = (matrix(5, width), None, 0.3, norm_of("rms", width), None, matrix(5, width, gap=8))
    assert_close(NORMALIZE.launcher(*arguments).output, NORMALIZE.twin(*arguments).output)


@pytest.mark.parametrize("width", [1024, slow(8200)])
def test_a_large_mean_does_not_drown_the_variance(width):
    torch.manual_seed(0)
    x = (1000 + torch.randn(3, width)).to(DEVICE, FP16)
    stats = NORMALIZE.launcher(x, None, 1.0, norm_of("bare", width), None).stats
    expected = (x.double().var(1, correction=0) + 1e-5).rsqrt()
    torch.testing.assert_close(stats.rstd.double(), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("needs", [(True, False), (False, True), (False, False)])
def test_programs_take_more_rows_once_there_are_enough_of_them(needs, monkeypatch):
    monkeypatch.setattr(norm_backward, "_MOST_PROGRAMS", 2)
    torch.manual_seed(0)
    x, grad, norm = matrix(75, 256), matrix(75, 256), norm_of("layer", 256)
    stats = NORMALIZE.twin(x, None, 1.0, norm, None).stats
    arguments = (grad, x, stats, norm, None, needs, False)
    gradients = NORMALIZE_BACKWARD.launcher(*arguments)
    assert (gradients.weight is not None, gradients.bias is not None) == needs
    for ours, theirs in zip(gradients, NORMALIZE_BACKWARD.twin(*arguments), strict=True):
        assert_close(ours, theirs)


@needs_fp8
@pytest.mark.parametrize(
    ("granularity", "transposed", "kind", "tokens", "width"),
    [
        (TENSOR, False, "layer", 37, 400),
        (ROW, False, "layer", 37, 400),
        (BLOCK, False, "layer", 37, 400),
        slow(TENSOR, True, "rms", 131, 48),
        slow(ROW, True, "gemma", 131, 144),
        slow(BLOCK, True, "rms", 131, 144),
        slow(BLOCK, False, "rms", 1, 48),
        slow(ROW, False, "rms", 3, 4096),
        slow(ROW, False, "rms", 3, 8208),
    ],
)
def test_fp8_has_the_twins_bytes_in_forward_and_when_rebuilt(
    granularity, transposed, kind, tokens, width
):
    torch.manual_seed(0)
    x, branch, norm = matrix(tokens, width), matrix(tokens, width), norm_of(kind, width)
    scaling = Scaling(torch.float8_e4m3fn, granularity is not TENSOR, 1e-12)
    request = Fp8Request(granularity, scaling, True, transposed, rebuild_follows=True)
    summed, operand, stats = NORMALIZE.launcher(x, branch, 1.0, norm, request)
    expected = RENORMALIZE.twin(summed, stats, norm, request)
    assert_same_operand(operand, expected)
    if granularity is not BLOCK:
        assert_same_bits(stats.amax, expected.amax)

    again = Fp8Request(granularity, scaling, False, True)
    rebuilt = RENORMALIZE.launcher(summed, stats, norm, again._replace(amax=stats.amax))
    assert_same_operand(rebuilt, RENORMALIZE.twin(summed, stats, norm, again))


def test_a_weight_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match=r"of shape \[16\] on .*, but got .* of shape \[8\]"):
        NORMALIZE.launcher(matrix(2, 16), None, 1.0, norm_of("rms", 8), None)
