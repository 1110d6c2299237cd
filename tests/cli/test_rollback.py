"""`--rollback`: spikes and NaNs that certain batches bring about."""

import json
import math
import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch.distributed as dist

from tests.cli.reference import plain_run
from tests.cli.runs import (
    after_step,
    assert_same_run,
    metric,
    refusal,
    run,
    saved,
    with_stats_as_on_a_cpu,
)
from tests.fp8.support import needs_fp8
from tests.ranks import on_first
from tsharded.cli.train.health import LASTING_SPIKE, Spikes
from tsharded.cli.train.step_runner import StepRunner


@contextmanager
def harmful(batch, factor):
    """Training on `batch` multiplies the last rank's part of the final norm by `factor`."""
    take_step = StepRunner.take_step

    def harmed(runner):
        values = take_step(runner)
        if runner.batch_number() in batch and dist.get_rank() == dist.get_world_size() - 1:
            runner.model.model.norm.weight.detach().to_local().mul_(factor)
        return values

    with mock.patch.object(StepRunner, "take_step", harmed):
        yield


@pytest.mark.ranks(1, 2, slow=[2])
def test_a_spike_is_undone_and_its_batches_stay_skipped_after_resuming(llama, data, tmp_path):
    options = ["--steps", 17, "--save-every", 3, "--keep", 1, "--batch-size", 2]
    with harmful([8], 1e4):
        output = run(llama, data, whole := tmp_path / "whole", *options, "--rollback", 1)
    assert "Rollback 1 of 1: the loss was above" in output
    assert "in steps 9 to 16. Going back to step 3, and skipping batches 4 to 16." in output
    assert metric(whole, "step") == list(range(1, 18))
    numbers = [1, 2, 3, *range(17, 31)]
    expected = plain_run(llama, data, [1] * 17, batch=2, numbers=numbers)[1]["loss"]
    assert metric(whole, "loss") == pytest.approx(expected, abs=1e-4)
    assert saved(whole) == ["step-12", "step-15", "step-17"]

    # From the checkpoint that it went back to, which knows nothing of the rollback.
    out = tmp_path / "out"
    with after_step(3):
        run(llama, data, out, *options, code=143)
    on_first((out / "rollbacks.json").write_text, (whole / "rollbacks.json").read_text())
    run(llama, data, out, *options, "--resume", "--steps", 5)
    assert metric(out, "loss") == pytest.approx(expected[:5], abs=1e-4)
    on_first((out / "rollbacks.json").write_text, '[{"to": 3}]')
    assert "rollbacks.json is damaged" in refusal(llama, data, out, *options, "--resume")


@pytest.mark.ranks(2)
def test_nans_go_back_to_the_start_a_bounded_number_of_times(llama, data, tmp_path):
    options = ["--steps", 10, "--save-every", 5, "--keep", 1, "--batch-size", 2, "--resume"]
    with harmful([1, 10], math.nan):
        message = refusal(llama, data, tmp_path, *options, "--rollback", 1)
        assert "not finite in steps 2 to 9, and --rollback 1 is used up" in message
        output = run(llama, data, tmp_path, *options, "--rollback", 2)
    assert "Resuming from step 0" in output  # Step 5 was in the middle of the trouble.
    assert "Step 6 was skipped: the gradient was not finite in '" in output
    rollbacks = json.loads((tmp_path / "rollbacks.json").read_text())
    assert [(each["to"], each["skipped"]) for each in rollbacks] == [(0, [1, 9]), (0, [1, 18])]
    expected = plain_run(llama, data, [1] * 10, batch=2, numbers=range(19, 29))[1]["loss"]
    assert metric(tmp_path, "loss") == pytest.approx(expected, abs=1e-4)


@pytest.mark.ranks(1)
def test_the_overflows_that_find_fp16s_loss_scale_are_no_trouble(llama, data, tmp_path):
    options = ["--precision", "fp16", "--seq-len", 1, "--batch-size", 1, "--steps", 5]
    with mock.patch("tsharded.cli.train.loop.LASTING_SPIKE", 1):
        run(llama, data, tmp_path / "a", *options, "--save-every", 9, "--rollback", 1)
    run(llama, data, tmp_path / "b", *options)
    assert metric(tmp_path / "a", "grad_norm")[0] is None
    assert_same_run(tmp_path / "a", tmp_path / "b")


@needs_fp8
@pytest.mark.ranks(1, 2, slow=[2])
def test_an_fp8_run_resumes_in_bf16(llama, data, tmp_path):
    options = ["--batch-size", 2, "--resume"]
    with with_stats_as_on_a_cpu():
        run(llama, data, tmp_path, *options, "--precision", "fp8", "--steps", 2)
        assert " in bf16 " in run(llama, data, tmp_path, *options, "--precision", "bf16")
    expected = plain_run(llama, data, batch=2)[1]["loss"]
    assert metric(tmp_path, "loss") == pytest.approx(expected, rel=0.01)
    assert [bool(stats["fp8"]) for stats in metric(tmp_path, "stats")] == [True, True, False, False]


def longest_trouble(losses):
    spikes, longest = Spikes(), 0
    for loss in losses:
        spikes.add_step(loss, finite_gradients=True)
        longest = max(longest, spikes.bad)
    return longest


@pytest.mark.parametrize("noise", [0, 0.02, 0.3])
def test_noise_and_short_spikes_are_not_lasting_ones(noise):
    source = random.Random(0)
    losses = [(0.5 + 9 / (1 + n / 30)) * source.lognormvariate(0, noise) for n in range(2000)]
    losses[900:903] = [30, math.nan, 9]
    assert 3 <= longest_trouble(losses) < LASTING_SPIKE
    losses[1500:] = [loss + 3 for loss in losses[1500:]]
    assert longest_trouble(losses) >= LASTING_SPIKE
