"""What cannot work is refused by name, in the constructor."""

import pytest
import torch

import tsharded
from tests.fp8.support import needs_fp8
from tests.hf.support import launched
from tests.models import build
from tests.trl.support import config, dataset, lora, opened, trainer_for, with_trained_adapter

pytestmark = pytest.mark.ranks(2)


def refused(message, kind, model, folder, given=None, error=ValueError, **options):
    with launched(), pytest.raises(error, match=message):
        trainer_for(kind, model, config(kind, folder, **options), **given or {})


def test_options_are_refused_before_the_model_is_touched(models, tmp_path):
    import transformers

    model = opened(models / "llama")
    for kind in ("SFT", "DPO", "Reward"):
        refused(f"{kind}Config.activation_off", kind, model, tmp_path, activation_offloading=True)
    batching = {"use_transformers_continuous_batching": True}
    refused("use_transformers_continuous_batching", "GRPO", model, tmp_path, **batching)
    quantized = {"quantization_config": transformers.FineGrainedFP8Config()}
    refused("quantization_config.*nf4", "SFT", model, tmp_path, quantized)
    refused("quantization_config.*nf4", "DPO", "name", tmp_path, model_init_kwargs=quantized)
    refused("has weights", "SFT", "name", tmp_path, {"shard_options": {"weights": "other"}})
    misspelled = {"shard_options": {"precison": "fp8"}}
    refused("'precison'.*precision", "SFT", model, tmp_path, misspelled, TypeError)
    refused("has no name_or_path", "DPO", build("llama"), tmp_path)
    assert {type(param) for param in model.parameters()} == {torch.nn.Parameter}


def test_a_sharded_model_cannot_be_given_an_adapter(models, tmp_path):
    model = tsharded.shard(opened(models / "llama"))
    refused("sharded already.*peft_config", "SFT", model, tmp_path, {"peft_config": lora()})
    model = tsharded.shard(with_trained_adapter(models / "llama"))
    for kind in ("DPO", "GRPO"):
        refused("'ref' adapter.*shard_options", kind, model, tmp_path, beta=0.1)
    assert list(model.peft_config) == ["default"]


def test_a_reference_that_computes_in_another_way(models, tmp_path):
    given = {"ref_model": tsharded.shard(opened(models / "llama"), precision="bf16")}
    refused("ref_model is sharded with compute='bf16'", "DPO", models / "llama", tmp_path, given)


def test_fused_blocks_with_an_adapter_beside_a_reference_without(models, tmp_path):
    given = {"ref_model": opened(models / "llama"), "peft_config": lora()}
    given["shard_options"] = {"fuse": True}
    refused("has adapters.*fuse=False", "DPO", models / "llama", tmp_path, given, bf16=True)


@needs_fp8
def test_a_head_that_trl_could_not_read(models, tmp_path):
    import transformers

    def untied():
        sizes = {"tie_word_embeddings": False, "vocab_size": 112}
        return transformers.LlamaForCausalLM(type(base).from_pretrained(models / "llama", **sizes))

    base = build("llama").config
    tokenizer = {"processing_class": transformers.AutoTokenizer.from_pretrained(models / "llama")}
    model = untied()
    given = tokenizer | {"shard_options": {"units": [model.lm_head]}}
    refused("units holds 'lm_head'", "SFT", model, tmp_path, given)
    precision = tsharded.Precision(fp8="rowwise", fp8_include=["lm_head"])
    given = tokenizer | {"shard_options": {"precision": precision}}
    refused("fp8_include holds 'lm_head'", "SFT", untied(), tmp_path, given)


@needs_fp8
def test_log_probabilities_that_cannot_be_precomputed(models, tmp_path):
    base = models / "llama"
    given = {"shard_options": {"precision": "fp8"}}
    refused("tensorwise.*fp8-rowwise", "DPO", base, tmp_path, given, precompute_ref_log_probs=True)
    given = {"train_dataset": dataset("DPO", 8).to_iterable_dataset()}
    refused("IterableDataset", "DPO", base, tmp_path, given, precompute_ref_log_probs=True)


@needs_fp8
def test_transformers_checkpointing_of_fused_fp8_blocks(models, tmp_path):
    given = {"shard_options": {"precision": "fp8", "recompute": False}}
    refused("activation_checkpointing.*recompute=True", "DPO", models / "llama", tmp_path, given)


def test_a_reward_function_whose_files_have_no_head(models, tmp_path):
    given = {"reward_funcs": str(models / "llama")}
    refused("'score.weight' is missing", "GRPO", models / "llama", tmp_path, given)


def test_trl_still_has_each_private_method_that_is_overridden():
    import trl
    from trl.generation.vllm_generation import VLLMGeneration

    assert hasattr(trl.DPOTrainer, "_precompute_ref_logps")
    assert hasattr(trl.GRPOTrainer, "_tool_call_loop")
    assert hasattr(trl.GRPOTrainer, "_generate_single_turn")
    assert hasattr(VLLMGeneration, "_iter_named_params")
