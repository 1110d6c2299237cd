"""The three grouped matmuls of one projection of all experts.

`rows` and `grad` are contiguous 16-bit matrices in the order of a `Sorting`, with at least one row.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tsharded.experts.routing import Sorting
from tsharded_kernels.experts.clear import CLEAR_UNUSED
from tsharded_kernels.experts.permute import SPREAD_TOKENS
from tsharded_kernels.registry import KERNEL_SETS, KernelSet

_ALIGNMENT = 16  # Bytes. The grouped matmul needs each row of its operands to start at a multiple.
_MOST_EXPERTS = 1023  # It sets up all groups in one block of threads.

# Rows as a `GroupedMatmuls` takes them: a matrix, or what its own methods have made in its place.
Operand = Any


class GroupedMatmuls:
    """Multiplies by a stacked bf16 weight. One is made in each forward, by `matmuls_for`.

    An autograd function takes the weight as an input, keeps this object on its context, and saves
    `to_save(weight)`. What comes back from there is the `saved` of the methods for backward.
    """

    def __init__(self, inputs_first: bool, kernels: KernelSet) -> None:
        """The weight is [experts, outputs, inputs], or the other way round if `inputs_first`."""
        self.inputs_first = inputs_first
        self.kernels = kernels

    def to_save(self, weight: Tensor) -> Tensor | None:
        return weight

    def spread(self, tokens: Tensor, sorting: Sorting) -> Operand:
        """Return a row for each pair of a token and an expert, for this object's other methods."""
        return self.kernels[SPREAD_TOKENS](tokens, sorting, None)

    def gradient_operand(
        self, grad: Operand, sorting: Sorting, for_input: bool, for_weight: bool
    ) -> Operand:
        """Prepare `grad` for `input_gradient`, `weight_gradient` or both."""
        return grad

    def forward(self, rows: Operand, weight: Tensor, sorting: Sorting) -> Tensor:
        return F.grouped_mm(rows, weight if self.inputs_first else weight.mT, offs=sorting.ends)

    def input_gradient(self, grad: Operand, saved: Tensor | None, sorting: Sorting) -> Tensor:
        assert saved is not None
        return F.grouped_mm(grad, saved.mT if self.inputs_first else saved, offs=sorting.ends)

    def weight_gradient(self, grad: Operand, rows: Operand, sorting: Sorting) -> Tensor:
        """Return a contiguous gradient in the weight's shape."""
        left, right = (rows, grad) if self.inputs_first else (grad, rows)
        return _outer_products(left, right, sorting, self.kernels)

    def differentiable_weight(self, saved: Tensor | None) -> Tensor:
        """Return the weight in 16 bits, as a tensor that passes its gradient on to it."""
        assert saved is not None
        return saved

    def traced(self) -> "GroupedMatmuls":
        """Return matmuls in torch's own operators, which take a `differentiable_weight`."""
        return GroupedMatmuls(self.inputs_first, KERNEL_SETS["torch"])


def why_not_grouped(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> str | None:
    """Say why the grouped matmul would refuse a weight like this, or wait for the device."""
    if dtype != torch.bfloat16:
        return f"has weights in {dtype}, and torch's grouped matmul is for bf16"
    if device.type == "cuda" and not has_grouped_kernel(
        torch.cuda.get_device_capability(device)[0]
    ):
        return "runs on a GPU for which torch has no grouped matmul: that takes sm_90 or sm_100"
    if any(size * dtype.itemsize % _ALIGNMENT for size in shape[1:]):
        return f"has weights of shape {list(shape[1:])}, which are not multiples of 8"
    if not 0 < shape[0] <= _MOST_EXPERTS:
        return f"has {shape[0]} experts, and the grouped matmul takes 1 to {_MOST_EXPERTS}"
    return None


def has_grouped_kernel(capability: float) -> bool:
    """On other GPUs, torch's grouped matmul reads the groups' sizes back and loops over them."""
    return int(capability) in (9, 10)


def sum_by_expert(rows: Tensor, sorting: Sorting, kernels: KernelSet) -> Tensor:
    """Return the sum of each expert's rows, which for a gradient is that of a bias."""
    ones = rows.new_ones(len(rows), _ALIGNMENT // rows.itemsize)
    return _outer_products(ones, rows, sorting, kernels)[:, 0].contiguous()


def _outer_products(left: Tensor, right: Tensor, sorting: Sorting, kernels: KernelSet) -> Tensor:
    """Return left.T @ right over each expert's rows.

    Only in this layout may an expert have any number of rows. In others that is a multiple of 8.
    """
    products = F.grouped_mm(left.t(), right, offs=sorting.ends)
    kernels[CLEAR_UNUSED](products, sorting)
    return products
