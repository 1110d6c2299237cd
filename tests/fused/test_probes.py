"""What only looks like a known block is refused, and what changes after `shard` is honoured."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import tsharded
from tests.expert_parallel.support import mixture
from tests.fused.families import assert_near, build, sharded, spy_on, step
from tests.pairs import slow
from tsharded.fused.block import choose
from tsharded.params.partition import partition

SEEN = []


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def rms(self, x):
    values = x.float()
    values = values * torch.rsqrt(values.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
    return self.weight * values.to(x.dtype)


def eps_outside_the_root(self, x):
    values = x.float()
    values = values / (values.pow(2).mean(-1, keepdim=True).sqrt() + self.variance_epsilon)
    return self.weight * values.to(x.dtype)


def remembers(self, x):
    self.last_input = x
    return rms(self, x)


def logs(self, x):
    SEEN.append(x)
    return rms(self, x)


def scales_long_sequences(self, x):
    return rms(self, x) * max(1.0, x.shape[1] / 100_000)


def scales_late_positions(self, x):
    output = rms(self, x)
    return torch.cat([output[:, :8192], output[:, 8192:] * 2], dim=1)


def scales_one_token(self, x):
    return rms(self, x) if x.shape[1] > 1 else rms(self, x) * 2


def gated(self, x):
    return self.act_fn(self.gate_proj(x)) * self.up_proj(x)


def clamps_only_in_16_bits(self, x):
    hidden = gated(self, x)
    return self.down_proj(hidden if x.dtype == torch.float32 else hidden.clamp(-6e4, 6e4))


def halves_gradients(self, x):
    return self.down_proj(self.halved(gated(self, x)))


def fp32_stream(self, x, **kwargs):
    x = x.float() + self.self_attn(self.input_layernorm(x), **kwargs)[0]
    return x + self.mlp(self.post_attention_layernorm(x))


def normed_residual(self, x, **kwargs):
    x = self.input_layernorm(x)
    x = x + self.self_attn(x, **kwargs)[0]
    return x + self.mlp(self.post_attention_layernorm(x))


def scales_deep_layers(self, x, **kwargs):
    x = x + self.self_attn(self.input_layernorm(x), **kwargs)[0] / (self.layer_idx + 1)
    return x + self.mlp(self.post_attention_layernorm(x))


NORM = "input_layernorm"
IMPOSTORS = {
    "eps outside the root": (NORM, eps_outside_the_root, "neither RMSNorm"),
    "a multiplier": (NORM, lambda self, x: rms(self, x) * 1.001, "neither RMSNorm"),
    "an attribute": (NORM, remembers, "changes its own attributes"),
    "a global": (NORM, logs, "`SEEN`"),
    "long sequences": (NORM, scales_long_sequences, "another length"),
    "one token": (NORM, scales_one_token, "another length"),
    "late positions": (NORM, scales_late_positions, "some positions"),
    "an fp32 result": (NORM, lambda self, x: rms(self, x).float(), "not in torch.bfloat16"),
    "a far clamp": ("mlp", lambda s, x: s.down_proj(gated(s, x).clamp(max=1e30)), "`clamp`"),
    "a far cap": ("mlp", lambda s, x: s.down_proj((gated(s, x) / 1e6).tanh() * 1e6), "not an MLP"),
    "a 16-bit clamp": ("mlp", clamps_only_in_16_bits, "`clamp`"),
    "dropout": ("mlp", lambda s, x: s.down_proj(F.dropout(gated(s, x), 1e-9)), "`dropout`"),
    "detach": ("mlp", lambda self, x: self.down_proj(gated(self, x).detach()), "`detach`"),
    "a backward": ("mlp", halves_gradients, "`halved`"),
    "an fp32 stream": ("", fp32_stream, "not in torch.bfloat16"),
    "a normed residual": ("", normed_residual, "not attention and an MLP or experts"),
}


def replace_class(module, forward):
    """Give `module` another forward under the same class name."""
    cls = type(module)
    module.__class__ = type(cls.__name__, (cls,), {"forward": forward})


@pytest.mark.parametrize("name", IMPOSTORS)
def test_an_impostor_is_refused(name, one_rank_of_eight):
    path, forward, reason = IMPOSTORS[name]
    model = build()
    part = model.model.layers[1].get_submodule(path)
    replace_class(part, forward)
    part.halved = Halved.apply
    state = torch.get_rng_state()
    reasons = tsharded.unfused(tsharded.shard(model))
    assert list(reasons) == ["model.layers.1"]
    assert path in reasons["model.layers.1"]
    assert reason in reasons["model.layers.1"]
    assert torch.equal(torch.get_rng_state(), state)
    assert not SEEN


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("Ministral3", {}, "`position_ids`"),  # It scales q by the logarithm of the position.
        ("Helium", {"head_dim": 16}, "self_attn"),  # It takes half of cos and sin, and repeats it.
        ("Olmo", {"clip_qkv": 1e6}, "clamp"),
        ("Llama", {"hidden_act": "quick_gelu"}, "its mlp is not an MLP"),
    ],
)
def test_a_relative_with_other_mathematics_is_refused(family, changes, reason, one_rank_of_eight):
    reasons = tsharded.unfused(tsharded.shard(build(family, **changes)))
    assert reason in reasons["model.layers.0"]


@pytest.mark.parametrize(
    ("family", "reason"), [("deepseek_v3", "latent attention"), ("gpt_oss", "cos and sin of half")]
)
def test_attention_that_a_probe_cannot_run_is_named(family, reason, one_rank_of_eight):
    assert reason in tsharded.unfused(tsharded.shard(mixture(family)))["model.layers.0"]


def test_a_meta_model_of_the_largest_llamas_width_is_recognised():
    import transformers

    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, num_hidden_layers=2)
    with torch.device("meta"):
        model = transformers.LlamaModel(config)
    options = mock.Mock(fuse=True, precision=tsharded.Precision())
    fusion = choose(model, partition(model, "auto"), options, mock.Mock(tensor=None))
    assert all(block in fusion.recognised for block in model.layers)
    assert len(fusion.stacks) == 4


@pytest.mark.ranks(2)
def test_a_block_that_reads_its_index_is_probed_for_each_layer():
    reference = build()
    for index, block in enumerate(reference.model.layers):
        block.layer_idx = 3 * index
        replace_class(block, scales_deep_layers)
    model = sharded(reference, units="auto")
    with spy_on() as run:
        assert_near(step(model), step(reference))
    assert run.call_count == 2


def doubled(forward):
    return lambda *args, **kwargs: 2 * forward(*args, **kwargs)


def double_output(module, args, output):
    return 2 * output


def double_attention(module, args, output):
    return 2 * output[0], None


def double_gradient(module, grad_output):
    return (2 * grad_output[0],)


def double_values(module, args, output):
    return 2 * output if type(module) is nn.Linear and module.out_features == 32 else output


def rotates_backwards(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((second, -first), dim=-1)


def unscaled_attention(module, q, k, v, mask, **_):
    output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.05, enable_gqa=True)
    return output.transpose(1, 2), None


def use_other_attention(block):
    from transformers import AttentionInterface

    AttentionInterface.register("unscaled", unscaled_attention)
    return mock.patch.object(block.self_attn.config, "_attn_implementation_internal", "unscaled")


def patch_forward(owner):
    return mock.patch.object(owner, "forward", doubled(owner.forward))


@contextmanager
def swap_class(module):
    cls = type(module)
    module.__class__ = type("Doubled", (cls,), {"forward": doubled(cls.forward)})
    yield
    module.__class__ = cls


# Each change is a context manager, with the reason that `unfused` gives, or None if fusion goes on.
CHANGES = {
    "eps": (lambda b: mock.patch.object(b.input_layernorm, "variance_epsilon", 0.05), None),
    "multiplier": (lambda b: mock.patch.object(b, "residual_multiplier", 0.7), None),
    "scaling": (lambda b: mock.patch.object(b.self_attn, "scaling", 0.5), None),
    "activation": (lambda b: mock.patch.object(b.mlp, "act_fn", nn.ReLU()), None),
    "attention": (use_other_attention, None),
    "other activation": (lambda b: mock.patch.object(b.mlp, "act_fn", nn.Tanh()), "not an MLP"),
    "layer hook": (lambda b: b.mlp.up_proj.register_forward_hook(double_output), "up_proj has"),
    "activation hook": (lambda b: b.mlp.act_fn.register_forward_hook(double_output), "act_fn has"),
    "norm hook": (lambda b: b.input_layernorm.register_forward_hook(double_output), "has a hook"),
    "attention hook": (lambda b: b.self_attn.register_forward_hook(double_attention), "has a hook"),
    "backward hook": (lambda b: b.mlp.register_full_backward_pre_hook(double_gradient), "mlp has"),
    "global hook": (
        lambda b: nn.modules.module.register_module_forward_hook(double_values),
        "global",
    ),
    "layer patch": (lambda b: patch_forward(b.self_attn.v_proj), "v_proj has had its forward"),
    "mlp patch": (lambda b: patch_forward(b.mlp), "mlp has had its forward"),
    "class patch": (lambda b: patch_forward(type(b.mlp)), "its mlp"),
    "class swap": (lambda b: swap_class(b.mlp), "its mlp"),
    "rotation patch": (
        lambda b: mock.patch(f"{type(b).__module__}.rotate_half", rotates_backwards),
        "rotates",
    ),
}


@pytest.mark.ranks(2)
def test_changes_after_shard_are_honoured_and_can_be_undone():
    reference = build("Granite", attention_multiplier=0.25, num_hidden_layers=1)
    model = sharded(reference)
    unchanged = step(reference)
    for name, (change, reason) in CHANGES.items():
        step(model)
        with change(reference.model.layers[0]):
            expected = step(reference)
        effects = [(unchanged[key] - new).norm() / new.norm() for key, new in expected.items()]
        assert max(effects) > 0.3, name  # Otherwise ignoring the change would pass too.
        with change(model.model.layers[0]), spy_on() as run:
            assert_near(step(model), expected, 0.15)
            found = tsharded.unfused(model).get("model.layers.0")
        assert run.call_count == (reason is None), name
        assert found is None if reason is None else reason in found, name
        assert tsharded.unfused(model) == {}, name


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["layer patch", *slow("layer hook", "mlp patch")])
def test_changes_before_shard_are_honoured(name):
    change, reason = CHANGES[name]
    reference, model = build(), build()
    with change(reference.model.layers[0]), change(model.model.layers[0]):
        tsharded.shard(model)
        assert_near(step(model), step(reference))
        assert reason in tsharded.unfused(model)["model.layers.0"]


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:fp8 on a CPU")
@pytest.mark.parametrize("precision", [*slow("bf16"), "fp8"])
def test_one_rank_may_hook_a_layer(precision):
    reference = build()
    model = sharded(reference, precision=precision)
    seen = []
    with ExitStack() as stack:
        if dist.get_rank() == 0:
            layer = model.model.layers[0].self_attn.k_proj
            stack.enter_context(layer.register_forward_hook(lambda *_: seen.append(1)))
        for seed in range(2):
            assert_near(
                step(model, seed), step(reference, seed), 0.5 if precision == "fp8" else 0.08
            )
    assert len(seen) == (2 if dist.get_rank() == 0 else 0)
