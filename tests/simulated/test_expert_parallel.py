"""What expert parallelism asks of the host, and that its exchanges need both their waits."""

from unittest import mock

import fakegpu
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tsharded
from tests.expert_parallel.support import mixture, tokens_of
from tsharded.comm.streams import CudaStreams
from tsharded.runtime.runtime import Runtime

LAYERS = 2


def waits_of_a_steady_step(size):
    model = tsharded.shard(mixture("qwen3_moe", width=64), expert_parallel=size)
    tokens = tokens_of(0, dist.get_rank())
    for _ in range(3):
        before = fakegpu.counts()["sync"]
        model(input_ids=tokens, labels=tokens).loss.backward()
    waits = fakegpu.counts()["sync"] - before
    torch.cuda.synchronize()
    return waits


@pytest.mark.ranks(2)
def test_the_host_waits_once_for_each_layer():
    sizes = torch.ones(8, device="cuda")
    before = fakegpu.counts()["sync"]
    sizes.cpu()
    one_read = fakegpu.counts()["sync"] - before  # The copy waits, and then torch does.
    waits = [waits_of_a_steady_step(size) for size in (1, 2)]
    assert waits[1] == waits[0] + LAYERS * one_read, (waits, one_read)


@pytest.mark.ranks(2)
def test_an_exchange_needs_both_its_waits():
    wait = CudaStreams.wait

    def unless_for_tokens(streams, waiting, event):
        if waiting != "tokens":
            wait(streams, waiting, event)

    for deletion in (
        mock.patch.object(Runtime, "wait_for", return_value=None),
        mock.patch.object(CudaStreams, "wait", unless_for_tokens),
    ):
        with fakegpu.expect_faults() as found, deletion:
            waits_of_a_steady_step(2)
        assert found
        assert all(fault.startswith("race: ") for fault in found), found


@pytest.mark.ranks(4)
def test_one_stage_alone_deals_experts_although_the_default_group_has_a_device():
    """torch would then split the default communicator, and wait for the other stage for ever."""
    stage = init_device_mesh("cuda", (2, 2), mesh_dim_names=("stage", "shard"))["shard"]
    dist.barrier()
    world, device = dist.group.WORLD, torch.device("cuda", torch.cuda.current_device())
    before, world.bound_device_id = world.bound_device_id, device
    try:
        size = 1 + dist.get_rank() // 2
        model = tsharded.shard(mixture("qwen3_moe", width=64), mesh=stage, expert_parallel=size)
        assert world.bound_device_id == device
    finally:
        world.bound_device_id = before
    tokens = tokens_of(0, dist.get_rank())
    model(input_ids=tokens, labels=tokens).loss.backward()
    assert tsharded.clip_grad_norm_(model, 1.0) > 0
