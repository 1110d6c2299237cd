"""Fused blocks compute what the model's own code does, in all the ways that a model is used."""

import copy
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tsharded
from tests.fused.families import (
    FAMILIES,
    VOCABULARY,
    assert_near,
    build,
    gradients,
    sharded,
    spy_on,
    step,
    tokens,
)
from tests.hooks.compiling import Backend
from tests.pairs import slow
from tests.pool import DEVICE

pytestmark = pytest.mark.ranks(2)

_IN_MAKE_TEST = {("Llama", "fp8")}
_BATCHES = 16  # One batch's error in a tensor of 32 elements is mostly luck, so several add up.


@pytest.mark.filterwarnings("ignore:fp8 on a CPU")
@pytest.mark.parametrize(
    ("family", "precision"),
    [
        pytest.param(*case, marks=[] if case in _IN_MAKE_TEST else pytest.mark.slow)
        for precision in ("bf16", "fp8")
        for case in [(family, precision) for family in FAMILIES]
    ],
)
def test_a_family_is_fused_whole_and_is_as_near_to_fp32_as_its_own_code(family, precision):
    reference = build(family)
    fused = sharded(reference, precision=precision)
    own = sharded(reference, precision=precision, fuse=False)
    assert tsharded.unfused(fused) == {}

    errors = {fused: {}, own: {}}
    with spy_on() as run:
        for seed in range(_BATCHES):
            exact = step(reference, seed)
            for model, sums in errors.items():
                for name, actual in step(model, seed).items():
                    sums[name] = sums.get(name, 0) + (actual - exact[name]).square().sum().item()
    assert run.call_count == 2 * _BATCHES
    assert tsharded.unfused(fused) == {}
    ratios = {name: (errors[fused][name] / errors[own][name]) ** 0.5 for name in exact}
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 1.25} == {}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Gemma3", {}),
        ("Cohere", {}),  # A parallel block whose rotation mixes neighbours.
        ("SmolLM3", {"no_rope_layers": [1, 0]}),
        ("Llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        pytest.param("Starcoder2", {}, marks=pytest.mark.slow),
        pytest.param("Phi", {"qk_layernorm": True}, marks=pytest.mark.slow),
    ],
)
def test_a_block_is_fused_as_what_it_computes(family, changes):
    reference = build(family, **changes)
    model = sharded(reference)
    assert tsharded.unfused(model) == {}
    actual, expected = step(model), step(reference)
    for name in [name for name in expected if name.endswith("k_layernorm.bias")]:
        del actual[name], expected[name]
    assert_near(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Gemma3"])
def test_the_triton_kernels_compute_a_whole_block(family):
    reference = build(family)
    assert_near(step(sharded(reference, kernels="triton")), step(reference))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fp8 on a CPU")
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_the_loss_curve_stays_within_a_percent_of_the_unfused_one(precision):
    def curve(fuse):
        model = sharded(build(initializer_range=0.02), precision=precision, fuse=fuse)
        optimizer = tsharded.AdamW(model.parameters(), lr=1e-3)
        losses = []
        for seed in range(40):
            ids = (tokens(seed, (4, 1)) + torch.arange(24, device=DEVICE)) % VOCABULARY
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    unfused = curve(False)
    assert unfused[-1] < 0.7 * unfused[0]
    assert curve(True) == pytest.approx(unfused, rel=0.01)


@pytest.mark.parametrize("implementation", ["sdpa", *slow("eager")])
@pytest.mark.parametrize("case", ["padded", "packed"])
def test_masks_and_positions_reach_attention(case, implementation):
    reference = build(attn_implementation=implementation)
    positions = torch.arange(24, device=DEVICE).expand(2, -1)
    inputs = {"attention_mask": (positions % 3 != 1).long()}
    if case == "packed":
        inputs = {"position_ids": positions % 6, "use_cache": False}
    with spy_on() as run:
        assert_near(step(sharded(reference), **inputs), step(reference, **inputs))
    assert run.call_count == 2


def test_dropout_draws_the_masks_that_the_models_own_code_does():
    reference = build("Phi3", resid_pdrop=0.3, attention_dropout=0.3)
    model, own = sharded(reference), sharded(reference, fuse=False)
    with spy_on() as run:
        for training in (True, False):
            assert_near(step(model.train(training)), step(own.train(training)))
    assert run.call_count == 4


def test_a_cache_continues_a_sequence():
    reference = build("Mistral").eval()
    model = sharded(reference)
    ids = tokens()
    with spy_on() as run, torch.inference_mode():
        cache = model(ids[:, :-1]).past_key_values
        last = model(ids[:, -1:], past_key_values=cache).logits
        assert_near({"": last.float()}, {"": reference(ids).logits[:, -1:]})
        assert run.call_count == 4
        assert model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (2, 26)


def test_transformers_records_hidden_states_and_attentions_of_fused_blocks():
    reference = build(attn_implementation="eager")
    model = sharded(reference)

    def recorded(model):
        output = model(tokens(), output_hidden_states=True, output_attentions=True)
        return dict(enumerate(each.float() for each in output.hidden_states + output.attentions))

    with spy_on() as run:
        actual = {str(index): each for index, each in recorded(model).items()}
    assert run.call_count == 2
    assert_near(actual, {str(index): each for index, each in recorded(reference).items()})
    assert tsharded.unfused(model) == {}


@pytest.mark.parametrize("start", ["key", "block"])
def test_backward_may_start_inside_a_unit(start):
    def run(model):
        outputs = []
        model.model.layers[0].register_forward_hook(lambda *given: outputs.append(given[2]))
        keys = model(tokens()).past_key_values.layers[0].keys
        (keys if start == "key" else outputs[0]).float().square().mean().backward()
        return {name: grad for name, grad in gradients(model).items() if grad.any()}

    reference = build()
    unit = reference.model.layers[0] if start == "key" else reference.model
    assert_near(run(sharded(reference, units=[type(unit)])), run(reference))


def test_the_parts_of_a_very_large_block_may_be_units():
    reference = build("Qwen3")
    block = reference.model.layers[0]
    model = sharded(reference, units=[type(block), type(block.mlp), type(block.self_attn)])
    with spy_on() as run:
        for seed in range(2):
            assert_near(step(model, seed), step(reference, seed))
    assert run.call_count == 4


@pytest.mark.slow
def test_layers_that_are_units_are_called():
    reference = build()
    model = sharded(reference, units=[torch.nn.Linear])
    assert_near(step(model), step(reference))
    assert "is a unit of its own" in tsharded.unfused(model)["model.layers.0"]


@pytest.mark.parametrize("how", ["recompute", "transformers", *slow("reentrant", "selective")])
def test_checkpointing_gives_the_same_gradients(how):
    reference = build(use_cache=False)
    model = sharded(reference, recompute=how == "recompute")
    if how != "recompute":
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    if how == "selective":
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        function = partial(checkpoint, use_reentrant=False, context_fn=contexts)
        for block in model.model.layers:
            block._gradient_checkpointing_func = function
    with spy_on() as whole, spy_on("MlpPlan") as part:
        assert_near(step(model), step(reference))
    assert (whole.call_count, part.call_count) == ((4, 0) if how == "recompute" else (0, 4))


def test_a_hook_may_be_removed_before_its_block_is_recomputed():
    reference = build()
    model = sharded(reference, recompute=True)
    for hooked in (False, True, False):
        model.zero_grad()
        layer = model.model.layers[0].mlp.up_proj
        handle = layer.register_forward_hook(lambda *_: None) if hooked else None
        loss = model(tokens(), labels=tokens()).loss
        if handle:
            handle.remove()
        loss.backward()
        expected = step(reference)
        del expected["logits"]
        assert_near(gradients(model), expected)


def test_second_order_gradients_match():
    def penalised(model):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(2, 8, 64, generator=generator).to(DEVICE, dtype).requires_grad_()
        output = model(inputs_embeds=x).logits.float().square().mean()
        (grad,) = torch.autograd.grad(output, x, create_graph=True)
        grad.float().square().sum().backward()
        return {name: grad for name, grad in gradients(model).items() if grad.any()}

    reference = build("Qwen3", attn_implementation="eager")
    dtype = torch.float32
    expected = penalised(reference)
    dtype = torch.bfloat16
    with spy_on() as run:
        assert_near(penalised(sharded(reference)), expected)
    assert run.call_count == 2


def test_forward_mode_runs_the_models_own_code():
    def tangent(model):
        x = model.model.embed_tokens(tokens()).detach()
        with forward_ad.dual_level():
            logits = model(inputs_embeds=forward_ad.make_dual(x, x.flip(0))).logits
            return {"tangent": forward_ad.unpack_dual(logits).tangent.float()}

    reference = build(attn_implementation="eager")
    assert_near(tangent(sharded(reference)), tangent(reference))


@pytest.mark.parametrize("family", ["Llama", *slow("Gemma3", "Phi")])
def test_gradients_may_be_batched(family):
    def jacobian(model):
        # One block is fused whole, and the other in parts.
        next(model.model.layers[0].mlp.children()).register_forward_hook(lambda *_: None)
        x = model.model.embed_tokens(tokens()).detach().requires_grad_()
        logits = model(inputs_embeds=x).logits[0, -1, :3]
        rows = torch.eye(3, dtype=logits.dtype, device=DEVICE)
        return {"rows": torch.autograd.grad(logits, x, rows, is_grads_batched=True)[0].float()}

    reference = build(family, attn_implementation="eager")
    assert_near(jacobian(sharded(reference)), jacobian(reference))


@pytest.mark.slow
def test_a_graph_can_be_used_twice():
    reference = build("Gemma3")
    model = sharded(reference)
    loss = model(tokens(), labels=tokens()).loss
    loss.backward(retain_graph=True)
    first = gradients(model)
    model.zero_grad()
    loss.backward()
    assert_near(gradients(model), first, 0 if DEVICE == "cpu" else 0.01)


def test_lora_is_called_and_the_rest_is_fused():
    import peft

    reference = build()
    targets = ["q_proj", "gate_proj"]
    adapter = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    peft.inject_adapter_in_model(adapter, reference)
    model = sharded(reference)
    with spy_on("GatePlan") as gate, spy_on("NormPlan") as norm:
        assert_near(step(model), step(reference))
    assert (gate.call_count, norm.call_count) == (2, 5)
    assert "self_attn.q_proj is not a plain nn.Linear" in tsharded.unfused(model)["model.layers.0"]


@pytest.mark.filterwarnings("ignore:fp8 on a CPU")
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"keep_fp32": "*norm"}, None),
        ({"keep_fp32": "*.up_proj"}, "up_proj.weight' is gathered in torch.float32"),
        pytest.param(
            {"fp8": "tensorwise", "fp8_exclude": "*.down_proj"}, None, marks=pytest.mark.slow
        ),
        ({"fp8": "tensorwise", "fp8_exclude": "*.k_proj"}, "k_proj.weight' is not"),
        pytest.param({"compute": "fp16"}, None, marks=pytest.mark.slow),
    ],
)
def test_layers_keep_the_precision_that_was_chosen_for_them(settings, reason):
    reference = build("Qwen3")
    model = sharded(reference, precision=tsharded.Precision(**settings))
    assert_near(step(model), step(reference), 0.5 if "fp8" in settings else 0.08)
    found = tsharded.unfused(model).get("model.layers.0")
    assert found is None if reason is None else reason in found


