"""Each operation's three functions agree: the launcher, the twin and the cost."""

import inspect
from unittest import mock

import pytest
import torch
import triton
from torch.utils._pytree import tree_leaves

import tsharded
from perf.traffic import counting
from tests.kernels.examples import all_operations, arguments_for
from tests.models import Block, Stack
from tsharded.fp8 import activations
from tsharded_kernels.cost import total_bytes
from tsharded_kernels.fsdp.unflatten import UNFLATTEN
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import KERNEL_SETS, register

pytestmark = pytest.mark.cpu

each_operation = pytest.mark.parametrize(
    "operation", all_operations().values(), ids=list(all_operations())
)

# A cost leaves out tables and the like. That of `quantize` also leaves out the scales: with rowwise
# ones, each tile updates an amax for each of its rows and columns, and reads it again.
UNDECLARED_SHARE = {"quantize": 0.05}


class ByteMeter:
    def __init__(self):
        self.bytes = 0

    def move(self, nbytes):
        self.bytes += nbytes

    def move_whole_model(self, tensors):
        self.bytes += total_bytes(tensors)

    def label(self, tensors, role, unless=None):
        pass

    def copies(self, tensor):
        return 1

    def is_on_host(self, tensor):
        return False


def described(result):
    return [
        (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf
        for leaf in tree_leaves(result)
    ]


@each_operation
def test_the_cost_is_the_traffic_that_is_counted(operation):
    for arguments in arguments_for(operation):
        meter = ByteMeter()
        planned = operation.cost(meter, *arguments)
        with counting() as traffic:
            result = operation.launcher(*arguments)
        undeclared = traffic.bytes.total() / meter.bytes - 1
        assert 0 <= undeclared < UNDECLARED_SHARE.get(operation.name, 0.02)
        assert described(planned) == described(result)


@each_operation
def test_the_twin_and_the_cost_take_the_launchers_arguments(operation):
    def parameters(function):
        return list(inspect.signature(function).parameters.values())

    assert parameters(operation.twin) == parameters(operation.launcher)
    assert parameters(operation.cost)[1:] == parameters(operation.launcher)


def test_two_operations_cannot_share_a_name():
    def unflatten():
        pass

    with pytest.raises(ValueError, match=r"fsdp\.unflatten already has an operation"):
        register(unflatten, UNFLATTEN.twin, UNFLATTEN.cost)


def test_a_kernel_without_a_tiling_is_told_what_to_add():
    @triton.jit
    def _new():
        pass

    with pytest.raises(ValueError, match=r'tilings\.json lacks this kernel\. Add "_new"'):
        Kernel(_new)


def test_compiled_fp8_never_finds_the_kernels_of_an_earlier_plan():
    """It looks its quantizer up by name, and the planner's kernels leave their results unfilled."""
    with mock.patch.dict(activations._by_name, clear=True):
        model = Stack(Block(128, 128), width=128)
        tsharded.plan(model, world_size=8, inputs=torch.ones(16, 128), precision="fp8")
        (planned,) = activations._by_name.values()
        for kernels in KERNEL_SETS.values():
            name = activations.ActivationQuantizer(planned.recipe, kernels).name
            assert activations.ActivationQuantizer.named(name).kernels is kernels
