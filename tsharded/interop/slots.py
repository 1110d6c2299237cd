"""The places where modules hold tensors, and a way to swap other tensors in for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from tsharded._compat import _modules


class Slot(NamedTuple):
    """The place of one parameter or buffer in a module."""

    module: nn.Module
    name: str

    @property
    def is_parameter(self) -> bool:
        return self.name in _modules.own_parameters(self.module)

    def get(self) -> torch.Tensor:
        return self._holder()[self.name]

    def put(self, tensor: torch.Tensor) -> None:
        self._holder()[self.name] = tensor

    def _holder(self) -> dict[str, torch.Tensor]:
        if self.is_parameter:
            return _modules.own_parameters(self.module)
        return _modules.own_buffers(self.module)


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """Find the slots of all parameters and buffers, by every path that leads to them."""
    return {
        f"{path}.{name}" if path else name: Slot(module, name)
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (_modules.own_parameters(module) | _modules.own_buffers(module)).items()
        if tensor is not None
    }


def meta_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Make a plain meta tensor of the shape of `tensor`. For a DTensor, that is the whole shape."""
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta")


@contextmanager
def holding(tensors: Mapping[Slot, torch.Tensor]) -> Iterator[None]:
    """Put `tensors` in their slots for the block, which runs without autograd.

    Afterwards each slot has its own tensor again, whatever was put there meanwhile.
    """
    before = {slot: slot.get() for slot in tensors}
    try:
        for slot, tensor in tensors.items():
            slot.put(nn.Parameter(tensor, requires_grad=False) if slot.is_parameter else tensor)
        with torch.no_grad():
            yield
    finally:
        for slot, tensor in before.items():
            slot.put(tensor)
