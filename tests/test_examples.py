"""Runs each script in examples/ on a tiny local model, and opens what it wrote."""

import math
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from tests.cli.conftest import tokenizer  # noqa: F401
from tests.hf.support import launched, logged
from tests.models import build
from tests.programs import output_of
from tests.ranks import on_first

pytestmark = pytest.mark.ranks(2)


@pytest.fixture
def vocabulary(request):
    return request.getfixturevalue("tokenizer")


def saved(folder, *parts):
    if dist.get_rank() == 0:
        for part in parts:
            part.save_pretrained(folder / "base")
    dist.barrier()
    return folder / "base"


def run(name, **options):
    """Returns the script's variables."""
    script = Path(__file__).parents[1] / "examples" / f"{name}.py"
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    with launched(), mock.patch.object(sys, "argv", [script.name, *flags]):
        variables = runpy.run_path(str(script), run_name="__main__")
    dist.barrier()
    return variables


def opened(kind, folder):
    import transformers

    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)


def test_the_plain_loop_learns_and_resumes_bit_for_bit(tmp_path, vocabulary):
    base = saved(tmp_path, build("llama"), vocabulary)
    options = {"model": base, "seq_len": 16, "lr": 3e-3}
    text = run("plain_loop", out=tmp_path / "whole", steps=6, **options)["sequences"][:32]
    run("plain_loop", out=tmp_path / "parts", steps=4, **options)
    assert run("plain_loop", out=tmp_path / "parts", steps=6, **options)["done"] == 4
    folders = base, tmp_path / "whole/model", tmp_path / "parts/model"
    before, whole, parts = (opened("CausalLM", f)(text, labels=text).loss for f in folders)
    assert parts == whole < before - 0.3


def test_trainer_with_lora_writes_an_adapter_that_helps(tmp_path, vocabulary):
    import peft

    base = saved(tmp_path, build("llama"), vocabulary)
    variables = run("trainer_lora", model=base, out=tmp_path / "out", steps=6, lr=1e-2)
    batch = variables["trainer"].data_collator(variables["examples"][:16])
    before = opened("CausalLM", base)(**batch).loss
    adapted = peft.PeftModel.from_pretrained(opened("CausalLM", base), tmp_path / "out")
    assert adapted(**batch).loss < before - 0.2
    assert variables["output"].shape[1] > variables["prompt"].input_ids.shape[1]


def test_the_vision_transformer_learns_its_stripes(tmp_path):
    base = saved(tmp_path, build("vit"))
    variables = run("vision_fp16", model=base, out=tmp_path / "out", steps=15, lr=1e-3)
    assert variables["logits"].dtype == torch.float16
    images, labels = variables["stripes"](32)
    guesses = opened("ImageClassification", tmp_path / "out")(images).logits.argmax(1)
    assert (guesses == labels.cpu()).float().mean() > 0.9


def test_the_multimodal_model_learns_its_words(tmp_path, vocabulary):
    import transformers

    # One second of sound makes the 12 frames that the tiny model takes.
    sizes = {"feature_size": 8, "sampling_rate": 1200, "hop_length": 100, "chunk_length": 1}
    vocabulary.pad_token = "<pad>"
    base = saved(
        tmp_path, build("whisper"), vocabulary, transformers.WhisperFeatureExtractor(**sizes)
    )
    variables = run("multimodal_bf16", model=base, out=tmp_path / "out", steps=6, lr=3e-3)
    features, labels = variables["tunes"](8)
    models = (opened("SpeechSeq2Seq", folder) for folder in (base, tmp_path / "out"))
    before, after = (model(input_features=features, labels=labels).loss for model in models)
    assert after < before - 0.5
    assert (tmp_path / "out/preprocessor_config.json").exists()


@pytest.mark.slow
def test_dpo_starts_at_ln_2_and_writes_a_model_that_prefers_the_chosen(tmp_path, vocabulary):
    base = saved(tmp_path, build("llama"), vocabulary)
    variables = run("dpo", model=base, out=tmp_path / "out", steps=3, batch_size=2, lr=1e-3)
    assert logged(variables["trainer"], "loss")[0] == pytest.approx(math.log(2), abs=3e-4)

    def margin(folder):
        model = opened("CausalLM", folder)
        pair = variables["pairs"][-1]
        texts = (pair["prompt"] + pair[side] for side in ("chosen", "rejected"))
        chosen, rejected = (torch.tensor([vocabulary(text).input_ids]) for text in texts)
        return model(rejected, labels=rejected).loss - model(chosen, labels=chosen).loss

    assert margin(tmp_path / "out") > margin(base) + 0.05


@pytest.mark.slow
def test_grpo_writes_an_adapter_that_favours_digits(tmp_path, vocabulary):
    import peft

    base = saved(tmp_path, build("llama"), vocabulary)
    run("grpo", model=base, out=tmp_path / "out", steps=6, length=3, batch_size=16, lr=2e-2)
    prompt = torch.tensor([vocabulary("3 and 4 make ").input_ids])
    digits = vocabulary("0123456789").input_ids
    adapted = peft.PeftModel.from_pretrained(opened("CausalLM", base), tmp_path / "out")
    models = opened("CausalLM", base), adapted
    before, after = (model(prompt).logits[0, -1].softmax(0)[digits].sum() for model in models)
    assert after > 1.1 * before


@pytest.mark.slow
@pytest.mark.cpu
def test_lightning_learns_and_resumes_from_its_own_checkpoint(tmp_path, vocabulary):
    """Lightning starts and ends a process group of its own, so this runs under torchrun."""
    base = saved(tmp_path, build("llama"), vocabulary)

    def train(steps, lr):
        flags = [f"--model={base}", f"--out={tmp_path}", f"--steps={steps}", "--seq-len=16"]
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        output_of(*launcher, "examples/lightning_module.py", *flags, f"--lr={lr}")

    text = torch.tensor([vocabulary("The following statement is an expression.").input_ids])
    losses = [opened("CausalLM", base)(text, labels=text).loss]
    for steps, lr in [(4, 3e-3), (8, 0)]:  # The second run learns only if it restores the first's.
        on_first(train, steps, lr)
        losses.append(opened("CausalLM", tmp_path / "model")(text, labels=text).loss)
    assert losses[0] > losses[1] + 0.2 > losses[2] + 0.3


def test_the_diffusion_model_learns_to_predict_its_noise(tmp_path):
    variables = run("diffusion", out=tmp_path, steps=10, layers=2, size=4, lr=3e-3)
    model = type(variables["model"]).from_pretrained(tmp_path)
    assert variables["loss_of"](model, 64) < 0.6  # Predicting zeros would give 1.


@pytest.mark.ranks(8)
@pytest.mark.cpu
def test_pretraining_in_three_dimensions_learns_and_exports_the_whole_model(tmp_path):
    sizes = {"layers": 2, "width": 32, "seq_len": 16, "microbatches": 2}
    variables = run("pretrain_3d", out=tmp_path, steps=12, **sizes)
    (model := variables["Stage"](0, 1)).load_state_dict(
        load_file(tmp_path / "model/model.safetensors")
    )
    rows = variables["rows"][:64]
    assert variables["loss_of"](model(rows[:, :-1]), rows[:, 1:]) < math.log(256) - 0.3