def test_an_fp32_residual_stream_is_not_rounded():
    model = sharded(build())
    x = torch.randn(2, 8, 64, device=DEVICE)
    output = model(inputs_embeds=x, output_hidden_states=True)
    assert output.hidden_states[1].dtype == torch.float32
    assert "torch.float32" in tsharded.unfused(model)["model.layers.0"]


@pytest.mark.filterwarnings("ignore:fp8 on a CPU")
@pytest.mark.parametrize("how", [*slow("gathered"), "gathered in fp8", "autocast"])
def test_blocks_are_fused_inside_other_contexts(how):
    reference = build()
    model = sharded(reference, precision="fp8" if "fp8" in how else "bf16")
    context = torch.autocast(DEVICE, torch.bfloat16)
    with spy_on() as run, context if how == "autocast" else tsharded.gathered(model):
        output = model(tokens(), labels=tokens())
    output.loss.backward()
    assert run.call_count == 2
    assert_near({"logits": output.logits.float(), **gradients(model)}, step(reference))


def test_a_copy_of_a_sharded_model_uses_its_own_weights():
    reference = build()
    model = sharded(reference)
    step(model)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for param in model.parameters():
            param.zero_()
    with spy_on() as run:
        assert_near(step(twin), step(reference))
    assert run.call_count == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fp8 on a CPU")
