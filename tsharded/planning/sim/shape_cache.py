"""An operator's result by its shapes, from which a like one is quick to make."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch


def signature(values: Iterable[Any], tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """All that the shapes of a result can depend on. The tensors are added to `tensors`."""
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
    position: int


class _New(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def describe(result: Any, inputs: Sequence[torch.Tensor]) -> Any:
    if isinstance(result, list | tuple):
        return [describe(part, inputs) for part in result]
    if not isinstance(result, torch.Tensor):
        return result
    same = (_Input(position) for position, tensor in enumerate(inputs) if tensor is result)
    return next(same, _New(result.shape, result.stride(), result.dtype, result.device))


def make(output: Any, inputs: Sequence[torch.Tensor]) -> Any:
    if type(output) is _New:
        return torch.empty_strided(*output[:2], dtype=output.dtype, device=output.device)
    if type(output) is list:
        return [make(part, inputs) for part in output]
    return inputs[output.position] if type(output) is _Input else output
