"""Neighbours that do not send each other tokens get an error, and never hang."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tsharded
from tests.desync.groups import outcomes
from tests.expert_parallel.support import learn, mixture
from tests.parity import Batch
from tsharded._compat import _c10d
from tsharded.hooks.module import runtimes_in


def one_rank_leaves_out_the_experts(rank):
    model = tsharded.shard(mixture("mixtral"), precision="fp32", expert_parallel=2)
    for step in range(3):
        if step == 2 and rank == 1:
            model.model.layers[1].mlp.forward = torch.tanh
        learn(model, Batch(step, rank))


@pytest.mark.cpu
def test_a_rank_that_skips_a_layer_of_experts_is_named(tmp_path):
    for error in outcomes(tmp_path, one_rank_leaves_out_the_experts, quick=True):
        assert "rank 0 was calling 'model.layers.1.mlp.experts'" in str(error)


def timeouts(rank):
    model = tsharded.shard(mixture("mixtral"), expert_parallel=2, timeout=10**5)
    (runtime,) = runtimes_in(model, "test")
    group = runtime.units[-1].for_calls.mesh.expert.group
    assert _c10d.timeout_of(group, runtime.mesh.device) > 10**5


@pytest.mark.cpu
def test_the_neighbours_wait_as_long_as_shard_was_told_to(tmp_path):
    assert outcomes(tmp_path, timeouts) == [None, None]


def only_one_stage_deals(rank):
    stage = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))["shard"]
    tsharded.shard(mixture("mixtral"), mesh=stage, expert_parallel=1 + rank // 2)
    dist.barrier(dist.new_group(timeout=timedelta(seconds=60)))


@pytest.mark.cpu
@pytest.mark.slow
def test_a_group_can_be_made_after_only_some_ranks_have_dealt_out_experts(tmp_path):
    assert outcomes(tmp_path, only_one_stage_deals, world=4) == [None] * 4
