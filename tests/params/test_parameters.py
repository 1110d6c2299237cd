"""A sharded model keeps its identity, whatever kinds of parameter it has."""

import copy
import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import tsharded
from tests.models import WIDTH, Block, Stack, loss_of, rows
from tests.parity import Pair, assert_close, plain_step, sharded, whole
from tests.pool import DEVICE
from tsharded._compat import _collectives

pytestmark = [pytest.mark.ranks(3), pytest.mark.both_transports, pytest.mark.each_value]


def test_class_names_ties_and_attributes_are_kept():
    model = Stack()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.stem.weight.no_decay = True
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    signature = inspect.signature(model.forward)
    pair = Pair(model).train()
    assert pair.model is model
    assert type(model) is Stack
    assert inspect.signature(model.forward) == signature
    assert [name for name, _ in model.named_parameters(remove_duplicate=False)] == names
    assert model.blocks[2].up.weight is model.blocks[0].up.weight
    assert model.stem.weight.no_decay
    for param in model.parameters():
        assert isinstance(param, nn.Parameter)
        assert isinstance(param, DTensor)
        assert param.placements == (Shard(0),)


class Assorted(Block):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.one_row = nn.Parameter(torch.randn(1, WIDTH))
        self.empty = nn.Parameter(torch.empty(0, WIDTH))
        self.transposed = nn.Parameter(torch.randn(WIDTH, WIDTH).t() / 4)
        self.complex = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
        self.unused = nn.Parameter(torch.randn(5))
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)
        self.mask = nn.Parameter(torch.arange(WIDTH) > 1, requires_grad=False)
        self.lookup = nn.Embedding(5, WIDTH, sparse=True)

    def forward(self, x):
        x = super().forward(x) * self.scalar + self.one_row + self.empty.sum(0)
        x = (x @ self.transposed * self.complex).imag[:, self.order] * self.mask
        return x + self.lookup(self.order[:1] % 5)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_any_shape_strides_and_dtype(kernels):
    pair = Pair(Stack(Assorted(), Block()), kernels=kernels)
    pair.optimizers = [
        tsharded.AdamW(pair.model.parameters(), eps=1e-3, max_grad_norm=0.1),
        torch.optim.AdamW(pair.reference.parameters(), eps=1e-3),
    ]
    for _ in range(2):
        pair.backward()
        pair.check_gradients()
        norm = torch.nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.1)
        pair.step()
        assert_close(pair.optimizers[0].grad_norm, norm)
    pair.check_weights()


def test_every_rank_gets_the_same_bits_for_a_scalars_gradient():
    def ring(output, whole, group, async_op):
        """As NCCL's adds up: each rank's slot from the next rank onwards."""
        world, rank = dist.get_world_size(), dist.get_rank()
        wholes = [torch.empty_like(whole) for _ in range(world)]
        dist.all_gather(wholes, whole)
        terms = [each.view(world, -1)[rank] for each in wholes]
        output.copy_(sum(terms[rank + 1 :] + terms[: rank + 1]))
        return []

    pair = Pair(Stack(*(Assorted() for _ in range(8))))
    with mock.patch.object(_collectives, "reduce_scatter", ring):
        pair.backward()
    pair.check_gradients()
    own = [block.scalar.grad.to_local().item() for block in pair.model.blocks]
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), own)
    assert all(theirs == own for theirs in everyones)


def test_recurrent_layers_and_parametrizations():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(WIDTH, WIDTH)
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
            self.attention = nn.MultiheadAttention(WIDTH, 1)

        def forward(self, x):
            x = self.normed(self.lstm(x)[0])
            return self.attention(x, x, x)[0]

    Pair(Stack(Mixed(), Mixed())).train()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_trainable_masters_are_fp32_and_frozen_ones_keep_their_dtype(dtype):
    model = Stack().to(dtype)
    model.blocks[0].up.requires_grad_(False)
    frozen = model.blocks[0].up.weight.to(DEVICE)
    sharded(model, precision="bf16")
    weight = model.blocks[0].up.weight
    optimizer = tsharded.AdamW(model.parameters())
    for param in model.parameters():
        assert param.dtype == (torch.float32 if param.requires_grad else dtype)
    assert model(rows()).dtype == torch.bfloat16

    weight.requires_grad_()
    loss_of(model(rows())).backward()
    assert model.blocks[0].up.weight is weight
    assert torch.equal(whole(weight), frozen.float())
    optimizer.step()
    assert not torch.equal(whole(weight), frozen.float())


