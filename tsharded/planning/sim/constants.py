"""The values of small meta tensors, which models branch on: positions, masks and routes."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from tsharded._compat import _dispatch
from tsharded._compat._dispatch import Operator
from tsharded.pytree import map_tensors

# Values are worked out on the CPU, for tensors of up to so many elements.
_MAX_INTEGERS = 1 << 21
_MAX_FLOATS = 1 << 16

_CPU = torch.device("cpu")


class KnownValues:
    """Keeps a CPU copy of each small meta storage that was computed from known values alone."""

    def __init__(self) -> None:
        self._cpu_copies: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = (
            weakref.WeakKeyDictionary()
        )
        self.guessed = False  # Whether zeros have stood for unknown integers or booleans.

    def is_known(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta or tensor.untyped_storage() in self._cpu_copies

    def set(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        if is_small(tensor):
            storage = tensor.untyped_storage()
            self._cpu_copies[storage] = torch.UntypedStorage(storage.nbytes())
            self.get(tensor).copy_(values)

    def get(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's values, on the CPU. Unknown floats are ones, and other unknowns zeros."""
        if not tensor.is_meta:
            return tensor
        storage = self._cpu_copies.get(tensor.untyped_storage())
        if storage is not None:
            view: Any = torch.empty(0, dtype=tensor.dtype, device=_CPU)
            return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        if tensor.is_floating_point():
            return torch.ones((), dtype=tensor.dtype, device=_CPU).expand(tensor.shape)
        self.guessed = True
        return torch.zeros((), dtype=tensor.dtype, device=_CPU).expand(tensor.shape)

    def run_on_cpu(self, func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_tensors(self.get, (args, kwargs))
        if "device" in kwargs:
            kwargs = kwargs | {"device": _CPU}
        return func(*args, **kwargs)

    def propagate(
        self,
        func: Operator,
        args: Any,
        kwargs: dict[str, Any],
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
    ) -> None:
        """Work out the `outputs` of an operator that has run on meta tensors, if that is cheap."""
        name = func.overloadpacket.__name__
        in_place = bool(_dispatch.written_arguments(func))
        deterministic = "empty" not in name and torch.Tag.nondeterministic_seeded not in func.tags
        if deterministic and all(map(self.is_known, inputs)) and all(map(is_small, outputs)):
            try:
                results = tensors_in(self.run_on_cpu(func, args, kwargs))
            except (RuntimeError, IndexError):
                pass  # The CPU lacks the operator, or guessed values have made it fail.
            else:
                if not in_place:  # Otherwise it has just written to the CPU copies itself.
                    for output, result in zip(outputs, results, strict=True):
                        self.set(output, result)
                return
        if in_place:
            for output in outputs:
                self._cpu_copies.pop(output.untyped_storage(), None)
        elif name in ("topk", "argmax", "max") and not outputs[-1].is_floating_point():
            dim = _dispatch.named_arguments(func, args, kwargs).get("dim")
            self._route_evenly(outputs[-1], inputs[0], -1 if dim is None else dim)

    def _route_evenly(self, indices: torch.Tensor, scores: torch.Tensor, dim: int) -> None:
        """Fill `indices` as a router would that sends the same number of tokens to every expert."""
        if scores.is_floating_point() and scores.ndim and is_small(indices):
            experts = max(1, scores.shape[dim])
            self.set(indices, torch.arange(indices.numel()).view(indices.shape) % experts)


def tensors_in(result: Any) -> list[torch.Tensor]:
    """The tensors in nested lists and tuples, in order.

    torch's pytrees would keep them alive until the next garbage collection, and raise the peak.
    """
    if isinstance(result, list | tuple):
        return [tensor for part in result for tensor in tensors_in(part)]
    return [result] if isinstance(result, torch.Tensor) else []


def is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= (_MAX_FLOATS if tensor.is_floating_point() else _MAX_INTEGERS)
