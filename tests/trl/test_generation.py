"""GRPO's generation by vLLM, which is a mock here, and in several turns with tools."""

import os
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.hf.support import logged
from tests.pairs import slow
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
def mock_vllm():
    """Stands in for the engine and a server. Yields a list that gets the tensors of each sync."""
    from trl.generation import vllm_generation

    syncs = [[]]

    def receive(tensors):
        syncs[-1] += [(name, tensor.clone()) for name, tensor in tensors]

    def update_server(metadata, tensors):
        receive(tensors)
        assert metadata == [(name, "float32", list(tensor.shape)) for name, tensor in syncs[-1]]

    def generate(self, prompts, **_):
        completions = complete(prompts)
        return prompts, completions, [[[-4.0]] * len(each) for each in completions], None, None

    engine = mock.MagicMock(reset_prefix_cache=lambda: syncs.append([]))
    engine.llm_engine.model_executor.driver_worker.model_runner.model.load_weights = receive
    engine.update_named_params = update_server
    stand_ins = {"LLM": lambda **_: engine, "VLLMClient": lambda **_: engine}
    stand_ins |= {"is_vllm_available": lambda **_: True, "ensure_master_addr_port": lambda: None}
    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(vllm_generation, create=True, **stand_ins),
        mock.patch.object(vllm_generation.VLLMGeneration, "generate", generate),
    ):
        yield syncs


@pytest.mark.parametrize("mode", ["colocate", *slow("server")])
@pytest.mark.parametrize("adapter", ["new", *slow(None, "trained")])
def test_vllm_is_sent_what_trl_sends_of_a_whole_model(mode, adapter, models, tmp_path):
    base = models / "llama"
    model = partial(with_trained_adapter, base) if adapter == "trained" else base
    options = {"use_vllm": True, "vllm_mode": mode, "vllm_importance_sampling_correction": False}

    def syncs_of(stock):
        given = partial(dict, peft_config=lora() if adapter == "new" else None)
        with mock_vllm() as syncs:
            train("GRPO", model, tmp_path, given, stock, max_steps=2, beta=0.1, **options)
        return syncs[:-1]

    ours, theirs = syncs_of(stock=False), syncs_of(stock=True)
    if mode == "server" and dist.get_rank():
        assert ours == []
        return
    assert len(ours) == 2
    for own, other in zip(ours, theirs, strict=True):
        assert [name for name, _ in own] == [name for name, _ in other]
        torch.testing.assert_close(dict(own), dict(other), rtol=0, atol=1e-6)
    name = "model.layers.0.mlp.up_proj.weight"
    assert (dict(ours[0])[name] - dict(ours[1])[name]).abs().max() > 1e-5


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
