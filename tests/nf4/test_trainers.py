"""QLoRA under transformers' and TRL's trainers."""

import math
from functools import partial

import pytest

import tsharded
from tests.hf.support import assert_same_logs, logged
from tests.nf4.support import NF4, NF4_BF16, base_names, quantized_names, rounded
from tests.pretrained.support import assert_same
from tests.trl.support import assert_same_weights, lora, opened, save_models, train

pytestmark = [pytest.mark.slow, pytest.mark.ranks(2)]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("models"))


def qlora(precision=NF4):
    return {"peft_config": lora(task_type="CAUSAL_LM"), "shard_options": {"precision": precision}}


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_a_trainer_matches_stock_trl_on_the_rounded_base_and_resumes(kind, models, tmp_path):
    def rounded_base():
        return rounded(opened(models / "llama"))

    saving = {"save_strategy": "steps", "save_steps": 2}
    ours = train(kind, models / "llama", tmp_path / "ours", qlora, **saving)
    assert quantized_names(ours.model) == base_names(ours.model) != []
    theirs = train(kind, partial(rounded_base), tmp_path / "theirs", qlora, stock=True)
    assert logged(theirs, "grad_norm").max() > 0.01
    assert_same_logs(ours, theirs, ["loss", "grad_norm"], tolerance=1e-4)
    assert_same_weights(ours.model, theirs.model)

    checkpoint = str(tmp_path / "ours/checkpoint-2")
    resumed = train(kind, models / "llama", tmp_path / "resumed", qlora, resume=checkpoint)
    assert_same(tsharded.full_state_dict(resumed.model), tsharded.full_state_dict(ours.model))


def test_dpo_starts_at_ln_2_in_bf16(models, tmp_path):
    given = partial(qlora, NF4_BF16)
    trainer = train("DPO", models / "bf16", tmp_path, given, bf16=True, max_steps=1)
    assert quantized_names(trainer.model)
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2), abs=3e-4)
    assert logged(trainer, "rewards/chosen")[0] == 0
