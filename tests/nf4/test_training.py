"""A 4-bit base computes as bitsandbytes' does, in 4.5 bits a weight, with every other feature."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh

import tsharded
from tests.fp8.support import needs_fp8
from tests.hooks.compiling import Backend
from tests.models import build, loss_of, rows
from tests.nf4.support import (
    NF4,
    NF4_BF16,
    TOKENS,
    base_names,
    frozen_stack,
    lora,
    loss,
    quantized_names,
    rounded,
)
from tests.pairs import slow
from tests.parity import Pair, assert_close, sharded
from tests.pool import DEVICE
from tests.pretrained.support import assert_same, blank, saved
from tests.scale.layouts import Layout, Run, make_model
from tsharded._compat import _collectives
from tsharded.shards.encoded import stored_in

pytestmark = pytest.mark.filterwarnings("ignore")


def pair_of(model, **options):
    """The sharded model quantizes its own base, and the unsharded one is given bitsandbytes'."""
    base = rounded(model).state_dict()
    pair = Pair(model, **{"precision": NF4} | options)
    pair.reference.load_state_dict(base)
    return pair


def lora_step(model, batch):
    loss(model, *batch).backward()


@pytest.mark.cpu
@pytest.mark.each_value
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("by_rows", [False, True])
def test_logits_are_those_of_a_model_that_bitsandbytes_has_loaded(name, by_rows, tmp_path):
    source = build(name)
    saved(source, tmp_path)
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = type(source).from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    in_4_bits = [name for name, param in theirs.named_parameters() if param.dtype == torch.uint8]
    # In training mode, or else bitsandbytes may take a CPU kernel that computes in bf16.
    expected = theirs.train()(TOKENS).logits
    assert (source.cpu()(TOKENS).logits - expected).abs().max() > 1e-3

    model = (blank(type(source), tmp_path) if by_rows else source).requires_grad_(False)
    tsharded.shard(model, precision=NF4, weights=tmp_path if by_rows else None)
    assert quantized_names(model) == in_4_bits
    assert_close(model(TOKENS).logits, expected, tolerance=2e-6)


@pytest.mark.cuda
@pytest.mark.each_value
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("offload", [False, True])
def test_lora_trains_as_on_the_rounded_base(name, offload):
    pair_of(lora(name), units="auto", offload=offload, recompute=offload).train(lora_step, steps=2)


@pytest.mark.each_value
@pytest.mark.ranks(1, 3)
@pytest.mark.both_transports
@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("option", ["reshard", "recompute", "offload"])
def test_biases_and_norms_train_around_odd_sizes(option, kernels):
    pair_of(frozen_stack(), kernels=kernels, **{option: option != "reshard"}).train(steps=2)


