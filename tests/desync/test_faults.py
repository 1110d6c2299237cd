"""Each fault ends in one error on every rank that is left, and in processes that can exit."""

import copy
import re
import threading
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tsharded
from tests.desync.groups import Job, kill_self, outcomes, shorten_timeout, stop_self, tracker_of
from tests.models import rows
from tests.pool import DEVICE, SIMULATED
from tsharded._compat import _c10d

# On a GPU the host runs ahead of a stuck collective, as far as the next barrier.
WAITING = r"'blocks.\d'" if DEVICE == "cpu" else r"('blocks.\d'|stepping an optimizer)"


def assert_all(errors, pattern):
    assert len(set(errors)) == 1, errors
    assert re.search(pattern, errors[0] or "")


def take_another_path(rank, odd, path, steps, dimensions=None):
    job = Job(steps, mesh=dimensions and init_device_mesh(DEVICE, dimensions))
    before = [param.to_local().clone() for param in job.model.parameters()]
    with pytest.raises(RuntimeError) as first:
        job.step(path if rank == odd else (0, 1, 2))
    for call in (job.optimizer.step, job.backward, lambda: tsharded.full_state_dict(job.model)):
        with pytest.raises(RuntimeError) as later:
            call()
        assert str(later.value) == str(first.value)
    assert all(map(torch.equal, before, (param.to_local() for param in job.model.parameters())))
    raise first.value


def test_a_skipped_unit(tmp_path):
    errors = outcomes(tmp_path, take_another_path, 1, (0, 2), 2, world=3)
    assert_all(errors, "ranks 0, 2 were calling 'blocks.1'; rank 1 was calling 'blocks.2'")


@pytest.mark.slow
def test_a_unit_that_one_replica_skips(tmp_path):
    errors = outcomes(tmp_path, take_another_path, 3, (0, 2), 2, (2, 2), world=4)
    assert_all(errors, "ranks 0-2 were calling 'blocks.1'; rank 3 was calling 'blocks.2'")


def edit_on_the_first_rank(rank, inside):
    job = Job()
    with tsharded.gathered(job.model) if inside else nullcontext():
        if rank == 0:
            weight = next(job.model.blocks[1].parameters())
            weight.data.copy_(torch.ones(weight.shape, device=DEVICE))
    job.step()


@pytest.mark.parametrize("inside", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_edit_on_one_rank_only(tmp_path, inside):
    errors = outcomes(tmp_path, edit_on_the_first_rank, inside, quick=True)
    assert_all(errors, r"rank 0 was editing 'blocks\.1\..*make these calls on all")


def defer_the_average_on_one_rank(rank):
    job = Job(mesh=init_device_mesh(DEVICE, (2, 1)))
    with tsharded.no_sync(job.model, replicas_only=True) if rank else nullcontext():
        job.backward()
    job.step()


def test_replicas_that_average_at_different_times(tmp_path):
    errors = outcomes(tmp_path, defer_the_average_on_one_rank, quick=True)
    assert_all(errors, r"rank 0 was averaging the gradients of 'blocks.\d' over the replicas")


@pytest.mark.parametrize("steps", [0, 2])
def test_a_swapped_order(tmp_path, steps):
    errors = outcomes(tmp_path, take_another_path, 0, (1, 0, 2), steps, tcp=True, quick=True)
    assert_all(errors, "rank 0 was calling 'blocks.1'; rank 1 was calling 'blocks.0'")


def freeze_another_parameter(rank):
    job = Job()
    next(iter(job.model.blocks[1 + rank].parameters())).requires_grad = False
    job.step()


def test_ranks_that_train_different_parameters(tmp_path):
    errors = outcomes(tmp_path, freeze_another_parameter, quick=True)
    assert_all(errors, r"0 was reducing the gradients of 'blocks.2' \(\d+ param.*same parameters")


def call_another_model(rank):
    model = Job().model
    models = model, copy.deepcopy(model)
    with torch.no_grad():
        for each in (*models, *models, *models, models[rank]):
            each(rows()).sum().item()
    tsharded.full_state_dict(model)


def test_ranks_that_call_different_models(tmp_path):
    errors = outcomes(tmp_path, call_another_model, quick=True)
    assert_all(errors, r"0 was calling the root \(sharded model 1\); .*\(copied model 1\)")


def call_copies_in_opposite_orders(rank, spare):
    model = Job().model
    if spare and rank:
        copy.deepcopy(model)  # The ranks' counts of copies then prove nothing.
    copies = copy.deepcopy(model), copy.deepcopy(model)
    for each in (copies[rank], copies[1 - rank]) if spare else (copies[rank],):
        each(rows())


@pytest.mark.parametrize("spare", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ranks_that_begin_with_different_copies(tmp_path, spare):
    errors = outcomes(tmp_path, call_copies_in_opposite_orders, spare)
    assert_all(errors, "calling different copies of a sharded model")


def run_out_of_batches(rank, ending, folder):
    job = Job(steps=4 - rank)
    if ending == "save":
        tsharded.save(folder / "checkpoint", job.model)
    elif ending == "step":
        job.optimizer.step()
    elif ending == "barrier":
        dist.barrier()
    elif ending == "destroy":
        dist.destroy_process_group()
        time.sleep(1)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("exit", "gone, having exited"),
        pytest.param("destroy", "gone, having exited", marks=pytest.mark.slow),
        ("save", "in tsharded.save"),
        ("step", "stepping an optimizer"),
        ("barrier", r"in a collective .* at .*test_faults.py:\d+"),
    ],
)
def test_uneven_batches(tmp_path, ending, words):
    if ending == "barrier" and SIMULATED:
        pytest.skip("The simulator itself fails a barrier that is paired with an all-gather.")
    # In the other endings rank 0's collective can fail first, and rank 1 must answer in time.
    quick = ending in ("exit", "save", "step")
    errors = outcomes(tmp_path, run_out_of_batches, ending, tmp_path, quick=quick)
    assert_all(errors[:1], f"rank 0 was calling the root; rank 1 was {words}.*number of batches")
    if ending in ("save", "step"):
        assert errors[1] == errors[0]
    else:  # In its own collective, a rank gets the backend's error.
        assert (errors[1] is not None) == (ending == "barrier") or DEVICE == "cuda"


