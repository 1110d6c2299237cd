"""The gated activation's kernels, beside their twins and beside autograd in float64."""

import math

import pytest
import torch

from tests.fp8.support import error, needs_fp8
from tests.pool import DEVICE
from tsharded_kernels.fp8.emit import Fp8Request
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import ScaleGranularity
from tsharded_kernels.fused.gated import ACTIVATE, Activation
from tsharded_kernels.fused.gated_backward import ACTIVATE_BACKWARD, Wanted
from tsharded_kernels.registry import KERNEL_SETS

pytestmark = pytest.mark.cuda

GRANULARITIES = [ScaleGranularity.TENSOR, ScaleGranularity.ROW, ScaleGranularity.BLOCK_1x128]
each_granularity = pytest.mark.parametrize("granularity", GRANULARITIES, ids=lambda each: each.name)


def inputs(tokens, width, form="stacked", dtype=torch.bfloat16):
    """A gradient, a gate and perhaps an `up`."""
    source = torch.Generator().manual_seed(0)
    grad = torch.randn(tokens, width, generator=source).to(DEVICE, dtype)
    gate, up = (3 * torch.randn(tokens, 2 * width, generator=source)).to(DEVICE, dtype).chunk(2, 1)
    gate[::2, ::3] = 0  # Where ReLU's slope is a matter of convention.
    if form == "apart":
        gate = gate.contiguous()
    return grad, gate, None if form == "no up" else up


def in_float64(grad, gate, up, activation):
    """The product, and the gradients of the gate and `up`."""
    leaves = [each.cpu().double().requires_grad_() for each in (gate, up) if each is not None]
    product = activation(leaves[0]) * (1 if up is None else leaves[1])
    return product.detach(), torch.autograd.grad(product, leaves, grad.cpu().double())


def assert_rounded_once(actual, expected):
    """Within half a step of the format, but for fp32's error where 1 + erf cancels."""
    half_step = 1.01 * torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=half_step, atol=2e-5)


