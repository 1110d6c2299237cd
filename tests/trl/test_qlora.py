"""A 4-bit base, beside TRL's own trainer on a base that bitsandbytes has rounded."""

import pytest
import torch

import tsharded
from tests.hf.support import assert_same_logs, logged
from tests.pretrained.support import assert_same
from tests.ranks import on_first
from tests.trl.support import KINDS, assert_same_weights, character_tokenizer, lora, opened, train

pytestmark = [pytest.mark.ranks(2), pytest.mark.slow, pytest.mark.cpu]


def save_rounded(source, folder):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = opened(source)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            quantized = quantize_4bit(layer.weight.data, blocksize=64, quant_type="nf4")
            layer.weight.data = dequantize_4bit(*quantized)
    model.save_pretrained(folder)
    character_tokenizer().save_pretrained(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_training_matches_trl_and_resumes(kind, models, tmp_path):
    base = models / ("scorer" if kind == "Reward" else "llama")
    on_first(save_rounded, base, tmp_path / "rounded")

    def given():
        return {
            "peft_config": lora(task_type="SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"),
            "shard_options": {"precision": tsharded.Precision(compute="fp32", frozen="nf4")},
        }

    ours = train(kind, base, tmp_path, given, save_strategy="steps", save_steps=2)
    theirs = train(kind, tmp_path / "rounded", tmp_path, given, stock=True)
    assert_same_logs(ours, theirs, ["grad_norm"], tolerance=1e-4)
    assert_same_weights(ours.model, theirs.model)

    resumed = train(kind, base, tmp_path, given, resume=str(tmp_path / "checkpoint-2"))
    assert torch.equal(logged(resumed, "loss"), logged(ours, "loss"))
    assert_same(tsharded.full_state_dict(resumed.model), tsharded.full_state_dict(ours.model))
