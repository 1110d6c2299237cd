"""Fused experts compute what transformers' loop over them does, and step aside where they must."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tsharded
from tests.experts.layers import KINDS, build, pair, routed, spy_on, step
from tests.fused.families import assert_near, gradients
from tsharded.experts.matmuls import why_not_grouped
from tsharded.interop._experts import implementation_of

pytestmark = pytest.mark.ranks(2)

TOLERANCE = 0.02


def reason(model):
    return implementation_of(model.experts).why_not_fused()


def assert_agree(model, reference, **sizes):
    assert_near(step(model, **sizes), step(reference, torch.float32, **sizes), TOLERANCE)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_experts_agrees_with_the_loop(kind):
    model, reference = pair(kind, kernels="triton" if kind == "swiglu" else "auto")
    with spy_on() as whole, spy_on("sort_by_expert") as sort:
        assert_agree(model, reference)
    assert (whole.call_count, sort.call_count) == (kind != "a norm after each", 1)
    assert (reason(model) is None) == whole.called

    first, second = step(model), step(model)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name in [name for name in first if "_proj" in name]:
        assert not first[name][1].any(), f"the unused expert has a gradient in {name}"


@pytest.mark.cuda
@pytest.mark.parametrize("kind", list(KINDS)[:2])
def test_one_token_with_one_expert_and_no_token_at_all(kind):
    model, reference = pair(kind)
    assert_agree(model, reference, tokens=1, top_k=1)
    empty = step(model, tokens=0)
    assert empty.keys() == step(model).keys()
    assert not any(tensor.any() for tensor in empty.values())


def test_fp32_tokens_give_an_fp32_output():
    model, reference = pair()
    assert_near(step(model, torch.float32), step(reference, torch.float32), TOLERANCE)


@pytest.mark.parametrize("frozen", ["gate_up_proj", "down_proj", "gate_up_proj_bias"])
def test_a_frozen_parameter_gets_no_gradient(frozen):
    kind = list(KINDS)[1]
    model, reference = build(kind), build(kind, "eager")
    for each in (model, reference):
        each.experts.get_parameter(frozen).requires_grad_(False)
    assert_agree(tsharded.shard(model), reference)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "kind", ["swiglu", "clamped, interleaved, with biases", "a norm after each"]
)
def test_a_retained_graph_and_second_order_gradients(kind):
    def penalized(model, dtype):
        x, index, weights = routed(dtype=dtype)
        loss = model(x, index, weights).float().square().sum()
        loss.backward(retain_graph=True)
        slopes = torch.autograd.grad(loss, [x, weights], create_graph=True)
        sum(slope.float().square().sum() for slope in slopes).backward()
        return {"x": x.grad.float(), "weights": weights.grad, **gradients(model)}

    model, reference = pair(kind)
    assert_near(penalized(model, torch.bfloat16), penalized(reference, torch.float32), 0.04)


@pytest.mark.parametrize("kind", ["swiglu", "a norm after each"])
def test_batched_gradients(kind):
    def slopes(model, dtype):
        x, index, weights = routed(dtype=dtype)
        output = model(x, index, weights)
        grads = torch.stack([output.detach(), output.detach().cos()])
        return {"x": torch.autograd.grad(output, x, grads, is_grads_batched=True)[0].float()}

    model, reference = pair(kind)
    assert_near(slopes(model, torch.bfloat16), slopes(reference, torch.float32), TOLERANCE)


def test_a_gate_that_is_changed_later_is_honoured():
    model, reference = pair(list(KINDS)[1])
    assert_agree(model, reference)
    for each in (model, reference):
        each.experts.limit = 0.6
    with spy_on() as whole:
        assert_agree(model, reference)
        assert whole.call_count == 1
        for each in (model, reference):
            each.experts._apply_gate = lambda hidden: F.glu(hidden)
        assert_agree(model, reference)
        assert whole.call_count == 1
    assert "`_apply_gate` replaced" in reason(model)


def test_an_unknown_or_hooked_activation_runs_as_the_models_own_code():
    model, reference = pair()
    with spy_on() as whole:
        for each in (model, reference):
            each.experts.act_fn.register_forward_hook(lambda _, __, output: 2 * output)
        assert_agree(model, reference)
        assert "hook" in reason(model)
        for each in (model, reference):
            each.experts.act_fn = nn.Softplus()
        assert_agree(model, reference)
        assert "`softplus`" in reason(model)
    assert not whole.called


def test_a_recomputation_takes_the_path_of_its_forward():
    model, _ = pair()
    expected = step(model)["x"]
    x, index, weights = routed()
    hook = model.experts.act_fn.register_forward_hook(lambda *_: None)
    output = checkpoint(model, x, index, weights, use_reentrant=False)
    hook.remove()
    output.backward(1 + x.detach() / 4)
    assert_near({"x": x.grad.float()}, {"x": expected}, TOLERANCE)


@pytest.mark.parametrize(
    ("implementation", "options", "expected"),
    [
        ("eager", {}, "experts_implementation='eager'"),
        ("batched_mm", {}, "experts_implementation='batched_mm'"),
        ("auto", {"precision": "fp16"}, "torch.float16"),
    ],
)
def test_what_is_left_to_transformers_says_why(implementation, options, expected):
    model = tsharded.shard(build(implementation=implementation), **options)
    assert expected in reason(model)
    dtype = torch.float16 if options else torch.bfloat16
    with spy_on("sort_by_expert") as sort:
        assert_near(step(model, dtype), step(build(implementation="eager"), torch.float32))
    assert not sort.called


def test_an_older_gpu_is_left_to_transformers():
    shape = torch.Size([4, 16, 16])
    with mock.patch("torch.cuda.get_device_capability", return_value=(8, 9)):
        assert "sm_90" in why_not_grouped(shape, torch.bfloat16, torch.device("cuda"))


def test_forward_mode_is_left_to_transformers():
    model, _ = pair()
    with spy_on("sort_by_expert") as sort, forward_ad.dual_level():
        model(*routed())
    assert not sort.called


@pytest.mark.parametrize("implementation", ["auto", "grouped_mm"])
def test_a_model_that_shares_the_config_computes_as_before(implementation):
    model, other = build(implementation=implementation), build()
    other.experts.config = model.experts.config
    before = step(other, torch.float32)
    tsharded.shard(model)
    with spy_on() as whole:
        torch.testing.assert_close(step(other, torch.float32), before, rtol=0, atol=0)
        assert not whole.called
        step(model)
        assert whole.called
    assert "tsharded" not in model.experts.config.to_json_string(use_diff=False)


def test_a_copy_runs_its_own_weights():
    model, reference = pair()
    step(model)
    other = copy.deepcopy(model)
    with torch.no_grad():
        model.experts.down_proj.zero_()
    with spy_on() as whole:
        assert_agree(other, reference)
    assert whole.called
