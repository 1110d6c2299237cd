"""The low-bit AdamW's kernel against its twin, and the twin against AdamW in float64."""

import itertools
import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from perf.jobs import fresh_operands
from perf.memory import Live
from tests.kernels.samples import assert_same_bits
from tests.kernels.test_optimizer import scalar
from tests.pool import DEVICE
from tsharded_kernels.optim.adamw import ADAMW
from tsharded_kernels.optim.adamw_low_bit import ADAMW_LOW_BIT
from tsharded_kernels.optim.grad_norm import SUM_SQUARES
from tsharded_kernels.optim.moments_8bit import decode_twin, encode_twin
from tsharded_kernels.optim.operands import Hyperparams, StateFormat
from tsharded_kernels.registry import KERNEL_SETS

LOW_BIT = StateFormat(corrected=True, coded=True)
FORMATS = [LOW_BIT, StateFormat(corrected=True), StateFormat(coded=True)]
USUAL = Hyperparams(1e-3, 0.9, 0.999, 1e-8, 0.1)


def start(shapes, form=LOW_BIT):
    torch.manual_seed(0)
    params = [torch.randn(shape, device=DEVICE).bfloat16() for shape in shapes]
    return fresh_operands(params, params, form)


def update(operands, settings=USUAL, kernels="auto", factor=1, skip=0):
    kernels = {"cpu": "torch", "cuda": "triton"}[DEVICE] if kernels == "auto" else kernels
    KERNEL_SETS[kernels][ADAMW_LOW_BIT](operands, settings, scalar(factor), scalar(skip))


def everything(operands):
    return [*operands.params, *operands.steps, *itertools.chain(*operands.state.values())]


def weight(operands):
    """The first parameter with its correction, worked out apart from the kernels' own code."""
    value = operands.params[0].double()
    if not operands.form.corrected:
        return value
    low = operands.state["correction"][0].double()
    fraction, exponent = torch.frexp(value)
    below_a_power_of_two = ((fraction.abs() == 0.5) & (low < 0)).int()
    return value + value.sign() * low * 2.0 ** (exponent - 16 - below_a_power_of_two)


def second_moment(operands):
    codes, scales = (operands.state[f"exp_avg_sq_{part}"][0] for part in ("codes", "scales"))
    return decode_twin(codes, scales, signed=False).double().square()


@pytest.mark.cuda
@pytest.mark.usefixtures("tiling")
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_the_kernel_gives_the_bits_of_its_twin(form):
    shapes = [(0, 32), (33, 64), (3, 5, 9), (2, 16)] + [(), (0,)] * (not form.coded)
    ours, twin = start(shapes, form), start(shapes, form)
    ours.firsts = twin.firsts = [2**33 + 5 * index for index in range(len(shapes))]
    for skip in (0, 1, 0):
        for grad, same in zip(ours.grads, twin.grads, strict=True):
            same.copy_(grad.normal_().mul_(torch.randn_like(grad).mul(3).exp() * (grad > -1)))
        update(ours, kernels="triton", factor=0.5, skip=skip)
        update(twin, kernels="torch", factor=0.5, skip=skip)
    assert ours.steps[0] == 2
    for actual, expected in zip(everything(ours), everything(twin), strict=True):
        if actual.dtype == torch.float32:  # Square roots and divisions may differ in the last bit.
            torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-9)
        else:
            assert (actual != expected).sum() <= actual.numel() // 500


