"""`tsharded train` in processes of its own: started, signalled and killed."""

import multiprocessing.resource_tracker
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch

from tests.cli.launcher import launched, lines
from tests.cli.reference import plain_run
from tests.cli.runs import assert_same_run, command, metric, saved
from tests.programs import ROOT, python
from tsharded.cli.main import main
from tsharded.cli.train import launch

KILLS = int(os.environ.get("TSHARDED_KILLS", 2))


@pytest.mark.slow
def test_defaults_use_what_the_machine_has(llama, tmp_path):
    result = python("-m", "tsharded", *command(llama, None, tmp_path))
    assert result.returncode == 0, result.stderr
    gpus = torch.cuda.device_count()
    assert (f"on {gpus} cuda rank" if gpus else "in fp32 on 2 cpu ranks") in result.stdout
    assert "tokens/s" in result.stderr
    assert metric(tmp_path, "loss") == pytest.approx(plain_run(llama, None)[1]["loss"], rel=0.02)


@pytest.mark.cpu
def test_trains_under_torchrun_and_saves_on_its_sigterm(llama, data, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = ["-m", "tsharded", *command(llama, data, tmp_path, "--steps", 10**6)]
    variables = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}"}
    with subprocess.Popen([*torchrun, *arguments], env=os.environ | variables) as process:
        deadline = time.monotonic() + 600
        while lines(tmp_path) < 4 and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        process.terminate()
    expected = plain_run(llama, data)[1]["loss"]
    assert metric(tmp_path, "loss")[:4] == pytest.approx(expected, abs=1e-5)
    assert saved(tmp_path) == [f"step-{lines(tmp_path)}"]


def finish(arguments):
    with launched(arguments) as run:
        assert run.exit_code() == 0, run.output
        return run.output


def finish_by_spawning(arguments):
    with mock.patch.object(launch, "START_METHOD", "spawn"):
        return finish(arguments)


@pytest.mark.cpu
def test_a_cpu_gets_two_ranks_and_the_default_data(warm, llama, tmp_path):
    output = warm(finish, command(llama, None, tmp_path))
    assert "in fp32 on 2 cpu ranks" in output
    assert "tokens/s" in output
    assert metric(tmp_path, "loss") == pytest.approx(plain_run(llama, None)[1]["loss"], abs=1e-5)


@pytest.mark.cpu
def test_a_rank_that_is_spawned_gets_the_run(warm, llama, data, tmp_path):
    """As for a user. The other tests fork their ranks."""
    warm(finish_by_spawning, command(llama, data, tmp_path, "--nproc", 1))
    assert metric(tmp_path, "loss") == pytest.approx(plain_run(llama, data)[1]["loss"], abs=1e-5)


def spawn_ranks_that_die_at_once(arguments):
    def program(arguments):
        multiprocessing.set_executable(shutil.which("false"))
        main(arguments)

    multiprocessing.resource_tracker.ensure_running()
    with mock.patch.object(launch, "START_METHOD", "spawn"), launched(arguments, program) as run:
        return run.exit_code(), run.output


@pytest.mark.cpu
def test_a_rank_that_dies_before_it_has_read_a_large_run_is_reported(warm, llama, data, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "chat_template.jinja").write_text("More than a pipe holds. " * 10**4)
    code, output = warm(spawn_ranks_that_die_at_once, command(model, data, tmp_path / "out"))
    assert code == 1
    assert "ended with exit code 1" in output


def signal_a_run(arguments, out, target, number):
    before = lines(out)
    with launched(arguments) as run:
        run.wait_until(lambda: lines(out) > before)
        os.kill(run.process.pid if target == "launcher" else run.ranks()[-1], number)
        return run.exit_code(), run.output


@pytest.mark.cpu
@pytest.mark.parametrize("target", ["launcher", pytest.param("rank", marks=pytest.mark.slow)])
def test_sigterm_saves_the_run(warm, gpt2, data, tmp_path, target):
    arguments = command(gpt2, data, tmp_path, "--steps", 10**6)
    code, output = warm(signal_a_run, arguments, tmp_path, target, signal.SIGTERM)
    assert code == 143, output
    assert f"saved at step {lines(tmp_path)} " in output
    assert saved(tmp_path) == [f"step-{lines(tmp_path)}"]


def fail(arguments):
    with launched(arguments) as run:
        return run.exit_code(), run.output


@pytest.mark.cpu
def test_an_error_in_the_ranks_is_told_once_without_a_traceback(warm, gpt2, data, tmp_path):
    for file in set(gpt2.iterdir()) - {gpt2 / "model.safetensors"}:
        (tmp_path / file.name).symlink_to(file)
    code, output = warm(fail, command(tmp_path, data, tmp_path / "out"))
    assert (code, output.count("cannot load the model")) == (1, 1)
    assert "Traceback" not in output


def kill_while_saving(arguments, out, seed):
    """Kills the launcher, a rank or all, at a random change to the files of the checkpoints."""
    before, changes, seen = lines(out), random.Random(seed).randint(2, 9), []

    def has_changed_enough():
        names = [(folder, sorted(files)) for folder, _, files in os.walk(out / "checkpoints")]
        if [names] != seen[-1:]:
            seen.append(names)
        return len(seen) >= changes

    with launched(arguments) as run:
        run.wait_until(lambda: lines(out) > before)
        ranks = run.ranks()
        run.wait_until(has_changed_enough)
        for pid in [[run.process.pid, *ranks], [run.process.pid], ranks[:1], ranks[1:]][seed % 4]:
            os.kill(pid, signal.SIGKILL)
        assert run.exit_code() != 0
        return run.output


@pytest.mark.slow
@pytest.mark.cpu
def test_after_kill_9_while_saving_resume_finds_a_whole_checkpoint(warm, gpt2, data, tmp_path):
    out, options = tmp_path / "out", ["--save-every", 1, "--keep", 1, "--resume"]
    warm(finish, command(gpt2, data, out, *options, "--steps", 1))
    for seed in range(KILLS):
        output = warm(
            kill_while_saving, command(gpt2, data, out, *options, "--steps", 999), out, seed
        )
        assert "Resuming from step" in output
        assert "damaged" not in output
    steps = ["--steps", lines(out) + 3]
    warm(finish, command(gpt2, data, out, *options, *steps))
    warm(finish, command(gpt2, data, tmp_path / "whole", *steps))
    assert_same_run(out, tmp_path / "whole")
