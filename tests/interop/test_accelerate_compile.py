"""Accelerate's ways to compile: its dynamo settings, and `compile_regions`."""

import pytest
import torch
from torch import nn

import tsharded
from tests.hf.support import launched
from tests.hooks.compiling import WIDTH, Backend, assert_same, stack, stack_loss, train
from tests.models import Block
from tests.pairs import slow
from tests.parity import sharded
from tests.pool import DEVICE

DEPTH = 3


class Noting(Block):
    """It notes each run that is not compiled, and computes otherwise in evaluation."""

    eager_runs = 0

    def __init__(self):
        super().__init__(WIDTH, 64)

    def forward(self, x):
        if not torch.compiler.is_compiling():
            Noting.eager_runs += 1
        return super().forward(x) * (1 if self.training else 2)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = stack(Noting, DEPTH)
        self.drop = nn.Dropout(0.0)
        self.bias = nn.Parameter(torch.ones(1))
        self.scale = 1

    def forward(self, x):
        return self.drop(self.inner(x) + self.bias) * self.scale * (1 if self.training else 3)


def outer(precision="fp32"):
    model = Outer()
    return sharded(model, units=model.inner.blocks, precision=precision)


def assert_runs_compiled(model, eager):
    expected = [*train(eager), stack_loss(eager.eval(), 0)]
    Noting.eager_runs = 0
    assert_same([*train(model), stack_loss(model.eval(), 0)], expected)
    assert Noting.eager_runs == 0


def prepare(model, **dynamo):
    from accelerate import Accelerator
    from accelerate.utils import TorchDynamoPlugin

    with launched():
        plugin = TorchDynamoPlugin(**dynamo)
        return Accelerator(cpu=DEVICE == "cpu", dynamo_plugin=plugin).prepare(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("regional", [False, *slow(True)], ids=["whole", "regional"])
def test_the_dynamo_settings_compile_the_model_in_place(regional):
    torch.compiler.reset()
    model = outer()
    assert prepare(model) is model
    Noting.eager_runs = 0
    stack_loss(model, 0)
    assert Noting.eager_runs == DEPTH

    # A second accelerator is heard too.
    settings = {"backend": "aot_eager", "use_regional_compilation": regional, "fullgraph": regional}
    assert prepare(model, **settings) is model
    assert list(model.state_dict()) == list(Outer().state_dict())
    assert_runs_compiled(model, outer())


@pytest.mark.slow
@pytest.mark.ranks(1)
def test_the_dynamo_settings_take_a_model_that_is_compiled_already():
    model = torch.compile(outer(), backend=Backend())
    assert_runs_compiled(prepare(model, backend="aot_eager"), outer())


@pytest.mark.ranks(1)
@pytest.mark.parametrize("what", ["model", *slow("part", "blocks", "before_shard")])
def test_compile_regions_gives_a_model_that_follows_its_own_attributes(what):
    from accelerate.utils import compile_regions

    options = {"backend": Backend(), "fullgraph": True}
    eager = outer("bf16")
    model = Outer() if what == "before_shard" else outer("bf16")
    if what == "part":
        model.inner = compile_regions(model.inner, **options)
    elif what == "blocks":
        model.inner.blocks = compile_regions(model.inner.blocks, **options)
    else:
        model = compile_regions(model, **options)
    if what == "before_shard":
        sharded(model, units=model.inner.blocks, precision="bf16")
    model.scale = eager.scale = 0.5
    assert_runs_compiled(model, eager)
    torch.testing.assert_close(tsharded.full_state_dict(model), tsharded.full_state_dict(eager))
