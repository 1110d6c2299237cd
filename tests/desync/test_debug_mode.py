"""TORCH_DISTRIBUTED_DEBUG=DETAIL wraps every backend in one that compares the ranks' calls."""

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _ProcessGroupWrapper
from torch.distributed.device_mesh import DeviceMesh

import tsharded
from tests.desync.groups import outcomes
from tests.models import Block, Stack, loss_of, rows
from tests.pool import DEVICE


def trained(rank, folder, **options):
    """The weights after a step, a save, a step that a load undoes, and another step."""

    def step():
        loss_of(model(rows(0, rank, 32))).backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.manual_seed(0)
    model = tsharded.shard(Stack(Block(32, 64), width=32), units=[Block], timeout=3600, **options)
    optimizer = tsharded.AdamW(model.parameters(), max_grad_norm=1.0)
    step()
    tsharded.save(folder, model, optimizer, background=True)
    step()
    tsharded.load(folder, model, optimizer)
    step()
    return tsharded.full_state_dict(model)


def compare(rank, folder):
    transports = ["packed", "direct"]
    expected = [trained(rank, folder, transport=name) for name in transports]
    dist.set_debug_level(dist.DebugLevel.DETAIL)  # What the variable sets. New groups heed it.
    group = dist.new_group()
    assert isinstance(group._get_backend(torch.device(DEVICE)), _ProcessGroupWrapper)
    mesh = DeviceMesh.from_group(group, DEVICE)
    actual = [trained(rank, folder, transport=name, mesh=mesh) for name in transports]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.cuda
def test_training_saving_and_loading_give_the_same_numbers(tmp_path):
    assert outcomes(tmp_path, compare, tmp_path / "checkpoint") == [None, None]
