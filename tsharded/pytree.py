"""Reaches the tensors inside a module's arguments and results."""

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

Setter = Callable[[Any, Any, Any], None]  # Takes a container, a key and a value.


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Apply `function` through tuples, lists, dicts and dataclasses.

    A container in which nothing changes is returned itself, so callees can still fill it.
    """
    changed = _changed(function, value)
    return value if changed is None else changed


def items_of(value: Any) -> tuple[list[tuple[Any, Any]], Setter]:
    """Return a container's keys and values, and the function that sets one of them.

    Anything that is not a container has no keys.
    """
    if value is None or type(value) in (bool, int, float, str):
        return [], operator.setitem
    if isinstance(value, (list, tuple)):
        return list(enumerate(value)), operator.setitem
    if isinstance(value, (dict, UserDict)):
        return list(value.items()), operator.setitem
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name, None)) for name in names], object.__setattr__
    return [], operator.setitem


def _changed(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Return `value` with `function` applied, or None if that changes nothing.

    Returning `value` itself would not do: torch.compile cannot trace `is` between two containers.
    """
    if isinstance(value, torch.Tensor):
        new = function(value)
        return None if new is value else new
    items, put = items_of(value)
    changes = []
    for key, old in items:
        new = _changed(function, old)
        if new is not None:
            changes.append((key, new))
    return copy_with(value, changes, put) if changes else None


def copy_with(value: Any, changes: list[tuple[Any, Any]], put: Setter) -> Any:
    """Return a shallow copy of a container, with new values for the keys in `changes`."""
    if type(value) in (dict, list):
        result = value.copy()
    else:
        result = list(value) if isinstance(value, tuple) else copy.copy(value)
    for key, new in changes:
        put(result, key, new)
    if type(value) is tuple:
        return tuple(result)
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(result)
    return result


def find_tensors(value: Any) -> list[torch.Tensor]:
    """List the tensors that `map_tensors` reaches, and those in the attributes of other objects."""
    if isinstance(value, torch.Tensor):
        return [value]
    found = []
    pending = [value]
    seen = set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            pending += (getattr(value, field.name, None) for field in dataclasses.fields(value))
        elif not callable(value) and not isinstance(value, ModuleType):
            # Through a function, an nn.Module or a Python module, the walk would reach everything.
            pending += getattr(value, "__dict__", {}).values()
    return found
