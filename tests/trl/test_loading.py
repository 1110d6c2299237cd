"""Which models are read by rows, and that they come out as TRL would load them."""

import shutil
from functools import partial
from unittest import mock

import pytest
import torch

import tsharded
from tests.hf.support import launched, logged
from tests.pairs import slow
from tests.pretrained.support import assert_same, blank
from tests.ranks import on_first
from tests.trl.support import (
    assert_matches_stock,
    assert_same_weights,
    config,
    letters,
    lora,
    opened,
    train,
    trainer_for,
)

pytestmark = pytest.mark.ranks(2)


def loading_nothing_whole():
    import transformers

    error = AssertionError("a whole model was loaded")
    return mock.patch.object(transformers.PreTrainedModel, "from_pretrained", side_effect=error)


def test_no_rank_loads_a_whole_policy_reference_or_reward_model(models, tmp_path):
    loading = {"attn_implementation": "eager", "attention_dropout": 0.25}
    given = {"reward_funcs": [str(models / "scorer"), letters]}
    with launched():
        args = partial(config, "GRPO", tmp_path, beta=0.1, model_init_kwargs=loading)
        with loading_nothing_whole():
            ours = trainer_for("GRPO", models / "llama", args(), **given)
        assert (ours.args.beta, ours.args.model_init_kwargs) == (0.1, loading)
        theirs = trainer_for("GRPO", models / "llama", args(), stock=True, **given)
    for get in (lambda t: t.model, lambda t: t.ref_model, lambda t: t.reward_funcs[0]):
        own, other = get(ours), get(theirs)
        assert_same_weights(own, other)
        assert own.config.to_dict() == other.config.to_dict()
        assert (own.training, own.name_or_path) == (other.training, other.name_or_path)
        assert own.config._attn_implementation == "eager"
    assert ours.model.generation_config.to_diff_dict() == (
        theirs.model.generation_config.to_diff_dict()
    )


@pytest.mark.slow
def test_a_meta_model_and_its_reference_are_filled_from_weights(models, tmp_path):
    import transformers

    model = partial(blank, transformers.LlamaForCausalLM, models / "llama")
    given = partial(dict, shard_options={"weights": models / "llama"})
    with loading_nothing_whole():
        ours = train("DPO", model, tmp_path, given)
    assert_same_weights(ours.model, train("DPO", models / "llama", tmp_path, stock=True).model)
    assert ours.model.generation_config.max_new_tokens == 7


@pytest.mark.slow
def test_a_revision_chooses_the_weights_and_the_tokenizer(models, tmp_path):
    """In a cache of the hub's layout, "main" has other weights and no tokenizer."""
    from huggingface_hub import constants

    def fill_cache():
        repository = tmp_path / "cache/models--someone--llama"
        (repository / "refs").mkdir(parents=True)
        for revision, commit, name in [("main", "a" * 40, "llama"), ("v2", "b" * 40, "bf16")]:
            shutil.copytree(models / name, repository / "snapshots" / commit)
            (repository / "refs" / revision).write_text(commit)
        for file in (repository / "snapshots" / ("a" * 40)).glob("tokenizer*"):
            file.unlink()

    on_first(fill_cache)
    cache = mock.patch.object(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with launched(), cache, loading_nothing_whole():
        args = config("DPO", tmp_path, model_init_kwargs={"revision": "v2"})
        trainer = trainer_for("DPO", "someone/llama", args)
    assert trainer.model.name_or_path == "someone/llama"
    for model in (trainer.model, trainer.ref_model):
        assert_same(tsharded.full_state_dict(model), opened(models / "bf16").state_dict())


@pytest.mark.parametrize("case", slow("DoRA", "PiSSA", "variant", "chat template"))
def test_what_needs_whole_weights_gets_them_with_a_warning(case, models, tmp_path):
    def other_template():
        tokenizer = opened_tokenizer(models / "llama")
        tokenizer.add_tokens(["<|a|>", "<|b|>"])
        tokenizer.chat_template = "{{ messages }}"
        tokenizer.save_pretrained(tmp_path / "template")

    on_first(other_template)
    adapter = {"DoRA": {"use_dora": True}, "PiSSA": {"init_lora_weights": "pissa"}}.get(case)
    options = {
        "variant": {"model_init_kwargs": {"variant": None}},
        "chat template": {"chat_template_path": str(tmp_path / "template")},
    }.get(case, {})

    def given():
        return {"peft_config": adapter and lora(**adapter)}

    with launched(), pytest.warns(UserWarning, match="every rank has loaded all of .*, since"):
        trainer_for("SFT", models / "llama", config("SFT", tmp_path, **options), **given())
    assert_matches_stock("SFT", models / "llama", tmp_path, given, **options)


def opened_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.slow
def test_a_second_trainer_takes_the_first_ones_model_in_its_own_precision(models, tmp_path):
    given = partial(dict, shard_options={"precision": "fp32"})
    model = train("SFT", models / "llama", tmp_path, given, bf16=True, learning_rate=0.0).model
    second = train("SFT", model, tmp_path)
    expected = train("SFT", models / "llama", tmp_path, stock=True)
    torch.testing.assert_close(logged(second, "loss"), logged(expected, "loss"), rtol=1e-6, atol=0)
    tokens = torch.tensor([[4, 5]])
    torch.testing.assert_close(model(tokens).logits, expected.model(tokens.to(model.device)).logits)
