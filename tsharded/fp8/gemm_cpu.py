"""fp8 matmuls on a CPU. They refuse what CUDA refuses, which torch's CPU versions do not."""

import math
from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F

from tsharded._compat import _tensors
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE, SIDE, Quantized, ScaleGranularity

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

MAX_GROUPS = 1023  # CUDA prepares a grouped matmul in one block, with a thread for each group.


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    bias: torch.Tensor | None,
    fast: bool,
) -> torch.Tensor:
    """`torch._scaled_mm` with tensorwise or rowwise scales."""
    _check_operands(a, b, bias, scale_a, scale_b)
    rowwise = (scale_a.numel(), scale_b.numel()) != (1, 1)
    if rowwise:
        shapes = (scale_a.shape, scale_b.shape)
        _require(shapes == ((len(a), 1), (1, b.shape[1])), "rowwise scales of [M, 1] and [1, N]")
        _require(scale_a.is_contiguous() and scale_b.stride(1) == 1, "contiguous rowwise scales")
        _require(b.dtype == torch.float8_e4m3fn, "B in e4m3 under rowwise scales")
        if not _has_rowwise():
            return _product(a.float() * scale_a, b.float() * scale_b, bias)
    with torch.autocast("cpu", enabled=False):
        return _tensors.scaled_mm(a, b, scale_a, scale_b, bias=bias, fast=fast)


def block_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    kind_a: F.ScalingType,
    scale_b: torch.Tensor,
    kind_b: F.ScalingType,
    *,
    bias: torch.Tensor | None,
    output_dtype: torch.dtype,
) -> torch.Tensor:
    """`F.scaled_mm` with 1x128 scales for A, and 1x128 or 128x128 scales for B."""
    _check_operands(a, b, bias, scale_a, scale_b)
    m, k = a.shape
    n = b.shape[1]
    k_blocks = math.ceil(k / SIDE)
    _require(kind_a == F.ScalingType.BlockWise1x128, "1x128 scales for A")
    _require(a.dtype == b.dtype == torch.float8_e4m3fn, "e4m3 operands under block scales")
    _require(output_dtype == torch.bfloat16, "a bf16 output")
    _require(m % 4 == 0, "M to be a multiple of 4 under block scales")
    _require_column_major(scale_a, (m, k_blocks))
    if kind_b == F.ScalingType.BlockWise1x128:
        _require_column_major(scale_b, (n, k_blocks))
        right = Quantized(b.t(), scale_b, ScaleGranularity.BLOCK_1x128)
    else:
        _require_column_major(scale_b, (k_blocks + -k_blocks % 4, math.ceil(n / SIDE)))
        right = Quantized(b.t(), scale_b[:k_blocks].t(), ScaleGranularity.BLOCK)
    left = Quantized(a, scale_a, ScaleGranularity.BLOCK_1x128)
    return _product(left.dequantize(), right.dequantize().t(), bias)


def scaled_grouped_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    ends: torch.Tensor,
    *,
    fast: bool,
) -> torch.Tensor:
    """`torch._scaled_grouped_mm`, which has no CPU version.

    With B as [groups, K, N], the groups are of A's rows. With B as [K, N], they are of the
    contraction, and each has a product and scales of its own.
    """
    spans = list(pairwise([0, *ends.tolist()]))
    _check_groups(a, b, scale_a, scale_b, ends, spans)
    m, n = len(a), b.shape[-1]
    if b.ndim == 3:
        # CUDA does not write the rows after the last group, so they may hold anything.
        result = a.new_full((m, n), math.nan, dtype=torch.bfloat16)
        for group, (begin, end) in enumerate(spans):
            left = a[begin:end].float() * scale_a[begin:end, None]
            result[begin:end] = _product(left, b[group].float() * scale_b[group], None)
        return result
    products = []
    for group, (begin, end) in enumerate(spans):
        left = a[:, begin:end].float() * scale_a.view(-1, m, 1)[group]
        products.append(_product(left, b[begin:end].float() * scale_b.view(-1, n)[group], None))
    return torch.stack(products)


