"""Where the rest of tsharded says what it is about to do with the other ranks."""

import os
import secrets
import zlib
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tsharded import _torch
from tsharded.agreement import _c10d
from tsharded.agreement.ledger import Ledger
from tsharded.agreement.verdict import Tag
from tsharded.agreement.watchdog import Watchdog
from tsharded.param import Param
from tsharded.ranks import Ranks
from tsharded.reduce import Plan
from tsharded.schedule import Actions, Verb
from tsharded.unit import Unit

_MARGIN = 30  # Seconds by which we give up before a process group does: NCCL's ends the process.
_YEAR = 365 * 24 * 3600
_STEP = Tag("stepping an optimizer")

_ledgers: dict[tuple[int, tuple[int, ...]], Ledger] = {}  # By process, as a fork has no threads.
_members: WeakKeyDictionary[DeviceMesh, tuple[int, ...]] = WeakKeyDictionary()


class Voice:
    """One model's part in the ledger of its ranks."""

    def __init__(self, ranks: Ranks, units: Sequence[Unit]) -> None:
        self._ranks, self._units, self._name = ranks, units, ""
        self._tags: dict[Hashable, Tag] = {}
        self.alone = ranks.crowd.alone
        self.ledger: Ledger | None = None
        self.waiting: AbstractContextManager[None] = nullcontext()  # Around all that may block.

    def introduce(self, timeout: float | None) -> None:
        """Every rank must call this, as a model is sharded."""
        if self.alone:
            return
        ledger = self.ledger = self._join()
        ledger.models += 1
        self._name = f"sharded model {ledger.models}"
        if timeout is not None:
            ledger.timeout = timeout
            for group in self._ranks.mesh.get_all_groups():
                if _c10d.timeout_of(group, self._ranks.device) < timeout + _MARGIN:
                    group.set_timeout(timedelta(seconds=min(timeout + _MARGIN, _YEAR)))

    def announce(self, actions: Actions, unit: Unit, plan: Plan | None) -> None:
        """`actions` reduce `unit` by `plan`, or else gather it or the one that is expected next."""
        if self.alone:
            return
        if self.ledger is None:
            # Copies are numbered as they are first used, since one rank may make one on its own.
            self.ledger = self._join()
            self.ledger.copies += 1
            self._name = f"copied model {self.ledger.copies}"
        gathered = [action.unit for action in actions if action.verb is Verb.GATHER]
        forward = _torch.running_backward() is None
        key = plan or (unit, forward, *gathered)
        if key not in self._tags:
            self._tags[key] = self._tag(unit, plan, forward, gathered)
        self.ledger.announce(self._tags[key])

    def announce_average(self, unit: Unit, params: tuple[Param, ...]) -> None:
        """Over the replicas. The unit's reduction has been announced, so there is a ledger."""
        if self.ledger is not None:
            if params not in self._tags:
                doing = f"averaging the gradients of {_name(unit)} over the replicas"
                self._tags[params] = Tag(doing, self._name, _summary(params))
            self.ledger.announce(self._tags[params])

    def _tag(self, unit: Unit, plan: Plan | None, forward: bool, gathered: list[int]) -> Tag:
        if plan is not None:
            detail = _summary(plan.packed, plan.direct, plan.local)
            return Tag(f"reducing the gradients of {_name(unit)}", self._name, detail)
        units = self._units
        names = [_name(units[n]) if n >= 0 else f"{_name(units[~n])} without fp8" for n in gathered]
        doing = f"calling {_name(unit)}" if forward else f"in the backward of {_name(unit)}"
        return Tag(doing, self._name, f"gathering {' and '.join(names) or 'nothing'}")

    def _join(self) -> Ledger:
        ranks = self._ranks
        ledger = _ledger_of(ranks.mesh)
        if ledger is None:
            patience = min(_c10d.timeout_of(g, ranks.device) for g in ranks.mesh.get_all_groups())
            ledger = Ledger(_members_of(ranks.mesh), max(patience - _MARGIN, patience / 2))
            # A store outlives a restart by torchrun.
            prefix = ranks.crowd.exchange(f"tsharded-{secrets.token_hex(8)}")[0]
            store = _c10d.connect_again(ledger.world().get_group_store())
            Watchdog(ledger, dist.PrefixStore(prefix, store))
            ranks.crowd.exchange(None)  # Every rank's status is in the store from here on.
            _ledgers[os.getpid(), ledger.members] = ledger
        ledger.use_device(ranks.device)
        self.waiting = ledger
        return ledger


def together(mesh: DeviceMesh, doing: str) -> None:
    """Wait until all ranks of `mesh` have come to a call that runs collectives of its own."""
    if ledger := _ledger_of(mesh):
        ledger.announce(Tag(doing), meet=True)


def before_step(masters: Iterable[Any]) -> None:
    """A step is a meeting, unless this rank has seen its reductions finish among all ranks.

    It has not on a GPU, where the host runs ahead, nor along only one of a mesh's dimensions.
    """
    if _ledgers:
        meshes = {id(mesh): mesh for mesh in map(attrgetter("device_mesh"), masters)}
        for mesh in dict.fromkeys(meshes.values()):  # Hashing a mesh is slow.
            if ledger := _ledger_of(mesh):
                ledger.announce(_STEP, meet=mesh.device_type != "cpu" or mesh.ndim > 1)


def watched(mesh: DeviceMesh, doing: str) -> AbstractContextManager[None]:
    """For a `with` around a collective that is part of every step."""
    # Several in a row count as one, or what follows the last would be a surprise in every step.
    if (ledger := _ledger_of(mesh)) and (ledger.fault or ledger.state[0].tag != Tag(doing)):
        ledger.announce(Tag(doing))
    return ledger or nullcontext()


def _ledger_of(mesh: DeviceMesh) -> Ledger | None:
    ledger = _ledgers.get((os.getpid(), _members_of(mesh))) if _ledgers else None
    return ledger if ledger and ledger.alive else None


def _members_of(mesh: DeviceMesh) -> tuple[int, ...]:
    if mesh not in _members:
        real = isinstance(mesh.get_group(0), dist.ProcessGroup)  # Those of `plan` are not.
        _members[mesh] = tuple(sorted(mesh.mesh.flatten().tolist())) if real else ()
    return _members[mesh]


def _name(unit: Unit) -> str:
    return f"'{unit.path}'" if unit.path else "the root"


def _summary(*lists: Sequence[Param]) -> str:
    paths = [[param.path for param in params] for params in lists]
    return f"{sum(map(len, paths))} parameters, set {zlib.crc32(repr(paths).encode()):x}"
