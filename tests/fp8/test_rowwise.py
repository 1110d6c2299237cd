"""Rowwise layers work at the shapes for which cuBLAS has no rowwise kernel."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from perf.fake_ranks import fake_group
from tests.fp8.support import error, in_fp8, linear, needs_fp8
from tests.fp8.test_layers import E4M3_ERROR, noise
from tests.pool import DEVICE
from tsharded._compat import _dtensor, _tensors
from tsharded.fp8 import gemm_cpu, rowwise

pytestmark = [needs_fp8, pytest.mark.cuda]

NO_KERNEL = "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasLtMatmulAlgoGetHeuristic`"


@pytest.fixture(autouse=True)
def one_rank():
    with fake_group(1):
        yield


@pytest.fixture
def refuse(monkeypatch):
    """Has rowwise matmuls raise if a rule holds for their M and K. Returns the list of those."""
    owner = gemm_cpu if DEVICE == "cpu" else _tensors
    real = owner.scaled_mm
    refused = []

    def install(rule, message=NO_KERNEL):
        def scaled_mm(a, b, scale_a, scale_b, **options):
            if scale_a.numel() > 1 and rule(*a.shape):
                refused.append((*a.shape, b.shape[1]))
                raise RuntimeError(message)
            return real(a, b, scale_a, scale_b, **options)

        monkeypatch.setattr(owner, "scaled_mm", scaled_mm)
        monkeypatch.setattr(rowwise, "_supported", {})
        return refused

    return install


def assert_products_match_float64(tokens, inputs, outputs, call=lambda layer, x: layer(x)):
    def products(layer, x, grad):
        x = x.clone().requires_grad_()
        output = call(layer, x)
        output.backward(grad)
        return output, x.grad, _dtensor.local(layer.weight.grad)

    def uneven(rows, columns):
        """A scale that is missing or along the wrong dimension shows."""
        return noise(rows, columns) * 2 ** noise(rows, 1).round() * 2 ** noise(columns).round()

    torch.manual_seed(0)
    layer = linear(inputs, outputs).to(DEVICE)
    layer.weight.data *= 2 ** noise(outputs, 1).round()
    layer.bias.data.normal_()
    x = uneven(tokens, inputs)
    grad = uneven(tokens, outputs)
    expected = products(copy.deepcopy(layer).double(), x.double(), grad.double())
    actual = products(in_fp8(layer, "fp8-rowwise", kernels="torch"), x, grad)
    assert max(map(error, actual, expected)) < E4M3_ERROR


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [(127, 9216, 32), (256, 32, 9216), (9216, 32, 64)],
    ids=["output", "input's gradient", "weight's gradient"],
)
def test_the_reported_shapes_never_reach_cublas_with_rowwise_scales(
    refuse, tokens, inputs, outputs
):
    refused = refuse(lambda rows, contraction: rows <= 256 and contraction >= 9216)
    assert_products_match_float64(tokens, inputs, outputs)
    assert refused == []


@pytest.mark.skipif(DEVICE == "cpu", reason="only cuBLAS refuses shapes")
@pytest.mark.parametrize("refuses", [True, False])
def test_any_other_shape_is_tried_once_and_unseen_by_a_checkpoint(refuse, refuses):
    def call(layer, x):
        keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten._scaled_mm.default])
        return checkpoint(layer, x, use_reentrant=False, context_fn=keep)

    refused = refuse(lambda rows, contraction: refuses)
    for _ in range(2):
        assert_products_match_float64(96, 128, 64, call)
    assert refused == ([(96, 128, 64), (96, 64, 128), (64, 96, 128)] if refuses else [])


def test_another_error_is_not_hidden(refuse):
    refuse(lambda rows, contraction: True, "CUDA out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        assert_products_match_float64(96, 128, 64)
