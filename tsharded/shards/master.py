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

# The result of these is still a `MasterTensor`. Code applies them to a weight on its way into an
# operator, as in `x @ weight.T`. `Module.to` and `to_empty` use them too, and then give the
# parameter the class and attributes of the result, so a plainer result would unmake the master.
_STILL_THE_WEIGHT = {
    getattr(torch.Tensor, name)
    for name in (
        *("detach", "to", "type", "type_as", "float", "double", "half", "bfloat16", "cuda", "cpu"),
        *("t", "transpose", "permute", "view", "reshape", "unsqueeze", "contiguous", "__getitem__"),
    )
} | {torch.Tensor.T.__get__, torch.Tensor.mT.__get__, torch.t, torch.transpose, torch.empty_like}  # type: ignore[attr-defined]


class MasterTensor(ShardedTensor):
    """A sharded parameter, or a view or conversion of one on its way into an operator."""

    __slots__ = ()

    def class_of(self, result: DTensor, operation: Operation) -> type[ShardedTensor] | None:
        if result.grad_fn is not None or operation.func in _STILL_THE_WEIGHT:
            return MasterTensor
        return None if super().class_of(result, operation) is None else ShardedTensor

    def register_hook(self, hook: Callable[[Any], Any]) -> Any:
        """Register `hook`, and make sure that it is given a `Gradient`.

        If a weight is used in several calls, autograd sums their gradients into a plain DTensor. A
        hook that wrote to some rows of that would lose the write. See Note [Writes to shards].
        """
        source = vars(self)[ORIGIN]  # A closure over `self` would make a reference cycle.

        @wraps(hook)
        def with_gradient(grad: Any) -> Any:
            if type(grad) is DTensor:
                grad.__class__ = Gradient
                vars(grad)[ORIGIN] = source
            return hook(grad)

        return super().register_hook(with_gradient)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MasterTensor":
        duplicate = _dtensor.distribute_like(_dtensor.local(self).clone(), self)
        memo[id(self)] = duplicate.requires_grad_(self.requires_grad)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return as_master(duplicate, vars(self)[ORIGIN])

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = super().__reduce_ex__(protocol)  # It also refuses to save one rank's part.
        if not isinstance(self, torch.nn.Parameter):
            return plain
        with _tensors.no_torch_function():
            return DTensor.__reduce_ex__(self, protocol)


def as_master(tensor: DTensor, source: Origin) -> MasterTensor:
    """Turn `tensor` into a master, in place."""
    tensor.__class__ = MasterTensor
    vars(tensor)[ORIGIN] = source
    return tensor  # type: ignore[return-value]
