"""Neighbours that do not send each other tokens get an error, and never hang."""

import pytest
import torch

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
