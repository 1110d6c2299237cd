"""The grouped matmuls of a projection whose weight is gathered in fp8."""

import torch
from torch import Tensor

from tsharded._compat import _tensors
from tsharded.experts.matmuls import GroupedMatmuls
from tsharded.experts.routing import Sorting
from tsharded.fp8 import experts_math
from tsharded.fp8.linear import check_unchanged, dequantized
from tsharded.fp8.weight import Fp8Weight, fp8_data_of
from tsharded_kernels.fp8.quantize_groups import GroupedPair, GroupedRows
from tsharded_kernels.registry import KernelSet


class Fp8GroupedMatmuls(GroupedMatmuls):
    """Quantizes each operand as it is given one. Rows of tokens are never written in 16 bits.

    It keeps the weight itself, and has none saved, for the reason in fp8/linear.py.
    """

    def __init__(self, weight: Fp8Weight, kernels: KernelSet) -> None:
        super().__init__(weight.inputs_first, kernels)
        self._weight = weight
        self._version = _tensors.version(weight) if torch.is_grad_enabled() else 0
        self._data = fp8_data_of(weight)

    def to_save(self, weight: Tensor) -> None:
        return None

    def spread(self, tokens: Tensor, sorting: Sorting) -> GroupedRows:
        return GroupedRows(tokens, sorting.ends, sorting.pairs)

    def gradient_operand(
        self, grad: Tensor | GroupedRows, sorting: Sorting, for_input: bool, for_weight: bool
    ) -> GroupedPair:
        rows = _grouped(grad, sorting)
        return experts_math.quantize_gradient(rows, self._data, for_input, for_weight)

    def forward(self, rows: Tensor | GroupedRows, weight: Tensor, sorting: Sorting) -> Tensor:
        return experts_math.forward(_grouped(rows, sorting), self._data)

    def input_gradient(self, grad: GroupedPair, saved: Tensor | None, sorting: Sorting) -> Tensor:
        check_unchanged(self._weight, self._version)
        return experts_math.input_gradient(grad, self._data)

    def weight_gradient(
        self, grad: GroupedPair, rows: Tensor | GroupedRows, sorting: Sorting
    ) -> Tensor:
        return experts_math.weight_gradient(grad, _grouped(rows, sorting), self._data)

    def differentiable_weight(self, saved: Tensor | None) -> Tensor:
        check_unchanged(self._weight, self._version)
        return dequantized(self._weight)


def matmuls_for(weight: Tensor, inputs_first: bool, kernels: KernelSet) -> GroupedMatmuls:
    """Return the matmuls for a gathered `weight`, for which `why_not_grouped` gives None."""
    if isinstance(weight, Fp8Weight):
        return Fp8GroupedMatmuls(weight, kernels)
    return GroupedMatmuls(inputs_first, kernels)


def _grouped(rows: Tensor | GroupedRows, sorting: Sorting) -> GroupedRows:
    return rows if isinstance(rows, GroupedRows) else GroupedRows(rows, sorting.ends)
