"""Which weights are quantized, and what is refused once they are."""

import io
import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import tsharded
from tests.models import Stack, build, loss_of, rows
from tests.nf4.support import NF4, base_names, frozen_stack, lora, loss, quantized_names, rounded
from tests.parity import assert_close, sharded
from tests.pool import DEVICE
from tests.pretrained.support import assert_same, blank, saved

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("ignore")]

QUANTIZED = r"'stem.weight' is quantized by Precision\(frozen='nf4'\), so "


@pytest.mark.parametrize("compute", ["fp32", "bf16"])
def test_the_head_adapters_and_kept_weights_stay_as_they_are(compute):
    config = build("llama").config
    config.tie_word_embeddings = False
    model = lora(model=hf.LlamaForCausalLM(config), target_modules=["q_proj", "lm_head"])
    model.add_adapter("reference", model.peft_config["default"])
    model.get_base_model().model.layers[1].mlp.up_proj.requires_grad_(True)
    expected = [
        name for name in base_names(model) if "o_proj" not in name and "1.mlp.up" not in name
    ]
    precision = tsharded.Precision(compute=compute, frozen="nf4", keep_fp32="*.o_proj")
    assert quantized_names(tsharded.shard(model, precision=precision)) == expected


def test_routers_and_a_layer_that_is_tied_to_an_embedding_stay_as_they_are():
    model = nn.ModuleDict({"embedding": nn.Embedding(8, 8), "tied": nn.Linear(8, 8)})
    model.tied.weight = model.embedding.weight
    model["moe"] = nn.ModuleDict({"gate": nn.Linear(8, 2), "experts": nn.Linear(8, 8)})
    model["mlp"] = nn.ModuleDict({"gate": nn.Linear(8, 8), "router": nn.Linear(8, 2)})
    model["last"] = nn.Linear(8, 8)
    tsharded.shard(model.requires_grad_(False), precision=NF4)
    assert quantized_names(model) == ["moe.experts.weight", "mlp.gate.weight"]


def test_options_that_cannot_work_are_refused_and_leave_the_model_whole():
    with pytest.raises(ValueError, match="frozen='int4' is not supported"):
        tsharded.Precision(frozen="int4")
    with pytest.raises(ValueError, match=r"this model has none\..* add LoRA adapters"):
        sharded(Stack(), precision=NF4)
    model = frozen_stack()
    mesh = init_device_mesh(DEVICE, (1, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model.stem, mesh["tp"], ColwiseParallel())
    with pytest.raises(ValueError, match=r"'stem\.weight', which tensor parallelism has split"):
        tsharded.shard(model, precision=NF4, mesh=mesh["dp"])
    assert type(model.head.weight) is nn.Parameter


@pytest.mark.cpu
def test_a_model_that_bitsandbytes_has_quantized_is_told_what_to_do(tmp_path):
    config = hf.BitsAndBytesConfig(load_in_4bit=True)
    source = saved(build("llama"), tmp_path / "floats")
    model = hf.LlamaForCausalLM.from_pretrained(source, quantization_config=config)
    message = r"quantized by bitsandbytes.*Precision\(frozen='nf4'\)"
    with pytest.raises(ValueError, match=message):
        tsharded.shard(model, precision=NF4)
    folder = saved(model, tmp_path / "quantized")
    with pytest.raises(ValueError, match=message):
        tsharded.shard(blank(type(model), folder), weights=folder)


def test_a_master_describes_the_weight_and_gives_it_whole():
    reference = rounded(frozen_stack())
    model = sharded(frozen_stack(), precision=NF4)
    for name, expected in reference.named_parameters():
        master = model.get_parameter(name)
        assert (master.shape, master.dtype) == (expected.shape, expected.dtype)
        assert_close(model.state_dict()[name].full_tensor(), expected, name, tolerance=0)
        assert not torch.zeros_like(master).full_tensor().any()
    assert "nf4 of shape [7, 7]" in repr(model.stem.weight)
    with tsharded.gathered(model):
        assert_same(model.state_dict(), reference.state_dict())
        assert_close(model(rows()), reference(rows()))
        assert type(pickle.loads(pickle.dumps(model.stem.weight.data))) is torch.Tensor


def test_the_values_of_a_shard_cannot_be_read(tmp_path):
    model = sharded(frozen_stack(), precision=NF4)
    for read in (
        lambda weight: weight.norm(),
        lambda weight: weight.half(),
        lambda weight: weight[0],
        lambda weight: weight.to_local().tolist(),
        lambda weight: torch.zeros_like(weight).add_(weight),
        lambda weight: pickle.dumps(weight.to_local()),
        lambda weight: torch.save(weight.to_local(), io.BytesIO()),
    ):
        with pytest.raises(RuntimeError, match=QUANTIZED + r"its shard .*\.full_tensor\(\)"):
            read(model.stem.weight)
    with pytest.raises(dcp.CheckpointException, match=QUANTIZED):
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)


def assign_data(weight):
    weight.data = torch.ones(weight.shape, device=DEVICE)


WRITES = [
    lambda weight: weight.mul_(2),
    lambda weight: weight.data.zero_(),
    lambda weight: weight.__setitem__(0, 1.0),
    lambda weight: weight.copy_(torch.ones(weight.shape, device=DEVICE)),
    lambda weight: nn.init.normal_(weight),
    lambda weight: torch._foreach_mul_([weight], 2.0),
    assign_data,
]


def test_every_write_is_refused_and_changes_nothing():
    model = sharded(frozen_stack(), precision=NF4)
    before = tsharded.full_state_dict(model)
    expected = model(rows())
    refused = pytest.raises(RuntimeError, match=QUANTIZED + "it cannot be edited.*load_full_state")
    for write in WRITES:
        with refused:
            write(model.stem.weight)
    for write in [*WRITES, lambda weight: weight.data[0].add_(1)]:
        with refused, tsharded.gathered(model):
            write(model.stem.weight)
        hook = model.stem.register_forward_pre_hook(lambda layer, _, w=write: w(layer.weight))
        with refused, hook:
            model(rows())
    with pytest.raises(RuntimeError, match=QUANTIZED + "it cannot be edited"):
        model.load_state_dict(before)
    assert_same(tsharded.full_state_dict(model), before)
    assert_close(model(rows()), expected, tolerance=0)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_an_adapter_into_the_4_bits_is_refused_and_keeps_the_adapter(safe_merge):
    model = tsharded.shard(lora(), precision=NF4)
    expected = loss(model)
    for block in (tsharded.gathered(model), nullcontext()):
        with pytest.raises(RuntimeError, match=r"is quantized.*export\(merge=True\)"), block:
            model.merge_and_unload(safe_merge=safe_merge)
        assert loss(model) == expected


def test_unfreezing_is_refused_until_it_is_undone():
    model = sharded(frozen_stack(), precision=NF4)
    expected = model(rows(0, dist.get_rank()))
    model.stem.requires_grad_(True)
    with pytest.raises(RuntimeError, match=QUANTIZED + "it cannot be trained. Freeze it again"):
        model(rows())
    model.stem.requires_grad_(False)
    assert_close(output := model(rows(0, dist.get_rank())), expected, tolerance=0)
    loss_of(output).backward()
