"""`tsharded train` against a plain PyTorch loop, and what it refuses before it starts."""

import json
import shutil
import sys
from unittest import mock

import pytest
import torch
import transformers

from tests.cli.reference import assert_same_outputs, load, loss_of, plain_run
from tests.cli.runs import (
    LR,
    SEQ_LEN,
    assert_same_run,
    attempt,
    metric,
    refusal,
    run,
    saved,
)
from tests.fp8.support import needs_fp8
from tests.models import build
from tests.ranks import on_first
from tsharded.fused.loss import head


def assert_follows(out, model, metrics):
    assert metric(out, "step") == [1, 2, 3, 4]
    assert metric(out, "loss") == pytest.approx(metrics["loss"], abs=1e-5)
    assert metric(out, "grad_norm") == pytest.approx(metrics["grad_norm"], rel=1e-4)
    assert_same_outputs(load(out / "model"), model)


@pytest.mark.ranks(3)
def test_trains_as_plain_pytorch_does_with_more_ranks_than_sequences(llama, data, tmp_path):
    run(llama, data, tmp_path, "--batch-size", 2)
    assert_follows(tmp_path, *plain_run(llama, data, batch=2))
    assert metric(tmp_path, "lr") == [LR] * 4
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("a").input_ids == [70]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("flags", [[], ["--no-fuse-loss"]])
def test_the_loss_is_fused_unless_a_flag_says_no(llama, data, tmp_path, flags):
    with mock.patch.object(head, "chunked_loss", wraps=head.chunked_loss) as fused:
        run(llama, data, tmp_path, "--steps", 2, *flags)
    assert fused.called == (not flags)
    expected = plain_run(llama, data, factors=(1, 1))[1]
    assert metric(tmp_path, "loss") == pytest.approx(expected["loss"], abs=1e-5)


@pytest.mark.ranks(1)
def test_trains_with_the_triton_kernels(llama, data, tmp_path):
    run(llama, data, tmp_path, "--kernels", "triton", "--steps", 2)
    expected = plain_run(llama, data, factors=(1, 1))[1]
    assert metric(tmp_path, "loss") == pytest.approx(expected["loss"], abs=1e-5)


@pytest.mark.ranks(1, 2, 3, slow=[1, 2])
def test_accumulation_schedule_and_held_out_loss_on_any_ranks(llama, data, tmp_path):
    schedule, held_out = ["--warmup", 2, "--decay", "linear"], ["--eval-share", 0.5]
    parts = ["--batch-size", 4, "--accumulate", 3]
    run(llama, data, tmp_path, *schedule, *held_out, *parts, "--eval-every", 3)
    model, metrics = plain_run(llama, data, factors=(0.5, 1, 1, 0.5), held=5)
    assert_follows(tmp_path, model, metrics)
    expected = [None, None, *metrics["eval_loss"][2:]]
    assert metric(tmp_path, "eval_loss") == pytest.approx(expected, abs=1e-4)


@pytest.mark.ranks(1, 2, slow=[2])
def test_the_loss_on_eval_data_has_no_dropout_and_changes_no_step(gpt2, data, tmp_path):
    text = "Three rows of sixteen tokens, and some more to spare."
    on_first((tmp_path / "held.txt").write_text, text)
    run(gpt2, data, tmp_path / "a", "--eval-data", tmp_path / "held.txt", "--eval-every", 1)
    run(gpt2, data, tmp_path / "b")
    assert metric(tmp_path / "a", "loss") == pytest.approx(metric(tmp_path / "b", "loss"), abs=1e-5)
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(gpt2)(text).input_ids)
    trained = load(tmp_path / "a" / "model")
    expected = loss_of(trained, tokens.unfold(0, SEQ_LEN + 1, SEQ_LEN)).item()
    assert metric(tmp_path / "a", "eval_loss")[-1] == pytest.approx(expected, abs=1e-5)
    assert trained.generation_config.max_new_tokens == 7


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_windows_array_of_chats_gives_the_run_of_a_clean_file(llama, tmp_path):
    chats = [{"messages": [{"role": "assistant", "content": f"{n} odd"}]} for n in range(9)]
    clean, messy = tmp_path / "clean.jsonl", tmp_path / "messy.json"
    on_first(clean.write_text, "".join(json.dumps(chat) + "\n" for chat in chats))
    on_first(messy.write_bytes, json.dumps(chats, indent=1).replace("\n", "\r\n").encode("utf-16"))
    run(llama, clean, tmp_path / "a")
    run(llama, messy, tmp_path / "b")
    assert_same_run(tmp_path / "b", tmp_path / "a")


