"""What the fp8 tests share: the recipes that this machine can run, and a small model."""

from importlib.util import find_spec

import pytest
import torch
from torch import nn

import tsharded
from tests.models import Block, Stack
from tests.pool import DEVICE

CAPABILITY = torch.cuda.get_device_capability() if DEVICE == "cuda" else None
needs_fp8 = pytest.mark.skipif(bool(CAPABILITY) and CAPABILITY < (8, 9), reason="no fp8 here")
needs_fp8_experts = pytest.mark.skipif(
    bool(CAPABILITY) and CAPABILITY[0] != 9, reason="no fp8 grouped matmul here"
)
needs_torchao = pytest.mark.skipif(not find_spec("torchao"), reason="torchao is not installed")

RECIPES = ["fp8", "fp8-rowwise"]
if not CAPABILITY or (CAPABILITY[0] == 9 and float(torch.version.cuda) >= 12.9):
    RECIPES.append("fp8-blockwise")


def recipes_with_only(quick):
    """`RECIPES` for a dear test. All but `quick` are left to `make test-all`."""
    return [pytest.param(name, marks=() if name == quick else pytest.mark.slow) for name in RECIPES]


WIDTH = 48


def linear(inputs, outputs, conv1d=False):
    if not conv1d:
        return nn.Linear(inputs, outputs)
    from transformers.pytorch_utils import Conv1D

    layer = Conv1D(outputs, inputs)
    nn.init.normal_(layer.bias, std=0.1)
    return layer


def stack():
    return Stack(*(Block(WIDTH, 144) for _ in range(3)), width=WIDTH).to(DEVICE)


def in_fp8(model, precision="fp8", **options):
    options.setdefault("units", list(getattr(model, "blocks", [])))
    return tsharded.shard(model.to(DEVICE), precision=precision, **options)


def error(actual, expected):
    """Relative, in the 2-norm."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return ((actual - expected).norm() / expected.norm()).item()
