"""Several layers as one matmul, beside plain PyTorch and beside one layer with all their rows."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tsharded
from tests.fp8.references import rounded_weight
from tests.fp8.support import RECIPES, error, needs_fp8
from tests.fused.projections import INPUTS, WIDTHS, Heads, batch, results, sharded_model, units_of
from tsharded.fused.projection import why_not_projection

DTYPES = {"fp16": torch.float16}
PRECISIONS = ["bf16", "fp16", *RECIPES]


def unsharded_results(block, outputs, dtype):
    """In fp32, from each layer's own forward. The parameters' gradients are the ranks' mean."""
    block = copy.deepcopy(block).cpu()
    block.joint = False
    found = {}
    for rank in range(dist.get_world_size()):
        x, grad = (tensor.detach().float().cpu() for tensor in batch(outputs, dtype, rank))
        output = block(x.requires_grad_())
        output.backward(grad)
        if rank == dist.get_rank():
            found = {"output": output, "x": x.grad}
    for name, param in block.named_parameters():
        found[name] = None if param.grad is None else param.grad / dist.get_world_size()
    return found


def assert_near(actual, expected, precision):
    assert actual.keys() == expected.keys()
    tolerance = 0.1 if precision.startswith("fp8") else 0.01
    for name, tensor in expected.items():
        assert (actual[name] is None) == (tensor is None), name
        if tensor is not None:
            assert error(actual[name], tensor) < tolerance, name


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.both_transports
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("layers", ["stacked", "apart", "odd widths", "some frozen", "one bias"])
@pytest.mark.pairwise
def test_outputs_and_gradients_are_those_of_the_layers(precision, layers):
    widths = WIDTHS
    if layers == "odd widths":
        widths = (48, 16, 32) if precision.startswith("fp8") else (5, 3, 7)
    block = Heads(widths, (False, True, False) if layers == "one bias" else (True,) * 3)
    if layers == "some frozen":
        block.q.weight.requires_grad = False
        block.k.bias.requires_grad = False
    dtype = DTYPES.get(precision, torch.bfloat16)
    expected = unsharded_results(block, sum(widths), dtype)
    model = sharded_model(block, precision, stacked=layers != "apart")
    assert_near(results(model, *batch(sum(widths), dtype)), expected, precision)


class OneLayer(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.all = nn.Linear(INPUTS, sum(WIDTHS))
        self.all.weight.data = torch.cat([layer.weight.data for layer in heads.layers])
        self.all.bias.data = torch.cat([layer.bias.data for layer in heads.layers])

    def forward(self, x):
        return self.all(x)


@needs_fp8
@pytest.mark.ranks(2, 3)
@pytest.mark.both_transports
@pytest.mark.parametrize("precision", RECIPES)
@pytest.mark.parametrize("option", ["reshard", "keep", "offload", "checkpoint"])
@pytest.mark.each_value
def test_an_fp8_stack_computes_as_one_layer_with_all_the_rows(precision, option):
    block = Heads()
    one = sharded_model(OneLayer(block), precision, stacked=False)
    expected = results(one, *batch(sum(WIDTHS)))
    model = sharded_model(block, precision, reshard=option != "keep", offload=option == "offload")

    def call(block, x):
        return checkpoint(block, x, use_reentrant=False) if option == "checkpoint" else block(x)

    for _ in range(2):  # The second step knows whether backward recomputes.
        actual = results(model, *batch(sum(WIDTHS)), call=call)
        assert torch.equal(actual["output"], expected["output"])
        assert torch.equal(actual["x"], expected["x"])
        for kind in ("weight", "bias"):
            joined = torch.cat([actual[f"{name}.{kind}"] for name in "qkv"])
            torch.testing.assert_close(joined.cpu(), expected[f"all.{kind}"].cpu())


@pytest.mark.ranks(2)
@pytest.mark.both_transports
@pytest.mark.parametrize("precision", ["bf16", *RECIPES])
@pytest.mark.parametrize("last_is_joint", [False, True])
@pytest.mark.each_value
def test_one_backward_through_both_ways_of_using_a_stack(precision, last_is_joint):
    block = Heads()
    expected = unsharded_results(block, sum(WIDTHS), torch.bfloat16)
    model = sharded_model(block, precision)

    def both(block, x):
        block.joint = not last_is_joint
        first = block(x)
        block.joint = last_is_joint
        return (first + block(x)) / 2

    assert_near(results(model, *batch(sum(WIDTHS)), call=both), expected, precision)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES[:1]])
