"""What an fp8 gather carries, on any number of ranks, and what work it takes."""

import contextlib
import copy
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import tsharded
from tests.fp8.references import rounded_weight, torchao_quantized
from tests.fp8.support import (
    RECIPES,
    WIDTH,
    in_fp8,
    linear,
    needs_fp8,
    needs_torchao,
    recipes_with_only,
    stack,
)
from tests.kernels.samples import assert_same_bits
from tests.models import build, loss_of, rows, task_loss
from tests.pool import DEVICE
from tests.runtime.ordering import races, recording
from tsharded.fp8.weight import fp8_data_of
from tsharded.weights.tensor import GatheredTensor
from tsharded_kernels.registry import KERNEL_SETS

pytestmark = [needs_fp8, pytest.mark.both_transports, pytest.mark.pairwise]


def gathered_in_both_passes(layer, precision, **options):
    """The weight that forward and backward each find gathered, in the master's orientation."""
    seen = []

    def look(*_):
        weight = fp8_data_of(layer.weight)
        ((transposed, data),) = weight.layouts.items()
        seen.append((transposed, data.t() if transposed else data, weight.scales.clone()))

    def after_forward(module, args, output):
        look()
        output.register_hook(look)

    layer.register_forward_hook(after_forward)
    model = nn.Sequential(nn.Sequential(layer, nn.Tanh()))
    in_fp8(model, precision, units=[model[0]], **options)
    inputs = getattr(layer, "in_features", None) or layer.nx
    model(torch.ones(2, inputs, requires_grad=True, device=DEVICE)).sum().backward()
    return seen


# On 3 ranks, 384 rows split between blocks, and the others within one.
@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(("inputs", "outputs"), [(16, 16), (144, 384), (384, 272)])
@pytest.mark.parametrize("conv1d", [False, True])
@pytest.mark.parametrize("precision", RECIPES)
def test_the_gathered_weight_does_not_depend_on_the_ranks(precision, conv1d, inputs, outputs):
    layer = linear(inputs, outputs, conv1d)
    layer.weight.data *= 4 ** torch.randn(len(layer.weight), 1)
    expected = rounded_weight(layer.weight, precision, conv1d)
    seen = gathered_in_both_passes(layer, precision, kernels="triton")
    assert [transposed for transposed, _, _ in seen] == [conv1d, not conv1d]
    for _, data, scales in seen:
        for dim, size in enumerate(data.shape):
            if scales.shape[dim] not in (1, size):
                scales = scales.repeat_interleave(128, dim).narrow(dim, 0, size)
        assert torch.equal((data.double() * scales.double()).cpu(), expected)


@pytest.mark.ranks(5)
@pytest.mark.cpu
@pytest.mark.parametrize("conv1d", [False, True])
@pytest.mark.parametrize("precision", recipes_with_only("fp8-blockwise"))
@pytest.mark.each_value
def test_a_rank_with_an_empty_shard(precision, conv1d):
    layer = linear(16, 16, conv1d)
    expected = rounded_weight(layer.weight, precision, conv1d)
    for _, data, scales in gathered_in_both_passes(layer, precision, kernels="triton"):
        assert layer.weight.to_local().numel() == (0 if dist.get_rank() == 4 else 64)
        assert torch.equal((data.double() * scales.double()).cpu(), expected)


@needs_torchao
@pytest.mark.ranks(3)
@pytest.mark.parametrize("precision", ["fp8", "fp8-rowwise"])
@pytest.mark.each_value
def test_the_gathered_weight_is_torchaos_bit_for_bit(precision):
    layer = linear(144, 272)
    data, scales = torchao_quantized(layer.weight.data.to(DEVICE), rowwise=precision != "fp8")
    for _, our_data, our_scales in gathered_in_both_passes(layer, precision, kernels="triton"):
        assert_same_bits(our_data.float(), data.float())
        assert_same_bits(our_scales, scales)


