"""What replicas add: equal starts, gradients that only some have, and a deferred average."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import tsharded
from tests.hsdp.support import counting_averages
from tests.models import Block, Stack, loss_of, rows
from tests.parity import Pair, assert_close, plain_step, sharded, whole
from tests.scale.layouts import mesh_for

pytestmark = [pytest.mark.ranks(4), pytest.mark.each_value]


def mesh():
    return mesh_for(1, 2, 2, 1)["replica", "shard"]


def test_replicas_start_from_the_first_ranks_values():
    def build(seed):
        torch.manual_seed(seed)
        model = Stack()
        model.register_buffer("table", torch.rand(3))
        return model

    model = sharded(build(dist.get_rank()), mesh=mesh())
    assert_close(model.table, build(0).table, tolerance=0)
    for name, param in build(0).named_parameters():
        assert_close(whole(model.get_parameter(name)), param, name, tolerance=0)


class Branching(Block):
    def __init__(self):
        super().__init__()
        self.rare, self.never = (torch.nn.Parameter(torch.ones(7)) for _ in range(2))

    def forward(self, x, rare):
        return super().forward(x * self.rare if rare else x)


@pytest.mark.both_transports
@pytest.mark.parametrize("hooked", [False, True])
def test_a_gradient_that_one_rank_of_one_replica_has_reaches_all(hooked):
    def step(model, batch):
        loss_of(model(batch.x, [0, 1, 1, 0], lambda block, x: block(x, batch.rank == 3))).backward()

    pair = Pair(Stack(Branching(), Branching()), mesh=mesh())
    if hooked:
        pair.model.blocks[0].rare.register_post_accumulate_grad_hook(lambda _: None)
    pair.train(step)


@pytest.mark.cuda
@pytest.mark.parametrize("replicas_only", [False, True])
def test_the_average_waits_for_the_last_microbatch(replicas_only):
    def step(model, batch):
        ours = model is pair.model
        with tsharded.no_sync(model, replicas_only=replicas_only) if ours else nullcontext():
            plain_step(model, batch)
            plain_step(model, batch._replace(step=9))
        if ours:
            assert averages.call_count == 0
            with pytest.raises(RuntimeError, match="has not been reduced"):
                pair.optimizers[0].step()
        loss_of(model(batch.x, order=[0, 2])).backward()

    pair = Pair(Stack(), mesh=mesh())
    for _ in range(2):
        with counting_averages() as averages:
            pair.train(step, steps=1)
        assert averages.call_count == 4


def test_autograd_grad_gives_the_mean_over_all_ranks():
    def gradient(model, batch):
        return torch.autograd.grad(loss_of(model(batch.x)), model.blocks[1].up.weight)[0]

    ours, theirs = Pair(Stack(), mesh=mesh()).backward(gradient)
    assert_close(whole(ours), sum(theirs) / 4)


def test_training_goes_on_after_a_backward_that_failed():
    def fail(_):
        raise KeyError("stop")

    pair = Pair(Stack(), mesh=mesh())
    x = rows(0, dist.get_rank()).requires_grad_()
    (hidden := x * 2).register_hook(fail)
    with pytest.raises(KeyError):
        loss_of(pair.model(hidden)).backward()
    pair.model.zero_grad()
    pair.train()
