"""The backward of a fused function when that backward is itself to be differentiated."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from tsharded._compat import _autograd

Backward = Callable[..., tuple[Tensor | None, ...]]


def plain_if_batched(backward: Backward) -> Backward:
    """Have a fused `backward` take its path for `create_graph` if its gradients are batched.

    They are in `jacobian(..., vectorize=True)`, and then have no memory that a kernel could read.
    """

    @wraps(backward)
    def run(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not any(grad is not None and _autograd.is_batched(grad) for grad in grads):
            return backward(ctx, *grads)
        with torch.enable_grad():
            return backward(ctx, *grads)

    return run


def plain_gradients(
    forward: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Redo a forward in torch's operators, and return its gradients with a graph of their own.

    Kernels are opaque to autograd, so a fused backward calls this if `torch.is_grad_enabled()`.

    Args:
        forward: Takes `inputs`, and returns the fused function's outputs. It must compute from its
            arguments, and not from the same tensors found elsewhere.
        inputs: The fused function's tensors, as `saved_tensors` gives them.
        needed: For each input, whether to find its gradient. The others' are None.
        grads: For each output, its gradient or None.
    """
    # One input may derive from another, as a residual branch does from the stream, or be the same
    # tensor. Without aliases, autograd would follow that path here, and then again in its caller.
    aliases = [
        tensor.view_as(tensor) if tensor is not None and need else tensor
        for tensor, need in zip(inputs, needed, strict=True)
    ]
    outputs = forward(*aliases)
    if isinstance(outputs, Tensor):
        outputs = [outputs]
    pairs = [
        (output, grad)
        for output, grad in zip(outputs, grads, strict=True)
        if grad is not None and output.requires_grad
    ]
    wanted = {
        index: alias for index, alias in enumerate(aliases) if alias is not None and needed[index]
    }
    if not pairs or not wanted:
        return [None] * len(inputs)
    found = torch.autograd.grad(
        [output for output, _ in pairs],
        list(wanted.values()),
        [grad for _, grad in pairs],
        create_graph=True,
        allow_unused=True,
    )
    gradients = dict(zip(wanted, found, strict=True))
    return [gradients.get(index) for index in range(len(inputs))]
