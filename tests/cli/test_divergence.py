"""A run that blows up fails and keeps what was good, and a healthy one is never stopped."""

import math
import random
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.cli.runs import after_step, assert_same_run, metric, refusal, run, saved
from tests.cli.test_ahead import running_ahead
from tests.cli.test_rollback import harmful
from tests.ranks import on_first
from tsharded.cli.train.health import PATIENCE, Health, Replay, mean_loss
from tsharded.cli.train.step_runner import StepRunner


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_too_high_a_rate_keeps_the_good_model_and_a_better_one_goes_on(gpt2, data, tmp_path):
    out = tmp_path / "out"
    options = ["--save-every", 1, "--keep", 1, "--resume"]
    run(gpt2, data, out, *options, "--steps", 2)
    good = files_in(out / "model") | files_in(out / "checkpoints")
    message = refusal(gpt2, data, out, *options, "--steps", 5, "--lr", 10)
    assert "the model has diverged: after step 5" in message
    assert "model is still that of step 2" in message
    assert "To go on from step 2, the last good checkpoint" in message
    assert f"--resume --out {out} and a lower --lr" in message
    assert None not in metric(out, "grad_norm")  # No step was skipped.
    assert saved(out) == ["diverged", "step-2"]
    assert files_in(out / "model") | files_in(out / "checkpoints/step-2") == good

    run(gpt2, data, out, *options, "--steps", 5)
    run(gpt2, data, tmp_path / "whole", "--steps", 5)
    assert_same_run(out, tmp_path / "whole")


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("batch", "factor", "more", "left"),
    [
        (6, 1e4, [], ["step-2", "step-4"]),
        (4, 1e4, ["--keep", 1], ["step-2"]),
        (5, math.nan, ["--precision", "fp16", "--seq-len", 4], ["step-2", "step-4"]),
        (3, 1e4, ["--rollback", 1], ["step-0", "step-2"]),
    ],
    ids=["in_the_last_update", "just_before_a_save", "nan_in_fp16", "too_late_for_a_rollback"],
)
def test_a_blow_up_leaves_only_checkpoints_from_before_it(
    llama, data, tmp_path, batch, factor, more, left
):
    with harmful([batch], factor):
        message = refusal(llama, data, tmp_path, "--steps", 6, "--save-every", 2, *more)
    assert "has diverged" in message
    assert "No model was written" in message
    assert not (tmp_path / "model").exists()
    assert saved(tmp_path) == ["diverged", *left]


@pytest.mark.ranks(1)
def test_a_run_that_is_bad_from_its_first_update_starts_again_or_is_kept_by_hand(
    llama, data, tmp_path
):
    assert "To start again" in refusal(llama, data, tmp_path, "--lr", 10)
    assert "To start again" in refusal(llama, data, tmp_path, "--lr", 5, "--resume")
    (tmp_path / "checkpoints/diverged").rename(tmp_path / "checkpoints/step-4")
    assert "The model is in" in run(llama, data, tmp_path, "--resume")


@contextmanager
def without_finite_gradients(steps):
    """The loss stays as it is."""
    backward = StepRunner._forward_and_backward

    def spoiled(runner, microbatches):
        loss = backward(runner, microbatches)
        if runner.step in steps:
            runner.model.model.norm.weight.grad.to_local().fill_(math.inf)
        return loss

    with mock.patch.object(StepRunner, "_forward_and_backward", spoiled):
        yield


@pytest.mark.ranks(1)
def test_a_run_fails_if_it_ends_in_skipped_steps_but_not_for_one(llama, data, tmp_path):
    options = ["--steps", 5, "--save-every", 1, "--keep", 1, "--resume"]
    with without_finite_gradients([3, 4, 5]):
        assert "not finite for 3 steps in a row" in refusal(llama, data, tmp_path, *options)
    assert saved(tmp_path) == ["diverged", "step-2"]
    with without_finite_gradients([5]):
        assert "Resuming from step 2" in run(llama, data, tmp_path, *options)


@pytest.mark.ranks(1)
def test_a_stop_within_a_spike_saves_it_beside_the_good_checkpoint(llama, data, tmp_path):
    options = ["--steps", 7, "--save-every", 2, "--keep", 1, "--resume", "--lr", 1e-4]
    with harmful([3], 1e3), after_step(5):
        run(llama, data, tmp_path, *options, code=143)
    assert saved(tmp_path) == ["step-2", "step-5"]
    with harmful([6], 1e-3):  # It recovers.
        assert "Resuming from step 5" in run(llama, data, tmp_path, *options)
    assert saved(tmp_path) == ["step-7"]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("ahead", [False, True])
def test_a_long_run_stops_soon_after_it_has_diverged(llama, data, tmp_path, ahead):
    with (
        running_ahead(ahead),
        harmful([2], 1e4),
        mock.patch("tsharded.cli.train.step_runner.PATIENCE", 3),
        mock.patch("tsharded.cli.train.loop.PATIENCE", 3),
    ):
        message = refusal(llama, data, tmp_path, "--steps", 1000, "--lr", 1e-5)
    assert "diverged: after step 8," in message


@pytest.mark.ranks(1)
def test_batches_that_get_much_harder_are_no_divergence(llama, tmp_path):
    """A model learns that "a" follows "a", and the other sequences are noise."""
    letters = random.Random(0).choices("bcdefghijklmnopqrstuvwxyz", k=128)
    on_first((data := tmp_path / "data.txt").write_text, "a" * 641 + "".join(letters))
    options = ["--seq-len", 64, "--batch-size", 1, "--lr", 0.01, "--resume", "--keep", 1]
    out = tmp_path / "out"
    run(llama, data, tmp_path / "whole", *options, "--steps", 24)
    losses = metric(tmp_path / "whole", "loss")
    hardest = max(range(12, 24), key=losses.__getitem__)
    assert losses[hardest] > min(losses[:hardest]) + 3
    run(llama, data, out, *options, "--steps", hardest + 1)
    assert saved(out) == [f"step-{hardest + 1}"]


def step_of_failure(level, noise, steps=3000):
    """Of a run whose model has the loss `level(step)`, times a factor for each batch."""
    source = random.Random(0)
    hardness = [source.lognormvariate(0, noise) for _ in range(steps + 1)]
    health = Health()
    for step in range(1, steps + 1):
        health.add_step(step, level(step) * hardness[step])
        if health.high < PATIENCE and step < steps:
            continue
        now = mean_loss([[batch, level(step) * hardness[batch]] for batch, _ in health.best])
        replay = Replay(mean_loss(health.best), now, tokens=1024)
        health.add_replay(replay)
        if replay.has_diverged if step == steps else health.is_hopeless(replay):
            return step
    return None


@pytest.mark.parametrize("noise", [0, 0.3])
def test_a_spike_that_heals_is_waited_for_and_a_slow_divergence_is_not(noise):
    def healthy(step):
        return 2 + 8 / (1 + step / 30)

    def spike(step):
        return healthy(step) + (8 * math.exp((1000 - step) / 200) if step > 1000 else 0)

    def jump(step):
        return healthy(step) + (5 if step > 1000 else 0)

    def drift(step):
        return healthy(step) + max(0, step - 1000) / 200

    assert step_of_failure(healthy, noise=1 + noise) is None
    assert step_of_failure(spike, noise) is None
    assert 1000 + PATIENCE < step_of_failure(jump, noise) < 1000 + 3 * PATIENCE
    assert 1200 < step_of_failure(drift, noise) < 1700  # It has risen by 1 at step 1200.
