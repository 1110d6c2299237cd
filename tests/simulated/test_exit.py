"""An exit waits for the GPU and shuts NCCL down, but never hangs on another rank."""

import os
import socket
import sys
import threading
from multiprocessing.util import Finalize
from unittest import mock

import fakegpu
import pytest
import torch
import torch.distributed as dist

from tests.desync.groups import LEFT_TO_US, Job, kill_self, shorten_timeout
from tests.pool import PATIENCE, _context, prepare_process
from tsharded._compat import _c10d, standby
from tsharded.desync import shutdown


def ends(folder, ending, starts_group=True):
    """For each of two ranks, its exit code and the states that it left its communicators in."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [
        _context.Process(target=_run, args=(rank, port, folder, ending, starts_group))
        for rank in range(2)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(PATIENCE / 2)
        codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
    files = [folder / f"states-{rank}" for rank in range(2)]
    states = [file.read_text() if file.exists() else None for file in files]
    return list(zip(codes, states, strict=True))


def _run(rank, port, folder, ending, starts_group):
    def note_states():
        states = " ".join(communicator.state for communicator in fakegpu.communicators())
        (folder / f"states-{rank}").write_text(states)

    prepare_process(rank, 2)
    os.environ.update(LEFT_TO_US, FAKE_STRICT_EXIT="1", MASTER_ADDR="127.0.0.1")
    os.environ.update(MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE="2")
    Finalize(None, note_states, exitpriority=-1)  # After tsharded's own.
    if starts_group:
        dist.init_process_group("nccl")
    standby._REFUSED_AT_EXIT = ending is refuse_new_threads
    job = Job(steps=0, kernels="torch")
    job.step()  # The host never waits for this step's collectives.
    ending(rank)


def just_return(rank):
    pass


@pytest.mark.parametrize("starts_group", [True, False])
def test_a_clean_exit_shuts_down_whoever_started_the_group(tmp_path, starts_group):
    assert ends(tmp_path, just_return, starts_group) == [(0, "destroyed")] * 2


def refuse_new_threads(rank):
    """As the first releases of Python 3.12 do in an exit handler."""
    error = RuntimeError("can't create new thread at interpreter shutdown")
    mock.patch.object(threading.Thread, "start", side_effect=error).start()


def test_a_clean_exit_needs_no_new_thread(tmp_path):
    assert ends(tmp_path, refuse_new_threads) == [(0, "destroyed")] * 2


def work_on_alone(rank):
    shutdown.GRACE_SECONDS = 0.5
    if rank == 0:
        store = dist.group.WORLD.get_group_store().clone()
        store.wait(["rank 1 has left"])
    else:
        store = dist.group.WORLD.get_group_store()
        Finalize(None, store.set, ("rank 1 has left", ""), exitpriority=-2)


def test_a_rank_that_exits_first_waits_for_its_gpu_but_not_for_the_others(tmp_path):
    assert ends(tmp_path, work_on_alone) == [(0, "aborted")] * 2


def fail_on_one_rank(rank):
    shutdown.GRACE_SECONDS = 0.5 if rank == 0 else PATIENCE
    torch.cuda.synchronize()
    if rank == 1:
        sys.exit(3)


def test_a_failing_rank_waits_for_nothing(tmp_path):
    assert ends(tmp_path, fail_on_one_rank) == [(0, "aborted"), (3, "open")]


def exit_with_a_gpu_that_waits_for_the_dead(rank):
    """The simulator's collectives block the host, so a stand-in blocks as a real wait would."""
    shorten_timeout(2)
    torch.cuda.synchronize()
    if rank == 1:
        kill_self()
    aborted = threading.Event()

    def abort(original=_c10d.abort_gpu_backends):
        original()
        aborted.set()

    mock.patch.object(_c10d, "abort_gpu_backends", abort).start()
    mock.patch.object(torch.cuda, "synchronize", side_effect=lambda _: aborted.wait()).start()


def test_a_clean_exit_does_not_hang_on_a_dead_rank(tmp_path):
    assert ends(tmp_path, exit_with_a_gpu_that_waits_for_the_dead) == [(0, "aborted"), (-9, None)]
