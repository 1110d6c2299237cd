"""Tells the desync detector which collectives a model is about to run, in words for its errors."""

import zlib
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext

from tsharded._compat import _autograd, _c10d
from tsharded.comm.mesh import ShardMesh
from tsharded.comm.subgroups import groups_within
from tsharded.desync import registry
from tsharded.desync.announce import YEAR
from tsharded.desync.diagnosis import Tag
from tsharded.desync.tracker import SequenceTracker
from tsharded.params.param import ShardedParam
from tsharded.runtime.formats import GatherLayout

_FIRST_USE = Tag("calling a model for the first time", "a copy")


class CollectiveTagger:
    """Speaks for one model, whose units go by their paths. Models on one mesh share a tracker."""

    _made = 0  # How many this process has made, copies included.

    def __init__(self, mesh: ShardMesh) -> None:
        self._mesh = mesh
        self._is_trivial = mesh.is_trivial
        if not self._is_trivial:
            CollectiveTagger._made += 1
        self._serial = CollectiveTagger._made
        self._model_name = ""
        self._tags: dict[Hashable, Tag] = {}  # Each is worded once, and not in every step.
        self.tracker: SequenceTracker | None = None
        # Enter this around all that may block, so that the watchdog can end a wait with an error.
        self.waiting: AbstractContextManager[None] = nullcontext()

    def introduce(self, timeout: float | None) -> None:
        """Join the tracker as a model is sharded. Every rank must call this."""
        if self._is_trivial:
            return
        tracker = self.tracker = self._join()
        tracker.models += 1
        self._model_name = f"sharded model {tracker.models}"
        if timeout is not None:
            tracker.timeout = timeout
            # A process group that gave up first would end the process without naming the cause.
            groups = self._mesh.device_mesh.get_all_groups() + groups_within(self._mesh.shard)
            for group in groups:
                if _c10d.timeout_of(group, self._mesh.device) < timeout + registry.MARGIN:
                    _c10d.set_timeout(group, min(timeout + registry.MARGIN, YEAR))

    def announce_all_gathers(self, unit: str, layouts: Sequence[GatherLayout]) -> None:
        """`unit` is about to compute, and `layouts` are all-gathered for it or for the next."""
        if self._is_trivial:
            return
        in_forward = _autograd.running_backward() is None
        key = (unit, in_forward, *layouts)
        if key not in self._tags:
            doing = "calling" if in_forward else "in the backward of"
            gathered = " and ".join(map(_layout_name, layouts)) or "nothing"
            self._tags[key] = Tag(
                f"{doing} {_unit_name(unit)}", self._own_name(), f"gathering {gathered}"
            )
        self.announce(self._tags[key])

    def announce_reduction(
        self, unit: str, params: Sequence[ShardedParam], all_packed: bool
    ) -> None:
        """Ranks must also agree on which gradients go direct, or their collectives would differ."""
        if not self._is_trivial:
            direct = [] if all_packed else [param for param in params if param.direct]
            self.announce_collective("reducing the gradients of {}", unit, [*params, *direct])

    def announce_collective(self, doing: str, unit: str, params: Sequence[ShardedParam]) -> None:
        """For a collective over `params`. `doing` describes it, with {} for the unit's name."""
        if self._is_trivial:
            return
        key = (doing, unit, *params)
        if key not in self._tags:
            words = doing.format(_unit_name(unit))
            self._tags[key] = Tag(words, self._own_name(), _summary(params))
        self.announce(self._tags[key])

    def announce_edit(self, params: Sequence[ShardedParam]) -> None:
        """Each rank keeps an edit of its own rows, so one that rank 0 alone makes would be lost."""
        if self.tracker is not None and params:
            doing = f"editing '{params[0].path}'" + (" and other weights" if params[1:] else "")
            self.announce(Tag(doing, detail=_summary(params)))

    def announce(self, tag: Tag) -> None:
        assert self.tracker is not None
        self.tracker.announce(tag)

    def _own_name(self) -> str:
        if self.tracker is None:  # Only `shard` calls `introduce`, so this model is a copy.
            self.tracker = self._introduce_copy()
        return self._model_name

    def _introduce_copy(self) -> SequenceTracker:
        """Number a copy of a model as it is first used, since one rank may make one on its own.

        If one rank began with its teacher and another with its reference, the two would share a
        number, and each all-gather would mix their weights. So ranks compare the order in which
        they made their copies.
        """
        tracker = self._join()
        tracker.meet(_FIRST_USE)
        made_later = [serial > self._serial for serial in tracker.copies]
        report = (CollectiveTagger._made, self._serial, made_later)
        with tracker:
            totals, serials, orders = zip(*self._mesh.all_gather_object(report), strict=True)
        other_order = any(order != made_later for order in orders)
        other_copy = len(set(totals)) == 1 and len(set(serials)) > 1
        if other_order or other_copy:
            raise RuntimeError(
                "the ranks are calling different copies of a sharded model. Make the copies in the "
                "same order on every rank, and call them in the same order."
            )
        tracker.copies.append(self._serial)
        self._model_name = f"copied model {len(tracker.copies)}"
        return tracker

    def _join(self) -> SequenceTracker:
        tracker = registry.join(self._mesh)
        self.waiting = tracker
        return tracker


def _unit_name(path: str) -> str:
    return f"'{path}'" if path else "the root"


def _layout_name(layout: GatherLayout) -> str:
    return _unit_name(layout.path) + ("" if layout.is_plain else " in its compute formats")


def _summary(params: Sequence[ShardedParam]) -> str:
    paths = [param.path for param in params]
    return f"{len(set(paths))} parameters, set {zlib.crc32(repr(paths).encode()):x}"
