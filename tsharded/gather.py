"""The weights' path: pack this rank's masters, all-gather in place, unflatten.

A parameter that goes direct is packed into its own rows of the gathered weight, and the all-gather
fills in the rest, so it has nothing to unflatten. On a single rank every parameter goes direct,
and packing is all that there is to do.
"""

from typing import Any

import torch

from tsharded import _torch
from tsharded.cargo import Cargo, Landing, Landings
from tsharded.ranks import Ranks
from tsharded.unit import Unit, Weights
from tsharded_kernels.suite import Suite


class Gather:
    """One gather of one unit. It owns its buffers, which go when this object does."""

    def __init__(
        self, unit: Unit, cargo: Cargo, wanted: Weights, ranks: Ranks, kernels: Suite
    ) -> None:
        """`wanted` are the weights that are needed now: another unit's, if this is a prefetch."""
        self._unit, self._cargo, self._ranks, self._kernels = unit, cargo, ranks, kernels
        # The weights that direct parameters land in. If they are in use, or turn out not to be
        # the ones that are wanted, the same collectives run and a copy follows.
        self.target: Weights | None = None
        if cargo.direct:
            if wanted.cargo is not cargo:
                tracked = wanted.tracked and cargo is unit.cargo  # `gathered` tracks none.
                wanted = unit.weights(cargo, ranks.device, tracked)
            # A single rank writes on the compute stream, in order with whatever reads them.
            if wanted.idle or ranks.world == 1:
                self.target = wanted

    def pack(self, shards: list[torch.Tensor]) -> None:
        target = self.target
        if target is not None:
            target.holders.add(self)  # Nothing may free them under the collective.
            self._unit.take(target)
            target.restore()
        self._landings = (target and target.landings) or self._find_landings()
        self._cargo.pack(shards, self._landings, self._kernels)

    def gather(self, async_op: bool) -> list[Any]:
        wholes, parts = self._landings.operands
        return _torch.all_gather_each(wholes, parts, self._ranks.group, async_op)

    def unflatten(self, weights: Weights) -> None:
        self._unit.take(weights)
        weights.prepare()
        if self._landings is not weights.landings:
            self._cargo.unflatten(self._landings, weights.memories, self._kernels)
        if weights is self.target:
            weights.holders.discard(self)
            self.target = None

    def release(self) -> None:
        """The collective has finished."""
        if self.target is not None:
            self.target.holders.discard(self)
            if not self.target.holders:
                self._unit.free(self.target)

    def _find_landings(self) -> Landings:
        cargo, ranks, target = self._cargo, self._ranks, self.target
        shared: Any = self._allocate(cargo.layout.size) if cargo.layout.size else None
        each, in_place = [shared] * len(cargo.layout.spans), shared is None
        for index in cargo.direct:
            own = target.memories[index].landing(ranks.rank, ranks.world) if target else None
            each[index] = own or self._allocate(cargo.layout.spans[index].chunk)
            in_place &= own is not None
        landings = Landings(each)
        if target and in_place:
            target.landings = landings  # They hold no memory but the weights' own.
        return landings

    def _allocate(self, size: int) -> Landing:
        ranks = self._ranks
        flat = torch.empty(ranks.world * size, dtype=torch.uint8, device=ranks.device)
        return Landing.over(flat, ranks.rank, ranks.world)
