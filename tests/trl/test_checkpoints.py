"""Saving and resuming."""

from functools import partial

import pytest
import torch

import tsharded
from tests.hf.support import logged
from tests.pairs import slow
from tests.pretrained.support import assert_same
from tests.trl.support import lora, opened, train, with_trained_adapter

pytestmark = pytest.mark.ranks(2)

SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1, "beta": 0.1}
CASES = {
    "SFT": ("SFT", {}),
    "SFT with an adapter": ("SFT", {}),
    "DPO": ("DPO", {}),
    "DPO, synced": ("DPO", SYNCED),
    "DPO, precomputed": ("DPO", {"precompute_ref_log_probs": True}),
    "DPO with an adapter": ("DPO", {}),
    "DPO with a trained adapter": ("DPO", {}),
    "GRPO, synced": ("GRPO", SYNCED | {"use_adaptive_entropy": True, "entropy_coef": 0.01}),
    "GRPO with an adapter": ("GRPO", {"beta": 0.1}),
    "Reward": ("Reward", {}),
    "Reward with an adapter": ("Reward", {}),
}
QUICK = "DPO, synced"


@pytest.mark.parametrize("case", [QUICK, *slow(*(case for case in CASES if case != QUICK))])
def test_a_resumed_run_equals_the_whole_one_and_its_model_opens(case, models, tmp_path):
    import peft

    kind, options = CASES[case]
    options = options | {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "max_steps": 2}
    base = models / ("scorer" if kind == "Reward" else "bf16")
    model = partial(with_trained_adapter, base) if "trained" in case else base
    task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"

    def given():
        return {"peft_config": lora(task_type=task)} if "an adapter" in case else {}

    def save_final_model(trainer):
        trainer.save_model(tmp_path / "final")

    whole = train(kind, model, tmp_path, given, save_strategy="steps", save_steps=1, **options)
    options |= {"resume": str(tmp_path / "checkpoint-1"), "then": save_final_model}
    resumed = train(kind, model, tmp_path, given, **options)
    state = tsharded.full_state_dict(whole.model)
    assert_same(tsharded.full_state_dict(resumed.model), state)
    assert torch.equal(logged(resumed, "loss"), logged(whole, "loss"))
    assert getattr(resumed, "entropy_coef", 0) == getattr(whole, "entropy_coef", 0)

    if "adapter" in case:
        loaded = peft.PeftModel.from_pretrained(opened(base), tmp_path / "final")
        assert loaded.peft_config["default"].base_model_name_or_path == str(base)
    else:
        loaded = opened(tmp_path / "final", dtype="auto")  # In fp32, though the base is in bf16.
    for name, weight in loaded.state_dict().items():
        assert torch.equal(weight.cpu(), state[name].float()), name
