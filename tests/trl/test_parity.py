"""Each trainer beside TRL's own under DDP, in fp32: every weight, and every logged figure."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

import tsharded
from tests.hf.support import logged
from tests.models import VOCABULARY
from tests.pairs import slow
from tests.ranks import everyones
from tests.trl.support import (
    KINDS,
    assert_is_sharded,
    assert_matches_stock,
    assert_same_weights,
    character_tokenizer,
    letters,
    lora,
    opened,
    with_trained_adapter,
)

pytestmark = pytest.mark.ranks(2)

WITH_REFERENCE = {"beta": 0.1}  # That is DPO's default. GRPO's is 0, which needs no reference.


def options_of(kind):
    return WITH_REFERENCE if kind == "GRPO" else {}


@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        *[("SFT", True), ("DPO", False), ("GRPO", False), ("Reward", True)],
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("SFT", False), ("DPO", True), ("GRPO", True), ("Reward", False)]
        ),
    ],
)
def test_training_and_evaluation_from_a_name(kind, adapter, models, tmp_path):
    def given():
        task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
        return {"peft_config": lora(task_type=task)} if adapter else {}

    options = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 2} | options_of(kind)
    ours, _ = assert_matches_stock(kind, models / "llama", tmp_path, given, **options)
    if kind in ("DPO", "GRPO") and not adapter:
        assert_is_sharded(ours.ref_model)
        assert not any(param.requires_grad for param in ours.ref_model.parameters())


@pytest.mark.slow
@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("kind", KINDS)
def test_other_numbers_of_ranks(kind, models, tmp_path):
    assert_matches_stock(kind, models / "llama", tmp_path, **options_of(kind))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shard_options", [{"recompute": False}, {"offload": True}], ids=str)
def test_a_model_object_and_options_of_shard(kind, shard_options, models, tmp_path):
    model = partial(opened, models / ("scorer" if kind == "Reward" else "llama"))
    given = partial(dict, shard_options=shard_options)
    options = {"eval_on_start": True} | options_of(kind)
    assert_matches_stock(kind, model, tmp_path, given, **options)


OPTIONS = {
    "packing": ("SFT", {"packing": True, "max_length": 32}),
    "wrapped": ("SFT", {"packing": True, "packing_strategy": "wrapped", "max_length": 16}),
    "padding-free": ("SFT", {"padding_free": True, "max_length": None}),
    "dft": ("SFT", {"loss_type": "dft", "learning_rate": 1.0}),
    "label smoothing": ("SFT", {"label_smoothing_factor": 0.1}),
    "neftune": ("SFT", {"neftune_noise_alpha": 5.0}),
    "selective": ("SFT", {"activation_checkpointing_kwargs": {"selective": True}}),
    "some layers": ("SFT", {"activation_checkpointing_kwargs": {"every_n_layers": 2}}),
    "several losses": ("DPO", {"loss_type": ["ipo", "sft"], "use_weighting": True}),
    "iterations": ("GRPO", {"num_iterations": 2, "steps_per_generation": 4, **WITH_REFERENCE}),
    "fp32 head": ("GRPO", {"cast_lm_head_to_fp32": True, "temperature": 0.7, **WITH_REFERENCE}),
    "no reference": ("GRPO", {"use_adaptive_entropy": True, "entropy_coef": 0.01}),
    "centred": ("Reward", {"center_rewards_coefficient": 0.1}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_options_of_trl(name, models, tmp_path):
    kind, options = OPTIONS[name]
    assert_matches_stock(kind, models / "llama", tmp_path, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_a_reference_that_follows_the_policy(kind, models, tmp_path):
    """The files are in bf16, in which the mixture would be rounded."""
    options = {"sync_ref_model": True, "ref_model_sync_steps": 1, **WITH_REFERENCE}
    ours, theirs = assert_matches_stock(kind, models / "bf16", tmp_path, **options)
    assert_same_weights(ours.ref_model, theirs.ref_model)
    assert not torch.equal(theirs.ref_model.lm_head.weight, opened(models / "bf16").lm_head.weight)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_a_trained_adapter_is_its_own_reference(kind, models, tmp_path):
    model = partial(with_trained_adapter, models / "llama")
    ours, _ = assert_matches_stock(kind, model, tmp_path, **WITH_REFERENCE)
    assert set(ours.model.peft_config) == {"default", "ref"}


@pytest.mark.parametrize("reference", ["itself", *slow("given", "adapter")])
def test_precomputed_log_probabilities(reference, models, tmp_path):
    """TRL's own computes them as it goes: its cache needs a dataset in files."""

    def given():
        if reference == "given":
            return {"ref_model": opened(models / "bf16")}
        return {"peft_config": lora()} if reference == "adapter" else {}

    options = {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 5}
    ours, theirs = assert_matches_stock(
        "DPO",
        models / "llama",
        tmp_path,
        given,
        only_ours=options,
        left_out=["accuracies"],
        eval_on_start=True,
        max_steps=2,
    )
    # Until the first update both rewards of a pair may be zero, to the rounding of a batch of
    # another size. Which of them is larger then says nothing.
    assert logged(ours, "rewards/accuracies")[1] == logged(theirs, "rewards/accuracies")[1]


@pytest.mark.slow
@pytest.mark.parametrize("by_name", [True, False])
def test_a_reward_model(by_name, models, tmp_path):
    def given():
        scorer = str(models / "scorer") if by_name else opened(models / "scorer")
        return {"reward_funcs": [scorer, letters]}

    ours, theirs = assert_matches_stock("GRPO", models / "llama", tmp_path, given)
    assert logged(theirs, "rewards/scorer/std").min() > 1e-3
    assert_is_sharded(ours.reward_funcs[0])


@pytest.mark.slow
def test_ranks_generate_different_lengths(models, tmp_path):
    longest = []

    def noting(completion_ids, **inputs):
        longest.append(max(map(len, completion_ids)))
        return letters(**inputs)

    given = partial(dict, reward_funcs=noting)
    assert_matches_stock("GRPO", models / "llama", tmp_path, given, max_completion_length=20)
    first, second = everyones(longest)
    assert first != second


@pytest.mark.slow
@pytest.mark.parametrize("case", ["large head", "saved head", "experts"])
def test_other_architectures(case, tmp_path):
    """A large, untied head is a unit, whose weight TRL reads without calling it."""
    import transformers

    from tests.pretrained.support import make, saved

    model = make("mixtral" if case == "experts" else "llama")
    if case != "experts":
        model.config.tie_word_embeddings = False
        model.config.vocab_size = 2**16 if case == "large head" else VOCABULARY
        model = transformers.LlamaForCausalLM(model.config)
    if dist.get_rank() == 0:
        character_tokenizer().save_pretrained(tmp_path / "base")
    saved(model, tmp_path / "base")

    def given():
        return {"peft_config": lora(modules_to_save=["lm_head"])} if case == "saved head" else {}

    options = {"ddp_find_unused_parameters": case == "experts"}
    ours, _ = assert_matches_stock("DPO", tmp_path / "base", tmp_path, given, **options)
    units = tsharded.hooks.module.state_of(ours.model).runtime.units
    assert ("lm_head" in [unit.path for unit in units]) == (case == "large head")
