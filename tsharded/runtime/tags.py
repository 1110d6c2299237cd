"""Tells the desync detector which collective a model is about to run."""

import zlib
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext

from tsharded._compat import _autograd, _c10d
from tsharded.comm.mesh import ShardMesh
from tsharded.desync import registry
from tsharded.desync.announce import YEAR
from tsharded.desync.diagnosis import Tag
from tsharded.desync.tracker import SequenceTracker
from tsharded.params.param import ShardedParam
from tsharded.runtime.reduce_scatter import Plan
from tsharded.runtime.schedule import Actions, Verb
from tsharded.runtime.unit import Unit

_FIRST_USE = Tag("calling a model for the first time", "a copy")


class CollectiveTagger:
    """One model's part in the ledger of its ranks."""

    _made = 0  # In this process, for models that share their ranks.

    def __init__(self, mesh: ShardMesh, units: Sequence[Unit]) -> None:
        self._mesh, self._units, self._name = mesh, units, ""
        self._tags: dict[Hashable, Tag] = {}
        self.is_trivial = mesh.is_trivial
        if not self.is_trivial:
            CollectiveTagger._made += 1
        self._serial = CollectiveTagger._made
        self.ledger: SequenceTracker | None = None
        self.waiting: AbstractContextManager[None] = nullcontext()  # Around all that may block.

    def introduce(self, timeout: float | None) -> None:
        """Every rank must call this, as a model is sharded."""
        if self.is_trivial:
            return
        ledger = self.ledger = self._join()
        ledger.models += 1
        self._name = f"sharded model {ledger.models}"
        if timeout is not None:
            ledger.timeout = timeout
            for group in self._mesh.device_mesh.get_all_groups():
                if _c10d.timeout_of(group, self._mesh.device) < timeout + registry.MARGIN:
                    _c10d.set_timeout(group, min(timeout + registry.MARGIN, YEAR))

    def announce(self, actions: Actions, unit: Unit, plan: Plan | None) -> None:
        """`actions` reduce `unit` by `plan`, or else gather it or the one that is expected next."""
        if self.is_trivial:
            return
        if self.ledger is None:
            self.ledger = self._introduce_copy()
        gathered = [action.unit for action in actions if action.verb is Verb.GATHER]
        forward = _autograd.running_backward() is None
        key = plan or (unit, forward, *gathered)
        if key not in self._tags:
            self._tags[key] = self._tag(unit, plan, forward, gathered)
        self.ledger.announce(self._tags[key])

    def announce_average(self, unit: Unit, params: tuple[ShardedParam, ...]) -> None:
        """Over the replicas. The unit's reduction has been announced, so there is a ledger."""
        if self.ledger is not None:
            if params not in self._tags:
                doing = f"averaging the gradients of {_name(unit)} over the replicas"
                self._tags[params] = Tag(doing, self._name, _summary(params))
            self.ledger.announce(self._tags[params])

    def announce_edit(self, params: Sequence[ShardedParam]) -> None:
        """Each rank keeps an edit of its own rows, so one that rank 0 alone makes would be lost."""
        if self.ledger is not None and params:
            doing = f"editing '{params[0].path}'" + (" and other weights" if params[1:] else "")
            self.ledger.announce(Tag(doing, detail=_summary(params)))

    def _introduce_copy(self) -> SequenceTracker:
        """Copies are numbered as they are first used, since one rank may make one on its own.

        If one rank began with its teacher and another with its reference, the two would share a
        number, and each gather would mix their weights. So ranks compare the order of making.
        """
        ledger = self._join()
        ledger.meet(_FIRST_USE)
        made_later = [serial > self._serial for serial in ledger.copies]
        with ledger:
            reports = self._mesh.all_gather_object(
                (CollectiveTagger._made, self._serial, made_later)
            )
        totals, serials, orders = zip(*reports, strict=True)
        if orders.count(made_later) < len(orders) or len(set(totals)) == 1 < len(set(serials)):
            raise RuntimeError(
                "the ranks are calling different copies of a sharded model. Make the copies in the "
                "same order on every rank, and call them in the same order."
            )
        ledger.copies.append(self._serial)
        self._name = f"copied model {len(ledger.copies)}"
        return ledger

    def _tag(self, unit: Unit, plan: Plan | None, forward: bool, gathered: list[int]) -> Tag:
        if plan is not None:
            detail = _summary(plan.packed, plan.direct, plan.local)
            return Tag(f"reducing the gradients of {_name(unit)}", self._name, detail)
        units = self._units
        names = [_name(units[n]) if n >= 0 else f"{_name(units[~n])} without fp8" for n in gathered]
        doing = f"calling {_name(unit)}" if forward else f"in the backward of {_name(unit)}"
        return Tag(doing, self._name, f"gathering {' and '.join(names) or 'nothing'}")

    def _join(self) -> SequenceTracker:
        ledger = self.waiting = registry.join(self._mesh)
        return ledger


def _name(unit: Unit) -> str:
    return f"'{unit.path}'" if unit.path else "the root"


def _summary(*lists: Sequence[ShardedParam]) -> str:
    paths = [[param.path for param in params] for params in lists]
    return f"{sum(map(len, paths))} parameters, set {zlib.crc32(repr(paths).encode()):x}"
