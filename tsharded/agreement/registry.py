"""This process's ledgers: one for each set of ranks that does something together."""

import os
import secrets
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tsharded.agreement import _c10d
from tsharded.agreement.ledger import Ledger
from tsharded.agreement.watchdog import Watchdog
from tsharded.crowd import Crowd

MARGIN = 30  # Seconds by which we give up before a process group does: NCCL's ends the process.

# By process, as a fork has no threads, and by the ledger's members.
_watchdogs: dict[tuple[int, tuple[int, ...]], Watchdog] = {}
_members: WeakKeyDictionary[DeviceMesh, tuple[int, ...]] = WeakKeyDictionary()


def join(crowd: Crowd) -> Ledger:
    """The ledger of `crowd`, which is started if there is none. All its ranks must call this."""
    ranks = crowd.axes[-1]
    # A crowd is larger than its mesh if it spans the stages of a pipeline.
    spans_stages = crowd.world > ranks.mesh.size()
    members = tuple(sorted(crowd.members())) if spans_stages else _members_of(ranks.mesh)
    ledger = _find(members)
    if ledger is None:
        patience = min(_c10d.timeout_of(axis.group, ranks.device) for axis in crowd.axes)
        # A store outlives a restart by torchrun.
        name = crowd.exchange(f"tsharded-{secrets.token_hex(8)}")[0]
        ledger = Ledger(members, name, default_timeout(patience))
        store = _c10d.connect_again(ledger.world().get_group_store())
        watchdog = Watchdog(ledger, dist.PrefixStore(name, store))
        crowd.exchange(None)  # Every rank's status is in the store from here on.
        _watchdogs[os.getpid(), members] = watchdog
    if spans_stages and (of_stage := ledger_of(ranks.mesh)):
        ledger.timeout = of_stage.timeout
    ledger.use_device(ranks.device)
    return ledger


def default_timeout(of_group: float) -> float:
    return max(of_group - MARGIN, of_group / 2)


def is_empty() -> bool:
    return not _watchdogs


def ledger_of(mesh: DeviceMesh) -> Ledger | None:
    return _find(_members_of(mesh)) if _watchdogs else None


def watchdogs() -> list[Watchdog]:
    return [watchdog for (process, _), watchdog in _watchdogs.items() if process == os.getpid()]


def _find(members: tuple[int, ...]) -> Ledger | None:
    watchdog = _watchdogs.get((os.getpid(), members))
    return watchdog.ledger if watchdog and watchdog.ledger.alive else None


def _members_of(mesh: DeviceMesh) -> tuple[int, ...]:
    if mesh not in _members:
        real = isinstance(mesh.get_group(0), dist.ProcessGroup)  # Those of `plan` are not.
        _members[mesh] = tuple(sorted(mesh.mesh.flatten().tolist())) if real else ()
    return _members[mesh]
