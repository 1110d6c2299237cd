"""`expert_parallel` changes no figure of `tsharded train`, or of a trainer."""

from functools import partial

import pytest

from tests.cli.chats import chat_tokenizer, write_chats
from tests.cli.inputs import character_tokenizer
from tests.cli.runs import attempt, metric
from tests.expert_parallel.support import mixture
from tests.models import VOCABULARY
from tests.ranks import on_first
from tests.trl.support import assert_matches_stock


def save(folder, tokenizer):
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    mixture("qwen3_moe", **ids).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.ranks(4)
@pytest.mark.parametrize("more", [[], pytest.param(["--lora", 2], marks=pytest.mark.slow)], ids=str)
def test_a_run_resumes_in_another_layout_and_equals_a_plain_one(tmp_path, more):
    model = on_first(save, tmp_path / "model", chat_tokenizer)
    chats = on_first(write_chats, tmp_path / "chats.jsonl")
    both = ["--expert-parallel", 2, "--context-parallel", 2, "--resume"]
    runs = [("plain", 4, []), ("dealt", 2, ["--expert-parallel", 4]), ("dealt", 4, both)]
    for out, steps, flags in runs:
        code, output = attempt(model, chats, tmp_path / out, *flags, *more, steps=steps, seq_len=60)
        assert code == 0, output
        assert "cannot keep packed examples apart" not in output
    for name in ("loss", "grad_norm"):
        expected = metric(tmp_path / "plain", name)
        assert metric(tmp_path / "dealt", name) == pytest.approx(expected, rel=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "kind", ["DPO", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("SFT", "GRPO"))]
)
def test_trl_matches_stock_trl(kind, tmp_path):
    model = on_first(save, tmp_path / "model", character_tokenizer)
    given = partial(dict, shard_options={"expert_parallel": 2})
    assert_matches_stock(kind, model, tmp_path, given, max_steps=2)
