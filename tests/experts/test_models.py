"""Whole mixtures of experts: their blocks are fused, and all that goes with a block still works."""

import copy
from typing import ClassVar
from unittest import mock

import pytest
import torch

import tsharded
from tests.experts.layers import spy_on as spy_on_experts
from tests.fused import families
from tests.fused.families import assert_near, gradients, sharded, spy_on, step, tokens
from tests.hooks.compiling import Backend
from tests.pairs import slow
from tsharded.fused import recognise

pytestmark = pytest.mark.ranks(2)

# Every token takes every expert, or rounding would change some token's choice, and with it the
# gradients. test_layers.py has sparse routing.
_ALL = {"num_experts_per_tok": 4, "moe_intermediate_size": 32}
MIXTURES = {
    "Qwen3Moe": {"num_experts": 4, "norm_topk_prob": True, **_ALL},
    "Mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},
    "Qwen2Moe": {"num_experts": 4, "shared_expert_intermediate_size": 32, **_ALL},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 4, "head_dim": 16},
    "DeepseekV3": {
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
        **{"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4, "v_head_dim": 16},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, **_ALL},
    },
}
OWN_ATTENTION = ("GptOss", "DeepseekV3")


def build(family="Qwen3Moe", **changes):
    return families.build(family, **MIXTURES[family] | changes)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "family", ["Qwen3Moe", "GptOss", *slow("Mixtral", "Qwen2Moe", "DeepseekV3")]
)
def test_a_mixture_agrees_with_fp32_and_keeps_its_auxiliary_loss(family):
    reference = build(family, output_router_logits=True, router_aux_loss_coef=1.0)
    model = sharded(reference)
    with spy_on() as run:
        assert_near(step(model), step(reference))
    reasons = tsharded.unfused(model).values()
    if family in OWN_ATTENTION:
        assert len(reasons) == 2
        assert all("self_attn" in reason and "experts" not in reason for reason in reasons)
    else:
        assert (run.call_count, list(reasons)) == (2, [])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fp8 on a CPU")
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_is_as_near_to_fp32_as_its_own_code(family, precision):
    reference = build(family)
    if precision == "fp8":  # The model's own code cannot multiply its experts in fp8.
        precision = tsharded.Precision(fp8="tensorwise", fp8_exclude="*.experts")
    fused = sharded(reference, precision=precision)
    own = sharded(reference, precision=precision, fuse=False)
    errors = {fused: {}, own: {}}
    for seed in range(16):
        exact = step(reference, seed)
        for model, sums in errors.items():
            for name, actual in step(model, seed).items():
                sums[name] = sums.get(name, 0) + (actual - exact[name]).square().sum().item()
    ratios = {name: (errors[fused][name] / errors[own][name]) ** 0.5 for name in exact}
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 1.25} == {}
    assert family in OWN_ATTENTION or tsharded.unfused(fused) == {}


@pytest.mark.parametrize("options", [{"recompute": True}, {"units": "parts"}])
def test_recomputation_and_experts_that_are_a_unit_change_no_bit(options):
    reference = build("Mixtral", router_jitter_noise=0.1)  # It edits the norm's output in place.
    if "units" in options:
        block = reference.model.layers[0]
        options = {"units": [type(block), type(block.mlp.experts)]}
    model = sharded(reference, **options)
    torch.testing.assert_close(step(model), step(sharded(reference)), rtol=0, atol=0)
    assert tsharded.unfused(model) == {}


def test_hooks_in_the_mixture_run_and_leave_the_block_fused():
    reference = build()
    model = sharded(reference)
    for each in (model, reference):
        mixture = each.model.layers[0].mlp
        mixture.register_forward_hook(lambda _, __, output: 2 * output)
        mixture.experts.register_forward_pre_hook(lambda _, args: (-args[0], *args[1:]))
    assert_near(step(model), step(reference))
    assert tsharded.unfused(model) == {}


