"""Describes an operator's inputs and result by their shapes, so that the result can be cached.

Meta operators are slow, and most of a model's calls repeat the shapes of an earlier call.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch


def signature(values: Iterable[Any], tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """A key for all that a result's shapes can depend on. Appends the tensors met to `tensors`."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.dtype, value.is_meta))
        elif isinstance(value, list | tuple):
            parts.append(signature(value, tensors))
        else:
            parts.append((type(value), value))
    return tuple(parts)


class _Input(NamedTuple):
    """A result that is one of the inputs, as in an in-place operator."""

    position: int


class _New(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def to_template(result: Any, inputs: Sequence[torch.Tensor]) -> Any:
    """`result` with a description in place of each tensor, so that it holds no memory."""
    if isinstance(result, list | tuple):
        return [to_template(part, inputs) for part in result]
    if not isinstance(result, torch.Tensor):
        return result
    for position, tensor in enumerate(inputs):
        if tensor is result:
            return _Input(position)
    return _New(result.shape, result.stride(), result.dtype, result.device)


def from_template(template: Any, inputs: Sequence[torch.Tensor]) -> Any:
    """Make the result that the operator would give for `inputs`."""
    if type(template) is _New:
        return torch.empty_strided(
            template.shape, template.strides, dtype=template.dtype, device=template.device
        )
    if type(template) is _Input:
        return inputs[template.position]
    if type(template) is list:
        return [from_template(part, inputs) for part in template]
    return template
