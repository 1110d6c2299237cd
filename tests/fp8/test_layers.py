"""One fp8 layer's three products, against float64 and against torchao."""

import copy
import math

import pytest
import torch
from torch import nn

import tsharded
from tests.fp8.references import rounded_weight
from tests.fp8.support import RECIPES, error, in_fp8, linear, needs_fp8, needs_torchao
from tests.parity import whole
from tests.pool import DEVICE

pytestmark = [needs_fp8, pytest.mark.ranks(2), pytest.mark.pairwise]

# Rounding both operands to e4m3 leaves about 3.7%, and one of them to e5m2 about 5.9%.
E4M3_ERROR, E5M2_ERROR = 0.045, 0.07


def noise(*shape):
    return torch.randn(shape).to(DEVICE, torch.bfloat16)


def products(layer, x, grad):
    x = x.clone().requires_grad_()
    output = layer(x)
    output.backward(grad)
    grads = [p.grad if type(p.grad) is torch.Tensor else whole(p.grad) for p in layer.parameters()]
    return output, x.grad, *grads


def assert_within_fp8_error(layer, precision, x, grad, **options):
    reference = copy.deepcopy(layer).to(DEVICE, torch.float64)
    expected = products(reference, x.double(), grad.double())
    actual = products(in_fp8(layer, precision, **options), x, grad)
    backward = E5M2_ERROR if precision == "fp8" else E4M3_ERROR
    limits = [E4M3_ERROR, backward, backward, 0.005]
    for ours, theirs, limit in zip(actual, expected, limits, strict=True):
        assert ours.shape == theirs.shape
        assert error(ours, theirs) < limit
    assert min(map(error, actual[:3], expected)) > 0.01, "a product was not in fp8"
    return actual


@pytest.mark.cuda
@pytest.mark.parametrize("conv1d", [False, True])
@pytest.mark.parametrize("precision", RECIPES)
@pytest.mark.each_value
def test_products_match_float64_with_either_kernels(precision, conv1d):
    # Magnitudes differ along every dimension, so a scale in the wrong place shows.
    def uneven(*shape):
        return noise(*shape) * 2 ** noise(*shape[:-1], 1).round() * 2 ** noise(shape[-1]).round()

    layer, x, grad = linear(272, 144, conv1d), uneven(3, 47, 272), uneven(3, 47, 144)
    layer.weight.data *= uneven(*layer.weight.shape).float().cpu().abs().sqrt()
    results = [
        assert_within_fp8_error(copy.deepcopy(layer), precision, x, grad, kernels=kernels)
        for kernels in ("torch", "triton")
    ]
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("shape", [(), (1,), (15,), (16,), (2, 3, 43)], ids=str)
@pytest.mark.parametrize("precision", RECIPES)
def test_any_number_of_tokens(precision, shape):
    assert_within_fp8_error(linear(512, 256), precision, noise(*shape, 512), noise(*shape, 256))


@pytest.mark.parametrize("precision", RECIPES)
def test_no_tokens(precision):
    layer = in_fp8(linear(32, 16), precision)
    output, grad_x, *grads = products(layer, noise(2, 0, 32), noise(2, 0, 16))
    assert (output.shape, grad_x.shape) == ((2, 0, 16), (2, 0, 32))
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize(("x", "grad"), [(1e-9, 1e-11), (1e25, 1e-11), (1e-9, 1e30)])
@pytest.mark.parametrize("precision", RECIPES)
def test_tiny_and_huge_magnitudes_and_zero_rows(precision, x, grad):
    layer = linear(128, 64)
    layer.weight.data[::3] = layer.bias.data[:] = 0
    layer.weight.data *= 1e-3
    inputs = noise(40, 128) * x
    inputs[5] = 0
    assert_within_fp8_error(layer, precision, inputs, noise(40, 64) * grad)


@pytest.mark.parametrize("precision", RECIPES)
def test_all_zeros_give_zeros(precision):
    layer = linear(32, 16)
    layer.weight.data.zero_(), layer.bias.data.zero_()
    results = products(in_fp8(layer, precision), 0 * noise(5, 32), 0 * noise(5, 16))
    assert all(torch.equal(result, torch.zeros_like(result)) for result in results)


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("where", ["input", "weight", "gradient"])
@pytest.mark.parametrize("precision", RECIPES)
def test_a_value_that_is_not_finite_skips_the_step(precision, where, value):
    layer, x, factor = linear(32, 16), noise(5, 32), torch.ones(5, 16, device=DEVICE)
    {"input": x, "weight": layer.weight.data, "gradient": factor}[where][-1, -1] = value
    before = layer.bias.detach().clone()
    optimizer = tsharded.AdamW(in_fp8(layer, precision).parameters())
    (layer(x).square() * factor).sum().backward()
    assert not whole(layer.weight.grad).isfinite().all()
    optimizer.step()
    assert torch.equal(whole(layer.bias).cpu(), before)


@pytest.mark.parametrize("precision", RECIPES)
def test_forward_is_exact_but_for_rounding_the_weight(precision):
    layer = nn.Linear(272, 144, bias=False)
    expected = rounded_weight(layer.weight, precision).t()
    output = in_fp8(layer, precision)(torch.eye(272, device=DEVICE))
    torch.testing.assert_close(output.double().cpu(), expected, rtol=2**-7, atol=0)


@needs_torchao
@pytest.mark.parametrize(
    ("precision", "recipe"), [("fp8", "tensorwise"), ("fp8-rowwise", "rowwise")]
)
def test_products_match_torchaos(precision, recipe):
    import torchao.float8 as ao

    layer = nn.Linear(128, 64, bias=False).to(DEVICE, torch.bfloat16)
    config = ao.Float8LinearConfig.from_recipe_name(recipe)
    object.__setattr__(config, "emulate", DEVICE == "cpu")
    theirs = ao.convert_to_float8_training(copy.deepcopy(layer), config=config)
    x, grad = noise(48, 128), noise(48, 64)
    errors = list(
        map(error, products(in_fp8(layer, precision), x, grad), products(theirs, x, grad))
    )
    if recipe == "rowwise":
        # torchao quantizes the weight again for this product, and we fold its scales instead.
        assert errors.pop(1) < E4M3_ERROR
    assert max(errors) < 0.004  # bf16's rounding.


def test_the_output_can_be_changed_in_place():
    layer, x = in_fp8(linear(32, 16)), noise(5, 32).requires_grad_()
    first, second = (torch.autograd.grad(f(layer(x)).sum(), x) for f in (torch.relu, torch.relu_))
    assert torch.equal(*first, *second)


def test_a_wrong_input_is_refused_by_name():
    with pytest.raises(RuntimeError, match=r"'weight' takes .* \[\.\.\., 32\].*shape \[4, 64\]"):
        in_fp8(linear(32, 16))(noise(4, 64))