def test_a_block_that_asks_what_its_mixture_is_runs_its_own_code():
    reference = build()
    block_class = type(reference.model.layers[0])

    class Asking(block_class):
        def forward(self, hidden_states, position_embeddings=None, attention_mask=None, **_):
            x = self.input_layernorm(hidden_states)
            x, _ = self.self_attn(x, position_embeddings, attention_mask)
            x = hidden_states + x
            scale = 2 if isinstance(self.mlp, torch.nn.Module) else 1
            return x + scale * self.mlp(self.post_attention_layernorm(x))

    for block in reference.model.layers:
        block.__class__ = Asking
    model = sharded(reference)
    assert_near(step(model), step(reference))
    assert "uses `mlp`" in tsharded.unfused(model)["model.layers.0"]


def test_a_backward_from_the_routers_alone_and_one_of_second_order():
    def results(model):
        output = model(tokens(), output_router_logits=True)
        output.router_logits[-1].float().square().mean().backward()
        from_router = {f"router's {name}": grad.clone() for name, grad in gradients(model).items()}
        model.zero_grad()
        embedded = torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(0))
        embedded = embedded.to(output.logits).requires_grad_()
        loss = model(inputs_embeds=embedded).logits.float().square().mean()
        (slope,) = torch.autograd.grad(loss, embedded, create_graph=True)
        slope.float().square().sum().backward()
        return {name: grad for name, grad in (from_router | gradients(model)).items() if grad.any()}

    reference = build(attn_implementation="eager")
    assert_near(results(sharded(reference)), results(reference))


def test_an_implementation_that_is_chosen_later_is_honoured():
    model = sharded(build())
    model.set_experts_implementation("eager")
    assert set(tsharded.unfused(model).values()) == {
        "its mlp.experts runs on experts_implementation='eager'. Leave that unset before `shard`"
    }


def test_experts_with_a_registry_of_their_own_keep_their_implementation():
    from transformers.integrations import moe

    class Registry(moe.ExpertsInterface):
        _global_mapping: ClassVar = {"auto": moe.batched_mm_experts_forward}

    @moe.use_experts_implementation(experts_interface=Registry())
    class Quantized(torch.nn.Module):
        pass

    reference = build()
    reference.model.layers[1].mlp.experts.__class__ = Quantized
    model = sharded(reference)
    assert_near(step(model), step(reference))
    assert "a registry of their own" in tsharded.unfused(model)["model.layers.0"]


@pytest.mark.parametrize("recompute", [True, *slow(False)])
@pytest.mark.parametrize("targets", [[], *slow(["q_proj"])])
def test_lora_on_stacked_weights(targets, recompute):
    import peft

    stacked = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=4, target_modules=targets, target_parameters=stacked, init_lora_weights=False
    )
    reference = peft.get_peft_model(build(), config)
    model = copy.deepcopy(reference)
    tsharded.shard(model, units=list(model.base_model.model.model.layers), recompute=recompute)
    assert_near(step(model), step(reference))
    # PEFT gives the experts a new class in each forward, which must not cost a new probe.
    with spy_on_experts() as whole, mock.patch.object(recognise, "in_new_thread") as probe:
        step(model)
    assert (whole.call_count, probe.call_count) == (4 if recompute else 2, 0)
    reasons = tsharded.unfused(model).values()
    assert len(reasons) == 2 * len(targets)
    assert not any("experts" in reason for reason in reasons)


@pytest.mark.slow
def test_a_compiled_block_runs_transformers_own_experts():
    reference = build()
    model = sharded(reference)
    backend = Backend()
    for block in model.model.layers:
        block.compile(backend=backend, fullgraph=True)
    assert_near(step(model), step(reference))
    assert all("torch.compile" in reason for reason in tsharded.unfused(model).values())


def test_the_plan_runs_the_fused_experts_on_the_gpus_that_do():
    model = build().cpu()

    def peak(fuse):
        inputs = {"input_ids": torch.zeros(4, 512, dtype=torch.long)}
        return tsharded.plan(model, world_size=8, inputs=inputs, fuse=fuse).peak_bytes

    with spy_on() as run:
        assert peak(True) < 0.7 * peak(False)
    assert run.called
    assert model.get_experts_implementation() == {"": "auto"}

    with spy_on_experts() as whole:
        tsharded.plan(model, world_size=8, seq_len=16, gpu="a100")
    assert not whole.called
