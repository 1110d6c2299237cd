"""`full_tensors` beside the unsharded model's state dict, and beside PEFT's own merge."""

import copy
import weakref
from unittest import mock

import peft
import pytest
import torch

import tsharded
from tests.models import Stack, build
from tests.parity import sharded
from tests.pool import DEVICE
from tests.pretrained.support import assert_same
from tsharded._compat import _collectives

pytestmark = pytest.mark.ranks(3)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_the_tensors_are_whole_and_the_callers_own(dtype):
    model = build("llama").bfloat16()
    expected = copy.deepcopy(model).to(dtype).state_dict()
    tensors = dict(tsharded.full_tensors(tsharded.shard(model), dtype=dtype))
    assert_same(tensors, expected)
    assert tensors["lm_head.weight"] is tensors["model.embed_tokens.weight"]
    assert {(type(t), t.device.type) for t in tensors.values()} == {(torch.Tensor, DEVICE)}
    for tensor in tensors.values():
        tensor.zero_()
    assert_same(tsharded.full_tensors(model, dtype=dtype), expected)


def test_one_tensor_is_whole_at_a_time_and_the_ranks_may_stop_together():
    model = sharded(Stack())
    with mock.patch.object(_collectives, "all_gather", wraps=_collectives.all_gather) as gather:
        tensors = tsharded.full_tensors(model)
        first = weakref.ref(next(tensors)[1])
        assert gather.call_count == 1
        next(tensors)
        assert gather.call_count == 2
    assert first() is None
    assert len(dict(tsharded.full_tensors(model))) == len(model.state_dict())


def test_merging_gives_pefts_merged_model_and_changes_nothing():
    config = peft.LoraConfig(
        r=3, target_modules="all-linear", modules_to_save=["norm"], init_lora_weights=False
    )
    model = peft.get_peft_model(build("llama"), config)
    with torch.no_grad():
        model.model.model.norm.modules_to_save.default.weight.mul_(2)
    before = copy.deepcopy(model.state_dict())
    expected = copy.deepcopy(model).merge_and_unload().state_dict()
    merged = dict(tsharded.full_tensors(tsharded.shard(model), merge=True))
    torch.testing.assert_close(merged, dict(expected), rtol=0, atol=1e-6)
    assert_same(tsharded.full_tensors(model), before)


def test_bad_arguments_are_refused_by_the_call_itself():
    with pytest.raises(ValueError, match=r"full_tensors got a Stack that is not sharded"):
        tsharded.full_tensors(Stack())
    model = sharded(Stack())
    with pytest.raises(TypeError, match="floating dtype"):
        tsharded.full_tensors(model, dtype="bf16")
    with pytest.raises(ValueError, match="merge=True needs one PEFT model"):
        tsharded.full_tensors(model, merge=True)
    with tsharded.gathered(model), pytest.raises(RuntimeError, match="while weights are gathered"):
        tsharded.full_tensors(model)
