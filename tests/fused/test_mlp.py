"""The fused MLP beside the same layers called one by one. fp32 is the yardstick for both."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.fp8.support import RECIPES, error
from tests.fused.projections import sharded_model, units_of
from tests.models import generator
from tests.pool import DEVICE
from tsharded.fused.mlp import Activation, gated, mlp
from tsharded.fused.norm import Norm, NormSpec
from tsharded.fused.projection import Projection, stack
from tsharded_kernels.registry import KERNEL_SETS, select_kernels

WIDTH = 64
PRECISIONS = ["bf16", "fp16", *RECIPES]

FORMS = {
    "Llama": {},
    "Granite": {"scale": 0.22, "bias": True},
    "Phi-3": {"layers": "joined", "hidden": 80},  # A block of 128 would span gate and up.
    "GPT": {"layers": "no up", "norm": nn.LayerNorm, "bias": True, "act": Activation.GELU_TANH},
    "no norm": {"norm": None, "act": Activation.GELU},
    "no branch": {"scale": None, "act": Activation.RELU_SQUARED},
}


class Block(nn.Module):
    def __init__(
        self, layers="two", hidden=128, norm=nn.RMSNorm, bias=False, scale=1.0, act=Activation.SILU
    ):
        super().__init__()
        torch.manual_seed(0)
        widths = {"two": [hidden, hidden], "joined": [2 * hidden], "no up": [hidden]}[layers]
        self.norm = norm and norm(WIDTH, eps=1e-5)
        self.first = nn.ModuleList(nn.Linear(WIDTH, width, bias) for width in widths)
        self.second = nn.Linear(hidden, WIDTH, bias)
        for param in self.norm.parameters() if norm else ():
            param.data += 0.3 * torch.randn(WIDTH)
        self.is_gated = layers != "no up"
        self.scale = scale
        self.activation = act
        self.kernels = None  # With these, it is fused.

    def forward(self, inputs):
        x, branch = inputs
        if self.kernels is None:
            summed = x if self.scale is None else x + self.scale * branch
            normed = summed if self.norm is None else self.norm(summed)
            hidden = torch.cat([layer(normed) for layer in self.first], dim=-1)
            gate, *up = hidden.chunk(2 if self.is_gated else 1, dim=-1)
            product = self.activation(gate)
            return summed, self.second(product * up[0] if up else product)

        norm = None
        if self.norm is not None:
            spec = NormSpec(isinstance(self.norm, nn.LayerNorm), self.norm.eps)
            norm = Norm(spec, self.norm.weight, getattr(self.norm, "bias", None))
        kernels = select_kernels(self.kernels, x.device)
        first = Projection.of(self.first, kernels)
        second = Projection.of([self.second], kernels)
        if self.scale is None:
            return mlp(x, None, 1.0, norm, first, self.activation, self.is_gated, second)
        return mlp(x, branch, self.scale, norm, first, self.activation, self.is_gated, second)


def fused_model(block, precision, kernels="auto"):
    block = copy.deepcopy(block)
    block.kernels = kernels
    model = sharded_model(block, precision, stacked=False)
    stack(block.first, units_of(model))
    return model


def batch(dtype, tokens=37):
    """The stream, the branch, and a gradient for each output, all exact in either 16-bit dtype."""
    values = (torch.randn(4, 3, tokens, WIDTH, generator=generator(0, 0)) * 32).round() / 32
    return [each.to(DEVICE, dtype) for each in values]


def dtype_of(precision):
    return torch.float16 if precision == "fp16" else torch.bfloat16


def gradients(block, x, branch):
    found = {"x": x.grad, "branch": branch.grad}
    for name, param in block.named_parameters():
        sharded = hasattr(param.grad, "full_tensor")
        found[name] = param.grad.full_tensor() if sharded else param.grad
    return {name: grad for name, grad in found.items() if grad is not None}


def first_order(model, dtype, tokens=37, input_grads=True, **arguments):
    x, branch, *grads = batch(dtype, tokens)
    model.zero_grad()
    outputs = model(
        (x.requires_grad_(input_grads), branch.requires_grad_(input_grads)), **arguments
    )
    sum((output * grad).sum() for output, grad in zip(outputs, grads, strict=True)).backward()
    found = gradients(getattr(model, "block", model), x, branch)
    return found | {"sum": outputs[0].detach(), "output": outputs[1].detach()}


def second_order(model, dtype):
    """The gradients of a gradient penalty."""
    x, branch, *_ = batch(dtype)
    summed, output = model((x.requires_grad_(), branch.requires_grad_()))
    (slope,) = torch.autograd.grad((summed * output).float().sum(), x, create_graph=True)
    slope.float().square().sum().backward()
    return gradients(getattr(model, "block", model), x, branch) | {"slope": slope.detach()}


def assert_as_close_as_unfused(step, block, precision, kernels="auto", **arguments):
    dtype = dtype_of(precision)
    expected = step(copy.deepcopy(block).to(DEVICE), torch.float32, **arguments)
    unfused = step(sharded_model(copy.deepcopy(block), precision, False), dtype, **arguments)
    fused = step(fused_model(block, precision, kernels), dtype, **arguments)
    assert fused.keys() == expected.keys()
    for name, tensor in expected.items():
        assert error(fused[name], tensor) <= 1.25 * error(unfused[name], tensor), name


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("form", FORMS)
def test_outputs_and_gradients_are_as_close_as_unfused_ones(precision, form):
    assert_as_close_as_unfused(first_order, Block(**FORMS[form]), precision)


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("form", ["Granite", "Phi-3"])
@pytest.mark.each_value
def test_so_they_are_on_the_triton_kernels(precision, form):
    assert_as_close_as_unfused(first_order, Block(**FORMS[form]), precision, "triton")


@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES])
@pytest.mark.parametrize("input_grads", [True, False])
@pytest.mark.parametrize(
    "trained", ["norm", "first.1.weight", "first.0.bias", "second", "second.b"]
)
@pytest.mark.pairwise
def test_frozen_parameters_change_no_other_gradient(precision, input_grads, trained):
    block = Block(bias=True)
    everything = first_order(fused_model(block, precision), torch.bfloat16)
    for name, param in block.named_parameters():
        param.requires_grad = name.startswith(trained)
    found = first_order(fused_model(block, precision), torch.bfloat16, input_grads=input_grads)
    names = {name for name in everything if name.startswith(trained)} | {"sum", "output"}
    names |= {"x", "branch"} if input_grads else set()
    if precision in RECIPES and trained == "first.0.bias" and not input_grads:
        # With no matmul to feed, its terms are no longer rounded to bf16 before they are summed.
        names.remove(trained)
        assert error(found.pop(trained), everything[trained]) < 0.005
    assert_equal(found, {name: everything[name] for name in names})


@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES])
@pytest.mark.parametrize("form", ["Granite", "GPT", "no norm", "no branch"])
@pytest.mark.each_value
def test_second_order_gradients_are_as_close_as_unfused_ones(precision, form):
    assert_as_close_as_unfused(second_order, Block(**FORMS[form]), precision)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES])
def test_checkpointing_and_offloading_change_no_bit(precision):
    def offloaded(block, inputs):
        with torch.autograd.graph.save_on_cpu():
            return block(inputs)

    def recomputed(block, inputs):
        return checkpoint(block, inputs, use_reentrant=False)

    model = fused_model(Block(bias=True), precision)
    expected = first_order(model, torch.bfloat16)
    for call in (offloaded, recomputed):
        assert_equal(first_order(model, torch.bfloat16, call=call), expected)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES])
def test_a_retained_graph_serves_each_output_alone_and_again(precision):
    x, branch, grad, _ = batch(torch.bfloat16)
    inputs = (x.requires_grad_(), branch.requires_grad_())
    summed, output = fused_model(Block(scale=0.5), precision, "triton")(inputs)
    given = grad.clone()
    once, again = (torch.autograd.grad(output, inputs, grad, retain_graph=True) for _ in range(2))
    assert_equal(once, again)
    assert_equal(torch.autograd.grad(summed, inputs, grad), (given, given / 2))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES])
def test_no_tokens_give_zero_gradients(precision):
    block = Block(bias=True)
    found = first_order(fused_model(block, precision, "triton"), torch.bfloat16, tokens=0)
    assert found["output"].shape == found["x"].shape == (3, 0, WIDTH)
    assert not any(found[name].any() for name, _ in block.named_parameters())


@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES])
def test_only_the_sum_and_the_first_matmuls_result_are_saved(precision):
    saved = []

    def watched(block, inputs):
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            return block(inputs)

    x, branch, *_ = batch(torch.bfloat16)
    model = fused_model(Block(), precision)
    _, output = model((x.requires_grad_(), branch), call=watched)
    output.relu_()  # Autograd would forbid this for a view.
    large = sorted(tensor.nbytes for tensor in saved if tensor.nbytes > x.nbytes / 8)
    assert large == [x.nbytes, x.nbytes * 2 * 128 // WIDTH]
    with torch.inference_mode():
        assert_equal(model((x, branch))[1].relu(), output)


@pytest.mark.ranks(1)
def test_an_fp32_stream_stays_in_fp32():
    block = Block()
    expected = first_order(copy.deepcopy(block).to(DEVICE), torch.float32)
    found = first_order(fused_model(block, "bf16"), torch.float32)
    assert_equal(found["sum"], expected["sum"])
    assert max(error(found[name], tensor) for name, tensor in expected.items()) < 0.01


@pytest.mark.cuda
@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_gated_is_as_close_as_eager_operators(kernels, create_graph):
    def results(dtype, function):
        both, _, grad, _ = batch(dtype)
        gate, up = both.requires_grad_().chunk(2, dim=-1)
        product = function(gate, up)
        (slope,) = torch.autograd.grad(product, both, grad[..., ::2], create_graph=create_graph)
        curvature = torch.autograd.grad(slope.sum(), both) if create_graph else ()
        return product, slope, *curvature

    def eager(gate, up):
        return Activation.SILU(gate) * up

    def fused(gate, up):
        return gated(gate, up, Activation.SILU, KERNEL_SETS[kernels])

    found = results(torch.bfloat16, fused), results(torch.bfloat16, eager)
    for ours, theirs, expected in zip(*found, results(torch.float32, eager), strict=True):
        assert error(ours, expected) <= 1.25 * error(theirs, expected)