def test_all_ranks_start_from_the_first_ranks_values():
    def build(seed):
        torch.manual_seed(seed)
        model = Stack()
        model.register_buffer("noise", torch.randn(3, dtype=torch.float64))
        return model

    model, first = sharded(build(dist.get_rank()), precision="bf16"), build(0)
    assert torch.equal(model.noise.cpu(), first.noise)
    assert torch.equal(whole(model.stem.weight).cpu(), first.stem.weight)


def test_edits_to_masters_reach_the_next_forward():
    pair = Pair(Stack()).train(steps=1)
    for model in pair.models:
        model.stem.weight.data.mul_(0.5)
        model.blocks[0].up.weight.data = model.blocks[0].up.weight.data.clamp(-0.1, 0.1)
        nn.init.constant_(model.blocks[1].down.bias, 0.3)
    pair.train()


def test_a_forward_that_edits_its_weight():
    class Clamped(Block):
        def forward(self, x):
            self.up.weight.data.clamp_(-0.2, 0.2)
            return super().forward(x)

    Pair(Stack(Clamped(), Block())).train()


def test_a_deep_copy_trains_apart_from_the_original():
    pair = Pair(Stack()).train(steps=1)
    before = pair.model(rows()).detach()
    average = copy.deepcopy(pair.model)
    pair.train()
    assert torch.equal(average(rows()), before)
    loss_of(average(rows())).backward()
    assert all(param.grad is not None for param in average.parameters())
    assert all(param.grad is None for param in pair.model.parameters())


def test_moving_to_the_device_it_is_on_changes_nothing():
    pair = Pair(Stack())
    pair.model.to(DEVICE).float()
    pair.train()


@pytest.mark.parametrize("units", [[], [Block], [nn.Linear]], ids=["none", "class", "layers"])
def test_units_as_a_list(units):
    Pair(Stack(), units=units).train()


def test_a_mesh_of_some_of_the_ranks(world):
    alone = init_device_mesh(DEVICE, (world, 1), mesh_dim_names=("outer", "inner"))["inner"]
    reference = Stack().to(DEVICE)
    model = sharded(copy.deepcopy(reference), mesh=alone)
    for each in (model, reference):
        loss_of(each(rows(0, dist.get_rank()))).backward()
    assert_close(model.stem.weight.grad.to_local(), reference.stem.weight.grad)


def test_gathered_shows_whole_weights_and_keeps_edits():
    pair = Pair(Stack())
    block, master = pair.model.blocks[1], pair.model.blocks[1].up.weight
    with tsharded.gathered(block), torch.no_grad():
        assert torch.equal(block.up.weight, pair.reference.blocks[1].up.weight)
        assert isinstance(pair.model.blocks[0].up.weight, DTensor)
        with tsharded.gathered(pair.model):
            assert_close(pair.model(rows()), pair.reference(rows()))
        block.up.weight[3:9] = 0.25
        pair.reference.blocks[1].up.weight[3:9] = 0.25
    assert block.up.weight is master
    pair.train(plain_step)


def test_an_edit_in_bf16_leaves_the_other_elements_all_their_bits():
    model = Stack()
    expected = model.stem.weight.detach().clone()
    sharded(model, precision="bf16")
    with tsharded.gathered(model.stem):
        model.stem.weight.data[0] = expected[0] = 2.0
    assert torch.equal(whole(model.stem.weight).cpu(), expected)


def test_zeroing_and_clipping_inside_gathered_reach_the_masters():
    pair = Pair(Stack())
    pair.backward()
    with tsharded.gathered(pair.model):
        pair.model.blocks.zero_grad()
        nn.utils.clip_grad_norm_(pair.model.parameters(), 0.01)
    pair.reference.blocks.zero_grad()
    nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.01)
    pair.check_gradients()