@pytest.mark.slow
@pytest.mark.ranks(2, 4)
def test_replicas_train_save_once_and_notice_drift(world, tmp_path):
    mesh = init_device_mesh(DEVICE, (2, world // 2), mesh_dim_names=("replica", "shard"))
    model = pair_of(frozen_stack(), mesh=mesh).train(steps=2).model
    assert tsharded.stats(model)["drifted"] == []
    if dist.get_rank() == world // 2:
        stored_in(model.stem.weight)[0, 0] ^= 1
    assert tsharded.stats(model)["drifted"] == ["stem.weight"]
    tsharded.save(tmp_path, model)
    tsharded.load(tmp_path, model)
    assert tsharded.stats(model)["drifted"] == []


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_a_pipelines_stages_train_save_and_export(tmp_path):
    def model():
        whole = make_model(32, 64)
        for layer in whole.layers.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.requires_grad_(False)
        return whole

    run = Run(Layout(stages=2, shards=2), model(), precision=NF4)
    assert quantized_names(run.parts[0])
    run.step()
    tsharded.save(tmp_path / "saved", run.parts)
    tsharded.export(tmp_path / "exported", run.parts)
    joined = tsharded.shard(model(), precision=NF4)
    tsharded.load(tmp_path / "saved", joined)
    own = tsharded.full_state_dict(run.parts[0])
    state = tsharded.full_state_dict(joined)
    assert_same({key: state[key] for key in own}, own)


@pytest.mark.ranks(3)
def test_a_weight_takes_under_0_6_bytes_at_rest_and_on_the_wire():
    model = build("llama").bfloat16().requires_grad_(False)
    weights = sum(model.get_parameter(name).numel() for name in base_names(model))
    others = 2 * (sum(param.numel() for param in model.parameters()) - weights)
    tsharded.shard(model, precision=NF4_BF16)

    held = torch.tensor(tsharded.stats(model)["memory_bytes"]["shards"], device=DEVICE)
    dist.all_reduce(held)
    assert 0.5625 <= (held.item() - others) / weights < 0.57
    with mock.patch.object(_collectives, "all_gather", wraps=_collectives.all_gather) as gather:
        loss(model)
    gathered = sum(call.args[0].nbytes for call in gather.call_args_list)
    assert 0.5625 <= (gathered - others) / weights <= 0.6  # With the padding of uneven shards.
    assert tsharded.stats(model)["bytes_sent"] == gathered * 2 // 3


def gradients(model):
    loss(model, 0, dist.get_rank()).backward()
    return {name: p.grad.to_local() for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("compute", ["bf16", *slow("fp16")])
@pytest.mark.parametrize("targets", [[], ["q_proj"], *slow("all-linear")], ids=str)
def test_fused_blocks_give_the_bits_that_they_give_on_a_float_base(targets, compute):
    if targets:
        model = lora(model=build("llama", hidden=408), target_modules=targets)
    else:
        model = build("llama", hidden=408).requires_grad_(False)
        model.model.embed_tokens.requires_grad_(True)
    options = {"fuse_loss": True, "recompute": True}
    plain = tsharded.shard(rounded(model), precision=compute, **options)
    tsharded.shard(model, precision=tsharded.Precision(compute=compute, frozen="nf4"), **options)
    assert_same(gradients(model), gradients(plain))
    assert tsharded.unfused(model) == tsharded.unfused(plain)
    assert bool(tsharded.unfused(model)) == bool(targets)


@pytest.mark.ranks(1)
def test_weights_with_one_input_are_expanded_side_by_side():
    model = tsharded.shard(build("llama").requires_grad_(False), precision=NF4_BF16)
    attention = model.model.layers[0].self_attn
    with tsharded.gathered(attention):
        q, k = attention.q_proj.weight, attention.k_proj.weight
        assert k.data_ptr() == q.data_ptr() + q.nbytes


@needs_fp8
@pytest.mark.ranks(2)
def test_fp8_takes_only_the_layers_that_are_not_in_4_bits():
    model = build("llama", hidden=416)
    model.model.layers[0].requires_grad_(False)
    plain = copy.deepcopy(model)
    plain.model.layers[0] = rounded(plain).model.layers[0]
    excluded = tsharded.Precision(fp8="tensorwise", fp8_exclude="model.layers.0")
    tsharded.shard(plain, precision=excluded)
    tsharded.shard(model, precision=tsharded.Precision(fp8="tensorwise", frozen="nf4"))
    reasons = tsharded.bf16_layers(model)
    assert reasons.keys() == tsharded.bf16_layers(plain).keys()
    assert reasons["model.layers.0.mlp.up_proj"] == "its weight is held in 4 bits"
    assert_same(gradients(model), gradients(plain))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("whole_model", [False, *slow(True)])
def test_a_compiled_model_trains_alike(whole_model):
    pair = pair_of(frozen_stack())
    backend = Backend()
    if whole_model:
        pair.model.compile(backend=backend)
    else:
        backend.in_place(pair.model.blocks)
    pair.train(steps=2)
    assert backend.runs


@pytest.mark.ranks(2)
def test_generation_with_and_without_the_adapter():
    pair = pair_of(lora(), units="auto")

    def logits(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        with torch.inference_mode():
            return torch.stack(
                model.generate(TOKENS.to(DEVICE), max_new_tokens=2, **options).logits
            )

    assert_close(logits(pair.model), logits(pair.reference))
    with pair.model.disable_adapter(), pair.reference.disable_adapter():
        assert_close(logits(pair.model), logits(pair.reference))


@pytest.mark.ranks(2)
def test_a_copy_has_a_base_of_its_own():
    model = sharded(frozen_stack(), precision=NF4)
    expected = loss_of(model(rows()))
    duplicate = copy.deepcopy(model)
    tsharded.load_full_state_dict(model, frozen_stack().apply(reset).state_dict())
    assert loss_of(model(rows())) != expected
    assert loss_of(duplicate(rows())) == expected


def reset(module):
    if isinstance(module, torch.nn.Linear):
        torch.nn.init.constant_(module.weight, 0.1)
