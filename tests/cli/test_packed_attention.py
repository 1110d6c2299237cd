"""Packed rows against the unsharded model on each example alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import tsharded
from tests.pool import DEVICE
from tsharded.cli.train.packed_attention import Packing, call_with_rows
from tsharded.cli.train.packing_probe import enable_packing
from tsharded.cli.train.ranks import joined

SEQ_LEN = 48
LENGTHS = [[21, 1, 26], [9, 30]]  # The second row ends in padding.
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "llama4_text": {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 32},
}


def build(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)


class Operators(TorchDispatchMode):
    """Notes the operators that run, and whether any makes a tensor of tokens by tokens."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.has_square = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.append(str(func))
        if isinstance(result, torch.Tensor) and result.shape[-2:] == (SEQ_LEN, SEQ_LEN):
            self.has_square = True
        return result


def errors(name, **options):
    """Each gradient's relative error, and the operators of the packed forward."""
    reference = build(name)
    model = tsharded.shard(copy.deepcopy(reference), **options)
    with joined() as ranks:
        assert enable_packing(model, SEQ_LEN, ranks)
    inputs, targets = torch.randint(64, (2, len(LENGTHS), SEQ_LEN)).to(DEVICE)
    targets[1, sum(LENGTHS[1]) :] = -100
    for row, lengths in enumerate(LENGTHS):
        parts = (each[row, : sum(lengths)].split(lengths) for each in (inputs, targets))
        for tokens, wanted in zip(*parts, strict=True):
            F.cross_entropy(reference(tokens[None]).logits[0], wanted, reduction="sum").backward()

    with Operators() as operators:
        logits = call_with_rows(model, inputs, Packing.of(LENGTHS, SEQ_LEN, inputs.device)).logits
    F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum").backward()
    found = {}
    for path, param in model.named_parameters():
        expected = reference.get_parameter(path).grad
        found[path] = ((param.grad.full_tensor() - expected).norm() / expected.norm()).item()
    return found, operators, model


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", MODELS)
def test_no_example_sees_another_and_no_row_has_a_mask(name):
    found, operators, _ = errors(name, precision="fp32")
    assert max(found.values()) < 1e-4, found
    assert not operators.has_square


@pytest.mark.cuda
@pytest.mark.ranks(1)
@pytest.mark.parametrize(("name", "recompute"), [("llama", True), ("mistral", False)])
def test_fused_blocks_take_packed_rows_and_a_gpu_needs_one_kernel(name, recompute):
    found, operators, model = errors(name, precision="bf16", recompute=recompute)
    assert max(found.values()) < 0.05, found  # A window that is off by one gives over 0.3.
    assert tsharded.unfused(model) == {}
    assert not operators.has_square
    if torch.device(DEVICE).type == "cuda":
        assert sum("_varlen_attn" in each for each in operators.names) == 2
        assert not any("_local_scalar_dense" in each for each in operators.names)


@pytest.mark.ranks(1)
def test_a_model_that_scales_by_the_place_in_a_long_row_is_not_packed():
    model = tsharded.shard(build("llama4_text"), precision="fp32")
    with joined() as ranks:
        assert not enable_packing(model, model.config.floor_scale, ranks)
