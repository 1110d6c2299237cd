"""A 4-bit base in checkpoints, state dicts and exports."""

from unittest import mock

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf

import tsharded
from tests.models import Block, Stack, build
from tests.nf4.support import (
    NF4,
    TOKENS,
    base_names,
    frozen_stack,
    lora,
    loss,
    quantized_names,
    rounded,
)
from tests.pairs import slow
from tests.parity import assert_close, sharded
from tests.pool import DEVICE
from tests.pretrained.support import assert_same, blank, saved
from tests.ranks import on_first
from tsharded.pretrained.safetensors_io import StoredTensor
from tsharded.shards.encoded import distributed_bytes

pytestmark = pytest.mark.filterwarnings("ignore")


def bytes_of(model):
    params = {name: model.get_parameter(name) for name in quantized_names(model)}
    assert params
    return {name: distributed_bytes(param).full_tensor().cpu() for name, param in params.items()}


def step(model, optimizer, number):
    value = loss(model, number)  # The same batch on every rank, so that their number is no matter.
    value.backward()
    optimizer.step()
    optimizer.zero_grad()
    return value.detach()


def train_and_save(folder, name):
    saved(build(name), folder / "base")
    model = tsharded.shard(lora(name), precision=NF4)
    optimizer = tsharded.AdamW(model.parameters(), lr=1e-2)
    step(model, optimizer, 0)
    tsharded.save(folder / "saved", model, optimizer, background=True).result()
    expected = bytes_of(model), [step(model, optimizer, number).cpu() for number in (1, 2)]
    on_first(torch.save, expected, folder / "expected.pt")


def resume(folder, name):
    codes, losses = torch.load(folder / "expected.pt")
    kind = type(build(name))
    from_files = lora(model=blank(kind, folder / "base"), init_lora_weights=True)
    tsharded.shard(from_files, precision=NF4, weights=folder / "base")
    assert_same(bytes_of(from_files), codes)

    on_meta = tsharded.shard(lora(model=blank(kind, folder / "base")), precision=NF4)
    other = build(name)
    torch.nn.init.zeros_(other.get_parameter(base_names(other)[0]))
    for model in (on_meta, tsharded.shard(lora(model=other), precision=NF4, offload=True)):
        optimizer = tsharded.AdamW(model.parameters(), lr=1e-2)
        tsharded.load(folder / "saved", model, optimizer)
        assert_same(bytes_of(model), codes)
        for number, expected in zip((1, 2), losses, strict=True):
            assert_close(step(model, optimizer, number), expected)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [("llama", 2, 1), ("gpt2", 1, 2), pytest.param("gpt2", 2, 3, marks=pytest.mark.slow)],
)
def test_other_ranks_resume_with_the_same_bytes_and_quantize_alike(
    name, before, after, run_on, tmp_path
):
    run_on(before, train_and_save, folder=tmp_path, name=name)
    run_on(after, resume, folder=tmp_path, name=name)
    items = dcp.FileSystemReader(tmp_path / "saved").read_metadata().state_dict_metadata
    base = [item for key, item in items.items() if ".base_layer.weight" in key and "bytes" in key]
    model = build(name)
    weights = sum(model.get_parameter(key).numel() for key in base_names(model))
    assert {item.properties.dtype for item in base} == {torch.uint8}
    assert 0.5625 <= sum(item.size.numel() for item in base) / weights < 0.57


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", [*slow("llama"), "gpt2"])
def test_floats_are_quantized_as_they_are_loaded(name, tmp_path):
    source = build(name)
    state = source.state_dict()
    expected = rounded(source).state_dict()
    saved(source, tmp_path / "base")
    tsharded.save(tmp_path / "floats", tsharded.shard(build(name)))
    for load in (
        lambda model: tsharded.load(tmp_path / "floats", model),
        lambda model: tsharded.load_full_state_dict(model, state),
    ):
        on_meta = blank(type(source), tmp_path / "base")
        zeroed = build(name).requires_grad_(False)
        torch._foreach_zero_(list(zeroed.parameters()))
        for model in (on_meta.requires_grad_(False), zeroed):
            load(tsharded.shard(model, precision=NF4))
            assert_same(tsharded.full_state_dict(model), expected)


@pytest.mark.ranks(3)
def test_a_rank_reads_only_its_part_of_a_file_and_keeps_no_floats(tmp_path):
    saved(build("llama").bfloat16(), tmp_path)
    model = lora(model=blank(hf.LlamaForCausalLM, tmp_path), init_lora_weights=True)
    with mock.patch.object(
        StoredTensor, "read", autospec=True, side_effect=StoredTensor.read
    ) as read:
        tsharded.shard(model, precision=NF4, weights=tmp_path)
    parts = [call.args for call in read.call_args_list if "_proj" in call.args[0].name]
    assert len(parts) == 14
    assert all(len(stored.like[rows]) < 0.4 * len(stored.like) for stored, rows in parts)
    # In fp32, a weight that came in bf16 is expanded without being rounded to bf16 again.
    assert_close(loss(model), loss(rounded(build("llama").bfloat16().float())))
    assert {model.get_parameter(name).dtype for name in base_names(model)} == {torch.bfloat16}