@pytest.mark.parametrize("activation", Activation, ids=lambda each: each.name)
@pytest.mark.parametrize("form", ["stacked", "apart", "no up"])
@pytest.mark.parametrize("shape", [(70, 144), (33, 131), (1, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.each_value
def test_results_in_16_bits_are_rounded_once(activation, form, shape, dtype):
    grad, gate, up = inputs(*shape, form, dtype)
    product, grads = in_float64(grad, gate, up, activation)
    side_by_side = form != "apart"
    stacked = torch.cat(grads, 1 if side_by_side else 0)
    wanted = Wanted(product=True, column_sums=side_by_side, side_by_side=side_by_side)
    for kernels in KERNEL_SETS.values():
        assert_rounded_once(kernels[ACTIVATE](gate, up, activation, None), product)
        found = kernels[ACTIVATE_BACKWARD](grad, gate, up, activation, wanted)
        assert_rounded_once(found.product, product)
        assert_rounded_once(found.grad, stacked)
        if side_by_side:
            sums = found.column_sums.cpu().double()
            torch.testing.assert_close(sums, stacked.sum(0), rtol=1e-5, atol=1e-4)


def requests(granularity, grad_width):
    """Those of forward, and of the gradient."""
    tensorwise = granularity is ScaleGranularity.TENSOR
    scaling = Scaling(torch.float8_e4m3fn, not tensorwise, 1e-12)
    forward = Fp8Request(granularity, scaling, True, False, rebuild_follows=True)
    backward = Fp8Request(granularity, scaling, True, True)
    if tensorwise:
        backward = backward._replace(scaling=scaling._replace(dtype=torch.float8_e5m2))
    if granularity is ScaleGranularity.ROW:
        backward = backward._replace(fold=torch.linspace(0.1, 2, grad_width, device=DEVICE)[None])
    return forward, backward


def in_fp8(kernels, granularity, grad, gate, up, activation):
    """The product in both layouts, the gradient in both, and its columns' sums."""
    forward, backward = requests(granularity, gate.shape[1] * (1 if up is None else 2))
    product = kernels[ACTIVATE](gate, up, activation, forward)
    rebuild = forward._replace(plain=False, transposed=True, amax=product.amax)
    wanted = Wanted(backward, True, rebuild, column_sums=True)
    found = kernels[ACTIVATE_BACKWARD](grad, gate, up, activation, wanted)
    layouts = [product.plain, found.product.transposed, found.grad.plain, found.grad.transposed]
    return layouts, found.column_sums


@needs_fp8
@each_granularity
@pytest.mark.parametrize("form", ["stacked", "no up"])
@pytest.mark.parametrize("activation", [Activation.SILU, Activation.GELU_TANH], ids=str)
@pytest.mark.parametrize("tokens", [131, 3])
@pytest.mark.pairwise
def test_results_in_fp8_are_the_twins(granularity, form, activation, tokens):
    whole_blocks = granularity is ScaleGranularity.BLOCK_1x128 and form == "stacked"
    grad, gate, up = inputs(tokens, 256 if whole_blocks else 144, form)
    (ours, our_sums), (twins, twin_sums) = (
        in_fp8(kernels, granularity, grad, gate, up, activation) for kernels in KERNEL_SETS.values()
    )
    product, grads = in_float64(grad, gate, up, activation)
    stacked = torch.cat(grads, 1)
    fold = requests(granularity, stacked.shape[1])[1].fold
    exact = [product, product, stacked if fold is None else stacked * fold.cpu(), stacked]
    for index, (layout, twin, values) in enumerate(zip(ours, twins, exact, strict=True)):
        assert layout.scales.stride() == twin.scales.stride()
        # Their exponentials differ in the last bit, so a few values round the other way.
        assert error(layout.dequantize(), twin.dequantize()) < 0.005
        matrix = layout.dequantize().t() if index % 2 else layout.dequantize()
        assert error(matrix[:tokens], values) < 0.07
        assert not matrix[tokens:].any()
    assert error(our_sums, twin_sums) < 1e-3
    assert error(our_sums, stacked.sum(0)) < 0.005


@pytest.mark.parametrize("activation", Activation, ids=lambda each: each.name)
def test_large_gates_stay_finite_and_a_nan_shows(activation):
    gate = torch.tensor([[-1e4, -100, 100, 1e4, math.nan]], dtype=torch.bfloat16, device=DEVICE)
    ones = torch.ones_like(gate)
    ours, twin = (
        kernels[ACTIVATE_BACKWARD](ones, gate, ones, activation, Wanted(product=True))
        for kernels in KERNEL_SETS.values()
    )
    assert ours.product.isnan().tolist() == [[False] * 4 + [True]]
    torch.testing.assert_close(ours[:2], twin[:2], equal_nan=True)


@needs_fp8
@each_granularity
@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_no_tokens_give_empty_results(granularity, kernels):
    layouts, sums = in_fp8(KERNEL_SETS[kernels], granularity, *inputs(0, 128), Activation.SILU)
    assert [layout.data.shape for layout in layouts] == [(0, 128), (128, 0), (0, 256), (256, 0)]
    assert sums.tolist() == [0] * 256


def test_what_the_kernels_cannot_do_is_refused():
    grad, gate, up = inputs(16, 48)
    _, blockwise = requests(ScaleGranularity.BLOCK_1x128, 96)
    tensorwise, _ = requests(ScaleGranularity.TENSOR, 96)
    for arguments, wanted, message in [
        ((grad[:8], gate, up), Wanted(), "does not go with"),
        ((grad.t().contiguous().t(), gate, up), Wanted(), "dense rows"),
        ((grad, gate, up), Wanted(blockwise), "multiple of 128"),
        ((grad, gate, up), Wanted(None, True, tensorwise), "amax that forward found"),
    ]:
        with pytest.raises(ValueError, match=message):
            ACTIVATE_BACKWARD.launcher(*arguments, Activation.SILU, wanted)
