"""The norm and AdamW kernels and their twins, against float64 and torch's AdamW."""

import math
import random
from types import SimpleNamespace

import pytest
import torch

from perf import jobs
from tests.kernels.samples import FLOATS, device, shapes
from tests.pool import DEVICE
from tsharded_kernels.optim.adamw import ADAMW
from tsharded_kernels.optim.grad_norm import SUM_SQUARES
from tsharded_kernels.optim.operands import Hyperparams, StateFormat
from tsharded_kernels.registry import KERNEL_SETS

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.usefixtures("tiling"),
    pytest.mark.parametrize("kernels", KERNEL_SETS),
]


def tensors(seed):
    torch.manual_seed(seed)
    return [torch.randn(shape, device=DEVICE) for shape in shapes(random.Random(seed))]


def scalar(value):
    return torch.tensor(float(value), device=DEVICE)


def fresh_operands(params):
    return jobs.fresh_operands(params, params, StateFormat())


def each(operands):
    columns = {"param": operands.params, "grad": operands.grads, "step": operands.steps}
    columns |= operands.state
    rows = zip(*columns.values(), strict=True)
    return [SimpleNamespace(**dict(zip(columns, row, strict=True))) for row in rows]


@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(FLOATS[:3])))
def test_sum_of_squares(kernels, seed, dtype):
    grads = [grad.to(dtype) for grad in tensors(seed)]
    grads.append(torch.randn(9001, device=DEVICE).to(dtype)[1:])
    expected = sum(grad.double().square().sum() for grad in grads)
    actual = KERNEL_SETS[kernels][SUM_SQUARES](grads, device())
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


def test_sum_of_no_squares_is_zero(kernels):
    assert KERNEL_SETS[kernels][SUM_SQUARES]([torch.empty(0, 3, device=DEVICE)], device()) == 0


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("index", [0, -1])
def test_one_bad_element_makes_the_sum_not_finite(kernels, bad, index):
    grad = torch.ones(9001, device=DEVICE)
    grad[index] = bad
    assert not KERNEL_SETS[kernels][SUM_SQUARES]([grad], device()).isfinite()


@pytest.mark.parametrize(
    "settings", [Hyperparams(1e-2, 0.9, 0.999, 1e-8, 0.1), Hyperparams(1.0, 0.0, 0.0, 1e-3, 0.0)]
)
def test_adamw_follows_torch(kernels, settings):
    params = tensors(0)
    operands = fresh_operands(params)
    lr, beta1, beta2, eps, weight_decay = settings
    params = [param.double() for param in params]
    reference = torch.optim.AdamW(params, lr, (beta1, beta2), eps, weight_decay)
    for _ in range(3):
        for param, ours in zip(params, each(operands), strict=True):
            param.grad = ours.grad.normal_().double() * 0.25
        reference.step()
        KERNEL_SETS[kernels][ADAMW](operands, settings, scalar(0.25), scalar(0))
    for param, ours in zip(params, each(operands), strict=True):
        state = reference.state[param]
        assert ours.step == 3
        torch.testing.assert_close(ours.grad * 0.25, param.grad.float(), rtol=0, atol=0)
        torch.testing.assert_close(ours.param, param.float(), rtol=1e-6, atol=1e-5 * lr + 2e-7)
        torch.testing.assert_close(ours.exp_avg, state["exp_avg"].float(), rtol=1e-6, atol=2e-7)
        torch.testing.assert_close(ours.exp_avg_sq, state["exp_avg_sq"].float(), rtol=2e-6, atol=0)


def test_a_skipped_step_changes_nothing(kernels):
    params = tensors(1)
    operands = fresh_operands(params)
    for ours in each(operands):
        ours.grad.fill_(math.nan)
    KERNEL_SETS[kernels][ADAMW](
        operands, Hyperparams(1.0, 0.9, 0.999, 1e-8, 0.1), scalar(1), scalar(1)
    )
    for param, ours in zip(params, each(operands), strict=True):
        assert torch.equal(ours.param, param)
        assert not any(state.any() for state in (ours.step, ours.exp_avg, ours.exp_avg_sq))


def test_each_tensor_has_its_own_step_count(kernels):
    operands = fresh_operands([torch.zeros(1, device=DEVICE) for _ in range(40)])
    for count, ours in enumerate(each(operands)):
        ours.step.fill_(count)
        ours.grad.fill_(1)
    KERNEL_SETS[kernels][ADAMW](
        operands, Hyperparams(1.0, 0.9, 0.999, 0.0, 0.0), scalar(1), scalar(0)
    )
    for step, ours in enumerate(each(operands), 1):
        expected = -(0.1 / (1 - 0.9**step)) / math.sqrt(0.001 / (1 - 0.999**step))
        assert (ours.step.item(), ours.param.item()) == (step, pytest.approx(expected, rel=1e-6))
