"""Smaller groups within the sharding ranks, for expert and context parallelism.

With 8 ranks and a size of 4, rank 5 has the neighbours 4, 5, 6 and 7, and the counterparts 1 and 5.
"""

from weakref import WeakKeyDictionary

import torch.distributed as dist

from tsharded.comm.mesh import MeshAxis

# A group costs a communicator and its buffers, so all models on the same ranks share them.
_made: WeakKeyDictionary[dist.ProcessGroup, dict[range, MeshAxis]] = WeakKeyDictionary()


def neighbours(axis: MeshAxis, size: int) -> MeshAxis:
    """This rank's run of `size` consecutive ranks. Every rank of `axis` must call this.

    The group is new even if it has all ranks, so that its traffic never waits behind a prefetch.
    """
    first = axis.rank - axis.rank % size
    return _subgroup(axis, range(first, first + size))


def counterparts(axis: MeshAxis, size: int) -> MeshAxis:
    """The ranks that have this rank's place among their `neighbours`. All must call this."""
    return _subgroup(axis, range(axis.rank % size, axis.size, size))


def groups_within(axis: MeshAxis) -> list[dist.ProcessGroup]:
    """Those that have been made so far. A later one starts with the timeout of `axis`."""
    return [each.group for each in _made.get(axis.group, {}).values()]


def _subgroup(axis: MeshAxis, places: range) -> MeshAxis:
    made = _made.setdefault(axis.group, {})
    if places not in made:
        made[places] = axis.new_subgroup(places)
    return made[places]
