"""What a step asks of the host: no wait for the device, DTensor dispatch or needless collective."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import tsharded
from perf.fake_ranks import fake_group
from tests.fp8.support import RECIPES, WIDTH, in_fp8, needs_fp8, stack
from tests.models import loss_of, rows
from tests.pool import DEVICE
from tsharded_kernels.launch import Kernel

pytestmark = needs_fp8


class Strict(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not any(issubclass(cls, DTensor) for cls in types), func
        assert func is not torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


@pytest.mark.each_value
@pytest.mark.both_transports
@pytest.mark.usefixtures("one_rank_of_eight")
@pytest.mark.parametrize("precision", ["bf16", *RECIPES])
def test_a_step_reads_nothing_back_and_dispatches_no_dtensor(precision, monkeypatch):
    if DEVICE == "cpu":  # The interpreter reads tensors on the host.
        monkeypatch.setattr(Kernel, "run", lambda *_: None)
    model, x = in_fp8(stack(), precision, kernels="triton"), rows(width=WIDTH)
    optimizer = tsharded.AdamW(model.parameters(), max_grad_norm=1.0)

    def step():
        for _ in range(2):
            loss_of(model(x)).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE == "cuda" else lambda mode: None
    set_mode("error")
    try:
        with Strict(), mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError):
            step()
    finally:
        set_mode("default")
    assert optimizer.grad_norm is not None


def test_one_rank_all_reduces_neither_an_amax_nor_a_norm():
    with fake_group(1), mock.patch.object(dist, "all_reduce") as all_reduce:
        model = in_fp8(stack(), kernels="torch")
        loss_of(model(rows(width=WIDTH))).backward()
        norm = tsharded.clip_grad_norm_(model, 1e9)
        tsharded.AdamW(model.parameters()).step()
    grads = torch.cat([param.grad.to_local().flatten() for param in model.parameters()])
    torch.testing.assert_close(norm, grads.norm())
    all_reduce.assert_not_called()
