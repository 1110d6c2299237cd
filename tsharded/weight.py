"""A gathered weight: the tensor that a module holds during a call."""

from collections.abc import Callable
from typing import Any

import torch

from tsharded import _dynamo
from tsharded.mixed import read_attribute


class Gathered(torch.Tensor):
    """A whole weight. Operators see a plain tensor; the class only sees to `.data` and `.grad`.

    Edits through `.data` move no version counter, and would be lost when the weight is freed.
    """

    __torch_function__: Any = _dynamo.NoTorchFunction(read_attribute)
    data_was_used = False
    _master: torch.Tensor

    @property
    def grad(self) -> Any:
        """The master's, so that `zero_grad` and clipping are not lost on a temporary."""
        # The compiler would take that for this tensor's, and refuse its shape and dtype.
        return None if _dynamo.is_inspecting() else self._master.grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self._master.grad = value

    @property
    def data(self) -> torch.Tensor:
        self.data_was_used = True
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        with torch.no_grad():
            self.data.copy_(value)


def as_gathered(tensor: torch.Tensor, master: torch.Tensor) -> Gathered:
    """A new tensor on the memory of `tensor`, with the attributes that were set on `master`."""
    alias = tensor.detach()
    if type(alias) is torch.Tensor:
        alias.__class__ = Gathered
    # A fake tensor keeps its class, and so has no default for the flag.
    vars(alias).update(vars(master), _master=master, data_was_used=False)
    return alias  # type: ignore[return-value]


# What autograd has accumulated in a gathered weight itself.
own_grad: Callable[[Gathered], torch.Tensor | None] = torch.Tensor.grad.__get__  # type: ignore[union-attr]
