"""Training with `expert_parallel`, against unsharded training and against plain sharding."""

import copy
from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist

import tsharded
from tests.expert_parallel.support import (
    FAMILIES,
    experts_in,
    learn,
    mixture,
    pair_of,
    tokens_of,
    train_with_clipping,
)
from tests.parity import Batch, assert_close, whole
from tests.scale.layouts import mesh_for


@pytest.mark.each_value
@pytest.mark.ranks(4)
@pytest.mark.both_transports
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_training_matches_unsharded(family, size):
    model = mixture(family, output_router_logits=True)
    train_with_clipping(pair_of(model, expert_parallel=size))


def without_odd_pairs(module, arguments):
    """Send the tokens of experts 2, 3, 6 and 7 to others. Those four are the odd ranks'."""
    tokens, chosen, weights = arguments
    return tokens, chosen & ~2, weights


@pytest.mark.each_value
@pytest.mark.ranks(4)
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_whose_experts_get_no_token_has_zero_gradients(family, size, implementation):
    model = mixture(family, experts_implementation=implementation)
    for experts in experts_in(model):
        experts.register_forward_pre_hook(without_odd_pairs)
    pair = pair_of(model, expert_parallel=size)
    train_with_clipping(pair)
    learn(model, Batch(0, dist.get_rank()))
    assert bool(experts_in(model)[0].down_proj.grad.to_local().any()) == (dist.get_rank() % 2 == 0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("experts", "size"), [(2, 2), (3, 2), (5, 2), (6, 2), (7, 4), (10, 2)])
def test_the_ranks_need_not_divide_the_experts(experts, size):
    train_with_clipping(pair_of(mixture("gpt_oss", experts), expert_parallel=size))


@pytest.mark.cuda
@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "options",
    [{"recompute": True}, {"reshard": False, "recompute": True}, {"offload": True}, {"units": []}],
    ids=str,
)
def test_it_combines_with_the_other_options(options):
    model = mixture("deepseek_v3")
    options = {"units": list(model.model.layers)} | options
    train_with_clipping(pair_of(model, expert_parallel=2, **options), steps=3)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("replicas_only", [False, True])
def test_replicas_accumulate_with_no_sync(replicas_only):
    mesh = mesh_for(1, 2, 2, 1)["replica", "shard"]
    pair = pair_of(mixture("mixtral"), expert_parallel=2, mesh=mesh)

    def accumulate(model, batch):
        if model is pair.model:
            with tsharded.no_sync(model, replicas_only=replicas_only):
                learn(model, batch._replace(step=9))
        else:
            learn(model, batch._replace(step=9))
        return learn(model, batch)

    train_with_clipping(pair, accumulate)


@pytest.mark.each_value
@pytest.mark.ranks(4)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("family", "experts"), [("qwen3_moe", 8), ("gpt_oss", 6)])
def test_lora_on_the_stacks_matches_unsharded(family, experts, recompute):
    config = peft.LoraConfig(
        r=2,
        target_modules=["q_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(mixture(family, experts), config)
    train_with_clipping(pair_of(model, expert_parallel=2, recompute=recompute))


@pytest.mark.ranks(4)
def test_a_penalty_on_the_gradients_of_experts_is_differentiated():
    model = mixture("mixtral", experts_implementation="eager", attn_implementation="eager")
    pair = pair_of(model, expert_parallel=2)
    world = dist.get_world_size()
    for each, ranks in zip(pair.models, ([dist.get_rank()], range(world)), strict=True):
        batches = [tokens_of(0, rank) for rank in ranks]
        loss = sum(each(input_ids=tokens, labels=tokens).loss for tokens in batches) / len(batches)
        (grad,) = torch.autograd.grad(loss, experts_in(each)[0].down_proj, create_graph=True)
        penalty = grad.square().sum()
        (penalty.full_tensor() if each is pair.model else penalty).backward()
    pair.check_gradients()


@pytest.mark.ranks(4)
def test_gathered_has_all_experts_and_needs_no_neighbour():
    pair = pair_of(mixture("gpt_oss"), expert_parallel=2)
    with tsharded.gathered(pair.model), torch.no_grad():
        for model in pair.models:
            experts_in(model)[0].down_proj[5] *= 2
        assert_close(*(experts_in(model)[0].down_proj for model in pair.models))
        if dist.get_rank() == 1:
            assert_close(*(model(tokens_of(0, 0)).logits for model in pair.models))
    train_with_clipping(pair)


@pytest.mark.ranks(2)
def test_generation_and_a_copy_of_the_model_match_unsharded():
    pair = pair_of(mixture("mixtral"), expert_parallel=2)
    prompt = tokens_of(0, dist.get_rank())[:1]
    ours, theirs = (
        model.eval().generate(prompt, max_new_tokens=3, use_cache=True, eos_token_id=None)
        for model in (copy.deepcopy(pair.model), pair.reference)
    )
    assert torch.equal(ours, theirs)


@pytest.mark.cuda
@pytest.mark.each_value
@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "options", [{"expert_parallel": 4}, {"expert_parallel": 2, "recompute": True}], ids=str
)
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_fused_experts_match_plain_sharding_to_rounding(family, precision, options):
    """With one layer. In a second, rounding would send some token to another expert."""
    models = [
        tsharded.shard(mixture(family, width=64, num_hidden_layers=1), precision=precision, **each)
        for each in (options, {})
    ]
    for step in range(2):  # The second one prefetches.
        losses = [learn(model, Batch(step, dist.get_rank())) for model in models]
        assert_close(*losses, "the loss", tolerance=2e-2)
    assert tsharded.unfused(models[0]) == tsharded.unfused(models[1])
    for (name, ours), theirs in zip(
        models[0].named_parameters(), models[1].parameters(), strict=True
    ):
        expected = whole(theirs.grad)
        error = (whole(ours.grad) - expected).norm() / expected.norm()
        assert error < (0.03 if precision == "bf16" else 0.15), name


@pytest.mark.each_value
@pytest.mark.ranks(4)
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_forward_inside_gathered_is_recomputed_with_all_experts(size, reentrant):
    model = mixture("mixtral")
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    pair = pair_of(model, expert_parallel=size, recompute=reentrant is None)

    def backward_after_the_block(model, batch):
        tokens = tokens_of(*batch)
        with tsharded.gathered(model) if model is pair.model else nullcontext():
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()

    train_with_clipping(pair, backward_after_the_block)
    train_with_clipping(pair, steps=1)


@pytest.mark.ranks(2)
def test_a_hook_and_a_later_forward_see_all_experts():
    pair = pair_of(mixture("mixtral"), expert_parallel=2)
    shapes = []

    def without_expert_1(forward, tokens, chosen, weights):
        return forward(tokens, chosen, weights * (chosen != 1))

    for model in pair.models:
        experts = experts_in(model)[0]
        experts.register_forward_hook(lambda module, *_: shapes.append(len(module.down_proj)))
        experts.forward = partial(without_expert_1, experts.forward)
    train_with_clipping(pair)
    assert set(shapes) == {8}


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_compiled_blocks_match_unsharded():
    pair = pair_of(mixture("mixtral"), expert_parallel=2)
    for layer in pair.model.model.layers:
        layer.compile(backend="aot_eager")
    train_with_clipping(pair)
