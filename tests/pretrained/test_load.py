"""`shard(weights=...)` against `from_pretrained`."""

import json
import warnings
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.tensor import DTensor

import tsharded
from tests.models import ARCHITECTURES, Stack, rows, task_loss
from tests.parity import assert_close, sharded
from tests.pool import DEVICE
from tests.pretrained.support import (
    assert_same,
    assert_same_model,
    blank,
    loaded,
    make,
    saved,
)
from tests.ranks import on_first
from tsharded.pretrained.safetensors_io import StoredTensor

pytestmark = pytest.mark.ranks(3)

Llama = hf.LlamaForCausalLM


def edit(folder, change):
    def rewrite():
        state = load_file(folder / "model.safetensors")
        state = {key: value.clone() for key, value in state.items()}
        state = {k: v for k, v in (state | change).items() if v is not None}
        save_file(state, folder / "model.safetensors", metadata={"format": "pt"})

    on_first(rewrite)


@pytest.mark.parametrize("name", [*ARCHITECTURES, "resnet", "mixtral"])
def test_gives_the_model_that_from_pretrained_gives(name, tmp_path):
    kind = type(model := make(name))
    reference = kind.from_pretrained(saved(model, tmp_path, max_shard_size="100KB")).to(DEVICE)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = loaded(kind, tmp_path).eval()
    assert_same_model(model, reference)
    assert_close(task_loss(name, model, 0, 0), task_loss(name, reference, 0, 0))


@pytest.mark.parametrize("indexed", [False, True])
def test_reads_files_under_the_names_of_diffusers(indexed, tmp_path):
    state = Stack().state_dict()
    name = f"diffusion_pytorch_model{'-00001-of-00001' if indexed else ''}.safetensors"
    on_first(save_file, state, tmp_path / name)
    if indexed:
        index = tmp_path / "diffusion_pytorch_model.safetensors.index.json"
        on_first(index.write_text, json.dumps({"weight_map": dict.fromkeys(state, name)}))
    with torch.device("meta"):
        model = Stack()
    assert_same(tsharded.full_state_dict(tsharded.shard(model, weights=tmp_path)), state)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_each_rank_reads_only_its_own_rows(name, tmp_path):
    saved(source := make(name), tmp_path)
    sizes, read = [], StoredTensor.read

    def counting(self, rows):
        sizes.append((result := read(self, rows)).numel())
        return result

    with mock.patch.object(StoredTensor, "read", counting):
        model = loaded(type(source), tmp_path)
    assert sum(sizes) == sum(param.to_local().numel() for param in model.parameters())


def test_the_base_models_prefix_is_added_or_dropped(tmp_path):
    source = make("llama")
    with_head, bare = saved(source, tmp_path / "head"), saved(source.model, tmp_path / "bare")
    assert_same_model(loaded(hf.LlamaModel, with_head), source.model)
    assert_same_model(loaded(Llama, bare), source)


@pytest.mark.parametrize("stored", ["other values", "equal values", "only the head"])
def test_ties_follow_the_file(stored, tmp_path):
    shared = (source := make("t5")).shared.weight.detach().cpu()
    head = shared.clone()
    if stored == "other values":
        head[-1, 0] += 1  # Only the last rank reads this row.
    gone = {"shared.weight": None} if stored == "only the head" else {}
    edit(saved(source, tmp_path), {"lm_head.weight": head} | gone)
    model = loaded(type(source), tmp_path)
    assert (model.lm_head.weight is model.shared.weight) == (stored != "other values")
    if stored != "only the head":
        source = type(source).from_pretrained(tmp_path)
    assert_same_model(model, source)
    tsharded.export(tmp_path / "again", model)
    assert_same(type(source).from_pretrained(tmp_path / "again").state_dict(), source.state_dict())


def test_a_model_from_init_empty_weights_is_tied_again(tmp_path):
    saved(source := make("llama"), tmp_path)
    with accelerate.init_empty_weights():
        model = Llama(source.config)
    assert_same_model(tsharded.shard(model, weights=str(tmp_path)), source)


def test_the_generation_config_comes_along(tmp_path):
    (source := make("llama")).generation_config.update(do_sample=True, top_k=3)
    assert loaded(Llama, saved(source, tmp_path)).generation_config.top_k == 3


