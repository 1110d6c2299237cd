"""transformers' key-value caches, which neither a recomputed nor a compiled block can update."""

import inspect
from typing import Any

import torch
from torch import nn

from tsharded._compat.foreign import foreign_classes
from tsharded.pytree import find_tensors

_SCALARS = {type(None), bool, int, float, str}


def is_cache(value: object) -> bool:
    """Whether `value` is one of transformers' caches, or a layer of one."""
    return any("Cache" in name for name in foreign_classes(value, "transformers"))


def has_cache(args: Any, kwargs: Any) -> bool:
    """Whether a call's arguments include a cache."""
    return any(is_cache(value) for value in (*args, *kwargs.values()))


def makes_cache(module: nn.Module) -> bool:
    """Whether `module` is a transformers model whose forward creates a cache by default."""
    return hasattr(vars(module).get("config"), "use_cache") and (
        "use_cache" in inspect.signature(module.forward).parameters
    )


def without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Add `use_cache=False` to the arguments of a training call that does not ask for a cache.

    By default transformers keeps every layer's keys and values, even in training.
    """
    unasked = kwargs.get("use_cache") is None and kwargs.get("past_key_values") is None
    if unasked and len(args) < 2 and module.training and torch.is_grad_enabled():
        return args, kwargs | {"use_cache": False}
    return args, kwargs


def tensors_in_arguments(args: Any, kwargs: Any) -> list[torch.Tensor]:
    """List the tensors in a call's arguments, but not in a cache, which holds every block's."""
    tensors = []
    for value in (*args, *kwargs.values()):
        if type(value) is torch.Tensor:
            tensors.append(value)
        elif type(value) not in _SCALARS and not is_cache(value):
            tensors += find_tensors(value)
    return tensors
