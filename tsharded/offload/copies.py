"""Tensors on their way between the host and the device."""

from typing import Any, NamedTuple

import torch

from tsharded.params.param import ShardedParam
from tsharded.runtime.reduce_scatter import Grads, Plan, Reduction


class Copies(NamedTuple):
    """Whoever starts them keeps this object, and so the memory, until they have finished."""

    sources: list[torch.Tensor]
    targets: list[torch.Tensor]

    def start(self, async_op: bool) -> list[Any]:
        """Stands where a collective would. On a CPU, the copies are done when it returns."""
        for source, target in zip(self.sources, self.targets, strict=True):
            target.copy_(source, non_blocking=True)
        return []


class OffloadReduction(Reduction):
    """It delivers to the device. `settle` adds the copies to what the host has already."""

    def __init__(self, grads: Grads, plan: Plan, accumulate: bool) -> None:
        super().__init__(grads, plan, accumulate)
        self._params: list[ShardedParam] = []
        self.copies = Copies([], [])

    def settle(self) -> None:
        for param, shard in zip(self._params, self.copies.targets, strict=True):
            if (total := super()._total(param)) is None:
                super()._hand_over(param, shard)
            else:
                total += shard

    def _total(self, param: ShardedParam) -> None:
        return None

    def _hand_over(self, param: ShardedParam, shard: torch.Tensor) -> None:
        self._params.append(param)
        self.copies.sources.append(shard)
        self.copies.targets.append(param.allocate(shard.shape, shard.dtype))
