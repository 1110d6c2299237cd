"""Trainer's mixed precision, which accelerate leaves out for a model that it did not wrap."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import nn

from tsharded.precision.casts import DTYPES

_AUTOCAST = "_tsharded_autocast"  # The attribute in which a model keeps its `_Autocast`.


class _Autocast:
    """A `forward` under autocast, with fp32 outputs. Unlike a closure, it can be copied."""

    def __init__(self, forward: Callable[..., Any], device_type: str, dtype: torch.dtype) -> None:
        self.__wrapped__ = forward
        self._device_type = device_type
        self._dtype = dtype
        self.is_retired = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_retired:
            return self.__wrapped__(*args, **kwargs)
        with torch.autocast(self._device_type, self._dtype):
            output = self.__wrapped__(*args, **kwargs)
        return convert_to_fp32(output)


def set_autocast(model: nn.Module, device: torch.device, mixed_precision: str) -> None:
    """Run the model's forward under autocast, in place of any that an earlier Trainer set."""
    earlier: _Autocast | None = vars(model).pop(_AUTOCAST, None)
    if earlier is not None and model.forward is earlier:
        model.forward = earlier.__wrapped__
    elif earlier is not None:
        earlier.is_retired = True  # Another `forward` holds it now, as TRL's chunked head does.
    if mixed_precision != "no":
        model.forward = _Autocast(model.forward, device.type, DTYPES[mixed_precision])
        vars(model)[_AUTOCAST] = model.forward
