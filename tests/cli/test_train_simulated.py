"""The main job on two simulated H100s: through compiled kernels and NCCL's calls.

A process takes seconds to import torch and transformers. So only the bf16 run starts as a user's
does, and the fp8 run shares one pair of ranks with its resumed copy. fp8 leaves the embedding, the
norms and attention in bf16, so the bf16 run is left to `make test-all`.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.cli.chats import chat_tokenizer, write_chats
from tests.cli.inputs import TEXT, character_tokenizer
from tests.cli.runs import assert_same_run, command, metric, run, saved
from tests.models import build
from tests.programs import ROOT

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(torch.version.cuda is None, reason="the simulator needs torch's CUDA build"),
]
each_precision = pytest.mark.parametrize(
    "precision", [pytest.param("bf16", marks=pytest.mark.slow), "fp8"]
)

STEPS = 6
SAVED = 3
STEADY = 5  # Queued behind step 4, and no save or stats are due after it.

# The two runs round differently, and Adam magnifies that where a gradient is near zero. The worst
# tensor has 0.03 in bf16 and 0.19 in fp8. One that is not updated has 1.
UPDATE_ERRORS = {"bf16": 0.08, "fp8": 0.4}


@dataclass(frozen=True)
class Runs:
    folder: Path

    @property
    def model(self):
        return self.folder / "model"

    def whole(self, precision):
        return self.folder / precision

    def resumed(self, precision):
        return self.folder / f"{precision}-resumed"

    def arguments(self, precision, out, *more):
        # At a higher rate, the gradient jumps in step 5, which magnifies every rounding.
        options = ["--precision", precision, "--steps", STEPS, "--save-every", SAVED, "--lr", 1e-3]
        return [self.model, self.folder / "data.txt", out, *options, *more]


def simulate(*arguments):
    variables = {
        "FAKE_GPUS": "2",
        "CUDA_VISIBLE_DEVICES": "0,1",
        "PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}",
        "OMP_NUM_THREADS": "1",
    }
    result = subprocess.run(
        [ROOT / "tests/cuda_sim/run", sys.executable, *arguments],
        env=os.environ | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def with_model_and_data(folder):
    runs = Runs(folder)
    build("llama", hidden=432).save_pretrained(runs.model)  # fp8 needs multiples of 16.
    character_tokenizer().save_pretrained(runs.model)
    (runs.folder / "data.txt").write_text(TEXT)
    return runs


def resuming(runs, precision):
    out = runs.resumed(precision)
    arguments = command(*runs.arguments(precision, out, "--resume"))
    return {"out": out, "arguments": arguments, "copy_of": runs.whole(precision), "step": SAVED}


def on_one_pair_of_ranks(runs, *commands):
    (runs.folder / "commands.json").write_text(json.dumps(commands, default=str))
    return simulate("-m", "tests.cli.simulated_ranks", runs.folder)


@pytest.fixture(scope="module")
def bf16_runs(tmp_path_factory):
    runs = with_model_and_data(tmp_path_factory.mktemp("bf16"))
    output = simulate("-m", "tsharded", *command(*runs.arguments("bf16", runs.whole("bf16"))))
    assert "in bf16 on 2 cuda ranks" in output
    on_one_pair_of_ranks(runs, resuming(runs, "bf16"))
    return runs


@pytest.fixture(scope="module")
def fp8_runs(tmp_path_factory):
    runs = with_model_and_data(tmp_path_factory.mktemp("fp8"))
    out = runs.whole("fp8")
    whole = {"out": out, "arguments": command(*runs.arguments("fp8", out))}
    output = on_one_pair_of_ranks(runs, whole, resuming(runs, "fp8"))
    assert output.count("in fp8 on 2 cuda ranks") == 2
    return runs


@pytest.fixture
def runs(request, precision):
    return request.getfixturevalue(f"{precision}_runs")


def run_on_the_cpu(arguments):
    assert "on 2 cpu ranks" in run(*arguments)


@each_precision
def test_the_losses_and_the_exported_model_agree_with_the_cpu_run(
    runs, run_on, tmp_path, precision
):
    run_on(2, run_on_the_cpu, arguments=runs.arguments(precision, tmp_path))
    out = runs.whole(precision)
    assert metric(out, "step") == list(range(1, STEPS + 1))
    assert metric(out, "loss") == pytest.approx(metric(tmp_path, "loss"), rel=2e-3)
    assert metric(out, "grad_norm") == pytest.approx(metric(tmp_path, "grad_norm"), rel=2e-2)

    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        out / "model", output_loading_info=True
    )
    assert not any(loading.values())
    first = load_file(runs.model / "model.safetensors")
    expected = load_file(tmp_path / "model/model.safetensors")
    for name, weight in model.named_parameters():
        # Against how far it has moved: a few steps leave any weight close to its first value.
        error = (weight - expected[name]).norm() / (expected[name] - first[name]).norm()
        assert error < UPDATE_ERRORS[precision], name


def test_every_linear_layer_of_the_blocks_ran_in_fp8(fp8_runs):
    layers = metric(fp8_runs.whole("fp8"), "stats")[-1]["fp8"]
    assert len(layers) == 2 * 7
    assert all(figures["input"] and figures["gradient"] for figures in layers.values())


@each_precision
def test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(runs, precision):
    assert saved(runs.whole(precision)) == saved(runs.resumed(precision)) == ["step-3", "step-6"]
    assert list(costs(runs.resumed(precision), rank=0)) == ["4", "5"]  # It did not start over.
    assert_same_run(runs.resumed(precision), runs.whole(precision))


def costs(out, rank):
    return json.loads((out / f"costs-{rank}.json").read_text())


@each_precision
def test_a_steady_step_neither_drains_the_gpu_nor_broadcasts(runs, precision):
    for rank in range(2):
        cost = costs(runs.resumed(precision), rank)[str(STEADY)]
        assert cost["triton"] > 0
        assert cost["nccl"] > 0
        assert cost["h2d"] == 1  # The rank's sequences.
        assert cost["sync"] <= 1  # For the loss of the step before.
        assert cost["drain"] == 0
        assert cost["broadcast"] == cost["broadcast_object_list"] == cost["all_gather_object"] == 0


@pytest.mark.slow
def test_packed_conversations_train_as_on_the_cpu_and_never_drain_the_gpu(run_on, tmp_path):
    runs = with_model_and_data(tmp_path)
    chat_tokenizer().save_pretrained(runs.model)
    options = ["--data", write_chats(tmp_path / "chats.jsonl"), "--seq-len", 64, "--batch-size", 2]
    out = runs.whole("fp8")
    arguments = command(runs.model, None, *runs.arguments("fp8", out, *options)[2:])
    assert "gets a row" not in on_one_pair_of_ranks(runs, {"out": out, "arguments": arguments})
    on_the_cpu = [runs.model, None, *runs.arguments("fp8", tmp_path / "cpu", *options)[2:]]
    run_on(2, run_on_the_cpu, arguments=on_the_cpu)
    assert metric(out, "loss") == pytest.approx(metric(tmp_path / "cpu", "loss"), rel=1e-2)
    for rank in range(2):
        cost = costs(out, rank)[str(STEADY)]
        assert cost["sync"] <= 1
        assert cost["drain"] == cost["all_gather_object"] == 0
