"""The grouped matmul on the simulator, and what fused experts ask of the host."""

import fakegpu
import pytest
import torch
import torch.nn.functional as F

from tests.experts.layers import KINDS, pair, routed


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_a_steady_step_of_experts_never_waits_for_the_device(kind):
    model, _ = pair(kind)
    arguments = routed()
    for _ in range(3):
        model.zero_grad()
        before = fakegpu.counts()
        model(*arguments).sum().backward()
    after = fakegpu.counts()
    assert [after[name] - before[name] for name in ("sync", "h2d", "d2h")] == [0, 0, 0]


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, device="cuda")


def test_the_grouped_matmul_refuses_what_cuda_does():
    ends = torch.tensor([3, 16], dtype=torch.int32, device="cuda")
    sums = F.grouped_mm(ones(16, 8).t(), ones(16, 8), offs=ends)
    assert sums[:, 0, 0].tolist() == [3, 13]
    with pytest.raises(RuntimeError, match="not aligned to 16 bytes"):
        F.grouped_mm(ones(8, 16), ones(16, 8), offs=ends)
    with pytest.raises(RuntimeError, match="multiple of 16 bytes"):
        F.grouped_mm(ones(16, 12), ones(2, 12, 8), offs=ends)
    with pytest.raises(RuntimeError, match="do not divide 8 rows"):
        F.grouped_mm(ones(8, 8), ones(2, 8, 8), offs=ends)
