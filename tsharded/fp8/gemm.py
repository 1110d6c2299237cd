"""The product of two quantized matrices, with their scales laid out as cuBLAS reads them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from tsharded._compat import _tensors
from tsharded.config.recipes import Gemm
from tsharded.fp8 import gemm_cpu
from tsharded.fp8.rowwise import rowwise_mm, unit_scales
from tsharded_kernels.fp8.scaled_tensor import Quantized, ScaleGranularity


def matmul(
    gemm: Gemm, a: Quantized, b: Quantized, bias: torch.Tensor | None = None, fast: bool = False
) -> torch.Tensor:
    """Return a @ b.T + bias, in bf16. With `fast`, tensor cores add up at their own precision."""
    return _GEMMS[gemm](a, b, bias, fast)


def _with_tensor_scales(
    a: Quantized, b: Quantized, bias: torch.Tensor | None, fast: bool
) -> torch.Tensor:
    scaled_mm = _scaled_mm_on(a.data.device)
    return scaled_mm(a.data, b.data.t(), a.scales, b.scales.view(1, 1), bias=bias, fast=fast)


def _with_row_scales(
    a: Quantized, b: Quantized, bias: torch.Tensor | None, fast: bool
) -> torch.Tensor:
    device = a.data.device
    if b.granularity is ScaleGranularity.COLUMN:
        # These scales lie along the contraction, so `quantize_gradient` has folded them into `a`.
        b_scales = unit_scales(len(b.data), device)
    else:
        b_scales = b.scales.view(1, -1)
    scaled_mm = _scaled_mm_on(device)
    return rowwise_mm(scaled_mm, a.data, b.data.t(), a.scales, b_scales, bias=bias, fast=fast)


def _with_block_scales(
    a: Quantized, b: Quantized, bias: torch.Tensor | None, fast: bool
) -> torch.Tensor:
    """`b` is a weight or an activation. This GEMM has no fast accumulation."""
    if b.granularity is ScaleGranularity.BLOCK:
        b_kind = F.ScalingType.BlockWise128x128
        b_scales = _cublas_block_scales(b.scales)
    else:
        b_kind = F.ScalingType.BlockWise1x128
        b_scales = b.scales
    scaled_mm = gemm_cpu.block_scaled_mm if a.data.device.type == "cpu" else F.scaled_mm
    return scaled_mm(
        a.data,
        b.data.t(),
        a.scales,
        F.ScalingType.BlockWise1x128,
        b_scales,
        b_kind,
        bias=bias,
        output_dtype=torch.bfloat16,
    )


_GEMMS = {
    Gemm.TENSOR_SCALES: _with_tensor_scales,
    Gemm.ROW_SCALES: _with_row_scales,
    Gemm.BLOCK_SCALES: _with_block_scales,
}


def _scaled_mm_on(device: torch.device) -> Callable[..., torch.Tensor]:
    return gemm_cpu.scaled_mm if device.type == "cpu" else _tensors.scaled_mm


def _cublas_block_scales(scales: torch.Tensor) -> torch.Tensor:
    """Turn [outputs, contraction] into its transpose, column-major, with columns of 16 bytes."""
    rows, columns = scales.shape
    if columns % 4:
        padded = scales.new_zeros((rows, columns + -columns % 4))
        padded[:, :columns] = scales
        return padded.t()
    if scales.stride() != (columns, 1):
        scales = scales.clone(memory_format=torch.contiguous_format)
    return scales.t()
