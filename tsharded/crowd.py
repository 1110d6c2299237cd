"""Ranks along several dimensions of a mesh as one group, for exchanges outside a step."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from tsharded.ranks import Ranks

T = TypeVar("T")


@dataclass(frozen=True)
class Crowd:
    """It goes along one dimension after another, since only all ranks can make a new group."""

    axes: tuple["Ranks", ...]  # The outermost first.

    @property
    def rank(self) -> int:
        rank = 0
        for axis in self.axes:
            rank = rank * axis.world + axis.rank
        return rank

    @property
    def world(self) -> int:
        return math.prod(axis.world for axis in self.axes)

    @property
    def alone(self) -> bool:
        return all(axis.alone for axis in self.axes)

    def exchange(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order."""
        values = [value]
        for axis in reversed(self.axes):
            values = [each for part in axis.exchange(values) for each in part]
        return values

    def from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's `tensor`, on the device. The argument is left as it is."""
        for axis in self.axes:
            tensor = axis.from_first(tensor)
        return tensor

    def members(self) -> list[int]:
        """The global ranks, in rank order, given that the mesh has a stride for each dimension."""
        members = [me := dist.get_rank()]
        for axis in self.axes:
            along = dist.get_process_group_ranks(axis.group)
            members = [member + other - me for member in members for other in along]
        return members

    def store(self) -> Any:
        """A key-value store that these ranks have to themselves."""
        if len(self.axes) == 1:
            return self.axes[0].group.get_group_store()
        members, world = self.members(), dist.group.WORLD
        assert world is not None
        # The hash of integers is the same in every process.
        return dist.PrefixStore(f"tsharded/crowd/{hash(tuple(members))}", world.get_group_store())
