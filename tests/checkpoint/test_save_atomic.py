"""Whatever happens to a save, the folder holds the old checkpoint or the new one."""

import errno
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import time
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tsharded
from tests.checkpoint.runs import Run, assert_same, names_in
from tests.pairs import slow
from tests.pool import PATIENCE
from tests.ranks import everyones, on_first
from tsharded.checkpoint import transaction
from tsharded.checkpoint.errors import DamagedCheckpoint

FILES = 5  # The manifest, the metadata, the values, and one for each of two ranks.


def save_until_killed(rank, store, folder, pipe):
    """Loads what the last pair left and reports it. Every value is the number of its save."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    model = tsharded.shard(nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    number = tsharded.load(folder, model, optimizer) if folder.exists() else -1
    if number < 0:
        optimizer.state[model.weight]["momentum_buffer"] = torch.zeros_like(model.weight)
    tensors = [*model.parameters(), optimizer.state[model.weight]["momentum_buffer"]]
    shards = [tensor.detach().to_local() for tensor in tensors]
    pipe.send((number, {value for shard in shards for value in shard.unique().tolist()}))
    for following in itertools.count(number + 1):
        for shard in shards:
            shard.fill_(following)
        started = time.monotonic()
        future = tsharded.save(folder, model, optimizer, extra=following, background=following % 2)
        if future:
            future.result()
        pipe.send((following, time.monotonic() - started))


def receive(pipe):
    assert pipe.poll(PATIENCE)
    return pipe.recv()


@pytest.mark.cpu
@pytest.mark.parametrize("kills", [4, *slow(20)])
def test_kills_at_random_moments(kills, tmp_path):
    context, chance = multiprocessing.get_context("forkserver"), random.Random(0)
    folder, finished = tmp_path / "run", None
    for attempt in range(kills + 1):
        pipes = [context.Pipe() for _ in range(2)]
        store = tmp_path / f"store-{attempt}"
        processes = [
            context.Process(target=save_until_killed, args=(rank, store, folder, pipes[rank][1]))
            for rank in range(2)
        ]
        try:
            for process, (_, theirs) in zip(processes, pipes, strict=True):
                process.start()
                theirs.close()
            loaded = [receive(ours) for ours, _ in pipes]
            if finished is not None:
                number = loaded[0][0]
                assert number >= finished
                assert loaded == [(number, {number})] * 2
            receive(pipes[0][0])
            finished, duration = receive(pipes[0][0])
            time.sleep(chance.uniform(0, 2 * duration))
        finally:
            for process in chance.sample(processes, 2):
                process.kill()
            for process in processes:
                process.join()
        assert len(list(folder.iterdir())) <= 2 * FILES  # Leftovers do not pile up.


@contextmanager
def copies_at_every_step(folder, into):
    """What a kill would leave just before each rename, deletion and sync of rank 0's."""

    def copying(function):
        def call(*arguments, **options):
            shutil.copytree(folder, into / f"{next(numbers):02}")
            return function(*arguments, **options)

        return call

    numbers = itertools.count()
    with ExitStack() as stack:
        for name in ("replace", "unlink", "fsync") if dist.get_rank() == 0 else ():
            stack.enter_context(mock.patch.object(os, name, copying(getattr(os, name))))
        yield
    everyones(None)


def outcomes(run, copies):
    for copy in sorted(copies.iterdir()):
        try:
            yield run.load(copy)
        except DamagedCheckpoint:
            yield "damaged"
        run.save(copy, extra="next")
        assert len(names_in(copy)) == FILES


