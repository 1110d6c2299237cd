"""Fused norms against the modules that they replace, and as autograd functions."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tests.fp8.support import needs_fp8
from tests.kernels.samples import assert_same_bits
from tests.pool import DEVICE
from tsharded.fused.norm import Norm, NormSpec, add, norm, norm_forward, norm_rebuild, plain_norm
from tsharded_kernels.fp8.emit import Fp8Request, emit_twin
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import ScaleGranularity
from tsharded_kernels.registry import KERNEL_SETS

WIDTH = 200
EPS = 1e-2  # Large enough to matter.
TWINS = KERNEL_SETS["torch"]

KINDS = {
    "llama": (lambda: LlamaRMSNorm(WIDTH, EPS), NormSpec(False, EPS)),
    "gemma": (lambda: GemmaRMSNorm(WIDTH, EPS), NormSpec(False, EPS, 1.0)),
    "layer": (lambda: nn.LayerNorm(WIDTH, EPS), NormSpec(True, EPS)),
    "no bias": (lambda: nn.LayerNorm(WIDTH, EPS, bias=False), NormSpec(True, EPS)),
    "bare": (lambda: nn.LayerNorm(WIDTH, EPS, elementwise_affine=False), NormSpec(True, EPS)),
}


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    return KERNEL_SETS[request.param]


def build(kind, dtype=torch.bfloat16):
    """A module with random parameters, and the `Norm` of the same parameters."""
    torch.manual_seed(0)
    make, spec = KINDS[kind]
    module = make()
    for param in module.parameters():
        nn.init.normal_(param, 0.5, 0.5)
    module.to(DEVICE, dtype)
    return module, Norm(spec, module.weight, getattr(module, "bias", None))


def activation(*shape, dtype=torch.bfloat16):
    return (torch.randn(*shape, WIDTH) + 0.5).to(DEVICE, dtype).requires_grad_()


def first_order(function, module, inputs, grad, create_graph=False):
    output = function(*inputs)
    leaves = [*inputs, *module.parameters()]
    return [output, *torch.autograd.grad(output, leaves, grad, create_graph=create_graph)]


def second_order(function, module, inputs, grad):
    """The gradients of a gradient penalty."""
    leaves = [*inputs, *module.parameters()]
    gradients = torch.autograd.grad(function(*inputs), leaves, grad, create_graph=True)
    penalty = sum(gradient.float().square().sum() for gradient in gradients)
    return torch.autograd.grad(penalty, leaves, materialize_grads=True)


def assert_as_exact_as_eager(fused, eager, module, inputs, results=first_order):
    """`eager` takes the module and the inputs. In fp32 it is the reference."""
    grad = torch.randn_like(inputs[0])
    exact = copy.deepcopy(module).float()
    wide = [tensor.detach().float().requires_grad_() for tensor in inputs]
    reference = results(lambda *xs: eager(exact, *xs), exact, wide, grad.float())
    theirs = results(lambda *xs: eager(module, *xs), module, inputs, grad)
    ours = results(fused, module, inputs, grad)
    for index, (our, their, truth) in enumerate(zip(ours, theirs, reference, strict=True)):
        assert (our.shape, our.dtype) == (their.shape, their.dtype)
        assert (our - truth).norm() <= 1.25 * (their - truth).norm(), index


def call(module, x):
    return module(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_a_norm_is_as_exact_as_the_module(kind, dtype, kernels):
    module, spec = build(kind, dtype)
    inputs = [activation(3, 11, dtype=dtype)]
    assert_as_exact_as_eager(lambda x: norm(x, spec, kernels), call, module, inputs)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["gemma", "layer"])
def test_a_normalized_branch_is_added_as_exactly(kind, kernels):
    module, spec = build(kind)
    assert_as_exact_as_eager(
        lambda x, branch: add(x, branch, 0.22, kernels, spec),
        lambda module, x, branch: x + 0.22 * module(branch),
        module,
        [activation(3, 11), activation(3, 11)],
    )


@pytest.mark.parametrize("scale", [1.0, 1 + 2**-8])  # bf16 cannot hold the second.
def test_a_plain_branch_is_added_as_exactly(scale):
    torch.manual_seed(0)
    assert_as_exact_as_eager(
        lambda x, branch: add(x, branch, scale, TWINS),
        lambda _, x, branch: x + scale * branch,
        nn.Identity(),
        [activation(33), activation(33)],
    )


@pytest.mark.parametrize("kind", ["llama", "gemma", "layer"])
def test_second_order_gradients_are_the_modules(kind):
    """In fp32, where a missing term cannot hide in the rounding of the others."""
    module, spec = build(kind, torch.float32)
    x = activation(33, dtype=torch.float32)
    arguments = (module, [x], torch.randn_like(x))
    ours = second_order(lambda x: add(x, norm(x, spec, TWINS), 0.5, TWINS, spec), *arguments)
    theirs = second_order(lambda x: x + 0.5 * module(module(x)), *arguments)
    for our, their in zip(ours, theirs, strict=True):
        assert (our - their).norm() <= 1e-5 * their.norm()


@pytest.mark.parametrize("kind", ["llama", "gemma", "layer"])
def test_gradients_with_a_graph_of_their_own_are_as_exact(kind):
    module, spec = build(kind)
    fused = partial(norm, norm=spec, kernels=TWINS)
    results = partial(first_order, create_graph=True)
    assert_as_exact_as_eager(fused, call, module, [activation(33)], results)


@pytest.mark.parametrize("kind", KINDS)
def test_the_plain_norm_is_the_modules_function(kind):
    module, spec = build(kind, torch.float32)
    x = activation(5, dtype=torch.float32)
    torch.testing.assert_close(plain_norm(x, spec), module(x))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2),
        lambda x: x.permute(2, 0, 1, 3),
        lambda x: x[:, :, 1:3],
        lambda x: x[:, :1].expand(-1, 2, -1, -1),
        lambda x: x.mT.contiguous().mT,
        lambda x: x[0, 0, 0],
    ],
)
def test_any_strides_give_the_same_values(view, kernels):
    module, spec = build("llama")
    x = view(activation(2, 3, 4))
    results = []
    for given in (x, x.contiguous()):
        output = norm(given, spec, kernels)
        results.append([output, *torch.autograd.grad(output.sum(), [given, module.weight])])
    torch.testing.assert_close(*results)


def test_transposed_heads_are_neither_copied_nor_reordered():
    _, spec = build("gemma")
    x = activation(2, 3, 4).transpose(1, 2)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        assert norm(x, spec, TWINS).stride() == x.stride()
    large = [tensor.data_ptr() for tensor in saved if tensor.numel() > WIDTH]
    assert large == [x.data_ptr()]


@pytest.mark.parametrize("frozen", ["x", "weight", "bias"])
def test_freezing_one_tensor_leaves_the_other_gradients(frozen, kernels):
    module, spec = build("layer")
    leaves = {"x": activation(5), **dict(module.named_parameters())}
    grad = torch.randn_like(leaves["x"])
    expected = torch.autograd.grad(norm(leaves["x"], spec, kernels), list(leaves.values()), grad)
    leaves[frozen].requires_grad_(False)
    norm(leaves["x"], spec, kernels).backward(grad)
    for (name, leaf), gradient in zip(leaves.items(), expected, strict=True):
        assert leaf.grad is None if name == frozen else torch.equal(leaf.grad, gradient)


def test_a_retained_graph_gives_the_same_gradients_again(kernels):
    module, spec = build("layer")
    leaves = [activation(5), activation(5), *module.parameters()]
    output = add(*leaves[:2], 0.5, kernels, spec)
    grad = torch.randn_like(output)
    original = grad.clone()
    first = [each.clone() for each in torch.autograd.grad(output, leaves, grad, retain_graph=True)]
    torch.testing.assert_close(torch.autograd.grad(output, leaves, grad), first, rtol=0, atol=0)
    assert torch.equal(grad, original)


def test_the_output_may_be_written_to():
    _, spec = build("llama")
    x = activation(2, 3)
    (doubled,) = torch.autograd.grad(norm(x, spec, TWINS).mul_(2).sum(), x)
    assert torch.equal(doubled, 2 * torch.autograd.grad(norm(x, spec, TWINS).sum(), x)[0])


@pytest.mark.cuda
def test_no_tokens_give_zero_gradients(kernels):
    module, spec = build("layer")
    x = activation(2, 0)
    output = norm(x, spec, kernels)
    output.sum().backward()
    assert output.shape == x.grad.shape == x.shape
    assert not any(param.grad.any() for param in module.parameters())


def test_inference_mode_gives_the_same_output(kernels):
    _, spec = build("llama")
    x = activation(5)
    with torch.inference_mode():
        output = norm(x.clone(), spec, kernels)
    assert torch.equal(output, norm(x, spec, kernels))


@needs_fp8
@pytest.mark.parametrize("announced", [True, False])
@pytest.mark.parametrize("granularity", ["TENSOR", "ROW", "BLOCK_1x128"])
@torch.no_grad()
def test_a_rebuilt_operand_is_the_quantized_norm_of_the_sum(granularity, announced):
    torch.manual_seed(0)
    x, branch = torch.randn(2, 21, 48).to(DEVICE, torch.bfloat16)
    spec = Norm(NormSpec(False, EPS), torch.randn(48, device=DEVICE))
    scaling = Scaling(torch.float8_e4m3fn, False, 1e-12)
    request = Fp8Request(ScaleGranularity[granularity], scaling, False, True)
    forward = request._replace(plain=True, transposed=False, rebuild_follows=announced)
    summed, _, stats = norm_forward(x, branch, 1.0, spec, forward, TWINS)
    rebuilt = norm_rebuild(summed, stats, spec, request, TWINS).transposed
    expected = emit_twin(plain_norm((x + branch).float(), spec), x.dtype, request).transposed
    assert_same_bits(rebuilt.dequantize(), expected.dequantize())


def test_an_edit_of_the_input_is_an_error_that_names_the_remedy():
    x = torch.randn(3, WIDTH, device=DEVICE, dtype=torch.bfloat16, requires_grad=True).clone()
    x += norm(x, Norm(NormSpec(False, EPS), None, None), TWINS)
    with pytest.raises(RuntimeError, match=r"(?s)inplace operation.*fuse=False"):
        x.sum().backward()
