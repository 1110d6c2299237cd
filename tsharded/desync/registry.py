"""This process's trackers: one for each set of ranks that runs collectives together."""

import os
import secrets
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tsharded._compat import _c10d
from tsharded.comm.mesh import ShardMesh
from tsharded.desync.tracker import SequenceTracker
from tsharded.desync.watchdog import Watchdog

# Seconds by which our timeout comes before a process group's. NCCL's ends the process, which would
# leave no time for an error that names the cause.
MARGIN = 30

# By process id, since a fork inherits no threads, and by the tracker's members.
_watchdogs: dict[tuple[int, tuple[int, ...]], Watchdog] = {}
_members: WeakKeyDictionary[DeviceMesh, tuple[int, ...]] = WeakKeyDictionary()


def join(mesh: ShardMesh) -> SequenceTracker:
    """Return the tracker of `mesh`, or start one if there is none. Every rank must call this."""
    # A device mesh has no dimension for the stages of a pipeline.
    spans_stages = mesh.size > mesh.device_mesh.size()
    members = tuple(sorted(mesh.members())) if spans_stages else _members_of(mesh.device_mesh)
    tracker = _find(members) or _start(mesh, members)
    if spans_stages:
        stage_tracker = tracker_of(mesh.device_mesh)
        if stage_tracker is not None:
            tracker.timeout = stage_tracker.timeout
    tracker.use_device(mesh.device)
    return tracker


def _start(mesh: ShardMesh, members: tuple[int, ...]) -> SequenceTracker:
    group_timeout = min(_c10d.timeout_of(axis.group, mesh.device) for axis in mesh.axes)
    tracker = SequenceTracker(members, new_store_prefix(mesh), default_timeout(group_timeout))
    assert dist.group.WORLD is not None
    store = _c10d.connect_again(dist.group.WORLD.get_group_store())
    watchdog = Watchdog(tracker, dist.PrefixStore(tracker.store_prefix, store))
    # From here on every rank's status is in the store. Reading one that is missing would block.
    mesh.all_gather_object(None)
    _watchdogs[os.getpid(), members] = watchdog
    return tracker


def new_store_prefix(mesh: ShardMesh) -> str:
    """Agree on a prefix for keys in the store that nothing has used. All ranks must call this.

    It is random, because a store outlives a restart by torchrun, and so do the keys in it.
    """
    return mesh.all_gather_object(f"tsharded-{secrets.token_hex(8)}")[0]


def default_timeout(group_timeout: float) -> float:
    return max(group_timeout - MARGIN, group_timeout / 2)


def is_empty() -> bool:
    return not _watchdogs


def tracker_of(device_mesh: DeviceMesh) -> SequenceTracker | None:
    return _find(_members_of(device_mesh)) if _watchdogs else None


def watchdogs() -> list[Watchdog]:
    return [watchdog for (process, _), watchdog in _watchdogs.items() if process == os.getpid()]


def _find(members: tuple[int, ...]) -> SequenceTracker | None:
    watchdog = _watchdogs.get((os.getpid(), members))
    return watchdog.tracker if watchdog and watchdog.tracker.alive else None


def _members_of(device_mesh: DeviceMesh) -> tuple[int, ...]:
    if device_mesh not in _members:
        # The planner's meshes have stand-ins for groups, and must never find a real tracker.
        is_real = isinstance(device_mesh.get_group(0), dist.ProcessGroup)
        ranks = device_mesh.mesh.flatten().tolist() if is_real else []
        _members[device_mesh] = tuple(sorted(ranks))
    return _members[device_mesh]
