"""Who gets which experts, what is refused, and files that move between layouts."""

import itertools

import pytest
import torch
import torch.distributed as dist
import transformers

import tsharded
from tests.expert_parallel.support import experts_in, learn, mixture, pair_of, train_with_clipping
from tests.models import build
from tests.parity import Batch, assert_close
from tests.ranks import on_first
from tsharded.comm.mesh import own_rows
from tsharded.params.dealt import Deal


def test_a_hand_is_what_an_all_gather_of_the_counterparts_shards_gives():
    for experts, ranks, size in itertools.product(range(1, 40), (2, 4, 6, 16), (2, 3, 4, 16)):
        if ranks % size:
            continue
        deal = Deal(experts, ranks, size)
        for neighbour in range(size):
            gathered = [None] * deal.gathered_rows(neighbour)
            for place, rank in enumerate(range(neighbour, ranks, size)):
                held = range(experts)[own_rows(experts, rank, ranks)]
                rows = range(len(gathered))[own_rows(len(gathered), place, ranks // size)]
                assert len(held) <= len(rows)
                gathered[rows.start : rows.start + len(held)] = held
            hand = deal.hand(neighbour)
            assert gathered == hand + [None] * (len(gathered) - len(hand))


@pytest.mark.ranks(4)
def test_a_checkpoint_moves_between_layouts(tmp_path):
    def start(size):
        return pair_of(mixture("qwen3_moe"), expert_parallel=size)

    pair = start(4)
    for size in (1, 2):
        train_with_clipping(pair)
        tsharded.save(tmp_path / str(size), pair.model, pair.optimizers[0])
        fresh = start(size)
        pair.model, pair.optimizers[0] = fresh.model, fresh.optimizers[0]
        tsharded.load(tmp_path / str(size), pair.model, pair.optimizers[0])
    train_with_clipping(pair)


@pytest.mark.ranks(4)
def test_loading_by_rows_and_export_are_of_the_whole_model(tmp_path):
    reference = mixture("mixtral")
    on_first(reference.save_pretrained, tmp_path / "in")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(reference.config)
    tsharded.shard(model, precision="fp32", weights=tmp_path / "in", expert_parallel=2)
    batch = Batch(0, dist.get_rank())
    assert_close(learn(model, batch), learn(reference, batch))
    tsharded.export(tmp_path / "out", model)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), reference.cpu().state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("experts", "size", "cause"),
    [
        (8, 3, "does not divide the 4 ranks"),
        (8, 0, "Pass a number of ranks"),
        (6, 4, "without an expert: the 6 in 'model.layers.0.mlp.experts' are held by 3 of 4"),
        (None, 2, "no experts to deal out in this LlamaForCausalLM"),
    ],
)
def test_what_cannot_be_dealt_is_refused_and_leaves_the_model_whole(experts, size, cause):
    model = mixture("mixtral", experts) if experts else build("llama")
    with pytest.raises(ValueError, match=cause):
        tsharded.shard(model, expert_parallel=size)
    assert {type(param) for param in model.parameters()} == {torch.nn.Parameter}


@pytest.mark.ranks(2)
def test_ranks_must_agree_on_the_size():
    with pytest.raises(ValueError, match="rank 0 has expert_parallel=1, rank 1 has expert_par"):
        tsharded.shard(mixture("mixtral"), expert_parallel=1 + dist.get_rank())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("size", [1, 2])
def test_stats_counts_each_experts_tokens_on_all_ranks_once(size):
    pair = pair_of(mixture("mixtral"), expert_parallel=size, recompute=True)
    expected = torch.zeros(8, dtype=torch.int64)

    def count(_, arguments):
        expected.add_(arguments[1].flatten().bincount(minlength=8).cpu())

    experts_in(pair.reference)[1].register_forward_pre_hook(count)
    for _ in range(2):
        load = tsharded.stats(pair.model)["expert_load"]
        assert load["model.layers.1.mlp.experts"] == expected.tolist()
        expected.zero_()
        pair.backward(learn)
    assert sum(load["model.layers.0.mlp.experts"]) == 2 * (2 * 7 + 2 * 8)


@pytest.mark.ranks(2)
def test_altered_experts_are_refused_and_still_have_their_load_counted():
    model = mixture("mixtral")
    experts = experts_in(model)[0]
    experts.forward = experts.forward
    with pytest.raises(ValueError, match="its forward has been replaced"):
        tsharded.shard(model, expert_parallel=2)
    del experts.forward
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Tanh())
    with pytest.raises(ValueError, match="its down_proj is pruned, parametrized"):
        tsharded.shard(model, expert_parallel=2)
    assert len(tsharded.stats(tsharded.shard(model))["expert_load"]) == 2
