"""Describes a call's arguments without their values, and repeats a call that a probe recorded."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsharded.fused.blueprint import Frozen


class Value(Enum):
    """A value that a forward handles, and that is not one of its arguments."""

    INPUT = auto()  # What a block gives to its attention.
    COS = auto()
    SIN = auto()
    LAYER_INDEX = auto()
    OUTPUT = auto()
    WEIGHTS = auto()  # The attention weights, which are usually None.


Key = int | str | Value  # An argument's position or keyword, or another value.
Values = dict[Key, Any]


class Kind(Enum):
    INPUT = auto()  # The activations.
    CACHE = auto()  # One of transformers' key-value caches.
    OTHER = auto()  # The forward may pass it on, but not use it.


@dataclass(frozen=True)
class Rotation:
    """An argument that is a pair of cos and sin."""

    size: int  # How many elements of each head they rotate.


class Call(NamedTuple):
    """All that a recognised forward may learn about its arguments."""

    ndim: int  # These three are of the activations.
    width: int
    dtype: torch.dtype
    # None, flags and strings stand for themselves, and anything else has a `Kind` or `Rotation`.
    arguments: tuple[tuple[Key, Hashable], ...]

    @staticmethod
    def with_only_input(ndim: int, width: int, dtype: torch.dtype) -> "Call":
        return Call(ndim, width, dtype, ((0, Kind.INPUT),))


def find_input(given: Values) -> tuple[Key, Tensor] | None:
    """Return the activations among a call's arguments, if they are a plain tensor of vectors."""
    key: Key = 0 if 0 in given else "hidden_states"
    x = given.get(key)
    if type(x) is not Tensor or x.ndim < 2 or x.is_nested or x.layout != torch.strided:
        return None
    return key, x


def describe(given: Values, input_key: Key) -> Call:
    x = given[input_key]
    arguments = [
        (key, Kind.INPUT if key == input_key else kind_of(value, x)) for key, value in given.items()
    ]
    return Call(x.ndim, x.shape[-1], x.dtype, tuple(arguments))


def kind_of(value: object, x: Tensor | None = None) -> Hashable:
    if value is None or type(value) in (bool, str):
        return value
    if type(value) is tuple and len(value) == 2 and x is not None:
        cos, sin = value
        if _can_rotate(cos, x) and _can_rotate(sin, x):
            are_alike = cos.shape == sin.shape and cos.dtype == sin.dtype
            return Rotation(cos.shape[-1]) if are_alike else Kind.OTHER
    # Another cache's `update` may write into the keyword arguments that attention then gets.
    update = getattr(type(value), "update", None)
    is_cache = getattr(update, "__module__", None) == "transformers.cache_utils"
    return Kind.CACHE if is_cache else Kind.OTHER


def _can_rotate(table: object, x: Tensor) -> bool:
    return (
        type(table) is Tensor
        and table.ndim == x.ndim == 3
        and table.shape[0] in (1, x.shape[0])
        and table.shape[1] == x.shape[1]
        and table.dtype in (x.dtype, torch.float32)
        and table.device == x.device
        and not table.requires_grad
    )


@dataclass(frozen=True)
class Slot:
    """The place of a value in a template."""

    key: Key


def fill(template: Hashable, values: Mapping[Key, object]) -> Any:
    """Rebuild a recorded structure of tuples, lists and dicts, with `values` in its slots."""
    if type(template) is Slot:
        return values[template.key]
    if type(template) is not Frozen:
        return template
    if template.cls is dict:
        return {key: fill(item, values) for key, item in template.items}
    return template.cls([fill(item, values) for _, item in template.items])