def test_second_order_gradients(precision):
    block = Heads()
    weight = torch.cat([layer.weight.detach() for layer in block.layers])
    bias = torch.cat([layer.bias.detach() for layer in block.layers])
    if precision != "bf16":
        weight = rounded_weight(weight, precision).float()
    model = sharded_model(block, precision)

    def penalty(function, x):
        (first,) = torch.autograd.grad(function(x).float().square().sum(), x, create_graph=True)
        return first.float().square().mean()

    x, _ = batch(1, rank=0)
    penalty(model, x).backward()
    plain_x = x.detach().float().cpu().requires_grad_()
    weight.requires_grad_()
    penalty(lambda x: F.linear(x, weight, bias), plain_x).backward()
    joined = torch.cat([layer.weight.grad.full_tensor() for layer in block.layers])
    assert error(x.grad, plain_x.grad) < 0.05
    assert error(joined, weight.grad) < 0.05


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES[:1]])
def test_no_tokens_gathered_weights_and_inference(precision):
    block = Heads()
    expected = unsharded_results(block, sum(WIDTHS), torch.bfloat16)
    model = sharded_model(block, precision)
    empty = results(model, *batch(sum(WIDTHS), tokens=0))
    assert empty["output"].shape == (2, 0, sum(WIDTHS))
    assert not any(tensor.any() for tensor in empty.values())

    x, grad = batch(sum(WIDTHS))
    with torch.inference_mode():
        assert error(model(x), expected["output"]) < 0.1
    with tsharded.gathered(model):
        output = model(x)
    output.backward(grad)
    assert error(output, expected["output"]) < 0.01
    assert error(block.k.weight.grad.full_tensor(), expected["k.weight"]) < 0.01


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", *RECIPES[:1]])
def test_backward_after_a_step_is_refused(precision):
    model = sharded_model(Heads(), precision)
    x, grad = batch(sum(WIDTHS))
    output = model(x)
    with torch.no_grad():
        model.block.v.weight.add_(1)
    with pytest.raises(RuntimeError, match=r"'block\.v\.weight' is needed for a gradient"):
        output.backward(grad)


@needs_fp8
@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", RECIPES)
def test_stats_samples_each_layer(precision):
    def figures(joint):
        torch.manual_seed(0)
        model = sharded_model(Heads(), precision)
        model.block.joint = joint
        tsharded.stats(model)
        x, grad = batch(sum(WIDTHS))
        grad[..., -16:] *= 1e-20  # Some columns of v.
        results(model, x, grad)
        return tsharded.stats(model)["fp8"]

    joint = figures(joint=True)
    alone = figures(joint=False)
    for name in ("block.q", "block.k", "block.v"):
        assert joint[name]["weight"] == alone[name]["weight"]
        assert joint[name]["input"] == alone[name]["input"]
        lost = 1 / 3 if name == "block.v" else 0
        assert joint[name]["gradient"]["underflow"] == pytest.approx(lost, abs=0.01)


@needs_fp8
@pytest.mark.ranks(1)
def test_layers_that_cannot_be_one_projection():
    def reason(precision="bf16", tie=False):
        block = Heads((48, 48, 48))
        if tie:
            block.v.weight = block.k.weight
        model = sharded_model(block, precision)
        return why_not_projection(block.layers, units_of(model))

    assert reason() is None
    assert reason(tie=True) == "'block.k.weight' is tied"
    kept = tsharded.Precision(keep_fp32="block.v")
    assert reason(kept) == "'block.v.weight' is gathered in torch.float32"
    mixed = tsharded.Precision(fp8="tensorwise", fp8_include="block", fp8_exclude="block.k")
    assert reason(mixed) == "'block.q.weight' is in fp8, but 'block.k.weight' is not"