@pytest.mark.ranks(3)
def test_first_values_are_those_of_a_float_model_rounded():
    states = []
    for precision in ("fp32", NF4):
        with torch.device("meta"):
            model = Stack(Block(hidden=101)).requires_grad_(False)
        torch.manual_seed(0)
        tsharded.initialize(tsharded.shard(model, precision=precision))
        states.append(tsharded.full_state_dict(model))
    reference = Stack(Block(hidden=101))
    reference.load_state_dict(states[0])
    assert_same(states[1], rounded(reference).state_dict())


@pytest.mark.ranks(2)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    def one_layer(inputs, outputs, precision):
        layer = torch.nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        return sharded(layer, precision=precision)

    tsharded.save(tmp_path, one_layer(16, 32, NF4))
    for model, message in [
        (one_layer(16, 32, "fp32"), r"'weight' was saved as nf4 .* same Precision\(frozen="),
        (one_layer(32, 16, NF4), r"'weight' is nf4 of shape \[32, 16\], not nf4 of shape \[16, 32"),
    ]:
        before = tsharded.full_state_dict(model)
        with pytest.raises(ValueError, match=message):
            tsharded.load(tmp_path, model)
        assert_same(tsharded.full_state_dict(model), before)


@pytest.mark.ranks(2)
def test_tied_layers_are_saved_and_loaded_as_one(tmp_path):
    def tied(seed):
        torch.manual_seed(seed)
        model = Stack(Block(hidden=101), Block(hidden=101)).requires_grad_(False)
        model.blocks[1].up.weight = model.blocks[0].up.weight
        return sharded(model, precision=NF4)

    first, second = tied(0), tied(1)
    assert "blocks.0.up.weight" in quantized_names(first)
    tsharded.save(tmp_path, first)
    tsharded.load(tmp_path, second)
    assert_same(tsharded.full_state_dict(second), tsharded.full_state_dict(first))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_sharded_state_dict_restores_the_bytes(mode):
    model = sharded(frozen_stack(), precision=NF4)
    before = bytes_of(model)
    state = model.state_dict()
    with mode():
        best = {key: value.clone() for key, value in state.items()}
        zeros = {key: torch.zeros(value.shape) for key, value in best.items()}
        tsharded.load_full_state_dict(model, zeros)
        assert not model.stem.weight.full_tensor().any()
        model.load_state_dict(best)
    assert_same(bytes_of(model), before)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["llama", *slow("gpt2")])
def test_the_adapter_and_the_merged_model_are_exported(name, tmp_path):
    model = tsharded.shard(lora(name), precision=NF4)
    tokens = TOKENS.to(DEVICE)
    expected = model(tokens).logits
    assert (expected - lora(name)(tokens).logits).abs().max() > 1e-3

    tsharded.export(tmp_path / "merged", model, merge=True)
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(DEVICE)
    assert_same(merged.state_dict(), rounded(lora(name)).merge_and_unload().state_dict())
    assert_close(merged(tokens).logits, expected)
    tsharded.export(tmp_path / "adapter", model)
    adapted = peft.PeftModel.from_pretrained(rounded(build(name)), tmp_path / "adapter")
    assert_close(adapted(tokens).logits, expected)


@pytest.mark.ranks(3)
def test_whole_tensors_are_streamed_expanded_and_merged():
    model = tsharded.shard(lora(), precision=NF4)
    reference = rounded(lora())
    assert_same(dict(tsharded.full_tensors(model)), reference.state_dict())
    merged = reference.merge_and_unload().state_dict()
    assert_same(dict(tsharded.full_tensors(model, merge=True)), merged)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("in_4_bits", [False, True])
def test_assignment_fills_a_meta_model(in_4_bits, tmp_path):
    source = build("llama").requires_grad_(False)
    saved(source, tmp_path)
    expected = rounded(source)
    if in_4_bits:
        tsharded.shard(source, precision=NF4)
    model = tsharded.shard(blank(type(expected), tmp_path).requires_grad_(False), precision=NF4)
    model.load_state_dict(source.state_dict(), assign=True)
    assert quantized_names(model) == base_names(model)
    assert_same(tsharded.full_state_dict(model), expected.state_dict())
    assert_close(loss(model), loss(expected))

    # A rank's rows of floats are not enough to make its blocks.
    with pytest.raises(RuntimeError, match=r"is quantized.*load_full_state_dict"):
        model.load_state_dict(tsharded.shard(expected).state_dict(), assign=True)
