"""Ranks that fail, die or stop, under our launcher and under torchrun."""

import os
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from tests.cli import runs
from tests.cli.launcher import launched, lines
from tests.cli.reference import plain_run
from tests.cli.runs import after_step, command, metric, saved
from tests.pool import PATIENCE
from tsharded.cli.train import checkpointer
from tsharded.cli.train.run import _Training
from tsharded.hooks.module import state_of

pytestmark = pytest.mark.cpu


def assert_all_end(pids):
    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + PATIENCE
    while (left := list(filter(is_running, pids))) and time.monotonic() < deadline:
        time.sleep(0.02)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert pids
    assert not left


def broken():
    raise ValueError("the real cause")


FAULTS = {
    "raises": broken,
    "killed": lambda: signal.raise_signal(signal.SIGKILL),
    "stopped": lambda: signal.raise_signal(signal.SIGSTOP),
}


def with_fault(arguments, out, fault, kill_launcher=False):
    """It strikes the last rank between the step's collectives and those of the command line."""
    go = out.parent / "go"

    def strike():
        while not go.exists():
            time.sleep(0.01)
        FAULTS[fault]()

    with after_step(2, strike), launched(arguments) as run:
        run.wait_until(lambda: lines(out))
        ranks = run.ranks()
        go.touch()
        if kill_launcher:
            run.wait_until(lambda: ") T " in Path(f"/proc/{ranks[-1]}/stat").read_text())
            run.process.kill()
        code = run.exit_code()
        assert_all_end(ranks)
        return code, run.output


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raises", ["rank 1 failed: ValueError: the real cause"]),
        ("killed", ["rank 1 ended with exit code -9"]),
        ("stopped", ["timed out after 5 s", "waited for rank 1", "not answering"]),
    ],
)
def test_the_first_real_error_is_on_top_and_no_rank_is_left(
    warm, llama, data, tmp_path, fault, words
):
    arguments = command(llama, data, tmp_path / "out", *["--timeout", 5] * (fault == "stopped"))
    code, output = warm(with_fault, arguments, tmp_path / "out", fault)
    assert code == 1
    top = output.partition("tsharded train: ")[2].partition("\n")[0]
    assert all(word in top for word in words), output
    assert "Traceback" not in output.partition("tsharded train: ")[0]


def test_a_killed_launcher_takes_a_stopped_rank_and_a_blocked_one_along(
    warm, llama, data, tmp_path
):
    arguments = command(llama, data, tmp_path / "out")
    assert warm(with_fault, arguments, tmp_path / "out", "stopped", True)[0] == -signal.SIGKILL


@pytest.mark.ranks(2)
def test_slow_writing_on_rank_0_does_not_time_the_others_out(llama, data, tmp_path):
    from tests.desync.test_slow_work import TIMEOUT, slowed
    from tsharded.pretrained import export

    finish = _Training._finish

    def impatiently(training):
        # Only from here on, so that a busy machine cannot make a step run out of time.
        tracker = state_of(training._runner.model).runtime.tagger.tracker
        stack.enter_context(mock.patch.object(tracker, "timeout", TIMEOUT))
        finish(training)

    with ExitStack() as stack, mock.patch.object(_Training, "_finish", impatiently):
        if dist.get_rank() == 0:  # One call within the library, and one of the command's own.
            stack.enter_context(slowed(export, "publish", calls=1))
            stack.enter_context(slowed(checkpointer.Checkpointer, "_publish", calls=1))
        runs.run(llama, data, tmp_path, "--steps", 1)
    assert saved(tmp_path) == ["step-1"]
    assert (tmp_path / "model/model.safetensors").exists()


def two_nodes(arguments, folder, nproc):
    """The last rank is killed after step 3 of its first attempt."""
    from torch.distributed.run import main as torchrun

    import tsharded

    def die_once():
        if not (folder / "died").exists():
            (folder / "died").write_text(f"{dist.get_rank()} {os.environ['GROUP_RANK']}")
            signal.raise_signal(signal.SIGKILL)

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [
        *("--nnodes=2", f"--nproc-per-node={nproc}", "--max-restarts=3", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test"),
        *("--start-method=fork", "--run-path", str(Path(tsharded.__file__).parent / "__main__.py")),
    ]
    with (
        after_step(3, die_once),
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"),
        ExitStack() as stack,
    ):
        agents = [stack.enter_context(launched([*options, *arguments], torchrun)) for _ in range(2)]
        return [agent.exit_code() for agent in agents], "".join(agent.output for agent in agents)


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_two_torchrun_agents_train_as_two_nodes_and_resume_after_a_restart(
    warm, llama, data, tmp_path, nproc
):
    options = ["--shard-size", nproc, "--save-every", 2, "--timeout", 10]
    arguments = command(llama, data, tmp_path / "out", *options)
    codes, output = warm(two_nodes, arguments, tmp_path, nproc)
    assert codes == [0, 0], output
    assert (tmp_path / "died").read_text() == f"{2 * nproc - 1} 1"
    assert f"on {2 * nproc} cpu ranks in groups of {nproc}" in output
    assert "Resuming from step 2" in output
    expected = plain_run(llama, data)[1]["loss"]
    assert metric(tmp_path / "out", "loss") == pytest.approx(expected, abs=1e-5)