def _check_groups(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    ends: torch.Tensor,
    spans: list[tuple[int, int]],
) -> None:
    """Check what CUDA asks of a scaled grouped matmul. There, a wrong offset is an assertion."""
    groups = len(spans)
    _require(0 < groups <= MAX_GROUPS, f"from 1 to {MAX_GROUPS} groups")
    _require(ends.dtype == torch.int32 and ends.is_contiguous(), "contiguous int32 offsets")
    _require(a.dtype == b.dtype == torch.float8_e4m3fn, "e4m3 operands in a grouped matmul")
    _check_operands(a, b[0] if b.ndim == 3 else b, None, scale_a, scale_b)
    m, k = a.shape
    n = b.shape[-1]
    sizes = [end - begin for begin, end in spans]
    if b.ndim == 3:
        _require(len(b) == groups, "one matrix of B for each group")
        _require(min(sizes) >= 0 and sum(sizes) <= m, "rising offsets within A's rows")
        shapes: tuple[object, ...] = ((m,), (groups, n))
    else:
        aligned = all(size > 0 and size % MULTIPLE == 0 for size in sizes)
        _require(aligned and sum(sizes) <= k, "groups of K that are positive multiples of 16")
        shapes = ((groups * m,), (groups * n,))
    _require((scale_a.shape, scale_b.shape) == shapes, f"grouped scales of shapes {shapes}")
    _require(scale_a.is_contiguous() and scale_b.is_contiguous(), "contiguous rowwise scales")


def _product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    with torch.autocast("cpu", enabled=False):
        return (a @ b if bias is None else torch.addmm(bias.float(), a, b)).bfloat16()


def _check_operands(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, *scales: torch.Tensor
) -> None:
    """Check what CUDA asks of every fp8 matmul of A, [M, K], and B, [K, N]."""
    k, n = b.shape
    _require(a.shape[1] == k, "A's columns to match B's rows")
    _require(k % MULTIPLE == 0 and n % MULTIPLE == 0, "K and N to be multiples of 16")
    _require(a.stride() == (k, 1), "A to be row-major")
    _require(b.stride() == (1, k), "B to be column-major")
    _require(a.dtype in _FP8 and b.dtype in _FP8, "fp8 operands")
    _require(torch.float8_e4m3fn in (a.dtype, b.dtype), "at most one operand in e5m2")
    _require(all(scale.dtype == torch.float32 for scale in scales), "fp32 scales")
    if bias is not None:
        fits = (bias.shape, bias.stride(), bias.dtype) == ((n,), (1,), torch.bfloat16)
        _require(fits, "a contiguous bias of N elements in the output's dtype")
    starts = (t.storage_offset() * t.itemsize for t in (a, b, bias, *scales) if t is not None)
    _require(all(start % 16 == 0 for start in starts), "addresses that are multiples of 16")


def _require_column_major(scales: torch.Tensor, shape: tuple[int, int]) -> None:
    rows, columns = shape
    strides = [(1, rows), (1, 1)] if columns == 1 else [(1, rows)]
    fits = scales.shape == shape and scales.stride() in strides
    _require(fits, f"column-major block scales of shape {list(shape)}")


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise RuntimeError(f"an fp8 matmul would fail on CUDA, which needs {rule}.")


@cache
def _has_rowwise() -> bool:
    """Return whether torch takes rowwise scales on a CPU, which 2.11 does not."""
    data = torch.zeros((16, 16), dtype=torch.float8_e4m3fn, device="cpu")
    scales = torch.ones((16, 1), dtype=torch.float32, device="cpu")
    try:
        _tensors.scaled_mm(data, data.t(), scales, scales.view(1, 16), bias=None, fast=False)
    except RuntimeError:
        return False
    return True
