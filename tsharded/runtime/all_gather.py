"""The weights' path: pack this rank's masters, all-gather in place, unflatten.

A parameter that goes direct is packed into its own rows of the gathered weight, and the all-gather
fills in the rest, so it has nothing to unflatten. On a single rank every parameter goes direct,
and packing is all that there is to do.
"""

from typing import Any

import torch

from tsharded._compat import _collectives
from tsharded.comm.mesh import ShardMesh
from tsharded.runtime.formats import GatherLayout, Landing, Landings
from tsharded.runtime.unit import GatheredWeights, Unit
from tsharded_kernels.registry import KernelSet


class Gather:
    """One gather of one unit. It owns its buffers, which go when this object does."""

    def __init__(
        self,
        unit: Unit,
        cargo: GatherLayout,
        wanted: GatheredWeights,
        mesh: ShardMesh,
        kernels: KernelSet,
    ) -> None:
        """`wanted` are the weights that are needed now: another unit's, if this is a prefetch."""
        self._unit, self._cargo, self._mesh, self._kernels = unit, cargo, mesh, kernels
        # The weights that direct parameters land in. If they are in use, or turn out not to be
        # the ones that are wanted, the same collectives run and a copy follows.
        self.target: GatheredWeights | None = None
        if cargo.direct:
            if wanted.cargo is not cargo:
                tracked = wanted.tracked and cargo is unit.cargo  # `gathered` tracks none.
                wanted = unit.weights(cargo, mesh.device, tracked)
            # A single rank writes on the compute stream, in order with whatever reads them.
            if wanted.idle or mesh.shard.size == 1:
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
        return _collectives.all_gather_each(wholes, parts, self._mesh.shard.group, async_op)

    def unflatten(self, weights: GatheredWeights) -> None:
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
        cargo, mesh, target = self._cargo, self._mesh, self.target
        shared: Any = self._allocate(cargo.layout.size) if cargo.layout.size else None
        each, in_place = [shared] * len(cargo.layout.spans), shared is None
        for index in cargo.direct:
            own = (
                target.memories[index].landing(mesh.shard.rank, mesh.shard.size) if target else None
            )
            each[index] = own or self._allocate(cargo.layout.spans[index].chunk)
            in_place &= own is not None
        landings = Landings(each)
        if target and in_place:
            target.landings = landings  # They hold no memory but the weights' own.
        return landings

    def _allocate(self, size: int) -> Landing:
        mesh = self._mesh
        flat = torch.empty(mesh.shard.size * size, dtype=torch.uint8, device=mesh.device)
        return Landing.over(flat, mesh.shard.rank, mesh.shard.size)