def in_turn(values):
    return [value for value, _ in itertools.groupby(values)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("before", ["old", "damaged"])
def test_a_kill_between_any_two_steps_of_a_save(before, tmp_path):
    run = Run()
    if before == "old":
        run.save(tmp_path / "run", extra="old")
    with copies_at_every_step(tmp_path / "run", tmp_path / "copies"):
        run.save(tmp_path / "run", extra="new")
    assert in_turn(outcomes(run, tmp_path / "copies")) == [before, "new"]


@pytest.mark.ranks(2)
def test_everything_is_synced_before_the_switch(tmp_path):
    events, sync, rename = [], os.fsync, os.replace

    def syncing(descriptor):
        events.append((time.monotonic(), os.fstat(descriptor).st_ino))
        sync(descriptor)

    def renaming(source, target):
        events.append((time.monotonic(), Path(target).name))
        rename(source, target)

    with mock.patch.object(os, "fsync", syncing), mock.patch.object(os, "replace", renaming):
        Run().save(tmp_path / "run")
    order = [what for _, what in sorted(itertools.chain(*everyones(events)))]
    switch = order.index("tsharded-manifest.json")
    folder = tmp_path / "run"
    assert {each.stat().st_ino for each in (tmp_path, folder, *folder.iterdir())} == set(
        order[:switch]
    )
    assert order[switch + 1] == folder.stat().st_ino


@contextmanager
def little_room(rank, size=2000):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", ["rank 0", "rank 1", "the commit"])
def test_a_full_disk_leaves_the_old_checkpoint(where, tmp_path):
    run = Run().train([0])
    run.save(tmp_path / "run", extra="old")
    saved, names = run.state(), names_in(tmp_path / "run")
    run.train([1])
    no_space = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    full = mock.patch.object(transaction, "write_file", side_effect=no_space)
    with full if where == "the commit" else little_room(int(where[-1])):
        for name in ("run", "new"):
            with pytest.raises(OSError, match=f"could not save a checkpoint to .*{name}") as caught:
                run.save(tmp_path / name, extra="new")
            assert caught.value.errno in (errno.ENOSPC, errno.EFBIG)
    assert names_in(tmp_path / "run") == names
    assert names_in(tmp_path) == {"run"}
    assert run.load(tmp_path / "run") == "old"
    assert_same(run.state(), saved)


@pytest.mark.ranks(2)
def test_any_way_to_name_a_folder_and_other_files_in_it(tmp_path):
    folder, others = tmp_path / "real", {"notes.txt", "tsharded-notes.json", "__0_0.distcp", "logs"}

    def prepare():
        (folder / "logs").mkdir(parents=True)
        (tmp_path / "link").symlink_to(folder)
        for name in others - {"logs"}:
            (folder / name).write_text(name)

    on_first(prepare)
    run = Run()
    with chdir(folder):
        for path in (".", "../link", f"{tmp_path}/link/", "logs/..", folder):
            run.save(path, extra=str(path))
            assert run.load(path) == run.load(folder) == str(path)
    assert len(names_in(folder)) == FILES + len(others)
    assert names_in(tmp_path / "link") > others
    assert (folder / "notes.txt").read_text() == "notes.txt"


@pytest.mark.ranks(2)
def test_paths_that_cannot_hold_one_checkpoint(tmp_path):
    run, own = Run(), tmp_path / str(dist.get_rank())
    for call in (run.save, run.load):
        with pytest.raises(ValueError, match="pass the same path on every rank"):
            call(own)
        with pytest.raises(ValueError, match="not a folder on a mounted file system"):
            call("s3://bucket/run")
    with pytest.raises(FileNotFoundError, match="no checkpoint folder"):
        run.load(tmp_path / "absent")
    assert not names_in(tmp_path)
    on_first(lambda: (tmp_path / "file").write_text("mine"))
    with pytest.raises(NotADirectoryError, match="it is a file"):
        run.save(tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.ranks(2)
def test_ranks_that_share_no_file_system(tmp_path):
    run = Run()
    for rank in range(2):
        run.save(tmp_path / str(rank) / "old")
    # Left unresolved, one relative path stands for a folder on each machine's own disk.
    with chdir(tmp_path / str(dist.get_rank())), mock.patch.object(Path, "resolve", lambda p: p):
        with pytest.raises(OSError, match=r"rank 1 does not see .* shared file system"):
            run.save("new")
        with pytest.raises(OSError, match="the ranks see different checkpoints"):
            run.load("old")
    assert names_in(tmp_path / "0") == {"old"}


@pytest.mark.ranks(2)
def test_two_jobs_cannot_save_to_one_folder_at_once(tmp_path):
    run, other = Run(), transaction.Transaction(tmp_path)
    on_first(other.begin)
    with pytest.raises(OSError, match="another process is saving there"):
        run.save(tmp_path)
    other.close()
    run.save(tmp_path)
