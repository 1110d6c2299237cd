"""Finds the gradients that backward has other uses for.

The backward of `x + weight` gives both the same tensor. A direct reduction sends it while backward
goes on, and a custom backward may then change it in place. Unsharded autograd is safe because it
copies a gradient that has other references, so the same is done here.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from tsharded._compat import _autograd, _tensors

Grads = tuple[torch.Tensor | None, ...]


def unshared(grads: Grads, sent: Sequence[bool]) -> Grads:
    """The arguments of a Function's backward, with copies of those that are `sent` and shared."""
    alone = _references_of_an_argument()
    return tuple(
        grad.clone() if is_sent and grad is not None and _is_shared(grad, grads, alone) else grad
        for grad, is_sent in zip(grads, sent, strict=True)
    )


def _is_shared(grad: torch.Tensor, grads: Grads, alone: int) -> bool:
    if not _tensors.is_plain(grad):  # A sparse one is copied anyway.
        return False
    if not _tensors.has_values(grad):  # Fake tensors have further references, of torch's own.
        return False
    if _autograd.references(grad) > alone:
        return True
    base, tensors = _tensors.view_base(grad), _autograd.tensors_on_storage(grad)
    if base is None:
        return tensors > 1
    # Weights that were concatenated have their gradients in one tensor.
    views = (
        1 if tensors == 2 else sum(g is not None and _tensors.view_base(g) is base for g in grads)
    )
    return tensors > views + 1 or _autograd.references(base) > views + 1


@cache
def _references_of_an_argument() -> int:
    """To a gradient that has no other use. It depends on torch's version."""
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
