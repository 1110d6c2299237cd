"""What ranks may do without an error, and what agreement costs while they do."""

import copy
import random
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import tsharded
from tests.desync.groups import Job, outcomes, tracker_of
from tests.models import Block, Stack, loss_of, rows
from tests.parity import Pair
from tests.pool import DEVICE
from tsharded.desync.store_client import tick_for

on_two_ranks = pytest.mark.ranks(2)


@pytest.mark.ranks(3)
def test_ranks_change_their_path_together():
    def step(model, batch):
        choice = random.Random(batch.step)
        path = choice.choices(range(3), k=choice.randint(1, 4))
        loss_of(model(rows(batch.step, batch.rank), path)).backward()

    Pair(Stack(), units=[Block]).train(step, steps=8)


def lag_behind(rank):
    job = Job()
    for path in (0, 1, 2), (2, 0):  # In a collective, and at a barrier.
        dist.barrier()
        if rank == 1:
            time.sleep(12 * tick_for(2))  # Long enough for rank 0 to become the coordinator.
        job.step(path)


def test_a_slow_rank_is_waited_for(tmp_path):
    assert outcomes(tmp_path, lag_behind, quick=True) == [None, None]


@on_two_ranks
def test_one_rank_makes_a_copy_and_forks_workers():
    job = Job()
    if dist.get_rank() == 0:
        copy.deepcopy(job.model)
        torch.multiprocessing.current_process().daemon = False  # Or it may have no children.
        assert len(list(DataLoader(range(2), num_workers=1, multiprocessing_context="fork"))) == 2
    job.model = copy.deepcopy(job.model)
    job.backward()
    assert tracker_of(job.model).copies
    assert not tracker_of(job.model).fault


@on_two_ranks
@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_a_steady_step_has_one_barrier_at_most_and_nothing_grows(shape):
    job = Job(steps=3, mesh=init_device_mesh(DEVICE, shape))
    tracker = tracker_of(job.model)

    def count_keys():
        time.sleep(0.1)  # The last barrier's keys are deleted behind it.
        dist.barrier()
        return dist.group.WORLD.get_group_store().num_keys()

    keys, history, threads = count_keys(), len(tracker._next_tag), threading.active_count()
    with mock.patch.object(tracker, "_wait_at", wraps=tracker._wait_at) as barriers:
        for _ in range(20):
            job.step()
    assert barriers.call_count == (0 if (DEVICE, shape) == ("cpu", (2,)) else 20)
    assert count_keys() <= keys + 2
    assert len(tracker._next_tag) == history
    assert tracker_of(Job(steps=1).model) is tracker
    assert threading.active_count() <= threads


def test_nothing_runs_in_a_fake_group(one_rank_of_eight):
    model = tsharded.shard(Stack().to(DEVICE), timeout=timedelta(minutes=1))
    model(rows()).sum().backward()
    assert tracker_of(model) is None
    assert not any(thread.name == "tsharded-store" for thread in threading.enumerate())


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "60", True, timedelta(0)])
def test_a_bad_timeout(timeout):
    with pytest.raises(ValueError, match=r"timeout=.* seconds"):
        tsharded.shard(Stack(), timeout=timeout)
