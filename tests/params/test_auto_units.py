"""What `units="auto"` chooses."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from tests.models import WIDTH, Block, Stack, build, loss_of
from tests.parity import Pair
from tests.pool import DEVICE
from tsharded.params.auto_units import find_blocks
from tsharded.params.partition import partition
from tsharded.runtime.all_gather import AllGatherWork


def paths(model):
    names = {module: path for path, module in model.named_modules()}
    return [names[block] for block in find_blocks(model)]


def large():
    return Block(128, 256)


@pytest.mark.parametrize(
    ("name", "kinds", "count"),
    [
        ("llama", {"LlamaDecoderLayer"}, 2),
        ("gpt2", {"GPT2Block"}, 2),
        ("t5", {"T5Block"}, 4),
        ("vit", {"ViTLayer"}, 2),
        ("whisper", {"WhisperEncoderLayer", "WhisperDecoderLayer"}, 4),
        ("resnet", {"ResNetBasicLayer"}, 2),  # The first stage's two are too small.
    ],
)
def test_the_repeated_blocks_of_known_architectures(name, kinds, count):
    blocks = find_blocks(build(name))
    assert ({type(block).__name__ for block in blocks}, len(blocks)) == (kinds, count)


def test_small_blocks_stay_in_the_root():
    assert paths(Stack(large(), Block(), large())) == ["blocks.0", "blocks.2"]


def test_blocks_that_are_attributes():
    model = nn.Module()
    model.first, model.second, model.head = large(), large(), nn.Linear(512, 512)
    assert paths(model) == ["first", "second"]


def test_experts_are_not_units_because_ranks_call_different_ones():
    model = Stack(large(), large())
    model.blocks[0].experts = nn.ModuleList([large(), large()])
    assert paths(model) == ["blocks.0", "blocks.1"]


def test_a_tied_weight_belongs_to_the_nearest_unit_above_all_its_uses():
    model = Stack(Stack(), Stack())
    inner = model.blocks[0]
    inner.blocks[1].up.weight = inner.blocks[0].up.weight
    model.blocks[1].stem.weight = inner.stem.weight
    plan = partition(model, [Stack, Block])
    owners = {claim.path: plan.paths[u] for u, claims in plan.units.items() for claim in claims}
    assert owners["blocks.0.blocks.0.up.weight"] == "blocks.0"
    assert owners["blocks.0.blocks.0.up.bias"] == "blocks.0.blocks.0"
    assert owners["blocks.0.stem.weight"] == ""


def units_of(model):
    plan = partition(model, "auto")
    return [plan.paths[unit] for unit in plan.units]


@pytest.mark.parametrize("tied", [False, True])
def test_large_embeddings_and_heads_leave_the_root_unless_tied(tied):
    with torch.device("meta"):
        config = hf.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=tied)
        found = units_of(hf.LlamaForCausalLM(config))
    expected = ["", "model.embed_tokens", "model.layers.0", "lm_head"]
    assert found == (expected[::2] if tied else expected)


def test_a_layer_of_experts_is_split_but_recomputed_whole():
    with torch.device("meta"):
        model = hf.MixtralModel(hf.MixtralConfig(num_hidden_layers=1, vocab_size=100))
    assert units_of(model) == ["", "layers.0", "layers.0.mlp"]
    assert partition(model, "auto").blocks == [model.layers[0]]


def test_an_expert_stays_in_its_block_however_large_both_are():
    with torch.device("meta"):
        block = Block(1 << 13, 1 << 13)
        block.expert_0, block.shared = Block(1 << 15, 1 << 14), Block(1 << 14, 1 << 14)
        model = Stack(block, copy.deepcopy(block))
    assert units_of(model) == ["", "blocks.0", "blocks.0.shared", "blocks.1", "blocks.1.shared"]


def test_of_listed_units_the_blocks_are_recomputed():
    model = Stack(Stack(), Stack())
    blocks = [block for stack in model.blocks for block in stack.blocks]
    assert partition(model, [Stack, Block, nn.Linear]).blocks == blocks


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.body = nn.Sequential(Block())

    def forward(self, tokens, how):
        hidden = self.body(self.embedding(tokens))
        if how == "called":
            first = next(self.parameters())
            assert (first.dtype, first.shape) == (hidden.dtype, (50, WIDTH))
            return self.head(hidden + first.new_ones(WIDTH))
        if how == "listed":
            return self.head(hidden) * sum(
                param.square().mean() for param in self.head.parameters()
            )

        def fused(part):
            return F.linear(part, self.head.weight, self.head.bias)

        if how == "read":
            return fused(hidden) + self.head(hidden)
        return sum(checkpoint(fused, hidden + i, use_reentrant=how == "reentrant") for i in (0, 1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["called", "listed", "read", "reentrant", "checkpointed"])
def test_a_head_outside_the_root_may_be_read_as_a_fused_loss_does(how):
    def step(model, batch):
        tokens = torch.arange(batch.step, 40, 3 + batch.rank, device=DEVICE)
        loss_of(model(tokens, how)).backward()

    with mock.patch.multiple("tsharded.params.auto_units", VOCABULARY_ELEMENTS=100, MIN_ELEMENTS=1):
        model = Language()
        assert units_of(model) == ["embedding", "head", "body.0"]
        model.other = nn.Linear(WIDTH, 50)  # Each rank might call another.
        assert units_of(model) == ["", "body.0"]
        pair = Pair(Language(), units="auto")
    pair.train(step)
    pair.model = copy.deepcopy(pair.model)
    with mock.patch.object(
        AllGatherWork, "launch", autospec=True, side_effect=AllGatherWork.launch
    ) as gather:
        pair.backward(step)
    pair.check_gradients()
    assert isinstance(pair.model.head.weight, DTensor)
    # The embedding is not gathered for backward, and the head only if it is called or recomputed.
    assert gather.call_count == {"read": 4, "listed": 6}.get(how, 5)
