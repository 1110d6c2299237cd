"""What a steady step asks of NCCL and of the host, as the simulated driver counts it."""

from unittest import mock

import fakegpu
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.models import Block, Stack, loss_of, rows
from tests.parity import Pair, sharded
from tests.programs import output_of
from tsharded._compat import _collectives

WIDTH = 48  # Its rows go direct on two and on three ranks.

# Of a root and three blocks. The root stays gathered between forward and backward.
GATHERS = 7
REDUCTIONS = 4


class Mixed(Block):
    """Has a direct, a packed and a scalar parameter, which take three kinds of collective."""

    def __init__(self):
        super().__init__(WIDTH, 96)
        self.odd = nn.Parameter(torch.ones(5))
        self.scalar = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return super().forward(x) * self.scalar + self.odd.mean()


def plain_block():
    return nn.Linear(WIDTH, WIDTH, bias=False)


def steady_counts(block, **options):
    """Those of a forward and a backward, after two that have built what there is to build."""
    model = sharded(Stack(block(), block(), block(), width=WIDTH), precision="bf16", **options)
    batch = rows(width=WIDTH)
    for _ in range(3):
        model.zero_grad()
        before = fakegpu.counts()
        loss_of(model(batch)).backward()
    return {name: count - before[name] for name, count in fakegpu.counts().items()}


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("block", "way"), [(plain_block, "direct"), (Mixed, "direct"), (Mixed, "packed")]
)
def test_each_gather_and_each_reduction_is_one_launch(block, way):
    counts = steady_counts(block, transport=way)
    assert counts["nccl"] == GATHERS + REDUCTIONS
    assert (counts["sync"], counts["h2d"], counts["d2h"]) == (0, 0, 0)


@pytest.mark.ranks(3)
def test_a_group_of_three_kinds_of_collective_gives_the_unsharded_gradients():
    pair = Pair(Stack(Mixed(), width=WIDTH), transport="direct")
    pair.backward(lambda model, batch: loss_of(model(rows(0, batch.rank, WIDTH))).backward())
    pair.check_gradients()


@pytest.mark.ranks(2)
def test_replicas_of_one_rank_each_launch_only_their_averages():
    counts = steady_counts(Mixed, mesh=dist.init_device_mesh("cuda", (2, 1)))
    assert (counts["nccl"], counts["sync"], counts["h2d"]) == (REDUCTIONS, 0, 0)


@pytest.mark.ranks(1)
def test_one_rank_launches_one_kernel_in_place_of_each_collective():
    counts = steady_counts(Mixed, transport="packed")
    assert counts["triton"] == GATHERS + REDUCTIONS
    assert (counts["nccl"], counts["event"], counts["sync"], counts["h2d"]) == (0, 0, 0, 0)


@pytest.mark.ranks(2)
def test_an_error_leaves_no_group_open_and_no_memory_in_use():
    model = sharded(Stack(Mixed(), width=WIDTH), transport="direct")
    with (
        mock.patch.object(_collectives, "reduce_scatter", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        loss_of(model(rows(width=WIDTH))).backward()
    # Every free block is written to, so the race check sees any that is still being sent.
    reused = [torch.ones(128, device="cuda") for _ in range(400)]
    dist.all_reduce(reused[0])
    assert reused[0][0].item() == 2


ONE_GPU = """
import sys, torch, tsharded, fakegpu
model = tsharded.shard(torch.nn.Linear(3, 2))
optimizer = tsharded.AdamW(model.parameters(), max_grad_norm=1.0)
model(torch.ones(4, 3)).sum().backward()
optimizer.step()
tsharded.stats(model)
tsharded.save(sys.argv[1], model, optimizer)
tsharded.load(sys.argv[1], model, optimizer)
tsharded.export(sys.argv[1], model)
print(fakegpu.communicators())
"""


def test_one_gpu_never_makes_a_communicator(tmp_path):
    assert output_of("-c", ONE_GPU, tmp_path).splitlines()[-1] == "[]"
