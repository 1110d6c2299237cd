"""A reference model computes as its policy does, so DPO's first loss is ln 2."""

import math
from functools import partial

import pytest
import torch

import tsharded
from tests.fp8.support import needs_fp8
from tests.hf.support import launched, logged
from tests.pairs import slow
from tests.trl.support import (
    assert_is_sharded,
    config,
    lora,
    opened,
    train,
    trainer_for,
    with_trained_adapter,
)

pytestmark = pytest.mark.ranks(2)

FP8 = [pytest.param(name, marks=needs_fp8) for name in ("fp8", "fp8-rowwise")]


def assert_starts_at_its_reference(trainer):
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2), abs=3e-4)
    # A tiny model's rounding is too small to move the loss by that much, but it shows in these.
    assert logged(trainer, "rewards/chosen")[0] == logged(trainer, "rewards/rejected")[0] == 0
    assert logged(trainer, "grad_norm")[0] > 0


def first_step(model, folder, precision, given=dict, **options):
    def with_precision():
        return {"shard_options": {"precision": precision}} | given()

    options = {"bf16": True, "max_steps": 1, "gradient_accumulation_steps": 1} | options
    return train("DPO", model, folder, with_precision, **options)


@pytest.mark.parametrize("precision", ["bf16", FP8[0]])
@pytest.mark.parametrize("adapter", [False, True])
def test_the_first_loss(precision, adapter, models, tmp_path):
    given = partial(dict, peft_config=lora() if adapter else None)
    trainer = first_step(models / "llama", tmp_path, precision, given)
    assert_starts_at_its_reference(trainer)
    if precision == "fp8":
        for model in filter(None, (trainer.model, trainer.ref_model)):
            in_bf16 = [path for path in tsharded.bf16_layers(model) if "lora_" not in path]
            assert [path.rpartition(".")[2] for path in in_bf16] == ["lm_head"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", *FP8])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"]], ids=str)
def test_the_first_loss_with_an_adapter_and_a_ref_model(precision, targets, models, tmp_path):
    """The adapter keeps a block from being fused as a whole, and the reference has none."""
    adapter = lora(target_modules=targets)
    given = partial(dict, peft_config=adapter, ref_model=opened(models / "llama"))
    assert_starts_at_its_reference(first_step(models / "llama", tmp_path, precision, given))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", FP8[0]])
def test_a_reward_model_computes_in_the_policys_precision(precision, models, tmp_path):
    given = {"reward_funcs": str(models / "scorer"), "shard_options": {"precision": precision}}
    trainer = train("GRPO", models / "llama", tmp_path, lambda: given, bf16=True, max_steps=1)
    (scorer,) = trainer.reward_funcs
    assert logged(trainer, "rewards/scorer/std")[0] > 0
    assert_is_sharded(scorer)
    with tsharded.gathered(scorer):
        assert scorer.score.weight.dtype == torch.bfloat16
    if precision == "fp8":
        assert list(tsharded.bf16_layers(scorer)) == ["score"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp32", *FP8])
@pytest.mark.parametrize("case", ["16-bit", "given", "trained adapter", "no autocast", "frozen"])
def test_the_first_loss_however_the_models_arrive(precision, case, models, tmp_path):
    def partly_frozen():
        model = opened(models / "llama")
        model.model.layers[0].requires_grad_(False)
        return model

    model = {
        "16-bit": partial(opened, models / "bf16", dtype="auto"),
        "trained adapter": partial(with_trained_adapter, models / "llama"),
        "frozen": partial(partly_frozen),
    }.get(case, models / "llama")
    given = partial(dict, ref_model=opened(models / "llama") if case == "given" else None)
    trainer = first_step(model, tmp_path, precision, given, bf16=case != "no autocast")
    assert_starts_at_its_reference(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", FP8[1]])
def test_the_first_loss_with_precomputed_log_probabilities(precision, models, tmp_path):
    """They come from other batches, whose sums may be in another order."""
    trainer = first_step(models / "llama", tmp_path, precision, precompute_ref_log_probs=True)
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2), abs=3e-4)


@pytest.mark.slow
@needs_fp8
def test_the_policys_choices_of_modules_hold_for_the_reference(models, tmp_path):
    model = opened(models / "llama")
    first, second = model.model.layers
    precision = tsharded.Precision(fp8="rowwise", fp8_exclude=[first.mlp], keep_fp32=[second.mlp])
    options = {"precision": precision, "units": iter([first, second.mlp]), "recompute": True}
    trainer = first_step(model, tmp_path, None, partial(dict, shard_options=options))
    assert_starts_at_its_reference(trainer)
    assert tsharded.bf16_layers(trainer.ref_model) == tsharded.bf16_layers(model)


@pytest.mark.slow
def test_a_model_that_is_sharded_already(models, tmp_path):
    model = tsharded.shard(opened(models / "llama"), fuse=False, fuse_loss=True)
    assert_starts_at_its_reference(
        first_step(model, tmp_path, None, partial(dict, shard_options={}))
    )


@pytest.mark.parametrize("options", slow({}, {"cast_lm_head_to_fp32": True}), ids=str)
def test_grpo_starts_with_no_divergence_in_bf16(options, models, tmp_path):
    """In one microbatch, the policy and the reference see the same padding."""
    sizes = {"max_steps": 1, "gradient_accumulation_steps": 1}
    trainer = train("GRPO", models / "bf16", tmp_path, bf16=True, beta=0.1, **sizes, **options)
    assert logged(trainer, "kl")[0] == 0
    head = torch.float32 if options else torch.bfloat16
    for model in (trainer.model, trainer.ref_model):
        with tsharded.gathered(model):
            assert model.lm_head.weight.dtype == head


@pytest.mark.slow
@needs_fp8
def test_blocks_without_an_adapter_are_fused_alike_with_it_on_and_off(models, tmp_path):
    given = partial(dict, peft_config=lora(target_modules=["q_proj"], layers_to_transform=[1]))
    trainer = first_step(models / "llama", tmp_path, "fp8", given)
    assert_starts_at_its_reference(trainer)
    assert list(tsharded.unfused(trainer.model)) == ["base_model.model.model.layers.1"]


@pytest.mark.parametrize("is_on", slow(None, False))
def test_trls_default_of_activation_checkpointing_holds(is_on, models, tmp_path):
    runs = []
    model = opened(models / "llama")
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: runs.append(1))
    first_step(model, tmp_path, "bf16", activation_checkpointing=is_on)
    assert len(runs) == (1 if is_on is False else 2)


def test_a_reference_takes_two_bytes_a_parameter_unless_it_is_synced(models, tmp_path):
    for is_synced, dtype in [(False, torch.bfloat16), (True, torch.float32)]:
        with launched():
            args = config("DPO", tmp_path, bf16=True, sync_ref_model=is_synced)
            trainer = trainer_for("DPO", models / "llama", args)
        assert {param.dtype for param in trainer.ref_model.parameters()} == {dtype}
