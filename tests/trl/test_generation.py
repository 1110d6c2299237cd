"""GRPO's generation by vLLM, which is a mock here, and in several turns with tools."""

import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from packaging.version import Version

from tests.expert_parallel.support import mixture
from tests.hf.support import logged
from tests.pairs import slow
from tests.ranks import on_first
from tests.trl.support import (
    assert_matches_stock,
    character_tokenizer,
    lora,
    train,
    with_trained_adapter,
)

pytestmark = pytest.mark.ranks(2)


def complete(prompts):
    """Each completion is different, and says nothing about the weights."""
    return [[*range(30 + index, 32 + 2 * index), 2] for index in range(len(prompts))]


@contextmanager
def mock_vllm(takes_adapters=False):
    """Stands in for vLLM 0.32 and its server. Yields a list that gets the tensors of each sync."""
    from trl.generation import vllm_generation

    syncs = []

    def reload_weights(weights_iterator, **_):
        tensors = [(name, tensor.clone()) for name, tensor in weights_iterator]
        syncs.append(dict(tensors))
        assert len(syncs[-1]) == len(tensors), "a name was sent twice"

    def update_server(metadata, tensors):
        reload_weights(tensors)
        assert metadata == [(name, "float32", list(each.shape)) for name, each in syncs[-1].items()]

    def load_adapter(name, folder):
        syncs.append(safetensors.torch.load_file(Path(folder, "adapter_model.safetensors")))

    def generate(self, prompts, **_):
        completions = complete(prompts)
        return prompts, completions, [[[-4.0]] * len(each) for each in completions], None, None

    engine = mock.MagicMock(update_named_params=update_server, load_lora_adapter=load_adapter)
    engine.llm_engine.model_executor.driver_worker.model_runner.reload_weights = reload_weights
    engine.get_server_info.return_value = {
        "lora_config": {"max_lora_rank": 8, "max_loras": 2} if takes_adapters else None,
        "parallel_config": {"data_parallel_size": 1},
    }
    stand_ins = {
        "LLM": lambda **_: engine,
        "VLLMClient": lambda **_: engine,
        "is_vllm_available": lambda min_version="0": Version(min_version) <= Version("0.32"),
        "ensure_master_addr_port": lambda: None,
    }
    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(vllm_generation, create=True, **stand_ins),
        mock.patch.object(vllm_generation.VLLMGeneration, "generate", generate),
    ):
        yield syncs


def assert_sends_what_trl_sends(model, folder, mode, given=dict, takes_adapters=False):
    """Returns the tensors of each sync, ours and TRL's, on the ranks that send them."""
    options = {"use_vllm": True, "vllm_mode": mode, "vllm_importance_sampling_correction": False}

    def syncs_of(stock):
        with mock_vllm(takes_adapters) as syncs:
            train("GRPO", model, folder, given, stock, max_steps=2, beta=0.1, **options)
        return syncs

    ours, theirs = syncs_of(stock=False), syncs_of(stock=True)
    assert len(ours) == (0 if mode == "server" and dist.get_rank() else 2)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
    if ours:
        assert max((ours[0][name] - ours[1][name]).abs().max() for name in ours[0]) > 1e-5
    return ours, theirs


@pytest.mark.parametrize("mode", ["colocate", *slow("server")])
@pytest.mark.parametrize("adapter", ["new", *slow(None, "trained")])
def test_vllm_is_sent_what_trl_sends_of_a_whole_model(mode, adapter, models, tmp_path):
    base = models / "llama"
    model = partial(with_trained_adapter, base) if adapter == "trained" else base
    ours, theirs = assert_sends_what_trl_sends(
        model, tmp_path, mode, lambda: {"peft_config": lora() if adapter == "new" else None}
    )
    assert [list(sync) for sync in ours] == [list(sync) for sync in theirs]
    if ours:
        name = "model.layers.0.mlp.up_proj.weight"
        assert (ours[0][name] - ours[1][name]).abs().max() > 1e-5


@pytest.mark.parametrize("options", [{}, *slow({"offload": True})])
def test_a_server_that_takes_adapters_is_sent_only_those(options, models, tmp_path):
    def given():
        return {"peft_config": lora(), "shard_options": options}

    ours, _ = assert_sends_what_trl_sends(models / "llama", tmp_path, "server", given, True)
    for sync in ours:
        assert all("lora_" in name for name in sync)


def save_mixture(folder):
    mixture("deepseek_v3").save_pretrained(folder)
    character_tokenizer().save_pretrained(folder)


@pytest.mark.parametrize("neighbours", [1, *slow(2)])
def test_a_mixture_is_sent_as_its_checkpoint_holds_it(neighbours, tmp_path):
    """There each expert has tensors of its own, and the router's bias is a buffer."""
    folder = tmp_path / "mixture"
    on_first(save_mixture, folder)
    given = partial(dict, shard_options={"expert_parallel": neighbours})
    (first, _), _ = assert_sends_what_trl_sends(folder, tmp_path, "colocate", given)
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    assert any(name.endswith("e_score_correction_bias") for name in saved)
    torch.testing.assert_close(first, saved, rtol=0, atol=0, check_device=False)


def add_one(number: int) -> int:
    """Add one.

    Args:
        number: Any.
    """
    return number + 1


@pytest.mark.slow
def test_ranks_take_different_numbers_of_turns_with_tools(models, tmp_path):
    """A random model calls no tool, so the parser of its answers does: on rank 1, twice."""
    import datasets
    from trl.trainer import grpo_trainer

    def parse(tokenizer, ids, prefix, tools):
        message = {"role": "assistant", "content": tokenizer.decode(ids)}
        if tokenizer.decode(prefix).count("42") < 2 * dist.get_rank():
            call = {"name": "add_one", "arguments": {"number": 41}}
            message["tool_calls"] = [{"type": "function", "function": call}]
        return message

    def given():
        tokenizer = character_tokenizer()
        tokenizer.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
        tokenizer.response_schema = {}
        prompts = [{"prompt": [{"role": "user", "content": "abc"[: 1 + n % 3]}]} for n in range(12)]
        return {
            "processing_class": tokenizer,
            "train_dataset": datasets.Dataset.from_list(prompts),
            "tools": [add_one],
            "reward_funcs": lambda completion_ids, **_: [sum(ids) / 99 for ids in completion_ids],
        }

    stand_ins = {"parse_response": parse, "supports_tool_calling": lambda _: True}
    with mock.patch.multiple(grpo_trainer, **stand_ins):
        ours, _ = assert_matches_stock(
            "GRPO", models / "llama", tmp_path, given, max_completion_length=60, max_steps=2
        )
    assert logged(ours, "tools/call_frequency").min() > 0.5
