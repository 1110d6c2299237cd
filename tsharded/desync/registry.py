"""This process's ledgers: one for each set of ranks that does something together."""

import os
import secrets
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tsharded._compat import _c10d
from tsharded.comm.mesh import ShardMesh
from tsharded.desync.tracker import SequenceTracker
from tsharded.desync.watchdog import Watchdog

MARGIN = 30  # Seconds by which we give up before a process group does: NCCL's ends the process.

# By process, as a fork has no threads, and by the ledger's members.
_watchdogs: dict[tuple[int, tuple[int, ...]], Watchdog] = {}
_members: WeakKeyDictionary[DeviceMesh, tuple[int, ...]] = WeakKeyDictionary()


def join(mesh: ShardMesh) -> SequenceTracker:
    """The ledger of `mesh`, which is started if there is none. All its ranks must call this."""
    # A crowd is larger than its mesh if it spans the stages of a pipeline.
    spans_stages = mesh.size > mesh.device_mesh.size()
    members = tuple(sorted(mesh.members())) if spans_stages else _members_of(mesh.device_mesh)
    ledger = _find(members)
    if ledger is None:
        patience = min(_c10d.timeout_of(axis.group, mesh.device) for axis in mesh.axes)
        name = new_store_prefix(mesh)
        ledger = SequenceTracker(members, name, default_timeout(patience))
        store = _c10d.connect_again(ledger.world().get_group_store())
        watchdog = Watchdog(ledger, dist.PrefixStore(name, store))
        mesh.all_gather_object(None)  # Every rank's status is in the store from here on.
        _watchdogs[os.getpid(), members] = watchdog
    if spans_stages and (of_stage := tracker_of(mesh.device_mesh)):
        ledger.timeout = of_stage.timeout
    ledger.use_device(mesh.device)
    return ledger


def new_store_prefix(mesh: ShardMesh) -> str:
    """Agree on a prefix for keys in the store that nothing has used. All ranks must call this.

    It is random, because a store outlives a restart by torchrun, and so do the keys in it.
    """
    return mesh.all_gather_object(f"tsharded-{secrets.token_hex(8)}")[0]


def default_timeout(of_group: float) -> float:
    return max(of_group - MARGIN, of_group / 2)


def is_empty() -> bool:
    return not _watchdogs


def tracker_of(device_mesh: DeviceMesh) -> SequenceTracker | None:
    return _find(_members_of(device_mesh)) if _watchdogs else None


def watchdogs() -> list[Watchdog]:
    return [watchdog for (process, _), watchdog in _watchdogs.items() if process == os.getpid()]


def _find(members: tuple[int, ...]) -> SequenceTracker | None:
    watchdog = _watchdogs.get((os.getpid(), members))
    return watchdog.ledger if watchdog and watchdog.ledger.alive else None


def _members_of(device_mesh: DeviceMesh) -> tuple[int, ...]:
    if device_mesh not in _members:
        real = isinstance(device_mesh.get_group(0), dist.ProcessGroup)  # Those of `plan` are not.
        _members[device_mesh] = tuple(sorted(device_mesh.mesh.flatten().tolist())) if real else ()
    return _members[device_mesh]
