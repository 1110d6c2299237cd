"""A host that runs a step ahead, as it does of a GPU, and ranks that read their own sequences."""

import math
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.cli.reference import load, plain_run
from tests.cli.runs import after_step, assert_same_run, metric, refusal, run, saved
from tests.cli.test_rollback import harmful
from tsharded.cli.data.token_file import TokenFile
from tsharded.cli.errors import UserError
from tsharded.cli.train.metrics import MetricsLogger
from tsharded.cli.train.no_padding import NoPadding
from tsharded.cli.train.step_runner import StepRunner


@contextmanager
def running_ahead(ahead=True):
    """On any device. Yields the steps that were read only after the next had been queued."""
    late, read_step = [], StepRunner.read_step

    def noted(runner):
        outcome = read_step(runner)
        if outcome.step < runner.step:
            late.append(outcome.step)
        return outcome

    with (
        mock.patch("tsharded.cli.train.step_runner.is_asynchronous", return_value=ahead),
        mock.patch.object(StepRunner, "read_step", noted),
    ):
        yield late


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_running_ahead_trains_stops_and_resumes_as_plain_pytorch_does(llama, data, tmp_path):
    options = ["--steps", 7, "--save-every", 5, "--eval-share", 0.2, "--eval-every", 4]
    with running_ahead() as late:
        with after_step(2):
            run(llama, data, tmp_path, *options, code=143)
        assert saved(tmp_path) == ["step-2"]
        assert metric(tmp_path, "step") == [1, 2]
        run(llama, data, tmp_path, *options, "--resume")
    assert late == [1, 3, 6]  # The rest: a stop, a held-out loss, a save and the end.
    assert metric(tmp_path, "step") == list(range(1, 8))
    model, expected = plain_run(llama, data, [1] * 7, held=2)
    assert metric(tmp_path, "loss") == pytest.approx(expected["loss"], abs=1e-4)
    assert metric(tmp_path, "grad_norm") == pytest.approx(expected["grad_norm"], rel=1e-3)
    held_out = [loss if n in (4, 7) else None for n, loss in enumerate(expected["eval_loss"], 1)]
    assert metric(tmp_path, "eval_loss") == pytest.approx(held_out, abs=1e-4)
    trained = load(tmp_path / "model").state_dict()
    torch.testing.assert_close(trained, model.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "factor", [pytest.param(1e4, marks=pytest.mark.slow), math.nan], ids=["spike", "nan"]
)
def test_running_ahead_rolls_back_at_the_same_step(llama, data, tmp_path, factor):
    options = ["--steps", 11, "--batch-size", 1, "--save-every", 9, "--rollback", 1]
    outputs = {}
    for ahead in (False, True):
        with (
            running_ahead(ahead) as late,
            harmful([6], factor),
            mock.patch("tsharded.cli.train.loop.LASTING_SPIKE", 2),
        ):
            outputs[ahead] = run(llama, data, tmp_path / str(ahead), *options)
        assert "in steps 7 to 8. Going back to step 0" in outputs[ahead]
        assert bool(late) == ahead
    assert_same_run(tmp_path / "True", tmp_path / "False")
    if math.isnan(factor):
        assert "Step 7 was skipped, like the next." in outputs[True]
        assert "Step 8 was skipped: the gradient was not finite in '" in outputs[True]


@pytest.mark.ranks(1)
def test_running_ahead_finds_the_same_loss_scale_and_logs_each_skip(llama, data, tmp_path):
    options = ["--precision", "fp16", "--seq-len", 1, "--batch-size", 1, "--steps", 8]
    for ahead in (False, True):
        with running_ahead(ahead):
            assert "was skipped" not in run(llama, data, tmp_path / str(ahead), *options)
    out = tmp_path / "True"
    assert_same_run(out, tmp_path / "False")
    skipped = [norm is None for norm in metric(out, "grad_norm")[:-1]]
    assert [stats is not None for stats in metric(out, "stats")[:-1]] == skipped
    assert skipped[0]
    assert not all(skipped)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "only_rank_0_sees_them"])
def test_a_rank_reads_its_own_sequences_if_it_sees_the_tokens(llama, data, tmp_path, shared):
    first = dist.get_rank() == 0
    counts, read = [], TokenFile.read

    def counted(token_file, indices):
        counts.append(len(tokens := read(token_file, indices)))
        return tokens

    with (
        mock.patch.object(TokenFile, "is_here", TokenFile.is_here if shared else lambda _: first),
        mock.patch.object(TokenFile, "read", counted),
    ):
        run(llama, data, tmp_path, "--steps", 2, "--batch-size", 5)
    if shared:
        assert counts == [3 if first else 2] * 4  # Both batches are replayed at the end.
    else:
        assert counts == ([5] * 4 if first else [])
    expected = plain_run(llama, data, [1, 1], batch=5)[1]["loss"]
    assert metric(tmp_path, "loss") == pytest.approx(expected, abs=1e-5)


@pytest.mark.ranks(2)
def test_a_file_error_on_one_rank_stops_all_and_no_later_step_is_saved(llama, data, tmp_path):
    def cut_the_tokens():
        (tokens,) = (tmp_path / "read/.scratch/tokens").iterdir()
        os.truncate(tokens, 0)

    with running_ahead(), after_step(2, cut_the_tokens):
        assert "has been cut short" in refusal(llama, data, tmp_path / "read")

    no_room = mock.patch.object(MetricsLogger, "step", side_effect=UserError("no room"))
    with running_ahead(), no_room:
        assert "no room" in refusal(llama, data, tmp_path / "write", "--save-every", 2)
    assert not (tmp_path / "write/checkpoints").exists()


def test_the_mask_answers_from_the_host_only_while_it_is_all_ones():
    on_no_device = NoPadding.like(torch.empty(2, 3, dtype=torch.int64, device="meta"))
    mask = on_no_device.view(2, -1).to(torch.bool)
    assert mask.all()
    assert mask.sum() == 6

    mask = NoPadding.like(torch.zeros(2, 3, dtype=torch.int64))
    assert not (1 - mask).all()
    assert not mask.view(torch.uint8).all()
    assert mask.sum(1).tolist() == [3, 3]
    mask[:, 0] = 0
    assert not mask.all()
    assert mask.to(torch.bool).sum() == 4
