"""Where the rest of tsharded says what it is about to do with the other ranks."""

import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, TypeVar

from torch.distributed.device_mesh import DeviceMesh

from tsharded import _torch
from tsharded.agreement import _c10d, registry
from tsharded.agreement.ledger import Ledger
from tsharded.agreement.progress import slow_work
from tsharded.agreement.verdict import Tag
from tsharded.crowd import Crowd
from tsharded.param import Param
from tsharded.ranks import Ranks
from tsharded.reduce import Plan
from tsharded.schedule import Actions, Verb
from tsharded.unit import Unit

_YEAR = 365 * 24 * 3600
_STEP = Tag("stepping an optimizer")
_FIRST_USE = Tag("calling a model for the first time", "a copy")

T = TypeVar("T")


class Voice:
    """One model's part in the ledger of its ranks."""

    _made = 0  # In this process, for models that share their ranks.

    def __init__(self, ranks: Ranks, units: Sequence[Unit]) -> None:
        self._ranks, self._units, self._name = ranks, units, ""
        self._tags: dict[Hashable, Tag] = {}
        self.alone = ranks.crowd.alone
        if not self.alone:
            Voice._made += 1
        self._serial = Voice._made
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
                if _c10d.timeout_of(group, self._ranks.device) < timeout + registry.MARGIN:
                    _c10d.set_timeout(group, min(timeout + registry.MARGIN, _YEAR))

    def announce(self, actions: Actions, unit: Unit, plan: Plan | None) -> None:
        """`actions` reduce `unit` by `plan`, or else gather it or the one that is expected next."""
        if self.alone:
            return
        if self.ledger is None:
            self.ledger = self._introduce_copy()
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

    def announce_edit(self, params: Sequence[Param]) -> None:
        """Each rank keeps an edit of its own rows, so one that rank 0 alone makes would be lost."""
        if self.ledger is not None and params:
            doing = f"editing '{params[0].path}'" + (" and other weights" if params[1:] else "")
            self.ledger.announce(Tag(doing, detail=_summary(params)))

    def _introduce_copy(self) -> Ledger:
        """Copies are numbered as they are first used, since one rank may make one on its own.

        If one rank began with its teacher and another with its reference, the two would share a
        number, and each gather would mix their weights. So ranks compare the order of making.
        """
        ledger = self._join()
        ledger.meet(_FIRST_USE)
        made_later = [serial > self._serial for serial in ledger.copies]
        with ledger:
            reports = self._ranks.crowd.exchange((Voice._made, self._serial, made_later))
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

    def _join(self) -> Ledger:
        ledger = self.waiting = registry.join(self._ranks.crowd)
        return ledger


def together(mesh: DeviceMesh, doing: str) -> None:
    """Wait until all ranks of `mesh` have come to a call that runs collectives of its own."""
    if ledger := registry.ledger_of(mesh):
        ledger.announce(Tag(doing), meet=True)


def gather_after_work(crowd: Crowd, doing: str, value: T) -> list[T]:
    """Every rank's `value`, however long each has worked for it. See Note [Slow is not stuck]."""
    if crowd.alone:
        return crowd.exchange(value)
    ledger = registry.join(crowd)
    groups = [axis.group for axis in crowd.axes]
    device = crowd.axes[-1].device
    with ExitStack() as stack:
        if all(_c10d.is_gloo(group, device) for group in groups):
            # gloo waits on the host too, and unlike a meeting it notices a killed rank at once.
            ledger.announce(Tag(doing))
            for group in groups:
                stack.callback(_c10d.set_timeout, group, _c10d.timeout_of(group, device))
                _c10d.set_timeout(group, _YEAR)
        else:
            ledger.meet(Tag(doing))
        stack.enter_context(ledger)
        return crowd.exchange(value)


@contextmanager
def working_together(crowd: Crowd, doing: str) -> Iterator[None]:
    """For slow work on every rank, which all must have finished before the next collective."""
    try:
        with slow_work():
            yield
    except Exception:  # The caller may go on, and must then be in step with the others.
        gather_after_work(crowd, doing, None)
        raise
    gather_after_work(crowd, doing, None)


def note_background_save(mesh: DeviceMesh, save: Future[None]) -> None:
    """Until `save` has ended, ranks meet before the first collective of each step.

    One rank may stop between two steps to wait for the save. The others must not wait for that rank
    inside a collective: see Note [Slow is not stuck]. Every rank must call this.
    """
    if ledger := registry.ledger_of(mesh):
        ledger.background_save = save
        ledger.meets_next = True


def before_step(masters: Iterable[Any]) -> None:
    """A step is a meeting, unless this rank has seen its reductions finish among all ranks.

    It has not on a GPU, where the host runs ahead, nor along only one of a mesh's dimensions.
    """
    if not registry.is_empty():
        meshes = {id(mesh): mesh for mesh in map(attrgetter("device_mesh"), masters)}
        for mesh in dict.fromkeys(meshes.values()):  # Hashing a mesh is slow.
            if ledger := registry.ledger_of(mesh):
                ledger.announce(_STEP, meet=mesh.device_type != "cpu" or mesh.ndim > 1)
                if ledger.background_save is not None:
                    ledger.meets_next = True


def watched(mesh: DeviceMesh, doing: str) -> AbstractContextManager[None]:
    """For a `with` around a collective that is part of every step."""
    # Several in a row count as one, or what follows the last would be a surprise in every step.
    if (ledger := registry.ledger_of(mesh)) and (ledger.fault or ledger.state[0].tag != Tag(doing)):
        ledger.announce(Tag(doing))
    return ledger or nullcontext()


def _name(unit: Unit) -> str:
    return f"'{unit.path}'" if unit.path else "the root"


def _summary(*lists: Sequence[Param]) -> str:
    paths = [[param.path for param in params] for params in lists]
    return f"{sum(map(len, paths))} parameters, set {zlib.crc32(repr(paths).encode()):x}"
