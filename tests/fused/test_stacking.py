"""Weights that are gathered side by side cost nothing more, and each is still its own weight."""

import copy
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import tsharded
from perf.operators import Watcher
from tests.fp8.support import RECIPES, error, needs_fp8
from tests.fused.projections import INPUTS, WIDTHS, Heads, batch, results, sharded_model, units_of
from tests.hooks.compiling import Backend
from tests.runtime.ordering import races, recording
from tests.scale.layouts import mesh_for
from tsharded._compat import _autograd, _collectives, _tensors
from tsharded.fp8 import gemm
from tsharded.fused import projection
from tsharded.hooks.module import runtimes_in
from tsharded.monitor.memory import held_by
from tsharded.runtime.all_gather import PlainFormat
from tsharded_kernels.registry import KERNEL_SETS

PRECISIONS = ["bf16", *RECIPES]
OUTPUTS = sum(WIDTHS)


class Counts(Watcher):
    """Counts operators, kernels and fp8 matmuls by name, and the bytes of their tensors."""

    def __init__(self):
        super().__init__()
        self.launches = Counter()
        self.bytes = Counter()

    def saw(self, func, args, kwargs, result):
        name = func._opname
        if func.namespace != "profiler" and not (func.is_view or "empty" in name):
            self.note(name, args)

    def note(self, name, args):
        leaves = torch.utils._pytree.tree_leaves(args)
        self.launches[name] += 1
        self.bytes[name] += sum(t.nbytes for t in leaves if isinstance(t, torch.Tensor))

    def as_one_launch(self, name, function):
        def launch(*args, **kwargs):
            self.note(name, args)
            with _autograd.no_dispatch_modes():
                return function(*args, **kwargs)

        return launch


@contextmanager
def counting_kernels(counts):
    class Spy:
        def __init__(self, kernels):
            self._kernels = kernels
            self.name = kernels.name

        def __getitem__(self, operation):
            return counts.as_one_launch(operation.name, self._kernels[operation])

    spies = {name: Spy(kernels) for name, kernels in KERNEL_SETS.items()}
    gemms = {kind: counts.as_one_launch("mm", each) for kind, each in gemm._GEMMS.items()}
    with mock.patch.dict(KERNEL_SETS, spies), mock.patch.dict(gemm._GEMMS, gemms):
        yield


def count_a_step(precision, stacked, joint):
    counts = Counts()
    with counting_kernels(counts):
        model = sharded_model(Heads(), precision, stacked)
        model.block.joint = joint
        x, grad = batch(OUTPUTS)
        model(x).backward(grad)
        model.zero_grad()
        x.grad = None
        counts.launches.clear()
        counts.bytes.clear()
        with counts:
            model(x).backward(grad)
    return counts


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.both_transports
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.pairwise
def test_stacking_adds_no_launch_and_no_traffic(precision):
    apart = count_a_step(precision, stacked=False, joint=False)
    stacked = count_a_step(precision, stacked=True, joint=False)
    assert stacked.launches == apart.launches
    assert not stacked.bytes - apart.bytes

    joint = count_a_step(precision, stacked=True, joint=True)
    assert joint.launches["mm"] + joint.launches["addmm"] == 3
    # The layers' own outputs are concatenated, and their inputs' gradients added up.
    assert not {"cat", "add"} & joint.launches.keys()
    for name in joint.launches.keys() - {"mm", "addmm", "quantize"}:
        assert joint.launches[name] <= apart.launches[name], name
        assert joint.bytes[name] <= apart.bytes[name], name


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES[:1]])
def test_direct_collectives_use_one_matrix_and_its_gradient_in_place(precision):
    model = sharded_model(Heads(bias=[False] * 3), precision, transport="direct")
    x, grad = batch(OUTPUTS)
    storages = []

    def spy(original, position):
        def collective(*args):
            matrices = [tensor for tensor in args[position] if tensor.numel() > 1000]
            storages.append([_tensors.storage_id(tensor) for tensor in matrices])
            return original(*args)

        return collective

    with (
        mock.patch.object(_collectives, "all_gather_each", spy(_collectives.all_gather_each, 0)),
        mock.patch.object(_collectives, "all_to_all_each", spy(_collectives.all_to_all_each, 1)),
    ):
        model(x).backward(grad)
    assert [(len(ids), len(set(ids))) for ids in storages] == [(3, 1)] * 3


class Editing(Heads):
    def forward(self, x):
        with torch.no_grad():
            self.edit(self)
        return torch.cat([layer(x) for layer in self.layers], dim=-1)


def _set_a_row(block):
    block.k.weight[5] = block.k.weight[100]


def _write_to_a_neighbour_of_the_first_argument(block):
    _, bias = torch.atleast_2d(block.q.bias.data, block.k.bias.data)
    bias.zero_()


