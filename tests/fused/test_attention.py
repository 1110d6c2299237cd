"""`attention_inputs` against transformers' own operators, and as an autograd function."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from perf.operators import Watcher
from tests.fp8.support import RECIPES, error, needs_fp8
from tests.fused.projections import sharded_model
from tests.pool import DEVICE
from tsharded.fused.attention import Heads, attention_inputs
from tsharded.fused.norm import Norm, NormSpec
from tsharded.fused.projection import Projection
from tsharded_kernels.registry import select_kernels

WIDTH = 192
EPS = 1e-2  # Large enough to matter.
SPECS = {
    LlamaRMSNorm: NormSpec(False, EPS),
    Gemma3RMSNorm: NormSpec(False, EPS, 1.0),
    nn.LayerNorm: NormSpec(True, EPS),
}


class Family(NamedTuple):
    heads: Heads
    rotated: int
    norm: type | None = LlamaRMSNorm
    head_norm: type | None = None
    joint_norm: bool = False
    bias: bool = False


FAMILIES = {
    "llama": Family(Heads(2, 1, 128), 128),
    "qwen2": Family(Heads(4, 2, 64), 64, bias=True),
    "qwen3": Family(Heads(2, 1, 128), 128, head_norm=LlamaRMSNorm),
    "gemma3": Family(Heads(2, 1, 256), 256, Gemma3RMSNorm, Gemma3RMSNorm),
    "phi": Family(Heads(2, 2, 80), 32, nn.LayerNorm, bias=True),
    "phi with norms": Family(Heads(2, 2, 80, clip=2.0), 32, nn.LayerNorm, nn.LayerNorm),
    "olmo": Family(Heads(2, 2, 64, clip=1.0), 64),
    "olmo2": Family(Heads(4, 2, 64), 64, None, LlamaRMSNorm, joint_norm=True),
    "olmoe": Family(Heads(2, 2, 64, clip=1.0), 64, LlamaRMSNorm, LlamaRMSNorm, joint_norm=True),
    "cohere": Family(Heads(2, 1, 96, interleaved=True), 96, nn.LayerNorm),
    "bare": Family(Heads(2, 2, 64), 0, None),
}


def described(module):
    if module is None:
        return None
    return Norm(SPECS[type(module)], module.weight, getattr(module, "bias", None))


class Front(nn.Module):
    """A block up to its attention. Its weights are exact in bf16."""

    def __init__(self, family, kernels="auto"):
        super().__init__()
        torch.manual_seed(0)
        self.family = FAMILIES[family]
        self.kernels = kernels
        self.fused = True
        heads, _, norm, head_norm, joint_norm, bias = self.family
        widths = [count * heads.size for count in heads.counts]
        self.norm = norm and norm(WIDTH, EPS)
        self.q, self.k, self.v = (nn.Linear(WIDTH, width, bias) for width in widths)
        self.q_norm, self.k_norm = (
            head_norm and head_norm(width if joint_norm else heads.size, EPS)
            for width in widths[:2]
        )
        for param in self.parameters():
            if param.ndim == 1:
                param.data += 0.3 * torch.randn_like(param)
            param.data = param.data.bfloat16().float()

    @property
    def layers(self):
        return [self.q, self.k, self.v]

    def forward(self, x, cos, sin):
        if not self.fused:
            return x, *self.eager(x, cos, sin)
        qkv = Projection.of(self.layers, select_kernels(self.kernels, x.device))
        norm, q_norm, k_norm = map(described, (self.norm, self.q_norm, self.k_norm))
        return attention_inputs(x, norm, qkv, self.family.heads, q_norm, k_norm, cos, sin)

    def eager(self, x, cos, sin):
        heads, rotated, *_ = self.family
        hidden = self.norm(x) if self.norm else x
        parts = []
        for layer, norm in zip(self.layers, (self.q_norm, self.k_norm, None), strict=True):
            part = layer(hidden)
            if norm and self.family.joint_norm:
                part = norm(part)
            part = part.unflatten(2, (-1, heads.size))
            if norm and not self.family.joint_norm:
                part = norm(part)
            if heads.clip:
                part = part.clamp(-heads.clip, heads.clip)
            parts.append(part.transpose(1, 2))
        q, k, v = parts
        if not rotated:
            return q, k, v
        code = modeling_cohere if heads.interleaved else modeling_llama
        new_q, new_k = code.apply_rotary_pos_emb(q[..., :rotated], k[..., :rotated], cos, sin)
        return torch.cat([new_q, q[..., rotated:]], -1), torch.cat([new_k, k[..., rotated:]], -1), v


def front(family, dtype=torch.bfloat16, fused=True, kernels="auto"):
    block = Front(family, kernels).to(DEVICE, dtype)
    block.fused = fused
    return block


def random(seed, *shape, dtype):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.bfloat16().to(DEVICE, dtype)


def inputs_for(family, dtype=torch.bfloat16, length=19):
    """x, cos and sin. The halves of those differ, and are not of one angle."""
    x = random(1, 2, length, WIDTH, dtype=dtype).requires_grad_()
    rotated = FAMILIES[family].rotated
    return (x, *random(2, 2, 1, length, rotated, dtype=dtype)) if rotated else (x, None, None)


def weighted_sum(outputs):
    """A loss that gives each output a random gradient, which is exact in bf16."""
    return sum(
        (output.float() * random(3 + index, *output.shape, dtype=torch.float32)).sum()
        for index, output in enumerate(outputs)
    )


def penalty(leaves, outputs):
    """A loss of the gradients of `leaves`."""
    loss = weighted_sum([output.float().square() for output in outputs])
    return weighted_sum(torch.autograd.grad(loss, leaves, create_graph=True))


def results(block, inputs, loss=weighted_sum, call=None):
    """The outputs and all gradients, by name."""
    outputs = (call or block)(*inputs)
    loss(outputs).backward()
    found = dict(zip("qkv", outputs[1:], strict=True)) | {"x": inputs[0].grad}
    for name, param in block.named_parameters():
        found[name] = param.grad.full_tensor() if hasattr(param.grad, "full_tensor") else param.grad
    return found


def assert_as_accurate(fused, unfused, exact):
    for name, tensor in exact.items():
        if tensor is None:
            assert fused[name] is None or not fused[name].any(), name
        else:
            assert fused[name].dtype == unfused[name].dtype, name
            assert error(fused[name], tensor) <= 1.25 * error(unfused[name], tensor), name


def assert_as_accurate_as_eager(family, dtype=torch.bfloat16, prepare=None, **how):
    # Under a clip, the error comes from the few elements that round to its other side. Among few
    # tokens, their number is mostly chance.
    length = 19 if FAMILIES[family].heads.clip is None else 301
    found = []
    for own_dtype, fused in [(dtype, True), (dtype, False), (torch.float32, False)]:
        block = front(family, own_dtype, fused)
        inputs = inputs_for(family, own_dtype, length)
        if prepare:
            prepare(block, inputs[0])
        found.append(results(block, inputs, **how))
    assert_as_accurate(*found)
    return found[0]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_are_as_accurate_as_eager(family):
    assert_as_accurate_as_eager(family)


def test_fp16_is_as_accurate_as_eager():
    assert_as_accurate_as_eager("qwen3", torch.float16)


def through_root(model, x, cos, sin):
    return model(x, lambda block, x: block(x, cos, sin))


@needs_fp8
@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", RECIPES)
@pytest.mark.parametrize("family", ["qwen2", "phi", "olmo2"])
def test_fp8_is_as_accurate_as_its_separate_layers(family, precision):
    found = []
    for fused in (True, False):
        block = front(family, torch.float32, fused)
        model = sharded_model(block, precision, stacked=fused)
        found.append(results(block, inputs_for(family), call=partial(through_root, model)))
    exact = results(front(family, torch.float32, False), inputs_for(family, torch.float32))
    assert_as_accurate(*found, exact)


@needs_fp8
@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", RECIPES)
@pytest.mark.parametrize("family", ["qwen2", "olmo2"])
@pytest.mark.parametrize("use", ["frozen", "constant input", "second order"])
@pytest.mark.pairwise
def test_fp8_gives_the_gradients_that_are_asked_for(family, precision, use):
    found = []
    for fused in (True, False):
        block = front(family, torch.float32, fused)
        for layer in block.layers:
            layer.weight.requires_grad = use != "frozen"
        inputs = inputs_for(family, torch.bfloat16 if fused else torch.float32)
        inputs[0].requires_grad = use != "constant input"
        call = partial(through_root, sharded_model(block, precision)) if fused else None
        loss = partial(penalty, inputs[:1]) if use == "second order" else weighted_sum
        found.append(results(block, inputs, loss, call))
    for name, tensor in found[1].items():
        assert (found[0][name] is None) == (tensor is None), name
        assert tensor is None or error(found[0][name], tensor) < 0.1, name


@pytest.mark.parametrize("family", ["qwen2", "olmoe", "bare"])
@pytest.mark.parametrize("trained", ["x", "norm.", "k.", "q_norm.", "bias"])
def test_only_what_is_trained_gets_a_gradient(family, trained):
    def prepare(block, x):
        for name, param in block.named_parameters():
            param.requires_grad = name.startswith(trained) or name.endswith(trained)
        x.requires_grad = not any(param.requires_grad for param in block.parameters())

    found = assert_as_accurate_as_eager(family, prepare=prepare)
    block = front(family)
    prepare(block, torch.ones(1))
    for name, param in block.named_parameters():
        assert (found[name] is not None) == param.requires_grad, name


@pytest.mark.parametrize("used", [[0], [1], [0, 2], [3]])
def test_unused_outputs_count_as_zero_gradients(used):
    assert_as_accurate_as_eager("qwen3", loss=lambda all: weighted_sum([all[i] for i in used]))


def test_gradients_may_have_any_strides():
    def loss(outputs):
        _, q, k, v = outputs
        return q.sum().float() + weighted_sum([k.mT.contiguous(), v.transpose(1, 2).contiguous()])

    found = [
        results(front("llama", kernels=kernels), inputs_for("llama", length=3), loss)
        for kernels in ("triton", "torch")
    ]
    for name, tensor in found[1].items():
        assert error(found[0][name], tensor) < 0.005, name
    assert_as_accurate_as_eager("llama", loss=loss)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "olmo2", "phi with norms", "bare"])
@pytest.mark.parametrize("frozen", [False, True])
def test_second_order_gradients_are_those_of_eager(family, frozen):
    found = []
    for dtype, fused in [(torch.bfloat16, True), (torch.bfloat16, False), (torch.float32, False)]:
        block = front(family, dtype, fused).requires_grad_(not frozen)
        inputs = inputs_for(family, dtype)
        leaves = [inputs[0], *([] if frozen else block.parameters())]
        found.append(results(block, inputs, partial(penalty, leaves)))
    assert_as_accurate(*found)


@pytest.mark.parametrize("family", ["llama", "olmoe"])
def test_backward_can_run_twice_and_changes_neither_outputs_nor_gradients(family):
    block = front(family)
    inputs = inputs_for(family)
    outputs = block(*inputs)
    grads = [torch.randn_like(output) for output in outputs]
    before = [tensor.detach().clone() for tensor in (*outputs, *grads)]
    leaves = [inputs[0], *block.parameters()]
    first = torch.autograd.grad(outputs, leaves, grads, retain_graph=True)
    assert_equal(torch.autograd.grad(outputs, leaves, grads), first)
    assert_equal([*outputs, *grads], before)


def keeping_matmuls():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


def on_the_host(block, *inputs):
    with torch.autograd.graph.save_on_cpu():
        return block(*inputs)


RECOMPUTATIONS = {
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=keeping_matmuls),
    "save_on_cpu": on_the_host,
}


@pytest.mark.parametrize("family", ["llama", "olmoe"])
@pytest.mark.parametrize("wrapper", RECOMPUTATIONS.values(), ids=RECOMPUTATIONS)
def test_checkpointing_changes_no_bit(family, wrapper):
    def squared(block, *inputs):  # So that backward reads the recomputed q, k and v.
        return tuple(output.square() for output in block(*inputs))

    plain = front(family)
    expected = results(plain, inputs_for(family), call=partial(squared, plain))
    block = front(family)
    call = partial(wrapper, partial(squared, block))
    assert_equal(results(block, inputs_for(family), call=call), expected)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_write_to_one_of_q_k_and_v_leaves_the_others_and_backward_right(family):
    def loss(outputs):
        x, q, k, v = outputs
        saves_k = k.square()
        q.mul_(2)
        v[:, :, :4] = 0
        return weighted_sum([x, q, saves_k, v])

    assert_as_accurate_as_eager(family, loss=loss)


def test_a_write_to_what_attention_has_saved_raises():
    _, q, k, v = front("llama")(*inputs_for("llama"))
    output = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    k.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


class Names(Watcher):
    def __init__(self):
        super().__init__()
        self.names = []

    def saw(self, func, args, kwargs, result):
        if not func.is_view:
            self.names.append(func.overloadpacket.__name__)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "qwen3", "phi"])
def test_flash_attention_takes_the_outputs_with_no_copy(family):
    _, q, k, v = front(family)(*inputs_for(family))
    for tensor in (q, k, v):  # cuDNN and flash attention load 16 bytes at a time.
        assert tensor.data_ptr() % 16 == 0
        assert [stride % 8 for stride in tensor.stride()] == [0, 0, 0, 1]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), Names() as seen:
        output = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    (name,) = seen.names
    assert "flash_attention" in name
    assert output.transpose(1, 2).is_contiguous()  # As the output projection takes it.


@pytest.mark.parametrize(("family", "more"), [("llama", 0), ("olmo", 1 / 4), ("qwen3", 3 / 4)])
def test_little_is_saved_but_the_input_and_what_attention_saves(family, more):
    """`more` is a share of the bytes of q, k and v."""
    block = front(family)
    inputs = inputs_for(family)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        _, *outputs = block(*inputs)

    def storages(tensors):
        return {tensor.untyped_storage() for tensor in tensors}

    alive = storages([*saved, *outputs]) - storages([*inputs, *block.parameters()])
    statistics = 4 * inputs[0][..., 0].numel()
    expected = (1 + more) * sum(output.nbytes for output in outputs) + statistics
    assert sum(storage.nbytes() for storage in alive) == expected


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_it_runs_without_autograd(mode, kernels):
    block = front("llama", kernels=kernels)
    inputs = inputs_for("llama", length=1)
    expected = block(*inputs)
    with mode():
        assert_equal(block(*inputs), expected)


@pytest.mark.parametrize("family", ["llama", "olmoe"])
def test_no_tokens_give_zero_gradients(family):
    found = results(front(family), inputs_for(family, length=0))
    assert found["q"].shape[:3] == (2, 2, 0)
    assert not any(tensor.any() for tensor in found.values())


def test_a_residual_stream_in_fp32_stays_in_fp32():
    found = results(front("llama"), inputs_for("llama", torch.float32))
    exact = results(front("llama", torch.float32, False), inputs_for("llama", torch.float32))
    assert (found["x"].dtype, found["q"].dtype) == (torch.float32, torch.bfloat16)
    for name, tensor in exact.items():
        assert error(found[name], tensor) < 0.01, name


@pytest.mark.parametrize("shape", [(1, 18, 128), (3, 19, 128), (1, 19, 130), (19, 128)])
def test_angles_of_another_shape_are_refused(shape):
    x, *_ = inputs_for("llama")
    angles = random(0, 2, *shape, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"cos and sin must be \[2 or 1, 19, an even size"):
        front("llama")(x, *angles)
