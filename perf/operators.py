"""Watches the operators that really run, below all tensor subclasses."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode


def dispatches_itself(cls: Any) -> bool:
    """As DTensor does. For `detach`, a mode is also told of classes that do not."""
    return cls is not FakeTensor and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(dispatches_itself, types)):
            return NotImplemented  # The subclass turns it into plain operators, which come back.
        result = func(*args, **(kwargs or {}))
        # DTensor works out shapes on fake tensors.
        if FakeTensor not in types and not isinstance(result, FakeTensor):
            self.saw(func, args, kwargs or {}, result)
        return result

    def saw(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        raise NotImplementedError
