"""A save beside training."""

import concurrent.futures
import errno
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.checkpoint.runs import Run, assert_same, draws, names_in
from tests.programs import output_of
from tsharded.checkpoint.reader import Reader
from tsharded.checkpoint.snapshot import PendingChunk


@contextmanager
def writing_after(action):
    serialized = PendingChunk.serialized

    def late(chunk):
        action()
        return serialized(chunk)

    with mock.patch.object(PendingChunk, "serialized", late):
        yield


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_training_goes_on_and_does_not_reach_the_checkpoint(tmp_path):
    run, go = Run().train([0]), threading.Event()
    extra, saved = {"seen": [torch.zeros(2)]}, run.state()
    with writing_after(go.wait):
        try:
            future = run.save(tmp_path, extra=extra, background=True)
            expected = draws()
            extra["seen"][0] += 1
            extra["seen"].append("later")
            run.train(range(1, 4))
            assert isinstance(future, concurrent.futures.Future)
            assert not future.done()
            assert not future.cancel()
        finally:
            go.set()
        run.train(range(4, 8))
        torch.testing.assert_close(run.load(tmp_path), {"seen": [torch.zeros(2)]})
    assert future.result(timeout=0) is None
    assert_same(run.state(), saved)
    assert draws() == expected


@pytest.mark.ranks(2)
def test_saves_to_one_folder_land_in_order(tmp_path):
    run = Run()
    futures = [run.save(tmp_path, extra=index, background=True) for index in range(4)]
    assert run.load(tmp_path) == 3
    assert [future.result(timeout=0) for future in futures] == [None] * 4


def fill_the_second_ranks_disk():
    if dist.get_rank() == 1:
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("asking", ["result", "save", "load"])
def test_a_failure_is_raised_once_on_every_rank(asking, tmp_path):
    run = Run()
    run.save(tmp_path, extra="old")
    names = names_in(tmp_path)
    with writing_after(fill_the_second_ranks_disk):
        future = run.save(tmp_path, extra="new", background=True)
        concurrent.futures.wait([future])
    with pytest.raises(OSError, match=r"could not save a checkpoint to .*No space left"):
        future.result() if asking == "result" else getattr(run, asking)(tmp_path)
    assert run.load(tmp_path) == "old"
    assert names_in(tmp_path) == names


# Forks, so that torch is imported once. Each child then exits as a script does.
EXITING = """
import multiprocessing, os, resource, sys, threading
import torch, torch.distributed as dist, tsharded
import torch.fx.experimental.symbolic_shapes  # Or each child would, when it shards.
from tsharded.checkpoint.snapshot import PendingChunk

def rank_of(name, rank):
    os.dup2(1, 2)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/{name}.store", world_size=2, rank=rank)
    model = tsharded.shard(torch.nn.Linear(64, 64))
    serialized = PendingChunk.serialized
    if name != "child":
        PendingChunk.serialized = lambda chunk: threading.main_thread().join() or serialized(chunk)
    if name != "fine" and rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
    tsharded.save(f"{sys.argv[1]}/{name}", model, extra=name, background=True)
    dist.destroy_process_group()
    sys.exit()

for name in ("fine", "full"):
    children = [os.fork() or rank_of(name, rank) for rank in range(2)]
    codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    print(name, codes, flush=True)

fork = multiprocessing.get_context("fork")
children = [fork.Process(target=rank_of, args=("child", rank)) for rank in range(2)]
for child in children:
    child.start()
print("child", [child.join() or child.exitcode for child in children], flush=True)
"""


@pytest.mark.cpu
def test_the_process_waits_at_exit_and_fails_if_the_save_does(tmp_path):
    output = output_of("-c", EXITING, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "fine [0, 0]" in output
    assert Reader(tmp_path / "fine").state["extra"] == "fine"
    assert "full [1, 1]" in output
    assert "child [1, 1]" in output
    assert "failure of an earlier background save" in output
    assert not (tmp_path / "full").exists()