def test_trainable_weights_get_fp32_masters_and_frozen_ones_stay_narrow(tmp_path):
    saved(source := make("llama").bfloat16(), tmp_path)
    model = blank(Llama, tmp_path).float()
    model.model.layers.requires_grad_(False)
    tsharded.shard(model, weights=tmp_path)
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    tsharded.export(tmp_path / "again", model)
    assert_same(Llama.from_pretrained(tmp_path / "again").state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"model.norm.weight": None}, "'model.norm.weight' is missing"),
        ("llama", {"model.norm.weight": torch.ones(3)}, r"'model.norm.weight' has shape \[3\]"),
        ("llama", {"model.norm.weight": torch.ones(64).to(torch.float8_e4m3fn)}, "quantized"),
        (
            "mixtral",
            {"model.layers.1.block_sparse_moe.experts.2.w3.weight": None},
            "'model.layers.1.mlp.experts.gate_up_proj'",
        ),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, change, message, tmp_path):
    edit(saved(source := make(name), tmp_path), change)
    model = blank(type(source), tmp_path)
    with pytest.raises(ValueError, match=message):
        tsharded.shard(model, weights=tmp_path)
    assert not any(isinstance(param, DTensor) for param in model.parameters())


def test_a_new_head_is_built_on_a_real_device(tmp_path):
    saved(source := make("llama"), tmp_path)
    model = blank(hf.LlamaForSequenceClassification, tmp_path)
    with pytest.raises(ValueError, match=r"'score.weight' is missing.*on a real device"):
        tsharded.shard(model, weights=tmp_path)
    model.score = nn.Linear(64, 2, bias=False)
    expected = {"score.weight": model.score.weight.detach().clone()}
    expected |= source.model.state_dict(prefix="model.")
    assert_same(tsharded.full_state_dict(tsharded.shard(model, weights=tmp_path)), expected)


def test_weights_that_are_left_over_give_a_warning(tmp_path):
    model = blank(Llama, saved(make("llama"), tmp_path), num_hidden_layers=1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        tsharded.shard(model, weights=tmp_path)
    assert any("'model.layers.1." in str(w.message) for w in caught) == (dist.get_rank() == 0)


def test_bad_files_are_named_on_every_rank(tmp_path):
    folder, index = saved(make("llama"), tmp_path / "model"), {"weight_map": {"a": "../b"}}

    def refused(kind, message, weights):
        with pytest.raises(kind, match=message):
            tsharded.shard(blank(Llama, folder), weights=weights)

    refused(FileNotFoundError, "no folder", tmp_path / "none" if dist.get_rank() == 1 else folder)
    refused(FileNotFoundError, "has neither model.safetensors", tmp_path)
    refused(ValueError, "no weights to load", None if dist.get_rank() == 1 else folder)
    refused(TypeError, "load_full_state_dict", {})
    on_first((tmp_path / "model.safetensors.index.json").write_text, json.dumps(index))
    refused(ValueError, "outside its folder", tmp_path)
    file = folder / "model.safetensors"
    on_first(lambda: file.write_bytes(file.read_bytes()[:-5]))
    refused(ValueError, "model.safetensors is missing, cut short", folder)


@pytest.mark.cuda
def test_a_plain_module_loads_its_own_export(tmp_path):
    def build():
        model = Stack(nn.BatchNorm1d(7), nn.Linear(7, 7))
        model.blocks[1].weight, model.gain = model.stem.weight, nn.Parameter(torch.rand(()))
        return model

    (source := sharded(build()))(rows())
    tsharded.export(tmp_path, source)
    with torch.device("meta"):
        model = build()
    tsharded.shard(model, precision="fp32", weights=tmp_path)
    assert_same(tsharded.full_state_dict(model), tsharded.full_state_dict(source))


def test_a_last_stage_finds_its_head_under_the_embeddings_name(tmp_path):
    model = blank(Llama, saved(source := make("llama"), tmp_path))
    model.model.embed_tokens = None
    state = tsharded.full_state_dict(tsharded.shard(model, weights=tmp_path))
    assert_close(state["lm_head.weight"], source.lm_head.weight, tolerance=0)
