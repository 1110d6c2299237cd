"""Whole gradients that `no_sync` has kept back from their reduction."""

import weakref
from dataclasses import dataclass

import torch

from tsharded._compat import _dtensor, _tensors
from tsharded.params.param import ShardedParam
from tsharded.runtime.reduce_scatter import Grads
from tsharded.runtime.unit import Unit
from tsharded.shards.origin import HELD


def _wide(param: ShardedParam) -> torch.dtype:
    return torch.complex64 if param.dtype.is_complex else torch.float32


def add(
    total: torch.Tensor | None, grad: torch.Tensor | None, param: ShardedParam
) -> torch.Tensor | None:
    """The sum in fp32. Neither term is changed: autograd may have other uses for it."""
    if total is None or grad is None:
        return grad if total is None else total
    return total.to_dense().to(_wide(param)) + grad


@dataclass
class _Kept:
    """A sum, and the `.grad` that stands in for it, by which `zero_grad` can be noticed."""

    total: torch.Tensor
    stand_in: torch.Tensor
    version: int = 0


class NoSyncGrads:
    def __init__(self) -> None:
        self._units: dict[Unit, dict[ShardedParam, _Kept | None]] = {}

    def units(self) -> list[Unit]:
        """Those with gradients kept back, in an order that all ranks share."""
        return sorted(self._units, key=lambda unit: -unit.index)

    def keep(self, unit: Unit, grads: Grads) -> None:
        entries = self._units.setdefault(unit, {})
        for param, grad in grads.items():
            kept = entries.setdefault(param, None)
            if grad is None:
                continue
            if kept is None:
                if param.master.grad is None:
                    zeros = torch.zeros_like(_dtensor.local(param.master))
                    param.master.grad = _dtensor.distribute_like(zeros, param.master)
                total = grad.to_dense().to(_wide(param), copy=True)
                entries[param] = _Kept(total, param.master.grad)
            else:
                kept.total += grad

    def take(self, unit: Unit, grads: Grads) -> Grads:
        """`grads` plus all that was kept for `unit`; `grads` itself if no rank kept anything."""
        entries = self._units.pop(unit, None)
        if entries is None:
            return grads
        result = {param: grads.get(param) for param in unit.params if param in entries | grads}
        for param, kept in entries.items():
            if kept is not None:
                grad = result[param]
                result[param] = kept.total if grad is None else kept.total.add_(grad)
        return result

    def remember_grads(self) -> None:
        """At the end of a backward: any later change to a `.grad` is the user's."""
        for entries in self._units.values():
            for param, kept in entries.items():
                if kept is not None and param.master.grad is not None:
                    kept.stand_in = param.master.grad
                    kept.version = _tensors.version(kept.stand_in)
                    vars(kept.stand_in)[HELD] = weakref.ref(kept)

    def forget_zeroed(self) -> None:
        """Drop the sums whose `.grad` has been reset since `remember_grads`."""
        for entries in self._units.values():
            edited = []
            for param, kept in entries.items():
                if kept is not None and param.master.grad is None:
                    entries[param] = None
                elif kept is not None and (
                    param.master.grad is not kept.stand_in
                    or _tensors.version(kept.stand_in) != kept.version
                ):
                    edited.append(param)
            if not any(_dtensor.local(p.master.grad).any() for p in edited):  # type: ignore[arg-type]
                entries.update(dict.fromkeys(edited))

    def waiting(self) -> list[ShardedParam]:
        """The parameters whose `.grad` lacks something that was kept back."""
        self.forget_zeroed()
        return [p for entries in self._units.values() for p, kept in entries.items() if kept]
