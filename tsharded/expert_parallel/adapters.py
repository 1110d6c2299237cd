"""LoRA on stacks of experts that are dealt out.

PEFT adds an update for every expert to the stack that the module holds. The adapter is small, so
it is gathered whole. Only the update's rows for this rank's experts are then used, and the ranks'
gradients add up to those of all experts.
"""

from typing import Any

import torch
from torch import nn

from tsharded.params.dealt import DealtParam
from tsharded.runtime.unit import Unit

# The methods of PEFT's `ParamWrapper` that give the update, or its two factors.
_UPDATES = ("get_delta_weight", "get_delta_factors")


def deal_updates(wrapper: nn.Module, unit: Unit) -> None:
    for name in _UPDATES:
        if hasattr(type(wrapper), name):
            vars(wrapper)[name] = _DealtUpdate(wrapper, name, unit)


class _DealtUpdate:
    def __init__(self, wrapper: nn.Module, name: str, unit: Unit) -> None:
        self._wrapper = wrapper
        self._name = name
        self._unit = unit

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        update = getattr(type(self._wrapper), self._name)(self._wrapper, *args, **kwargs)
        if self._unit.user is None or self._unit.shows_whole:  # As when it is being merged.
            return update
        param = self._unit.params[0]
        assert isinstance(param, DealtParam)
        if isinstance(update, torch.Tensor):
            return param.gathered_part(update)
        *factors, scaling = update
        return *map(param.gathered_part, factors), scaling
