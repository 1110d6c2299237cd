"""The product of two quantized matrices, with their scales laid out as cuBLAS reads them."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F

from tsharded._compat import _tensors
from tsharded.fp8 import gemm_cpu
from tsharded.fp8.activations import Quantizer
from tsharded.fp8.rowwise import ones, rowwise_mm
from tsharded.fp8.weight import Fp8WeightData
from tsharded_kernels.fp8.scaled_tensor import Quantized, ScaleGranularity


def matmul(
    a: Quantized, b: Quantized, bias: torch.Tensor | None = None, fast: bool = False
) -> torch.Tensor:
    """a @ b.T + bias, in bf16.

    Scales cannot vary along a row here. If those of `b` do, `a` must have had them folded in.
    """
    device, operands = a.data.device, (a.data, b.data.t())
    if a.grain is ScaleGranularity.BLOCK_1x128:
        multiply = gemm_cpu.block_scaled_mm if device.type == "cpu" else F.scaled_mm
        strips, blocks = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
        of_b = (
            (b.scales, strips)
            if b.grain is ScaleGranularity.BLOCK_1x128
            else (_block_scales(b.scales), blocks)
        )
        return multiply(*operands, a.scales, strips, *of_b, bias=bias, output_dtype=torch.bfloat16)
    scales = (
        ones(len(b.data), device) if b.grain is ScaleGranularity.COLUMN else b.scales.view(1, -1)
    )
    scaled_mm = gemm_cpu.scaled_mm if device.type == "cpu" else _tensors.scaled_mm
    if a.grain is ScaleGranularity.ROW:
        return rowwise_mm(scaled_mm, *operands, a.scales, scales, bias=bias, fast=fast)
    return scaled_mm(*operands, a.scales, scales, bias=bias, fast=fast)


def gradients(
    grad: torch.Tensor,
    x: Quantized | None,
    layouts: Fp8WeightData,
    quantizer: Quantizer,
    shape: Sequence[int] | None,
) -> tuple[Any, Any]:
    """A layer's gradients: the input's if given its `shape`, and the weight's if given `x`."""
    inputs_first = layouts.weight.inputs_first
    right = None if shape is None else layouts.get(not inputs_first, quantizer.kernels)
    plain, transposed = cast(Any, quantizer.gradient(grad, right, x is not None))
    layouts.weight.samples.take("gradient", grad, plain, transposed)
    grad_x = None if right is None else unpadded(matmul(plain, right), shape)
    if x is None:
        return grad_x, None
    return grad_x, matmul(x, transposed) if inputs_first else matmul(transposed, x)


def unpadded(product: torch.Tensor, shape: Any) -> torch.Tensor:
    # Autograd forbids changing a view from a custom function in place, and `detach` hides it.
    return product[: math.prod(shape[:-1])].view(shape).detach()


def restored(data: torch.Tensor, scales: torch.Tensor, grain: ScaleGranularity) -> Quantized:
    """A saved input. A hook that moved its scales may not have kept their strides."""
    if scales.stride() != (1, len(scales)) and scales.shape[1] > 1:
        scales = scales.t().contiguous().t()
    return Quantized(data.contiguous(), scales, grain)


def _block_scales(scales: torch.Tensor) -> torch.Tensor:
    """From [outputs, contraction] to its transpose, column-major, with columns of 16 bytes."""
    rows, columns = scales.shape
    if columns % 4 or scales.stride() != (columns, 1):
        padded = scales.new_zeros((rows, columns + -columns % 4))
        padded[:, :columns] = scales
        return padded.t()
    return scales.t()