@pytest.mark.ranks(2)
def test_a_model_with_no_safetensors_trains_too(llama, data, tmp_path):
    def as_pickle(folder):
        shutil.copytree(llama, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        torch.save(load(llama).state_dict(), folder / "pytorch_model.bin")

    on_first(as_pickle, tmp_path / "old")
    run(tmp_path / "old", data, tmp_path / "out")
    assert_follows(tmp_path / "out", *plain_run(llama, data))


@pytest.mark.ranks(2)
def test_lora_trains_as_peft_does_and_leaves_the_adapter_and_the_merged_model(
    llama, data, tmp_path
):
    import peft

    # A rate too small to move anything leaves the adapter's first values.
    run(llama, data, tmp_path / "first", "--lora", 4, "--steps", 1, "--lr", 1e-30)
    first = peft.PeftModel.from_pretrained(
        load(llama), tmp_path / "first/adapter", is_trainable=True
    )
    run(llama, data, out := tmp_path / "out", "--lora", 4)
    model, metrics = plain_run(llama, data, model=first)
    assert_follows(out, model, metrics)
    assert_same_outputs(peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter"), model)
    assert load(out / "model").lm_head.weight.equal(load(llama).lm_head.weight)


@needs_fp8
@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_fp8_follows_fp32_and_says_which_layers_it_left(llama, data, tmp_path):
    output = run(llama, data, tmp_path, "--precision", "fp8", "--steps", 2, "--batch-size", 2)
    assert "lm_head stays in bf16: its weight is tied" in output
    expected = plain_run(llama, data, factors=(1, 1), batch=2)[1]
    assert metric(tmp_path, "loss") == pytest.approx(expected["loss"], rel=0.02)


@pytest.mark.ranks(2)
def test_a_run_that_diverges_fails_and_keeps_its_metrics(tokenizer, data, tmp_path):
    def broken(folder):
        model = build("llama")
        model.model.norm.weight.data.fill_(torch.nan)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    on_first(broken, tmp_path / "broken")
    message = refusal(tmp_path / "broken", data, tmp_path / "out", "--save-every", 3)
    assert "not finite for 4 steps" in message
    assert metric(tmp_path / "out", "loss") == [None] * 4
    assert saved(tmp_path / "out") == ["diverged"]


@pytest.mark.ranks(2)
def test_what_only_rank_0_finds_stops_every_rank_and_leaves_nothing(llama, data, tmp_path):
    assert "cannot read" in refusal(llama, tmp_path / "nothing.txt", tmp_path / "out")
    on_first(shutil.copytree, llama, tmp_path / "cut")
    on_first((tmp_path / "cut" / "model.safetensors").write_bytes, b"cut short")
    assert "model.safetensors is missing, cut short" in refusal(
        tmp_path / "cut", data, tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


def test_bad_input_is_refused_before_any_rank_starts(llama, data, tmp_path):
    out = tmp_path / "out"
    build("t5").config.save_pretrained(tmp_path / "t5")
    (tmp_path / "short.txt").write_text("abc")
    assert "cannot load the model" in refusal(tmp_path / "nothing", data, out)
    assert "not a causal language model" in refusal(tmp_path / "t5", data, out)
    for options, message in [
        (["--data", tmp_path / "nothing.txt"], "cannot read"),
        (["--seq-len", 5000], "Lower --seq-len"),
        (["--eval-data", tmp_path / "short.txt"], "--eval-data has 4 tokens, and one row needs 17"),
        (["--eval-share", 0.99], "leaves none of the 10 rows"),
        (["--eval-share", 0.1, "--eval-data", data], "Give one"),
        (["--eval-every", 2], "needs held-out data"),
        (["--nproc", 1, "--shard-size", 2], "do not make groups of --shard-size 2"),
        (["--rollback", 1], "Add --save-every"),
    ]:
        assert message in refusal(llama, data, out, *options)
    assert not out.exists()


@pytest.mark.parametrize("options", [[], ["--resume"]])
def test_a_folder_or_file_that_is_not_a_run_is_left_alone(llama, data, tmp_path, options):
    (tmp_path / "metrics.jsonl").write_text("mine")
    for out in (tmp_path, tmp_path / "metrics.jsonl"):
        assert "not an empty folder" in refusal(llama, data, out, *options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    "option", [("--steps", 0), ("--nproc", "two"), ("--lr", "nan"), ("--eval-share", 5)]
)
def test_a_bad_number_is_refused(tmp_path, option):
    code, output = attempt("unused", None, tmp_path, *option)
    assert code == 2
    assert f"argument {option[0]}: '{option[1]}' is not" in output


@pytest.mark.parametrize("package", ["transformers", "peft", "tensorboard"])
def test_says_what_to_install(tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install {package}" in refusal(
        "unused", None, tmp_path, "--lora", 2, "--tensorboard"
    )
