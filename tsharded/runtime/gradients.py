"""Puts gradients, which autograd and users may leave in many forms, into the one that is needed."""

from typing import cast

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor
from tsharded.params.param import ShardedParam, as_real
from tsharded.shards.row_writes import split_like

# Whole gradients. Every rank lists the same parameters, with None for those that it did not use.
Grads = dict[ShardedParam, torch.Tensor | None]


def dense(grad: torch.Tensor) -> torch.Tensor:
    """Return `grad` as kernels take it: dense, real and contiguous."""
    if grad.is_sparse or grad.is_complex():
        grad = as_real(grad.to_dense())
    return grad.contiguous()


def placed_grad(param: torch.Tensor) -> torch.Tensor:
    """Return `param.grad`, after splitting it as `param` is split if it was not.

    A loss that is computed from the DTensor itself can leave a gradient with other placements, and
    a hook can return a plain tensor.
    """
    grad = param.grad
    assert grad is not None
    if isinstance(param, DTensor) and not isinstance(grad, DTensor):
        param.grad = grad = split_like(param, grad)
    elif not _dtensor.same_split(grad, param):
        placements = cast(DTensor, param).placements
        param.grad = grad = cast(DTensor, grad).redistribute(placements=placements)
    return grad


def widened(grad: torch.Tensor, param: ShardedParam, copy: bool = False) -> torch.Tensor:
    """Return `grad` dense and in fp32, the least precision in which gradients are added up."""
    dtype = torch.complex64 if param.dtype.is_complex else torch.float32
    return grad.to_dense().to(dtype, copy=copy)
