"""With context parallelism, a model trains as it does unsharded on the distinct batches."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import tsharded
from tests.context_parallel.support import (
    build,
    learning,
    split_pair,
    text,
    tokens_seen_by,
)
from tests.expert_parallel.support import train_with_clipping
from tests.pairs import slow
from tests.parity import Batch, assert_close, whole
from tests.pool import DEVICE
from tests.ranks import everyones
from tsharded.cli.train.packed_attention import Packing, call_with_rows, register
from tsharded.fused.loss import head


@pytest.mark.cuda
@pytest.mark.each_value
@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "family", ["Llama", "deepseek_v3", "gpt_oss", *slow("mixtral", "qwen3_moe")]
)
@pytest.mark.parametrize("neighbours", [2, 4])
@pytest.mark.parametrize("lean", [False, True])
def test_training_with_padding_and_clipping_matches_unsharded(family, neighbours, lean):
    changes = {"router_aux_loss_coef": 0.5, "output_router_logits": True}
    model = build(family, **(changes if family in ("mixtral", "qwen3_moe", "gpt_oss") else {}))
    pair = split_pair(model, neighbours, recompute=lean, fuse_loss=lean)
    lengths = tokens_seen_by(pair.model.model.layers[1].mlp)
    train_with_clipping(pair, learning(neighbours, padded=True))
    assert lengths
    assert max(lengths) <= -(-14 // neighbours)


@pytest.mark.each_value
@pytest.mark.ranks(4, 3)
@pytest.mark.parametrize(("heads", "key_heads"), [(8, 1), (6, 2), (2, 2), (14, 2), (5, 5)])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("length", [4, 9, 3])
def test_any_numbers_of_heads_and_tokens(heads, key_heads, attention, length):
    model = build(
        "Qwen3",
        head_dim=8,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        attn_implementation=attention,
    )
    split_pair(model, fuse_loss=True).train(learning(length=length), steps=1)


_SPECIAL = {
    "window": ("Mistral", {"sliding_window": 3}),
    "soft cap": ("Gemma2", {"final_logit_softcapping": 1.0}),
    "sinks of uneven heads": ("gpt_oss", {"num_attention_heads": 3, "num_key_value_heads": 1}),
    "angles by length": (
        "Llama",
        {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    ),
    "scale by given positions": (
        "Ministral3",
        {
            "head_dim": 8,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 4,
                "llama_4_scaling_beta": 2.0,
            },
        },
    ),
    "scale by position": (
        "Llama4",
        {
            "head_dim": 8,
            "intermediate_size_mlp": 48,
            "num_local_experts": 2,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 4,
            "floor_scale": 3,
            "attn_scale": 2.0,
        },
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.each_value
@pytest.mark.parametrize("feature", _SPECIAL)
@pytest.mark.parametrize("checkpointing", [True, False])
def test_what_sets_an_attention_apart_is_kept(feature, checkpointing):
    family, changes = _SPECIAL[feature]
    model = build(family, **changes)
    if checkpointing:
        model.gradient_checkpointing_enable()
    split_pair(model, fuse_loss=True).train(learning(), steps=1)


@pytest.mark.ranks(2)
def test_positions_that_start_again_keep_examples_apart():
    positions = torch.tensor([[*range(4), *range(9)], [*range(8), *range(5)]], device=DEVICE)
    split_pair(build()).train(learning(position_ids=positions, use_cache=False), steps=1)


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("family", "own"), [("Llama", "sdpa"), ("gpt_oss", "eager")])
def test_packed_attention_sees_whole_examples(family, own):
    pair = split_pair(build(family), recompute=True)
    pair.model.config._attn_implementation = register(own)
    lengths = [[4, 9], [8, 5]]

    def learn(model, batch):
        tokens = text(batch, 2)["input_ids"]
        if model is pair.model:
            logits = call_with_rows(model, tokens, Packing.of(lengths, 13, tokens.device)).logits
        else:
            examples = tokens.flatten().split([*lengths[0], *lengths[1]])
            logits = torch.cat([model(example[None]).logits[0] for example in examples])
        F.cross_entropy(logits.flatten(0, -2), tokens.flatten()).backward()

    pair.train(learn, steps=1)


@pytest.mark.ranks(2)
def test_a_mask_for_each_head_goes_to_that_head():
    allowed = torch.rand(2, 4, 13, 13, generator=torch.Generator().manual_seed(0)) < 0.5
    mask = (allowed | torch.eye(13, dtype=torch.bool)).to(DEVICE)
    split_pair(build()).train(learning(attention_mask=mask), steps=1)


@pytest.mark.ranks(2)
def test_no_mask_is_made_where_the_model_makes_none():
    model = split_pair(build()).model
    attend = mock.Mock(wraps=F.scaled_dot_product_attention)
    with mock.patch.object(F, "scaled_dot_product_attention", attend):
        model(**text(Batch(0, 0), 2))
    assert [call.args[0].shape for call in attend.call_args_list] == [(2, 2, 13, 8)] * 2
    assert all(call.kwargs["attn_mask"] is None for call in attend.call_args_list)


@pytest.mark.ranks(3)
def test_outputs_are_whole_and_a_loss_of_them_trains_right():
    def learn(model, batch):
        inputs = {"input_ids": text(batch, 3)["input_ids"]}
        output = model(**inputs, output_hidden_states=True, output_router_logits=True)
        tensors = [output.logits, *output.hidden_states, *output.router_logits]
        assert {type(tensor) for tensor in tensors} == {torch.Tensor}
        sum(tensor.cumsum(-2).square().mean() for tensor in tensors).div(20).backward()
        return tensors

    pair = split_pair(build("mixtral"))
    ours, theirs = pair.backward(learn)
    torch.testing.assert_close(ours, theirs[0], rtol=0, atol=1e-5)
    pair.check_gradients()


@pytest.mark.ranks(2)
def test_the_gradient_of_an_input_is_whole():
    def learn(model, batch):
        generator = torch.Generator().manual_seed(0)
        embeddings = torch.randn(2, 13, 32, generator=generator).to(DEVICE).requires_grad_()
        model(inputs_embeds=embeddings, labels=text(batch, 2)["labels"]).loss.backward()
        return embeddings.grad

    pair = split_pair(build())
    ours, theirs = pair.backward(learn)
    assert_close(ours, theirs[0], "the embeddings' gradient")
    pair.check_gradients()


@pytest.mark.ranks(2)
def test_each_rank_takes_the_fused_loss_of_its_own_tokens():
    pair = split_pair(build(), fuse_loss=True)
    inputs = text(Batch(0, 0), 2)
    with mock.patch.object(head, "chunked_loss", wraps=head.chunked_loss) as chunked:
        output = pair.model(**inputs)
    assert output.logits is None
    assert chunked.call_args.args[0].shape == (13, 32)
    assert_close(output.loss, pair.reference(**inputs).loss)


@pytest.mark.ranks(3)
def test_the_loss_of_each_token_is_whole():
    def learn(model, batch):
        tokens = text(batch, 3)["input_ids"]
        hidden = model.model(tokens).last_hidden_state
        if model is pair.model:
            losses = tsharded.linear_cross_entropy(hidden, model.lm_head, tokens, reduction="none")
        else:
            losses = F.cross_entropy(model.lm_head(hidden).mT, tokens, reduction="none")
        losses.sum(1).div(50).square().sum().backward()
        return losses

    pair = split_pair(build())
    ours, theirs = pair.backward(learn)
    assert_close(ours, theirs[0], "the losses")
    pair.check_gradients()


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_classifier_pools_over_whole_sequences():
    from transformers import LlamaForSequenceClassification

    def learn(model, batch):
        inputs = text(batch, 2, padded=True)
        inputs["input_ids"] = inputs["input_ids"] * inputs["attention_mask"]
        model(**inputs | {"labels": torch.tensor([0, 1], device=DEVICE)}).loss.backward()

    split_pair(LlamaForSequenceClassification(build().config)).train(learn, steps=1)


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_microbatches_of_different_lengths_accumulate_in_any_order():
    def learn(model, batch):
        losses = [model(**text(batch, 2, length)).loss for length in (13, 6, 9)]
        for index in (1, 0, 2):
            losses[index].backward()

    split_pair(build(), recompute=True, fuse_loss=True).train(learn, steps=2)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_gradients_can_be_differentiated_again():
    def learn(model, batch):
        embeddings = torch.linspace(-9, 9, 832).sin().view(2, 13, 32).to(DEVICE).requires_grad_()
        loss = model(inputs_embeds=embeddings, labels=text(batch, 2)["labels"]).loss
        (gradient,) = torch.autograd.grad(loss, embeddings, create_graph=True)
        gradient.square().sum().mul(100).backward()

    split_pair(build(attn_implementation="eager")).train(learn, steps=1)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_with_dropout_a_recomputed_block_drops_the_same():
    gradients = []
    for recompute in (False, True):
        model = split_pair(build(attention_dropout=0.5), recompute=recompute).model
        torch.manual_seed(dist.get_rank())
        loss = learning()(model, Batch(0, 0))
        gradients.append({name: whole(param.grad) for name, param in model.named_parameters()})
    torch.testing.assert_close(*gradients)
    losses = [torch.empty_like(loss) for _ in range(2)]
    dist.all_gather(losses, loss)
    assert losses[0] == losses[1] != model.eval()(**text(Batch(0, 0), 2)).loss


@pytest.mark.ranks(2)
def test_a_copy_of_the_model_splits_too():
    pair = split_pair(build(), fuse_loss=True)
    pair.model = copy.deepcopy(pair.model)
    lengths = tokens_seen_by(pair.model.model.layers[0].mlp)
    pair.backward(learning(length=12))
    pair.check_gradients()
    assert lengths == [6]


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_neighbours_that_are_seeded_alike_drop_out_differently_and_stay_in_step():
    model = split_pair(build("Phi3", resid_pdrop=0.5)).model
    kept = []
    dropout = model.model.layers[0].resid_mlp_dropout
    dropout.register_forward_hook(lambda *call: kept.append((call[2][0, :6] != 0).tolist()))
    torch.manual_seed(0)
    for _ in range(2):
        model(**text(Batch(0, 0), 2))
    first, second = everyones((kept, torch.rand(3, device=DEVICE).tolist()))
    masks = [*first[0], *second[0]]
    assert len(set(map(repr, masks))) == 4
    assert first[1] == second[1]


@pytest.mark.ranks(2)
def test_without_dropout_the_random_state_stays_as_it_is():
    model = split_pair(build()).model
    state = torch.get_rng_state()
    learning()(model, Batch(0, 0))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_blocks_in_the_checkpointing_wrapper_of_torch_are_split():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = build(use_cache=False)
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    pair = split_pair(model)
    lengths = tokens_seen_by(pair.model.model.layers[0].mlp)
    pair.backward(learning(length=12))
    pair.check_gradients()
    assert set(lengths) == {6}


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_kernel_for_gpus_is_not_probed_and_gets_whole_positions():
    from transformers import AttentionInterface

    calls = []

    def flash(module, *args, **options):
        calls.append((module.config._attn_implementation, options["position_ids"].shape))
        return AttentionInterface()["sdpa"](module, *args, **options)

    model = build()
    model.config._attn_implementation = "a_flash_kernel"
    with mock.patch.dict(AttentionInterface._global_mapping, a_flash_kernel=flash):
        pair = split_pair(model)
        assert not calls
        pair.train(learning(), steps=1)
    assert set(calls) == {("a_flash_kernel", (1, 13))}
