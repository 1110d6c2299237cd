"""The scaled grouped matmuls of stacked experts, with their operands as CUDA takes them.

On sm_90 they take only e4m3 with rowwise scales, so experts use those under every recipe.
"""

from torch import Tensor

from tsharded._compat import _tensors
from tsharded.fp8 import gemm_cpu
from tsharded.fp8.rowwise import unit_scales
from tsharded_kernels.fp8.quantize_groups import GroupedFp8
from tsharded_kernels.fp8.scaled_tensor import Quantized, ScaleGranularity


def rows_by_weights(rows: GroupedFp8, weights: Quantized, fast: bool = False) -> Tensor:
    """Return rows @ weights[g].T for the rows of each group g, in bf16.

    `rows` is a plain layout, with at least one row.
    With `fast`, tensor cores add up at their own precision.
    """
    experts, outputs, _ = weights.data.shape
    scales = weights.scales
    if weights.granularity is ScaleGranularity.COLUMN:
        # These scales lie along the contraction, so they have been folded into `rows`.
        scales = unit_scales(experts * outputs, rows.data.device)
    scales = scales.view(experts, outputs)
    return _grouped_mm(rows.data, weights.data.mT, rows.scales, scales, rows.ends, fast)


def sum_over_rows(left: GroupedFp8, right: GroupedFp8) -> Tensor:
    """Return L.T @ R for the rows L and R of each group, stacked. Both are transposed layouts."""
    return _grouped_mm(left.data, right.data.t(), left.scales, right.scales, left.ends, False)


def _grouped_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, ends: Tensor, fast: bool
) -> Tensor:
    multiply = gemm_cpu.scaled_grouped_mm if a.device.type == "cpu" else _tensors.scaled_grouped_mm
    return multiply(a, b, scale_a, scale_b, ends, fast=fast)