@contextlib.contextmanager
def counting():
    """Counts calls of the kernels of models that are sharded inside, and all-reduces."""
    calls = Counter()

    def counted(name, function):
        def call(*args, **kwargs):
            calls[name] += 1
            if name == "shard_amax":
                calls["weights in shard_amax"] += len(args[0])
            return function(*args, **kwargs)

        return call

    class Spy:
        def __init__(self, kernels):
            self._kernels = kernels
            self.name = kernels.name

        def __getitem__(self, operation):
            return counted(operation.name, self._kernels[operation])

    spies = {name: Spy(kernels) for name, kernels in KERNEL_SETS.items()}
    reduce = counted("all_reduce", dist.all_reduce)
    with mock.patch.dict(KERNEL_SETS, spies), mock.patch.object(dist, "all_reduce", reduce):
        yield calls


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", RECIPES)
@pytest.mark.each_value
def test_a_step_takes_one_amax_and_quantizes_shared_inputs_once(precision):
    with counting() as calls:
        model = tsharded.shard(build("llama", hidden=416), precision=precision, fuse=False)
        for step in range(2):
            calls.clear()
            loss = task_loss("llama", model, step, 0)
            forward = calls.copy()
            loss.backward()
    assert (forward["shard_amax"], forward["all_reduce"]) == (1, int(precision != "fp8-rowwise"))
    assert (calls["shard_amax"], calls["all_reduce"]) == (1, forward["all_reduce"])
    # Each of two blocks has seven layers and four inputs.
    assert (forward["quantize"], calls["quantize"] - forward["quantize"]) == (2 * 4, 2 * 7)
    assert (forward["unflatten_transposed"], calls["unflatten_transposed"]) == (0, 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("reshard", "call", "transposes"),
    # Three blocks of two layers, and one layer in the root, which is never gathered again.
    [(True, "plain", 3 + 1), (True, "checkpoint", 3 + 1), (False, "plain", 3 * 2 + 1)],
)
@pytest.mark.each_value
def test_only_a_weight_that_is_not_gathered_again_is_transposed_apart(reshard, call, transposes):
    def run(block, x):
        return checkpoint(block, x, use_reentrant=False) if call == "checkpoint" else block(x)

    with counting() as calls:
        model = in_fp8(stack(), reshard=reshard)
        for _ in range(2):
            calls.clear()
            loss_of(model(rows(width=WIDTH).requires_grad_(), call=run)).backward()
    assert calls["unflatten_transposed"] == transposes


@pytest.mark.ranks(2)
def test_a_submodule_takes_only_its_own_scales():
    model, x = in_fp8(stack()), rows(width=WIDTH)
    expected = model.blocks[1](x)
    with counting() as calls:
        other = in_fp8(stack(), kernels="torch")
        other.load_state_dict(model.state_dict())
        assert torch.equal(other.blocks[1](x), expected)
    assert (calls["shard_amax"], calls["weights in shard_amax"]) == (1, 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", RECIPES)
@pytest.mark.each_value
def test_scales_and_inputs_are_never_stale(precision):
    model, x = stack(), rows(width=WIDTH).bfloat16()
    edited = copy.deepcopy(model)
    in_fp8(model, precision).stem(x)
    for each in (model, edited):
        each.stem.weight.data.mul_(64)
    x.data.neg_()
    assert torch.equal(model.stem(x), in_fp8(edited, precision).stem(x.clone()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_input_changed_between_two_layers_is_quantized_again(mode):
    class Twice(nn.Sequential):
        def forward(self, x):
            x = x.clone()
            first, second = self[0](x), self[1](x.neg_())
            x.data.neg_()
            return first, second, self[1](x)

    layer = nn.Linear(WIDTH, 16, bias=False)
    model = in_fp8(
        Twice(layer, copy.deepcopy(layer)), tsharded.Precision(fp8="rowwise", fp8_include="*")
    )
    with mode():
        first, second, third = model(rows(width=WIDTH))
    assert torch.equal(first, -second)
    assert torch.equal(first, third)


@pytest.mark.ranks(2)
def test_an_fp32_input_is_shared_too():
    class Both(nn.Sequential):
        def forward(self, x):
            x = x.float()
            return self[0](x) + self[1](x)

    with counting() as calls:
        layers = (nn.Linear(WIDTH, 16) for _ in range(2))
        in_fp8(Both(*layers), tsharded.Precision(fp8="rowwise", fp8_include="*"))(rows(width=WIDTH))
    assert calls["quantize"] == 1


@pytest.mark.usefixtures("one_rank_of_eight")
def test_streams_do_not_race_when_gathered_is_used_within_a_forward():
    def peek(block, x):
        with tsharded.gathered(model.blocks[2]):
            assert type(model.blocks[2].up.weight) is GatheredTensor
        return block(x)

    model = in_fp8(stack())
    with recording(model) as trace:
        for _ in range(3):
            loss_of(model(rows(width=WIDTH), call=peek)).backward()
    assert races(trace) == []


@pytest.mark.ranks(2)
def test_a_prefetch_for_gathered_leaves_the_unit_in_fp8():
    def peek(block, x):
        with tsharded.gathered(block):
            pass
        return block(x)

    model, x = in_fp8(stack()), rows(width=WIDTH)
    with torch.no_grad():
        expected = model(x, call=peek)
    for _ in range(2):
        output = model(x, call=peek)
        assert torch.equal(output, expected)
        loss_of(output).backward()
