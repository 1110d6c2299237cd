"""Copies the gradients that backward still has other uses for, before they are sent.

The backward of `x + weight` gives both operands the same gradient tensor. The direct transport
sends that tensor while backward goes on, and a custom backward further along `x` may change it in
place meanwhile. Unsharded autograd is safe because it copies a gradient that has other references,
so the same is done here.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from tsharded._compat import _autograd, _tensors

Grads = tuple[torch.Tensor | None, ...]


def unshared(grads: Grads, sent: Sequence[bool]) -> Grads:
    """Return the `grads` of a Function's backward, with copies of those `sent` that are shared."""
    unshared_count = _references_of_an_argument()
    return tuple(
        grad.clone()
        if is_sent and grad is not None and _is_shared(grad, grads, unshared_count)
        else grad
        for grad, is_sent in zip(grads, sent, strict=True)
    )


def _is_shared(grad: torch.Tensor, grads: Grads, unshared_count: int) -> bool:
    """Whether anything besides `grads` refers to `grad` or to its memory."""
    if not _tensors.is_plain(grad):  # A sparse one is copied anyway.
        return False
    if not _tensors.has_values(grad):  # Fake tensors have further references, of torch's own.
        return False
    if _autograd.references(grad) > unshared_count:
        return True
    base = _tensors.view_base(grad)
    tensors = _autograd.tensors_on_storage(grad)
    if base is None:
        return tensors > 1
    # After `torch.cat([q.weight, k.weight])`, both gradients are views of one tensor. Those views
    # and their base are all ours, so only a further tensor or reference makes the memory shared.
    views = 1
    if tensors != 2:
        views = sum(other is not None and _tensors.view_base(other) is base for other in grads)
    return tensors > views + 1 or _autograd.references(base) > views + 1


@cache
def _references_of_an_argument() -> int:
    """Count the references to an argument of a backward that has no other use.

    The number depends on torch's version, so this measures it on a small graph.
    """
    counts = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone()

        @staticmethod
        def backward(ctx: Any, *grads: torch.Tensor) -> None:
            counts.append(_autograd.references(grads[0]))

    with _autograd.no_dispatch_modes(), torch.enable_grad():
        leaf = torch.ones((), device="cpu", requires_grad=True)
        Probe.apply(leaf).neg().backward()
    return counts[0]