@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_a_skipped_step_changes_nothing(kernels):
    operands = start([(3, 40)])
    update(operands)
    before = [tensor.clone() for tensor in everything(operands)]
    operands.grads[0].fill_(math.nan)
    update(operands, kernels=kernels, skip=2)
    for actual, expected in zip(everything(operands), before, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_it_follows_adamw_in_float64(form):
    operands = start([(16, 100)], form)
    first = weight(operands)
    param, columns = first.clone(), torch.randn(100, device=DEVICE).exp()
    reference = torch.optim.AdamW([param], USUAL.lr, USUAL[1:3], USUAL.eps, USUAL.weight_decay)
    for _ in range(50):
        param.grad = operands.grads[0].normal_(0.3).mul_(columns).double()
        reference.step()
        update(operands)
    ours, theirs = weight(operands) - first, param - first
    assert (ours - theirs).norm() / theirs.norm() < (0.04 if form.coded else 0.008)
    slope = (ours * theirs).sum() / theirs.square().sum()
    assert slope.item() == pytest.approx(1, abs=0.003)


@pytest.mark.parametrize(("lr", "rows", "steps"), [(1e-6, 32, 100), (2e-8, 1024, 20)])
@pytest.mark.parametrize("value", [1.0, -1.5])
def test_updates_below_the_corrections_last_bit_add_up(value, lr, rows, steps):
    """That bit is 3e-5 here, and fp32 itself would lose the second learning rate."""
    operands = start([(rows, 64)])
    operands.params[0].fill_(value)
    operands.grads[0].fill_(-1)
    for _ in range(steps):
        update(operands, USUAL._replace(lr=lr, weight_decay=0))
    assert (weight(operands) - value).mean().item() == pytest.approx(lr * steps, rel=0.1)


def test_the_second_moment_decays_by_a_thousandth():
    operands = start([(16, 64)])
    update(operands)
    first = second_moment(operands)
    operands.grads[0].zero_()
    for _ in range(300):
        update(operands)
    left = second_moment(operands).sum() / first.sum()
    assert left.item() == pytest.approx(0.999**300, rel=0.03)


@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_a_small_gradient_beside_a_large_one_makes_no_large_update(kernels):
    operands = start([(128, 32)])
    operands.params[0].zero_()
    operands.grads[0].copy_(torch.logspace(0, -6, 32))
    update(operands, USUAL._replace(lr=0), kernels)
    assert (second_moment(operands) > 0).all()
    operands.grads[0].zero_()
    update(operands, USUAL._replace(eps=1e-15), kernels)
    assert USUAL.lr / 2 < weight(operands).abs().max() < 4 * USUAL.lr


@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_an_old_correction_moves_no_edited_weight(kernels):
    operands = start([(8, 256)])
    edited = torch.tensor([0, -0.0, 1, -1, 3e38, 1e-30, 0.37, math.nan], device=DEVICE)
    operands.params[0].copy_(edited[:, None])
    operands.state["correction"][0].copy_(torch.arange(-128, 128))
    before = operands.params[0].clone()
    update(operands, USUAL._replace(lr=0), kernels)
    torch.testing.assert_close(operands.params[0], before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("signed", [True, False])
def test_every_code_is_a_fixed_point_whatever_the_noise(signed):
    codes = torch.arange(256, dtype=torch.uint8).view(-1, 1).repeat(1, 16)
    codes[:, 0] = 127 if signed else 255
    scales = torch.arange(256).view(-1, 1).remainder(200).add(30).to(torch.uint8)
    values = decode_twin(codes, scales, signed)
    for noise in (0, -1):
        again = encode_twin(values, torch.tensor(noise, dtype=torch.int32), signed)
        assert torch.equal(again[0], codes)
        assert torch.equal(again[1], scales)


@pytest.mark.cpu
def test_the_twins_pieces_change_no_bit_and_keep_temporaries_small(monkeypatch):
    shapes = [(2, 70_003), (700, 500)]
    whole, cut = start(shapes), start(shapes)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    update(whole, kernels="torch")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    update(cut, kernels="torch")
    for actual, expected in zip(everything(cut), everything(whole), strict=True):
        assert_same_bits(actual, expected)
    operands = start([(512, 1024)])
    with Live() as live:
        update(operands, kernels="torch")
    assert live.peak - live.bytes() < 7.2 * 2**19 + 80 * 2**16


@pytest.mark.cpu
@pytest.mark.parametrize("form", [StateFormat(), *FORMATS], ids=str)
def test_the_twins_run_on_fake_tensors(form):
    twins = KERNEL_SETS["torch"]
    with FakeTensorMode():
        params = [torch.empty(2**20, 2**14)]
        operands = fresh_operands(params, params, form)
        norm = twins[SUM_SQUARES](operands.grads, operands.device).float()
        (twins[ADAMW_LOW_BIT] if any(form) else twins[ADAMW])(operands, USUAL, norm, norm)
    assert operands.params[0]._version > 0 or not any(form)
