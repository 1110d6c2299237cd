"""Takes tokens to the experts that a router chose, and their results back.

    sorting = sort_by_expert(top_k_index, experts)
    rows = spread(tokens, sorting)  # Expert 0's tokens, then expert 1's, and so on.
    tokens = combine(compute(rows), sorting, top_k_weights)

Nothing here waits for the device, and no token is dropped. `kernels` is by default Triton on a GPU
and the twins elsewhere.
"""

from typing import Any

import torch
from torch import Tensor

from tsharded._compat import _autograd, _dynamo, _tensors
from tsharded_kernels.experts.permute import COMBINE_ROWS, PAIR_DOTS, SPREAD_TOKENS
from tsharded_kernels.experts.sort import SORT_PAIRS, Sorting
from tsharded_kernels.experts.tiles import DTYPES
from tsharded_kernels.registry import KERNEL_SETS, KernelSet, select_kernels

__all__ = ["Sorting", "combine", "sort_by_expert", "spread"]

_TWINS = KERNEL_SETS["torch"]


def sort_by_expert(top_k_index: Tensor, experts: int, kernels: KernelSet | None = None) -> Sorting:
    """Sort the [tokens, top_k] choices of a router by expert, and within an expert by token."""
    kernels = kernels or select_kernels("auto", top_k_index.device)
    sorting = kernels[SORT_PAIRS](top_k_index, experts)
    _tensors.assert_on_device(
        sorting.ends[-1] == top_k_index.numel(),
        f"a router chose an expert that is not between 0 and {experts - 1}",
    )
    return sorting


def spread(tokens: Tensor, sorting: Sorting, kernels: KernelSet | None = None) -> Tensor:
    """Return a copy of each of the [tokens, width] vectors for each of its experts, sorted."""
    kernels = kernels or select_kernels("auto", tokens.device)
    if not _suit_kernels(tokens):
        return SPREAD_TOKENS.twin(tokens, sorting, None)
    return _Spread.apply(tokens, sorting, kernels)


def combine(
    rows: Tensor, sorting: Sorting, top_k_weights: Tensor, kernels: KernelSet | None = None
) -> Tensor:
    """Return each token's weighted sum of its `rows`: summed in fp32, and in the rows' dtype."""
    kernels = kernels or select_kernels("auto", rows.device)
    if not _suit_kernels(rows, top_k_weights):
        return COMBINE_ROWS.twin(rows, sorting, top_k_weights)
    return _Combine.apply(rows, top_k_weights, sorting, kernels)


def _suit_kernels(*tensors: Tensor) -> bool:
    return all(tensor.dtype in DTYPES for tensor in tensors) and not _autograd.in_forward_mode()


def is_traced(grad: Tensor) -> bool:
    """Whether a backward must use torch's own operators: it is differentiated, or batched."""
    return torch.is_grad_enabled() or _autograd.is_batched(grad)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sorting: Sorting, kernels: KernelSet) -> Tensor:
        ctx.save_for_backward(*sorting)
        ctx.kernels = kernels
        return kernels[SPREAD_TOKENS](tokens.contiguous(), sorting, None)

    @staticmethod
    @_dynamo.skip_all
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels = _TWINS if is_traced(grad) else ctx.kernels
        sorting = Sorting(*ctx.saved_tensors)
        return kernels[COMBINE_ROWS](grad.contiguous(), sorting, None), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor, sorting: Sorting, kernels: KernelSet
    ) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, *sorting)
        ctx.kernels = kernels
        return kernels[COMBINE_ROWS](rows.contiguous(), sorting, weights.contiguous())

    @staticmethod
    @_dynamo.skip_all
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels = _TWINS if is_traced(grad) else ctx.kernels
        rows, weights, *fields = ctx.saved_tensors
        sorting = Sorting(*fields)
        grad = grad.contiguous()
        grad_rows = grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_rows = kernels[SPREAD_TOKENS](grad, sorting, weights.contiguous())
        if ctx.needs_input_grad[1]:
            grad_weights = kernels[PAIR_DOTS](grad, rows.contiguous(), sorting).to(weights.dtype)
        return grad_rows, grad_weights, None, None
