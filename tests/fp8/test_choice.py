"""Which layers go into fp8, how to change that, and what is refused."""

import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import tsharded
from tests.fp8.support import WIDTH, in_fp8, needs_fp8, stack
from tests.models import Block, build
from tests.pool import DEVICE
from tsharded import Precision
from tsharded.config.recipes import RECIPES
from tsharded.fp8 import convert
from tsharded.fp8.select import check_device

pytestmark = [needs_fp8, pytest.mark.usefixtures("one_rank_of_eight")]


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_each_layer_that_stays_in_bf16_has_its_reason():
    def square():
        return nn.Linear(16, 16)

    layers = {name: square() for name in ("plain", "first", "second", "gate", "lora_A", "lm_head")}
    model = nn.ModuleDict(layers | {"odd": nn.Linear(16, 24), "own": Scaled(16, 16)})
    model["second"].weight = model["first"].weight
    model["normed"] = nn.utils.parametrizations.weight_norm(square())
    model["attention"] = nn.MultiheadAttention(16, 2)
    model["experts"] = nn.ModuleList([square(), square()])
    model["fused_experts"] = nn.ParameterList([torch.ones(2, 16, 16)])
    assert tsharded.bf16_layers(in_fp8(model)) == {
        "fused_experts": (
            "its stacked experts do not run through transformers' registry of implementations"
        ),
        "first": "its weight is tied",
        "second": "its weight is tied",
        "gate": "it routes tokens to experts",
        "lora_A": "it is a low-rank adapter",
        "lm_head": "it is the output head",
        "odd": "its weight's sizes, [24, 16], are not multiples of 16",
        "own": "it has a forward of its own",
        "normed": "its weight is computed from other tensors",
        "attention.out_proj": "its parent reads the weight without calling it",
    }


def test_an_unnamed_head_is_the_last_layer_outside_the_blocks():
    blocks = [Block(16, 32) for _ in range(4)]
    with_head = nn.Sequential(*blocks[:2], nn.Linear(16, 16))
    assert list(tsharded.bf16_layers(in_fp8(with_head))) == ["2"]
    assert tsharded.bf16_layers(in_fp8(nn.Sequential(*blocks[2:]))) == {}
    headless = build("llama", hidden=416).model
    del headless.layers[1]
    assert tsharded.bf16_layers(in_fp8(headless)) == {}


def test_precision_overrides_the_choice():
    model = stack()
    model.head = nn.Linear(WIDTH, 16)
    model.blocks[2] = nn.Sequential(nn.Linear(WIDTH, WIDTH))
    exclude = ["*.0.up", model.blocks[1], nn.Sequential]
    in_fp8(model, Precision(fp8="rowwise", fp8_exclude=exclude, fp8_include="head"))
    kept = ["blocks.0.up", "blocks.1.up", "blocks.1.down", "blocks.2.0"]
    assert tsharded.bf16_layers(model) == dict.fromkeys(kept, "it is in fp8_exclude")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fp8": "fp8"}, "'fp8' is not a supported fp8 recipe.*'tensorwise'"),
        ({"fp8": "rowwise", "compute": "fp16"}, "fp8 needs compute='bf16'"),
        ({"fp8_exclude": ["stem"]}, "fp8_exclude needs a recipe"),
        ({"fp8": "rowwise", "fp8_exclude": "down"}, "'down', which matches no linear layer"),
        ({"fp8": "rowwise", "fp8_exclude": [3]}, "no module, class or pattern"),
        ({"fp8": "rowwise", "fp8_include": "head"}, "'head', which cannot be in fp8.*sizes"),
    ],
)
def test_bad_options_leave_the_model_whole(fields, message):
    model = stack()
    with pytest.raises((ValueError, TypeError), match=message):
        in_fp8(model, Precision(**fields))
    assert all(type(param) is nn.Parameter for param in model.parameters())


def test_a_model_with_no_fp8_layer_says_so():
    with pytest.warns(UserWarning, match="no layer of this model can be in fp8"):
        in_fp8(Block())
    with pytest.raises(ValueError, match="sharded without fp8"):
        tsharded.bf16_layers(in_fp8(Block(), "bf16"))


@pytest.mark.parametrize(
    ("gpu", "capability", "cuda", "refused"),
    [
        ("A100", (8, 0), "13.0", ["tensorwise", "rowwise", "blockwise"]),
        ("L40S", (8, 9), "13.0", ["blockwise"]),
        ("H100", (9, 0), "12.8", ["blockwise"]),
        ("H100", (9, 0), "12.10", []),
        ("B200", (10, 0), "13.0", ["blockwise"]),
    ],
)
def test_a_gpu_without_the_recipe_is_named(monkeypatch, gpu, capability, cuda, refused):
    monkeypatch.setattr(torch.cuda, "get_device_name", mock.Mock(return_value=gpu))
    monkeypatch.setattr(torch.cuda, "get_device_capability", mock.Mock(return_value=capability))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    errors = {}
    for name, recipe in RECIPES.items():
        try:
            check_device(recipe, torch.device("cuda"))
        except ValueError as error:
            errors[name] = str(error)
    assert list(errors) == refused
    assert all(gpu in message for message in errors.values())


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU does not warn")
def test_a_cpu_says_once_that_it_is_not_for_speed():
    convert._say_that_a_cpu_is_slow.cache_clear()  # An earlier test has had the warning.
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            tsharded.shard(nn.Linear(16, 16), precision="fp8")
    assert [each.filename for each in caught if "not for speed" in str(each.message)] == [__file__]
