"""Checkpoints of `tsharded train`, and going on from them."""

import errno
import os
import resource
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import torch.distributed as dist

from tests.cli.reference import assert_same_outputs, load, plain_run
from tests.cli.runs import after_step, assert_same_run, metric, refusal, run, saved
from tests.ranks import on_first
from tsharded.cli.train import datasets, launch, run_dir
from tsharded.cli.train.step_runner import StepRunner

STOPPED = 143


class Killed(BaseException):
    pass


@contextmanager
def killed_before(step):
    """Every rank ends with no chance to save."""
    take_step = StepRunner.take_step

    def fatal(runner):
        if runner.step + 1 == step:
            raise Killed
        return take_step(runner)

    with mock.patch.object(StepRunner, "take_step", fatal), pytest.raises(Killed):
        yield
    dist.barrier()


@contextmanager
def files_up_to(size):
    """Writes fail as on a full disk, once the ranks have met: they do that through a file."""
    before, prepare_run = resource.getrlimit(resource.RLIMIT_FSIZE), launch.prepare_run

    def limited(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        return prepare_run(*arguments)

    try:
        with mock.patch.object(launch, "prepare_run", limited):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def damage(checkpoint):
    file = max(checkpoint.iterdir(), key=lambda path: path.stat().st_size)
    os.truncate(file, file.stat().st_size - 1)
    return file.name


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "more", [pytest.param([], marks=pytest.mark.slow), ["--lora", 2]], ids=["full", "lora"]
)
def test_sigterm_to_one_rank_saves_and_resuming_equals_the_whole_run(gpt2, data, tmp_path, more):
    options = ["--warmup", 1, "--decay", "cosine", "--eval-share", 0.2, "--eval-every", 2, *more]
    run(gpt2, data, tmp_path / "whole", *options)
    out = tmp_path / "out"
    with after_step(2):  # A held-out loss is due, and has to wait for the next start.
        output = run(gpt2, data, out, *options, code=STOPPED)
    assert (
        f"saved at step 2 of 4. To go on, run the same command with --resume --out {out}" in output
    )
    assert (saved(out), metric(out, "eval_loss")) == (["step-2"], [None, None])
    with mock.patch.object(datasets, "write_token_file", None):  # The tokens are still there.
        assert "Resuming from step 2" in run(gpt2, data, out, *options, "--resume")
    assert_same_run(out, tmp_path / "whole")
    assert not (out / ".scratch").exists()


@pytest.mark.ranks(1, 2, slow=[2])
def test_after_a_kill_the_metrics_are_cut_back_and_old_checkpoints_go(gpt2, data, tmp_path):
    options = ["--steps", 8, "--save-every", 2, "--resume"]
    assert "starts at step 1" in run(gpt2, data, tmp_path / "whole", *options, "--keep", 3)
    assert saved(tmp_path / "whole") == ["step-4", "step-6", "step-8"]
    out = tmp_path / "out"
    for step in (2, 4):  # Before the first checkpoint, and after it.
        with killed_before(step):
            run(gpt2, data, out, *options)
        on_first(append, out / "metrics.jsonl", '{"step": 9, "lo')
    on_first(shutil.copytree, out / "checkpoints/step-2", out / "checkpoints/.partial")
    on_first(damage, out / "checkpoints/.partial")
    assert "damaged" not in run(gpt2, data, out, *options, "--keep", 1)
    assert_same_run(out, tmp_path / "whole")
    assert saved(out) == ["step-8"]


@pytest.mark.ranks(1)
def test_the_loss_scale_is_resumed_and_the_precision_may_change(llama, data, tmp_path):
    # Few tokens make large gradients, so the first steps overflow and halve the scale.
    options = ["--precision", "fp16", "--seq-len", 1, "--batch-size", 1, "--steps", 8]
    run(llama, data, tmp_path / "whole", *options)
    norms = metric(tmp_path / "whole", "grad_norm")
    assert norms[0] is None
    assert norms[-1] is not None
    with after_step(4):
        run(llama, data, tmp_path / "out", *options, code=STOPPED)
    run(llama, data, tmp_path / "out", *options, "--resume")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    for steps, precision in [(9, "fp32"), (10, "fp16")]:
        run(
            llama,
            data,
            tmp_path / "out",
            *options,
            "--resume",
            "--steps",
            steps,
            "--precision",
            precision,
        )
    assert metric(tmp_path / "out", "step") == list(range(1, 11))