def fail_in_a_block(rank, odd, fault, timeout):
    job = Job()
    if rank == odd:
        job.model.blocks[1].register_forward_hook(lambda *_: fault())
    shorten_timeout(timeout)
    job.step()


def load_for_ever():
    threading.Event().wait()


def test_a_killed_rank(tmp_path):
    timeout = 600 if DEVICE == "cpu" else 5  # gloo notices by itself.
    errors = outcomes(tmp_path, fail_in_a_block, 1, kill_self, timeout, world=3, lost=[1])
    assert_all(errors, rf"{WAITING}, and waited for rank 1\. Rank 1 was not answering")


@pytest.mark.slow
def test_a_stopped_rank(tmp_path):
    errors = outcomes(tmp_path, fail_in_a_block, 2, stop_self, 2, world=3, lost=[2], tcp=True)
    # Its last gather may have reached only one of the others, which then gets further.
    waiting = "(ranks 0-1 were|rank 0 was .*; rank 1 was)"
    assert_all(errors, rf"timed out after 2 s: {waiting} .* for rank 2\. Rank 2 was not answering")


def test_a_stuck_rank_says_where_it_is(tmp_path):
    errors = outcomes(tmp_path, fail_in_a_block, 1, load_for_ever, 2, lost=[1])
    assert_all(errors, r"timed out .* for rank 1\. Rank 1 was in wait\(\) at .*test_faults.py:\d+")


@pytest.mark.parametrize(("fault", "words"), [(kill_self, "is gone"), (stop_self, "not answer")])
def test_the_loss_of_the_rank_that_hosts_the_store(tmp_path, fault, words):
    errors = outcomes(tmp_path, fail_in_a_block, 0, fault, 2, lost=[0], tcp=True, quick=True)
    assert_all(errors, f"rank 1 was .*{WAITING}")
    assert_all(errors, f"[Tt]he store.*{words}.* rank 0, which hosts")


def go_on_alone(rank):
    job = Job()
    job.step()
    shorten_timeout(1)
    if rank == 1:
        time.sleep(2 if DEVICE == "cpu" else 4)  # Past the timeout, and the ticks after it.
        assert job.model.stem.weight.to_local().isfinite().all()
        tracker_of(job.model).check()


def test_a_rank_may_outlive_the_others_and_their_store(tmp_path):
    assert outcomes(tmp_path, go_on_alone, tcp=True, quick=True) == [None, None]


def test_the_groups_on_a_gpu_are_aborted_at_the_same_time():
    both = threading.Barrier(2, timeout=10)
    backends = [mock.Mock(["abort"], abort=mock.Mock(side_effect=both.wait)) for _ in range(2)]
    groups = [
        mock.Mock(_device_types=[torch.device("cuda")], **{"_get_backend.return_value": backend})
        for backend in backends
    ]
    with mock.patch.object(_c10d.distributed_c10d, "_world", mock.Mock(pg_names=groups)):
        _c10d.abort_all()
    assert [backend.abort.call_count for backend in backends] == [1, 1]
    assert not both.broken


def disagree_with_a_slow_abort(rank):
    job, done, abort_all = Job(), [], _c10d.abort_all

    def slowly():
        time.sleep(1)
        done.append(abort_all())

    slow = mock.patch.object(_c10d, "abort_all", slowly)
    with slow, pytest.raises(RuntimeError, match="the ranks disagree") as caught:
        job.step((0, 2) if rank else (2, 0))
    assert done
    raise caught.value


def test_the_error_comes_after_the_abort(tmp_path):
    assert_all(outcomes(tmp_path, disagree_with_a_slow_abort, quick=True), "the ranks disagree")
