"""The values of small meta tensors, which models branch on: positions, masks and routes."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from tsharded._compat import _dispatch
from tsharded.pytree import map_tensors

# Values are worked out on the CPU, for tensors of up to so many elements.
INTEGERS, FLOATS = 1 << 21, 1 << 16

_CPU = torch.device("cpu")


class KnownValues:
    """A storage has a twin on the CPU if all that went into it is known."""

    def __init__(self) -> None:
        self._twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.guessed = False

    def known(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta or tensor.untyped_storage() in self._twins

    def set(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        if is_small(tensor):
            storage = tensor.untyped_storage()
            self._twins[storage] = torch.UntypedStorage(storage.nbytes())
            self.get(tensor).copy_(values)

    def get(self, tensor: torch.Tensor) -> torch.Tensor:
        """On the CPU. In place of what is not known: ones for floats, and zeros for the rest."""
        if not tensor.is_meta:
            return tensor
        if (twin := self._twins.get(tensor.untyped_storage())) is None:
            self.guessed |= not tensor.is_floating_point()
            guess = torch.full((), tensor.is_floating_point(), dtype=tensor.dtype, device=_CPU)
            return guess.expand(tensor.shape)
        empty: Any = torch.empty(0, dtype=tensor.dtype, device=_CPU)
        return empty.set_(twin, tensor.storage_offset(), tensor.shape, tensor.stride())

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operator's result on the CPU."""
        args, kwargs = map_tensors(self.get, (args, kwargs))
        return func(*args, **(kwargs | {"device": _CPU} if "device" in kwargs else kwargs))

    def follow(
        self,
        func: Any,
        args: Any,
        kwargs: dict[str, Any],
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
    ) -> None:
        """Work out the `outputs` of an operator that has run on meta tensors, if that is cheap."""
        name, in_place = func.overloadpacket.__name__, _dispatch.written_arguments(func)
        repeatable = "empty" not in name and torch.Tag.nondeterministic_seeded not in func.tags
        if repeatable and all(map(self.known, inputs)) and all(map(is_small, outputs)):
            try:
                results = tensors_in(self.run(func, args, kwargs))
            except (RuntimeError, IndexError):  # A CPU lacks it, or it was given made-up values.
                pass
            else:
                for output, result in () if in_place else zip(outputs, results, strict=True):
                    self.set(output, result)
                return
        if in_place:
            for output in outputs:
                self._twins.pop(output.untyped_storage(), None)
        elif name in ("topk", "argmax", "max") and not outputs[-1].is_floating_point():
            self._spread(outputs[-1], inputs[0], _dispatch.named_arguments(func, args, kwargs))

    def _spread(self, chosen: torch.Tensor, scores: torch.Tensor, arguments: Any) -> None:
        """A router is taken to send the same number of tokens to every expert."""
        if scores.is_floating_point() and scores.ndim and is_small(chosen):
            dim = arguments.get("dim")
            choices = max(1, scores.shape[-1 if dim is None else dim])
            self.set(chosen, torch.arange(chosen.numel()).view(chosen.shape) % choices)


def tensors_in(result: Any) -> list[torch.Tensor]:
    """In order. torch's pytrees would keep them alive until the next garbage collection."""
    if isinstance(result, list | tuple):
        return [tensor for part in result for tensor in tensors_in(part)]
    return [result] if isinstance(result, torch.Tensor) else []


def is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= (FLOATS if tensor.is_floating_point() else INTEGERS)
