"""Whole gradients that each rank adds up inside `no_sync`, until a later backward reduces them.

Note [zero_grad under no_sync]
The sums are not in `.grad`, but `zero_grad` must discard them all the same. So a parameter with a
sum always has a `.grad`, made of zeros if need be. If that tensor has been dropped or zeroed by the
start of the next backward, the sum goes too.
"""

import weakref
from dataclasses import dataclass

import torch

from tsharded._compat import _dtensor, _tensors
from tsharded.params.param import ShardedParam
from tsharded.runtime.gradients import Grads, widened
from tsharded.runtime.unit import Unit
from tsharded.shards.origin import UNREDUCED


@dataclass
class _Sum:
    total: torch.Tensor
    stand_in: torch.Tensor  # The parameter's `.grad`, and its version, as backward left them.
    version: int = 0


class NoSyncGrads:
    def __init__(self) -> None:
        # None stands for a parameter that this rank has no sum for, though another rank may.
        self._sums: dict[Unit, dict[ShardedParam, _Sum | None]] = {}

    def units(self) -> list[Unit]:
        """Those with gradients to reduce, in an order that all ranks share."""
        return sorted(self._sums, key=lambda unit: -unit.index)

    def add(self, unit: Unit, grads: Grads) -> None:
        sums = self._sums.setdefault(unit, {})
        for param, grad in grads.items():
            kept = sums.setdefault(param, None)
            if grad is None:
                continue
            if kept is not None:
                kept.total += grad
                continue
            if param.master.grad is None:
                zeros = torch.zeros_like(_dtensor.local(param.master))
                param.master.grad = _dtensor.distribute_like(zeros, param.master)
            sums[param] = _Sum(widened(grad, param, copy=True), param.master.grad)

    def take(self, unit: Unit, grads: Grads) -> Grads:
        """Return `grads` plus the unit's sums, or `grads` itself if no rank has any."""
        sums = self._sums.pop(unit, None)
        if sums is None:
            return grads
        totals = {param: grads.get(param) for param in unit.params if param in sums | grads}
        for param, kept in sums.items():
            if kept is not None:
                grad = totals[param]
                totals[param] = kept.total if grad is None else kept.total.add_(grad)
        return totals

    def remember_grads(self) -> None:
        """Call this as a backward ends. Any later change to a `.grad` is then the user's."""
        for sums in self._sums.values():
            for param, kept in sums.items():
                if kept is not None and param.master.grad is not None:
                    kept.stand_in = param.master.grad
                    kept.version = _tensors.version(kept.stand_in)
                    vars(kept.stand_in)[UNREDUCED] = weakref.ref(kept)

    def forget_zeroed(self) -> None:
        """Drop the sums whose `.grad` has been reset. See Note [zero_grad under no_sync]."""
        for sums in self._sums.values():
            edited = {}
            for param, kept in sums.items():
                if kept is None:
                    continue
                grad = param.master.grad
                if grad is None:
                    sums[param] = None
                elif grad is not kept.stand_in or _tensors.version(grad) != kept.version:
                    edited[param] = _dtensor.local(grad)
            if not any(shard.any() for shard in edited.values()):
                sums.update(dict.fromkeys(edited))

    def waiting(self) -> list[ShardedParam]:
        """The parameters whose `.grad` lacks a sum that is kept here."""
        self.forget_zeroed()
        return [param for sums in self._sums.values() for param, kept in sums.items() if kept]

    def memory(self) -> list[torch.Tensor]:
        """The sums, for `stats` to count."""
        return [kept.total for sums in self._sums.values() for kept in sums.values() if kept]
