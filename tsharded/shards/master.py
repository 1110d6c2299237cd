"""A master: the DTensor that a module holds outside its calls."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor, _tensors
from tsharded.shards.operation import Operation
from tsharded.shards.origin import ORIGIN, Origin
from tsharded.shards.tensor import Gradient, ShardedTensor

# What code does to a weight on its way into an operator. `Module.to` and `to_empty` go through
# these too, and take the class and attributes of the result for the parameter's own.
_STILL_THE_WEIGHT = {
    getattr(torch.Tensor, name)
    for name in (
        *("detach", "to", "type", "type_as", "float", "double", "half", "bfloat16", "cuda", "cpu"),
        *("t", "transpose", "permute", "view", "reshape", "unsqueeze", "contiguous", "__getitem__"),
    )
} | {torch.Tensor.T.__get__, torch.Tensor.mT.__get__, torch.t, torch.transpose, torch.empty_like}  # type: ignore[attr-defined]


class MasterTensor(ShardedTensor):
    """A sharded parameter, or what stands for it on its way into an operator."""

    __slots__ = ()

    def class_of(self, result: DTensor, operation: Operation) -> type[ShardedTensor] | None:
        if result.grad_fn is not None or operation.func in _STILL_THE_WEIGHT:
            return MasterTensor
        return super().class_of(result, operation) and ShardedTensor

    def register_hook(self, hook: Callable[[Any], Any]) -> Any:
        """Autograd adds up several calls' gradients to a plain DTensor, which loses writes."""
        source = vars(self)[ORIGIN]  # Not `self`, which holds the hook.

        @wraps(hook)
        def with_gradient(grad: Any) -> Any:
            if type(grad) is DTensor:
                grad.__class__ = Gradient
                vars(grad)[ORIGIN] = source
            return hook(grad)

        return super().register_hook(with_gradient)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MasterTensor":
        twin = _dtensor.distribute_like(_dtensor.local(self).clone(), self)
        memo[id(self)] = twin.requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return as_master(twin, vars(self)[ORIGIN])

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = super().__reduce_ex__(protocol)  # It also refuses to save one rank's part.
        if not isinstance(self, torch.nn.Parameter):
            return plain
        with _tensors.no_torch_function():
            return DTensor.__reduce_ex__(self, protocol)


def as_master(tensor: DTensor, source: Origin) -> MasterTensor:
    tensor.__class__ = MasterTensor
    vars(tensor)[ORIGIN] = source
    return tensor  # type: ignore[return-value]
