"""On a CPU, every fp8 matmul is held to CUDA's rules. These tests check the checks."""

import pytest
import torch
import torch.nn.functional as F

from tests.fp8.support import RECIPES, in_fp8, linear
from tests.pool import DEVICE
from tsharded.fp8 import gemm_cpu

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
STRIPS, BLOCKS = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128


def data(rows, columns, dtype=E4M3):
    return torch.ones(rows, columns).to(dtype)


def rowwise(**changes):
    operands = {"a": data(16, 32), "b": data(48, 32).t(), "bias": None, "fast": False}
    scales = {"scale_a": torch.ones(16, 1), "scale_b": torch.ones(1, 48)}
    return gemm_cpu.scaled_mm(**operands | scales | changes)


def blockwise(**changes):
    operands = {"a": data(16, 256), "b": data(144, 256).t(), "bias": None}
    of_a = {"scale_a": torch.ones(2, 16).t(), "kind_a": STRIPS}
    of_b = {"scale_b": torch.ones(2, 4).t(), "kind_b": BLOCKS}
    return gemm_cpu.block_scaled_mm(**operands | of_a | of_b | changes, output_dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("multiply", "changes", "rule"),
    [
        (rowwise, {"a": data(32, 16).t()}, "A to be row-major"),
        (rowwise, {"b": data(32, 48)}, "B to be column-major"),
        (rowwise, {"a": data(16, 24), "b": data(48, 24).t()}, "multiples of 16"),
        (rowwise, {"b": data(40, 32).t()}, "multiples of 16"),
        (rowwise, {"a": data(16, 32, E5M2), "b": data(48, 32, E5M2).t()}, "at most one"),
        (rowwise, {"b": data(48, 32, E5M2).t()}, "B in e4m3"),
        (rowwise, {"scale_b": torch.ones(1, 1)}, "rowwise scales of"),
        (rowwise, {"scale_a": torch.ones(16, 2)[:, :1]}, "contiguous"),
        (rowwise, {"scale_a": torch.ones(16, 1).bfloat16()}, "fp32 scales"),
        (rowwise, {"scale_a": torch.ones(17, 1)[1:]}, "addresses"),
        (rowwise, {"bias": torch.ones(48)}, "bias"),
        (blockwise, {"a": data(16, 256, E5M2)}, "e4m3 operands"),
        (blockwise, {"scale_a": torch.ones(16, 2)}, r"column-major.*\[16, 2\]"),
        (blockwise, {"scale_b": torch.ones(2, 2).t()}, r"column-major.*\[4, 2\]"),
        (blockwise, {"scale_b": torch.ones(144, 2), "kind_b": STRIPS}, r"\[144, 2\]"),
        (blockwise, {"a": data(6, 256), "scale_a": torch.ones(2, 6).t()}, "multiple of 4"),
    ],
)
def test_what_cuda_refuses_is_refused(multiply, changes, rule):
    assert multiply().unique().item() in (32, 256)
    with pytest.raises(RuntimeError, match=f"would fail on CUDA.*{rule}"):
        multiply(**changes)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU runs the real operators")
@pytest.mark.usefixtures("one_rank_of_eight")
@pytest.mark.parametrize("conv1d", [False, True])
@pytest.mark.parametrize("precision", RECIPES)
def test_the_real_operators_take_the_same_arguments(monkeypatch, precision, conv1d):
    """Fake CUDA tensors run torch's own checks of the calls that only a GPU would make."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    from tsharded._compat import _tensors

    def fake(value):
        if not isinstance(value, torch.Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")

    def both(stand_in, real):
        def call(*args, **kwargs):
            result = stand_in(*args, **kwargs)
            with FakeTensorMode():
                theirs = real(*map(fake, args), **{k: fake(v) for k, v in kwargs.items()})
            shapes.append((result.shape, result.dtype) == (theirs.shape, theirs.dtype))
            return result

        return call

    shapes = []
    monkeypatch.setattr(gemm_cpu, "scaled_mm", both(gemm_cpu.scaled_mm, _tensors.scaled_mm))
    monkeypatch.setattr(gemm_cpu, "block_scaled_mm", both(gemm_cpu.block_scaled_mm, F.scaled_mm))
    layer = in_fp8(linear(512, 1024, conv1d), precision)
    layer(torch.ones(250, 512, requires_grad=True)).sum().backward()
    assert shapes == [True] * 3


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({}, None),
        ({"ends": [16, 16]}, "positive multiples of 16"),
        ({"ends": [8, 48]}, "positive multiples of 16"),
        ({"ends": [16, 64]}, "positive multiples of 16"),
        ({"scale_a": torch.ones(32)}, "grouped scales"),
        ({"a": torch.ones(32, 48).to(torch.float8_e5m2)}, "e4m3"),
        ({"b": torch.ones(48, 16).to(torch.float8_e4m3fn)}, "column-major"),
    ],
)
def test_the_cpus_grouped_matmul_refuses_what_cuda_does(changes, rule):
    a, b = (torch.ones(rows, 48).to(torch.float8_e4m3fn) for rows in (32, 16))
    scales = {"scale_a": torch.ones(64), "scale_b": torch.arange(32.0)}
    given = {"a": a, "b": b.t(), **scales, "ends": [16, 48]} | changes
    given["ends"] = torch.tensor(given["ends"], dtype=torch.int32)
    if rule is not None:
        with pytest.raises(RuntimeError, match=rule):
            gemm_cpu.scaled_grouped_mm(**given, fast=False)
        return
    expected = torch.arange(32.0).view(2, 1, 16) * torch.tensor([16, 32]).view(2, 1, 1)
    product = gemm_cpu.scaled_grouped_mm(**given, fast=False)
    assert torch.equal(product, expected.expand(2, 32, 16).bfloat16())