@pytest.mark.parametrize(("precision", "recompute"), [("bf16", False), ("fp8", True)])
def test_compiled_blocks_run_their_own_code_and_share_a_graph(precision, recompute):
    reference = build()
    model = sharded(reference, precision=precision, recompute=recompute)
    backend = Backend("eager" if precision == "bf16" else "aot_eager")
    backend.in_place(model.model.layers)
    with spy_on() as run:
        assert_near(step(model), step(reference), 0.5 if precision == "fp8" else 0.08)
    assert (run.call_count, backend.graphs, backend.runs) == (0, 1, 2)
    assert "torch.compile" in tsharded.unfused(model)["model.layers.0"]


def test_unfused_says_why_nothing_was_probed():
    reference = build()
    for options, reason in [({"fuse": False}, "fuse=False"), ({"precision": "fp32"}, "fp32")]:
        reasons = tsharded.unfused(sharded(reference, **options))
        assert list(reasons) == ["model.layers.0", "model.layers.1"]
        assert reason in reasons["model.layers.0"]
    with pytest.raises(ValueError, match="not sharded"):
        tsharded.unfused(reference)


def test_ranks_must_agree_on_fusion():
    with pytest.raises(ValueError, match="fuse=True"):
        sharded(build(), fuse=torch.distributed.get_rank() == 0)
