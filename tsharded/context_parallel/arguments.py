"""Names the tensors in a block's arguments and results, to say which of them have tokens."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn

from tsharded.pytree import copy_with, items_of

Path = tuple[Hashable, ...]  # An argument's name, and then keys into its tuples, lists and dicts.

RESULT = "<result>"  # These two start the paths of what a block returns, and of what transformers'
RECORDED = "<recorded>"  # hooks collect meanwhile, as for `output_router_logits`.
CACHES = ("cache", "past_key_values", "layer_past")

_VARIABLE = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def parameters_of(module: nn.Module) -> list[str]:
    """Name the parameters of a module's `forward` that have names of their own, in their order."""
    return _names_in(type(module).forward)


@cache
def _names_in(forward: Callable[..., Any]) -> list[str]:
    _, *parameters = inspect.signature(forward).parameters.values()
    return [each.name for each in parameters if each.kind not in _VARIABLE]


def _positional(module: nn.Module, count: int) -> list[str]:
    """Name the first arguments of a call. Those that `*args` takes go by their places."""
    names = parameters_of(module)[:count]
    return names + [f"*{place}" for place in range(len(names), count)]


def by_name(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(**dict(zip(_positional(module, len(args)), args, strict=True)), **kwargs)


def as_call(module: nn.Module, named: dict[str, Any], positional: int) -> tuple[Any, Any]:
    """Undo `by_name`. Hooks and reentrant checkpointing care which arguments are positional."""
    kwargs = dict(named)
    return tuple(kwargs.pop(name) for name in _positional(module, positional)), kwargs


def map_with_paths(function: Callable[[Path, Tensor], Tensor], value: Any, path: Path = ()) -> Any:
    """As `map_tensors`. A container in which nothing changes is returned itself."""
    if isinstance(value, Tensor):
        return function(path, value)
    items, put = items_of(value)
    changes = []
    for key, old in items:
        new = map_with_paths(function, old, (*path, key))
        if new is not old:
            changes.append((key, new))
    return copy_with(value, changes, put) if changes else value


def tensors_by_path(value: Any, path: Path = ()) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    map_with_paths(found.setdefault, value, path)
    return found