@pytest.fixture(scope="module")
def shared_run(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.mark.ranks(2, 3, 1)
def test_each_number_of_ranks_extends_the_run_of_the_one_before(llama, data, shared_run):
    steps = 2 + on_first(lambda: max(run_dir.RunDir(shared_run).saved_steps(), default=0))
    run(llama, data, shared_run, "--resume", "--steps", steps)
    model, metrics = plain_run(llama, data, factors=[1] * steps)
    assert metric(shared_run, "loss") == pytest.approx(metrics["loss"], abs=1e-5)
    assert_same_outputs(load(shared_run / "model"), model)


@pytest.mark.ranks(1, 2, slow=[2])
def test_a_damaged_checkpoint_is_named_and_an_older_one_is_used(gpt2, data, tmp_path):
    run(gpt2, data, tmp_path / "whole", "--steps", 5)
    out = tmp_path / "out"
    run(gpt2, data, out, "--save-every", 2)
    name = on_first(damage, out / "checkpoints/step-4")
    with after_step(3):
        output = run(gpt2, data, out, "--resume", "--steps", 5, "--keep", 1, code=STOPPED)
    assert f"step-4/{name}" in output
    assert saved(out) == ["step-3", "step-4.damaged-1"]
    run(gpt2, data, out, "--resume", "--steps", 5, "--keep", 1)
    assert_same_run(out, tmp_path / "whole")

    on_first(damage, out / "checkpoints/step-5")
    assert "no checkpoint in" in refusal(gpt2, data, out, "--resume", "--steps", 6)
    on_first(shutil.rmtree, out / "checkpoints")
    assert "no checkpoint to go on from" in refusal(gpt2, data, out, "--resume", "--steps", 6)
    assert_same_run(out, tmp_path / "whole")


@pytest.mark.ranks(1, 2, slow=[2])
def test_another_run_is_refused_by_name(llama, gpt2, data, tmp_path):
    out, model = tmp_path / "out", tmp_path / "model"
    on_first(shutil.copytree, llama, model)
    run(llama, data, out)
    before = (out / "metrics.jsonl").read_bytes()
    assert "holds another run. Add --resume" in refusal(llama, data, out)
    for options, message in [
        (["--model", gpt2], f"--model {llama}, not --model {gpt2}"),
        (["--data", data], f"--data {data}, not --data {data} {data}"),
        (["--seq-len", 8, "--seed", 1], "--seq-len 16, not --seq-len 8; --seed 0, not --seed 1"),
        (["--batch-size", 2], "--batch-size 4, not --batch-size 2"),
        (["--lora", 2], "no --lora, not --lora 2"),
        (["--eval-share", 0.1], "no --eval-share, not --eval-share 0.1"),
        (["--steps", 3], "has reached step 4"),
    ]:
        assert message in refusal(llama, data, out, "--resume", *options)
    assert "has finished its 4 steps" in run(llama, data, out, "--resume")
    assert (out / "metrics.jsonl").read_bytes() == before

    # Files are known by their contents, and not by their names.
    on_first((moved := tmp_path / "moved.txt").write_bytes, data.read_text().encode("utf-16"))
    output = run(model, moved, out, "--resume", "--steps", 5, "--lr", 0.001)
    assert "had --lr 0.003, and goes on with --lr 0.001" in output
    on_first(moved.write_text, data.read_text().upper())
    assert f"other contents for --data {moved}" in refusal(model, moved, out, "--resume")
    on_first(shutil.copy, out / "model/model.safetensors", model)
    assert f"other contents for --model {model}" in refusal(model, data, out, "--resume")


@pytest.mark.ranks(1)  # Several would keep writing to their store, which is a file.
def test_a_full_disk_is_a_clear_error_that_loses_nothing(gpt2, data, tmp_path):
    whole, out = tmp_path / "whole", tmp_path / "out"
    options = ["--resume", "--keep", 1]
    run(gpt2, data, whole)
    run(gpt2, data, out, "--steps", 2)
    model = {path: path.read_bytes() for path in (out / "model").iterdir()}
    for size, more, place in [
        (100, [], "tokens"),
        (100_000, ["--save-every", 1], "step-3"),
        (100_000, [], "model"),
    ]:
        with files_up_to(size):
            message = refusal(gpt2, data, out, *options, *more)
        assert f"{place}: {os.strerror(errno.EFBIG)}. Check the free space" in message
        assert saved(out) == ["step-2"]
        assert {path: path.read_bytes() for path in (out / "model").iterdir()} == model
    run(gpt2, data, out, *options)
    assert_same_run(out, whole)


@pytest.mark.ranks(1)
def test_a_disk_with_room_for_the_model_alone_still_gets_it(llama, data, tmp_path):
    with files_up_to(2 * (llama / "model.safetensors").stat().st_size):
        assert "The last step has no checkpoint" in run(llama, data, tmp_path)
    assert_same_outputs(load(tmp_path / "model"), plain_run(llama, data)[0])
    assert "has finished" in run(llama, data, tmp_path, "--resume")


def test_two_runs_on_one_folder_are_refused(llama, data, tmp_path, monkeypatch):
    monkeypatch.setattr(run_dir, "LOCK_PATIENCE", 0.01)
    with run_dir.RunDir(tmp_path).claimed(resume=False):
        for options in ([], ["--resume"]):
            assert "another run is using" in refusal(llama, data, tmp_path, *options)
