"""`export` of classes that have a `save_pretrained` of their own, and ignore `state_dict=`."""

import copy
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

import tsharded
from tests.models import Stack
from tests.parity import sharded
from tests.pretrained.support import assert_same
from tests.ranks import on_first

pytestmark = pytest.mark.ranks(2)

needs_diffusers = pytest.mark.skipif(not find_spec("diffusers"), reason="needs diffusers")


def transformer():
    from diffusers import DiTTransformer2DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "sample_size": 4}
    return DiTTransformer2DModel(**sizes, num_layers=2, num_embeds_ada_norm=5)


@needs_diffusers
def test_a_diffusers_model_replaces_older_weights_in_several_files(tmp_path):
    on_first(lambda: transformer().save_pretrained(tmp_path, max_shard_size="20KB"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    dist.barrier()
    model = sharded(transformer())
    masters = list(model.parameters())
    tsharded.export(tmp_path, model)
    assert len(list(tmp_path.glob("*.safetensors*"))) == 1
    assert_same(type(model).from_pretrained(tmp_path).state_dict(), tsharded.full_state_dict(model))
    assert all(a is b for a, b in zip(masters, model.parameters(), strict=True))


@needs_diffusers
def test_a_diffusers_model_with_its_adapter_merged(tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False)
    model = peft.get_peft_model(transformer(), config)
    expected = copy.deepcopy(model).merge_and_unload()
    tsharded.export(tmp_path, sharded(model), merge=True)
    opened = type(expected).from_pretrained(tmp_path)
    torch.testing.assert_close(opened.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


class SavesItsParts(Stack):
    def save_pretrained(self, folder):
        parts = {"blocks": self.blocks.state_dict(), "head": self.head.weight.data}
        torch.save(parts, folder / "parts.pt")


def test_a_class_that_reads_its_own_parameters(tmp_path):
    model = SavesItsParts()
    expected = copy.deepcopy(model).half()
    tsharded.export(tmp_path, sharded(model), dtype=torch.float16)
    parts = torch.load(tmp_path / "parts.pt", weights_only=True)
    assert_same(parts["blocks"], expected.blocks.state_dict())
    assert torch.equal(parts["head"], expected.head.weight)
