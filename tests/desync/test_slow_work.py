"""A rank that is slow at its files is waited for. One that is stuck or dead there is named."""

import os
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import wraps
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import tsharded
from tests.desync.groups import Job, kill_self, outcomes, shorten_timeout, stop_self, tracker_of
from tests.desync.test_faults import assert_all, load_for_ever
from tests.pool import DEVICE
from tsharded._compat import _c10d
from tsharded.checkpoint.transaction import Output
from tsharded.desync import progress
from tsharded.hosts import group

TIMEOUT = 1.5
GROUP_TIMEOUT = 2.5
SLOW = 3.5  # Past both timeouts, and the time that a diagnosis takes.


def impatient_job():
    """Neither tsharded nor the backend waits for long. The backend's timeout stands for NCCL's."""
    job = Job(kernels="torch")  # A rank that compiles a kernel would be too slow for them.
    shorten_timeout(TIMEOUT)
    _c10d.set_timeout(dist.group.WORLD, GROUP_TIMEOUT)
    return job


@contextmanager
def slowed(owner, name, calls):
    """The first `calls` calls take `SLOW` seconds together."""
    original = getattr(owner, name)
    delays = [SLOW / calls] * calls

    @wraps(original)  # The ranks compare the names of the functions that they wait for.
    def slowly(*arguments):
        time.sleep(delays.pop() if delays else 0)
        return original(*arguments)

    with mock.patch.object(owner, name, slowly):
        yield
    assert not delays


def export_with_one_slow_call(rank, folder):
    job = impatient_job()
    if rank == 0:
        with slowed(os, "fsync", calls=1):
            tsharded.export(folder, job.model)
    else:
        tsharded.export(folder, job.model)
    state = tsharded.full_state_dict(job.model)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), dict(state))
    job.step()


@pytest.mark.cuda
def test_an_export_outlasts_every_timeout(tmp_path):
    assert outcomes(tmp_path, export_with_one_slow_call, tmp_path / "model") == [None, None]


def wait_for_a_slow_background_save(rank, folder):
    progress.SILENT_TIMEOUTS = 1  # Only reports count.
    group._BACKGROUND_TIMEOUT = timedelta(seconds=GROUP_TIMEOUT)
    job = impatient_job()
    if rank == 1:  # Rank 0 trains on, and has to wait for this one.
        with slowed(Output, "write", calls=14):
            save = tsharded.save(folder, job.model, extra="whole", background=True)
            job.step()
            save.result()
    else:
        save = tsharded.save(folder, job.model, extra="whole", background=True)
        job.step()
    job.step()
    save.result()
    job.step()
    job.step()
    assert tracker_of(job.model).background_save is None  # No more barriers.
    assert tsharded.load(folder, job.model) == "whole"


def test_one_rank_may_wait_for_a_slow_background_save(tmp_path):
    assert outcomes(tmp_path, wait_for_a_slow_background_save, tmp_path / "save") == [None, None]


def fail_in_a_save(rank, folder, fault, silent_timeouts, timeout=TIMEOUT):
    progress.SILENT_TIMEOUTS = silent_timeouts
    job = Job()
    shorten_timeout(timeout)
    if rank == 1:
        mock.patch.object(os, "fsync", side_effect=lambda _: fault()).start()
    tsharded.save(folder, job.model)


@pytest.mark.parametrize(
    ("fault", "silent_timeouts", "words"),
    [(load_for_ever, 1.5, r"in wait\(\) at "), (stop_self, 10_000, "not answering")],
    ids=["stuck", "stopped"],
)
def test_a_writer_that_makes_no_progress_is_named(tmp_path, fault, silent_timeouts, words):
    arguments = (tmp_path / "save", fault, silent_timeouts)
    errors = outcomes(tmp_path, fail_in_a_save, *arguments, lost=[1], quick=fault is stop_self)
    assert_all(errors, f"timed out .* rank 0 was in tsharded.save.* Rank 1 was {words}")


def test_a_killed_writer_is_named(tmp_path):
    timeout = 600 if DEVICE == "cpu" else 5  # gloo notices by itself.
    arguments = (tmp_path / "save", kill_self, 10, timeout)
    errors = outcomes(tmp_path, fail_in_a_save, *arguments, lost=[1], quick=True)
    assert_all(errors, "rank 0 was in tsharded.save.* Rank 1 was not answering")
