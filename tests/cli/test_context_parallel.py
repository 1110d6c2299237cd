"""`tsharded train --context-parallel` changes no figure of a run."""

import pytest

from tests.cli.chats import chat_tokenizer, write_chats
from tests.cli.reference import assert_same_outputs, load, plain_run
from tests.cli.runs import attempt, metric, refusal, run
from tests.ranks import on_first


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_a_run_is_that_of_plain_pytorch_and_resumes_with_another_size(llama, data, tmp_path):
    options = ["--batch-size", 3, "--accumulate", 2, "--eval-share", 0.5, "--eval-every", 1]
    assert "2 to a row" in run(
        llama, data, tmp_path, *options, "--context-parallel", 2, "--steps", 2
    )
    run(llama, data, tmp_path, *options, "--context-parallel", 4, "--resume")
    model, expected = plain_run(llama, data, batch=3, held=5)
    assert metric(tmp_path, "loss") == pytest.approx(expected["loss"], abs=1e-5)
    assert metric(tmp_path, "grad_norm") == pytest.approx(expected["grad_norm"], rel=1e-4)
    assert metric(tmp_path, "eval_loss") == pytest.approx(expected["eval_loss"], abs=1e-4)
    assert_same_outputs(load(tmp_path / "model"), model)


@pytest.mark.ranks(2)
def test_packed_conversations_train_as_without_it(llama, tmp_path):
    folder = tmp_path / "model"
    on_first(lambda: load(llama).save_pretrained(folder))
    on_first(chat_tokenizer().save_pretrained, folder)
    chats = on_first(write_chats, tmp_path / "chats.jsonl")
    for size in (1, 2):
        flags = ["--context-parallel", size, "--lora", 2]
        code, output = attempt(folder, chats, tmp_path / str(size), *flags, steps=2, seq_len=60)
        assert code == 0
        assert "cannot keep packed examples apart" not in output
    for name in ("loss", "grad_norm"):
        assert metric(tmp_path / "2", name) == pytest.approx(metric(tmp_path / "1", name), rel=1e-5)


@pytest.mark.ranks(2)
def test_a_size_that_does_not_divide_the_ranks_is_refused(llama, data, tmp_path):
    assert "Choose a divisor of 2" in refusal(llama, data, tmp_path, "--context-parallel", 3)
