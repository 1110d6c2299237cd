"""PEFT models: loading, training, and export of the adapter alone or merged."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers as hf

import tsharded
from tests.fp8.support import needs_fp8
from tests.models import build, task_loss
from tests.parity import Pair, assert_close
from tests.pool import DEVICE
from tests.pretrained.support import assert_same, blank, make, saved
from tsharded._compat import _collectives

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("ignore")]

CASES = {
    "linear": ("llama", {"target_modules": "all-linear"}),
    "transposed": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "dora": ("llama", {"target_modules": ["q_proj"], "use_dora": True}),
    "tied head": ("llama", {"target_modules": ["lm_head"]}),
    "whole modules": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    "experts": ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
}


def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options))


def loss(model):
    return task_loss("llama", model.to(DEVICE), 0, 0)


@pytest.mark.parametrize("case", CASES)
def test_trains_as_unsharded_and_exports_alone_or_merged(case, tmp_path):
    name, options = CASES[case]
    pair = Pair(adapted(make(name), init_lora_weights=False, **options), units="auto")
    pair.train(lambda model, batch: task_loss(name, model, *batch).backward(), steps=2)
    expected = loss(pair.reference)
    assert abs(expected - loss(make(name))) > 1e-3

    tsharded.export(tmp_path / "merged", pair.model, merge=True)
    assert_close(loss(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), expected)
    tsharded.export(tmp_path / "adapter", pair.model)
    assert_close(loss(peft.PeftModel.from_pretrained(make(name), tmp_path / "adapter")), expected)
    assert_close(loss(pair.model), expected)
    for folder, merge in [("adapter", True), ("merged", False)]:
        with pytest.raises(OSError, match="applied on top"):
            tsharded.export(tmp_path / folder, pair.model, merge=merge)


@pytest.mark.parametrize("case", ["linear", "whole modules", "experts"])
def test_a_base_on_the_meta_device_is_loaded_and_its_adapter_starts_at_zero(case, tmp_path):
    name, options = CASES[case]
    saved(source := make(name), tmp_path)
    model = adapted(blank(type(source), tmp_path), **options)
    tsharded.shard(model, weights=tmp_path, precision="fp32")
    assert_close(loss(model), loss(source))
    state = tsharded.full_state_dict(model)
    assert {bool(value.any()) for key, value in state.items() if "lora_A" in key} == {True}


def test_an_adapter_that_needs_the_bases_values_is_refused(tmp_path):
    model = blank(hf.LlamaForCausalLM, saved(make("llama"), tmp_path))
    with pytest.raises(ValueError, match="lora_magnitude_vector"):
        tsharded.shard(adapted(model, **CASES["dora"][1]), weights=tmp_path)


def test_a_learned_prompt_is_exported(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    reference = peft.get_peft_model(make("llama"), config)
    tsharded.export(tmp_path, tsharded.shard(copy.deepcopy(reference), precision="fp32"))
    assert_same(
        peft.PeftModel.from_pretrained(make("llama"), tmp_path).state_dict(), reference.state_dict()
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp8", marks=needs_fp8)])
def test_a_frozen_base_has_no_master_and_no_gradient_traffic(precision):
    model = adapted(build("llama", hidden=512).bfloat16(), target_modules="all-linear")
    tsharded.shard(model, precision=precision, transport="packed")
    sizes = {True: 0, False: 0}
    for param in model.parameters():
        assert param.dtype == (torch.float32 if param.requires_grad else torch.bfloat16)
        sizes[param.requires_grad] += param.numel()

    with (
        mock.patch.object(
            _collectives, "reduce_scatter", wraps=_collectives.reduce_scatter
        ) as reduce,
        mock.patch.object(_collectives, "all_gather", wraps=_collectives.all_gather) as gather,
    ):
        result = loss(model)
        gathered = sum(call.args[0].nbytes for call in gather.call_args_list)
        result.backward()
    reduced = sum(call.args[1].numel() for call in reduce.call_args_list)
    assert reduced == pytest.approx(sizes[True], rel=0.02)
    base = sizes[False] * (1 if precision == "fp8" else 2)
    assert gathered == pytest.approx(base + 2 * sizes[True], rel=0.05)
