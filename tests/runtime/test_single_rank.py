"""A mesh dimension of size 1 has no collectives, and none of the buffers and waits around them."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tsharded
from tests.models import WIDTH, Block, Stack, loss_of
from tests.parity import Batch, Pair, plain_step, sharded
from tests.pool import DEVICE
from tests.runtime.ordering import Work, order_of, races, recording, streams_with_needed_waits


class Shapes(nn.Module):
    """Has every kind of parameter that cannot go direct between ranks."""

    def __init__(self):
        super().__init__()
        self.block, self.unused = Block(), nn.Linear(3, 3)
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.empty(WIDTH, 0))
        self.complex = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)

    def forward(self, x):
        x = self.scalar * self.block(x)[:, self.order] + self.empty.sum(1)
        return x + (x * self.complex).imag


def accumulate(model, batch):
    loss_of(model(batch.x, [1])).backward()
    plain_step(model, batch)


@contextmanager
def collectives():
    """Yields the names of those that are issued inside."""
    names = []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "c10d" in func.namespace:
                names.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with Listener():
        yield names


@pytest.mark.cuda
@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "options",
    [{"transport": "packed", "kernels": "triton"}, {"offload": True}, {"recompute": True}],
    ids=["packed", "offload", "recompute"],
)
def test_one_rank_trains_any_shape_without_a_collective(options):
    with collectives() as issued:
        pair = Pair(Stack(Shapes(), Block()), **options)
        pair.backward(accumulate)
        tsharded.full_state_dict(pair.model)
    assert issued == []
    pair.check_gradients()
    pair.step()
    pair.train(accumulate, steps=1)


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_replicas_of_one_rank_each_only_average():
    pair = Pair(Stack(Shapes(), Block()), mesh=dist.init_device_mesh(DEVICE, (2, 1)))
    pair.train(accumulate, steps=1)
    with collectives() as issued:
        plain_step(pair.model, Batch(0, 0))
    assert issued == ["allreduce_.default"] * 3


@pytest.mark.ranks(1)
def test_one_rank_uses_one_stream_and_no_event():
    model = sharded(Stack())
    with recording(model) as trace:
        for step in range(2):
            plain_step(model, Batch(step, 0))
    assert {(type(entry), entry.stream) for entry in trace} == {(Work, "compute")}


@pytest.mark.ranks(1)
def test_one_rank_still_uploads_offloaded_masters_a_unit_early():
    model = sharded(Stack(), offload=True)
    plain_step(model, Batch(0, 0))
    with recording(model) as trace:
        plain_step(model, Batch(1, 0))
    assert races(trace) == []
    assert order_of(trace, U="launch upload", F="free").startswith("U0 U1 U2 F1")
    assert streams_with_needed_waits(trace) == {"compute", "upload", "download", "host"}
