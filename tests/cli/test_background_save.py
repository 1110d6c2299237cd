"""Periodic checkpoints that are written while training goes on."""

import errno
import os
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch.distributed as dist

from tests.cli.runs import after_step, assert_same_run, command, metric, refusal, run, saved
from tests.cli.test_ahead import running_ahead
from tests.cli.test_faults import with_fault
from tests.cli.test_resume import killed_before
from tests.cli.test_rollback import harmful
from tests.pool import PATIENCE
from tests.ranks import on_first
from tsharded.checkpoint.save import Draft
from tsharded.cli.train import background_save, host_memory
from tsharded.cli.train.background_save import BackgroundSave
from tsharded.cli.train.run_dir import RunDir
from tsharded.cli.train.step_runner import StepRunner


@contextmanager
def slow_disk(steps, error=None):
    """The last rank writes only after so many more steps, or once somebody waits for it.

    Yields the steps that had a checkpoint after each step.
    """
    write, take_step = Draft.write, StepRunner.take_step
    start, wait = BackgroundSave.__init__, BackgroundSave._wait_for_files
    go, seen, running = threading.Event(), {}, []

    def slow_write(draft, report):
        is_last = draft.mesh.rank == draft.mesh.size - 1
        if is_last and threading.current_thread() is not threading.main_thread():
            assert go.wait(PATIENCE)
            if error:
                raise error
        return write(draft, report)

    def started(save, *arguments):
        go.clear()
        running[:] = [save, len(seen) + steps]
        start(save, *arguments)

    def waited_for(save):
        go.set()
        return wait(save)

    def step(runner):
        take_step(runner)
        seen[len(seen) + 1] = runner._run.dir.saved_steps()
        if running and len(seen) == running[1]:
            go.set()
            running[0]._written.exception()

    with (
        mock.patch.object(background_save, "MIN_BYTES", 0),
        mock.patch.object(Draft, "write", slow_write),
        mock.patch.object(BackgroundSave, "__init__", started),
        mock.patch.object(BackgroundSave, "_wait_for_files", waited_for),
        mock.patch.object(StepRunner, "take_step", step),
    ):
        try:
            yield seen
        finally:
            go.set()
            if running:
                running[0]._written.exception()


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("ahead", [pytest.param(False, marks=pytest.mark.slow), True])
def test_training_goes_on_and_the_checkpoint_is_of_its_own_step(gpt2, data, tmp_path, ahead):
    options = ["--steps", 9, "--save-every", 3, "--keep", 1, "--resume"]
    run(gpt2, data, tmp_path / "whole", "--steps", 9)
    out = tmp_path / "out"
    with running_ahead(ahead), slow_disk(steps=2) as seen, killed_before(8):
        run(gpt2, data, out, *options)
    # Step 3 has its name only when the slow rank has written, and stays until step 6 is whole.
    assert seen == {1: [], 2: [], 3: [], 4: [], 5: [], 6: [3], 7: [3]}
    assert on_first(RunDir(out).saved_steps) == [3]
    assert "Resuming from step 3" in run(gpt2, data, out, *options)
    assert_same_run(out, tmp_path / "whole")
    assert saved(out) == ["step-9"]


@pytest.mark.ranks(1, 2, slow=[2])
def test_a_sigterm_waits_for_the_save_and_then_saves_its_own_step(llama, data, tmp_path):
    with slow_disk(steps=99), after_step(5):
        run(llama, data, tmp_path, "--steps", 9, "--save-every", 2, code=143)
    assert saved(tmp_path) == ["step-4", "step-5"]


@pytest.mark.ranks(2)
def test_one_ranks_failure_ends_the_run_soon_and_loses_nothing(llama, data, tmp_path):
    options = ["--save-every", 2, "--keep", 1, "--resume"]
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    run(llama, data, tmp_path, *options, "--steps", 2)
    with slow_disk(steps=1, error=full):
        message = refusal(llama, data, tmp_path, *options, "--steps", 99)
    assert "step-4: No space left on device" in message
    dist.barrier()
    assert (saved(tmp_path), metric(tmp_path, "step")[-1]) == (["step-2"], 5)

    with slow_disk(steps=99, error=full):  # It comes to light only after the last step.
        output = run(llama, data, tmp_path, *options, "--steps", 5)
    assert "A save in the background has failed: cannot write" in output
    assert saved(tmp_path) == ["step-5"]


@pytest.mark.ranks(1)
def test_a_rollback_and_a_divergence_wait_for_the_save(llama, data, tmp_path):
    options = ["--steps", 17, "--save-every", 3, "--keep", 1, "--batch-size", 2, "--rollback", 1]
    with harmful([8], 1e4):
        run(llama, data, tmp_path / "waiting", *options)
        with slow_disk(steps=99):
            assert "Going back to step 3" in run(llama, data, tmp_path / "out", *options)
    assert_same_run(tmp_path / "out", tmp_path / "waiting")
    assert saved(tmp_path / "out") == saved(tmp_path / "waiting")

    with harmful([6], 1e4), slow_disk(steps=99):
        message = refusal(llama, data, tmp_path / "bad", "--steps", 6, "--save-every", 2)
    assert "To go on from step 4" in message
    assert saved(tmp_path / "bad") == ["diverged", "step-2", "step-4"]


def stopped_while_saving(arguments, out):
    with slow_disk(steps=99):
        return with_fault(arguments, out, "stopped")


@pytest.mark.slow
@pytest.mark.cpu
def test_a_rank_that_stops_within_a_save_times_out(warm, llama, data, tmp_path):
    out = tmp_path / "out"
    arguments = command(llama, data, out, "--save-every", 1, "--timeout", 5)
    code, output = warm(stopped_while_saving, arguments, out)
    assert (code, RunDir(out).saved_steps()) == (1, [])
    assert "timed out after 5 s" in output


@pytest.mark.ranks(2)
def test_a_host_without_room_for_all_its_ranks_copies_saves_at_once(llama, data, tmp_path):
    with (
        slow_disk(steps=99) as seen,
        mock.patch.object(background_save, "state_bytes", return_value=100),
        mock.patch.object(host_memory, "below_peak", return_value=0),
        mock.patch.object(host_memory, "available", return_value=300),  # Enough for one rank.
    ):
        output = run(llama, data, tmp_path, "--steps", 3, "--save-every", 1)
    assert output.count("no room for a copy") == 1
    assert seen[2] == [1]


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ["memory.max", "memory.current", "inactive_file"]),
        (
            "4:memory:/docker/1f",
            "memory",
            ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, folder, names):
    (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n")
    (tmp_path / folder).mkdir()
    for name, text in [(names[0], "1000"), (names[1], "700"), ("memory.stat", f"{names[2]} 50")]:
        (tmp_path / folder / name).write_text(text + "\n")
    monkeypatch.setattr(host_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_ALL_GROUPS", tmp_path)
    assert host_memory.available() == 350
    (tmp_path / folder / names[0]).write_text("max\n")
    assert host_memory.available() > 2**20
