"""The flags of `tsharded train` that save memory."""

from unittest import mock

import pytest
import torch

from tests.cli.reference import plain_run
from tests.cli.runs import after_step, assert_same_run, metric, refusal, run
from tests.fp8.support import needs_fp8
from tests.monitor.support import too_much
from tsharded.cli.train import step_runner
from tsharded.hooks.module import state_of

ALL = ["--recompute", "--offload", "--master", "bf16", "--state", "8bit"]


@pytest.mark.ranks(2)
def test_the_flags_reach_the_runtime_and_may_be_dropped_on_resuming(llama, data, tmp_path):
    built, build = [], step_runner.build
    with mock.patch.object(step_runner, "build", lambda *a: built.append(build(*a)) or built[0]):
        run(llama, data, tmp_path, *ALL, "--steps", 2)
    ((model, optimizer),) = built
    options = state_of(model).runtime.options
    assert (options.recompute, options.offload) == (True, True)
    weight = model.lm_head.weight
    assert weight.dtype == torch.bfloat16
    assert "exp_avg" not in optimizer.state[weight]
    run(llama, data, tmp_path, "--resume")
    assert metric(tmp_path, "loss") == pytest.approx(plain_run(llama, data)[1]["loss"], rel=2e-3)


@pytest.mark.ranks(2)
def test_offload_goes_with_replicas(llama, data, tmp_path):
    run(llama, data, tmp_path, "--offload", "--shard-size", 1, "--accumulate", 2)
    assert metric(tmp_path, "loss") == pytest.approx(plain_run(llama, data)[1]["loss"], rel=1e-5)


@needs_fp8
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "more", [[], pytest.param(["--lora", 2], marks=pytest.mark.slow)], ids=["full", "lora"]
)
def test_all_of_them_train_in_fp8_and_resume_exactly(llama, data, tmp_path, more):
    options = [*ALL, *more, "--precision", "fp8", "--steps", 3, "--batch-size", 2]
    run(llama, data, tmp_path / "whole", *options)
    with after_step(1):
        run(llama, data, tmp_path / "out", *options, code=143)
    run(llama, data, tmp_path / "out", *options, "--resume")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    assert all(metric(tmp_path / "out", "grad_norm"))


@pytest.mark.ranks(1)
def test_bf16_masters_are_refused_in_fp16(llama, data, tmp_path):
    assert "--state 8bit alone" in refusal(llama, data, tmp_path, *ALL, "--precision", "fp16")


@pytest.mark.ranks(1)
def test_running_out_of_memory_in_the_loss_names_the_flags(llama, data, tmp_path):
    no_room = mock.patch.object(
        step_runner, "F", mock.Mock(cross_entropy=lambda *_, **__: too_much())
    )
    with no_room, pytest.raises(RuntimeError, match="tsharded holds") as caught:
        run(llama, data, tmp_path, "--state", "8bit")
    flags = [word for word in str(caught.value).split() if word.startswith("--")]
    assert flags[:3] == ["--accumulate", "--recompute", "--master"]
