"""Two ranks that share each sequence, beside TRL's own trainer in one process."""

import warnings
from functools import partial

import pytest
import torch

from tests.hf.support import launched, logged
from tests.trl.support import TIMINGS, assert_same_weights, config, lora, train, trainer_for

pytestmark = pytest.mark.ranks(2)

SPLIT = {"shard_options": {"context_parallel": 2}}
CASES = {
    "SFT": ("SFT", {}),
    "packing": ("SFT", {"packing": True, "max_length": 32}),
    "adapter": ("SFT", {}),
    "DPO": ("DPO", {}),
    "precomputed": ("DPO", {"precompute_ref_log_probs": True}),
    "Reward": ("Reward", {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_weight_and_figure_is_that_of_one_process(name, models, tmp_path):
    kind, options = CASES[name]
    options = options | {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 2}

    def given():
        return {"peft_config": lora(task_type="CAUSAL_LM")} if name == "adapter" else {}

    ours = train(kind, models / "llama", tmp_path, lambda: given() | SPLIT, **options)
    with launched(alone=True), warnings.catch_warnings(action="ignore"):
        args = config(kind, tmp_path, **options)
        theirs = trainer_for(kind, models / "llama", args, stock=True, **given())
        theirs.train()
    for key in {key for line in theirs.state.log_history for key in line}:
        if not any(word in key for word in TIMINGS):
            torch.testing.assert_close(
                logged(ours, key), logged(theirs, key), rtol=1e-4, atol=1e-5, msg=key
            )
    assert_same_weights(ours.model, theirs.model)


@pytest.mark.slow
def test_grpo_is_refused(models, tmp_path):
    with pytest.raises(ValueError, match="context_parallel does not work in GRPOTrainer"):
        train("GRPO", models / "llama", tmp_path, partial(dict, SPLIT))
