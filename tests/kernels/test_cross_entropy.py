"""The cross-entropy kernel and its twin, against torch's own loss in fp64."""

import pytest
import torch
import torch.nn.functional as F

from tests.pool import DEVICE
from tsharded_kernels.fused.cross_entropy import CROSS_ENTROPY, KERNEL, LogitTransform

pytestmark = pytest.mark.cuda

BLOCK = KERNEL.tiling.block
both = pytest.mark.parametrize("function", ["launcher", "twin"])


def padded(values, stride):
    """Returns a buffer of sevens, and a copy of `values` in its first columns."""
    buffer = values.new_full((len(values), stride), 7)
    return buffer, buffer[:, : values.shape[1]].copy_(values)


@both
@pytest.mark.parametrize(
    ("dtype", "vocabulary", "stride", "transform"),
    [
        (torch.bfloat16, 2 * BLOCK + 16, 2 * BLOCK + 16, LogitTransform()),
        (torch.bfloat16, BLOCK + 5, BLOCK + 16, LogitTransform(0.2, 6.0)),
        (torch.float16, BLOCK, BLOCK + 3, LogitTransform(-0.5)),
        (torch.float32, 37, 37, LogitTransform(0.3, 2.0)),
        (torch.float32, 1, 16, LogitTransform()),
    ],
)
def test_the_loss_and_its_gradient(function, dtype, vocabulary, stride, transform):
    torch.manual_seed(0)
    values = (4 * torch.randn(5, vocabulary)).to(dtype)
    labels = torch.tensor([0, vocabulary - 1, -7, vocabulary // 2, vocabulary // 3])
    factors = torch.tensor([1.0, -2.0, 3.0, 0.5, 1000.0])

    exact = values.double().requires_grad_()
    z = exact * transform.scale
    z = z if transform.cap is None else transform.cap * torch.tanh(z)
    expected = F.cross_entropy(z, labels, ignore_index=-7, reduction="none")
    expected.backward(factors.double() / transform.slope)

    run = getattr(CROSS_ENTROPY, function)
    buffer, logits = padded(values.to(DEVICE), stride)
    without_gradient = run(logits, labels.to(DEVICE), None, transform, -7)
    assert torch.equal(logits.cpu(), values)
    losses = run(logits, labels.to(DEVICE), factors.to(DEVICE), transform, -7)
    for found in (without_gradient, losses):
        torch.testing.assert_close(found.cpu().double(), expected.detach(), rtol=1e-5, atol=1e-5)
    rounding = max(torch.finfo(dtype).eps, 1e-5)
    allowed = rounding * exact.grad.abs() + 2e-7 * factors.abs()[:, None]
    assert ((logits.cpu().double() - exact.grad).abs() <= allowed).all()
    assert (buffer[:, vocabulary:] == 7).all()


@both
def test_a_label_out_of_range_gives_nan_and_touches_no_other_memory(function):
    labels = torch.tensor([37, -1, 2**40, 3], device=DEVICE)
    buffer, logits = padded(torch.zeros(4, 37, device=DEVICE), 48)
    factors = torch.ones(4, device=DEVICE)
    losses = getattr(CROSS_ENTROPY, function)(logits, labels, factors, LogitTransform(), -100)
    assert losses.isnan().tolist() == [True, True, True, False]
    assert (buffer[:, 37:] == 7).all()


@both
def test_a_whole_block_of_masked_logits_does_not_count(function):
    logits = torch.zeros(1, BLOCK + 16, device=DEVICE)
    logits[:, :BLOCK] = -torch.inf
    labels = torch.tensor([BLOCK], device=DEVICE)
    loss = getattr(CROSS_ENTROPY, function)(logits, labels, None, LogitTransform(), -100)
    torch.testing.assert_close(loss.cpu(), torch.tensor([16.0]).log())