EDITS = {
    "all": lambda block: block.k.weight.mul_(0.999),
    "view": lambda block: block.v.weight[3:40, 2:9].add_(1e-4),
    "data": lambda block: block.k.bias.data[7:].mul_(0.999),
    "from a neighbour": lambda block: block.v.weight.lerp_(block.k.weight[:48], 1e-3),
    "row": _set_a_row,
    "second result": _write_to_a_neighbour_of_the_first_argument,
}


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.both_transports
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.each_value
def test_a_write_reaches_the_master_of_that_weight_alone(edit):
    block = Editing()
    reference = copy.deepcopy(block)
    with torch.no_grad():
        EDITS[edit](reference)
    block.edit = EDITS[edit]
    results(sharded_model(block, "bf16"), *batch(OUTPUTS))
    for name, param in reference.named_parameters():
        master = block.get_parameter(name).detach().full_tensor().cpu()
        torch.testing.assert_close(master, param.detach(), rtol=0, atol=1e-7, msg=name)


@pytest.mark.ranks(2)
def test_a_write_to_one_weight_does_not_spoil_the_backward_of_another():
    def edit_k(layer, args):
        with torch.no_grad():
            layer.weight.mul_(2)

    block = Heads()
    block.joint = False
    block.k.register_forward_pre_hook(edit_k)  # By then, q has been saved for backward.
    weight = torch.cat([block.q.weight, 2 * block.k.weight, block.v.weight]).detach()
    x, grad = batch(OUTPUTS)
    found = results(sharded_model(block, "bf16"), x, grad)
    assert error(found["x"], grad.float().cpu() @ weight) < 0.01


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES[:1]])
@pytest.mark.filterwarnings("ignore:.*read without calling its layer")
def test_a_stack_is_counted_once_and_freed(precision):
    kept = {}

    def look(block, args, output):
        (runtime,) = runtimes_in(model, "look")
        kept.update(weight=block.k.weight, bytes=held_by(runtime, [])["gathered"])

    block = Heads(bias=[False] * 3)
    block.register_forward_hook(look)
    model = sharded_model(block, precision)
    output = model(batch(OUTPUTS)[0])
    assert kept["bytes"] == OUTPUTS * INPUTS * (2 if precision == "bf16" else 1)
    assert tsharded.stats(model)["memory_bytes"]["gathered"] == 0
    with pytest.raises(RuntimeError, match=r"'block\.k\.weight'.* was read after it was freed"):
        kept["weight"].sum()
    output.sum().backward()


def assert_same(actual, expected):
    for name, tensor in expected.items():
        torch.testing.assert_close(actual[name].cpu(), tensor.cpu(), msg=name)


@pytest.mark.ranks(2)
@pytest.mark.both_transports
@pytest.mark.parametrize("precision", ["bf16", *RECIPES[:1]])
@pytest.mark.each_value
def test_a_copy_of_the_model_stacks_its_own_weights(precision):
    model = sharded_model(Heads(), precision)
    expected = results(model, *batch(OUTPUTS))
    clone = copy.deepcopy(model)
    with torch.no_grad():
        model.block.k.weight.mul_(100)
    with recording(clone) as trace, mock.patch.object(projection, "_concatenated") as cat:
        found = results(clone, *batch(OUTPUTS))
    assert_same(found, expected)
    cat.assert_not_called()
    assert not races(trace)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES[1:2]])
@pytest.mark.parametrize("option", ["offload", "replicas"])
@pytest.mark.each_value
def test_offload_and_replicas(precision, option):
    block = Heads()
    expected = results(sharded_model(copy.deepcopy(block), precision), *batch(OUTPUTS))
    options = {"offload": True}
    if option == "replicas":
        options = {"mesh": mesh_for(1, 2, 1, 1)["replica", "shard"]}
    assert_same(results(sharded_model(block, precision, **options), *batch(OUTPUTS)), expected)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES[:1]])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.cpu)])
def test_compiled_layers_read_their_own_rows(precision, backend):
    block = Heads((48, 48, 48))
    block.joint = False
    model = sharded_model(block, precision, transport="direct")
    expected = results(model, *batch(144))
    compiler = Backend(backend)
    compiler.in_place(block.layers)  # One graph serves weights at three offsets.
    found = results(model, *batch(144))
    assert compiler.runs == 3
    for name, tensor in expected.items():
        assert error(found[name], tensor) < 0.01, name


@needs_fp8
@pytest.mark.ranks(2)
def test_a_shared_scale_covers_the_stack_whichever_layer_is_called():
    block = Heads()
    model = sharded_model(block, "fp8")
    x, _ = batch(OUTPUTS)
    with torch.no_grad():
        joint = model(x)
        for layer, columns in zip(block.layers, joint.split(WIDTHS, -1), strict=True):
            assert error(layer(x), columns) < 1e-3


@pytest.mark.ranks(2)
def test_a_stack_of_which_one_weight_gets_another_format():
    model = sharded_model(Heads(), "bf16")
    expected = results(model, *batch(OUTPUTS))
    (unit,) = units_of(model)
    unit.set_formats({p: PlainFormat() for p in unit.params if p.path == "block.k.weight"})
    assert_same(results(model, *batch(OUTPUTS)), expected)
