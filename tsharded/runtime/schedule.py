"""The order of work on the streams: events in, actions out. Plain Python.

Every kernel and every allocation is on the compute stream; only collectives run beside it. So a
buffer needs two waits. The side stream waits for the kernel that filled it, and the compute
stream waits for the collective before it reads the result or lets the memory go.

Decisions depend on nothing but the events, so ranks that see the same events issue the same
collectives in the same order.
"""

from collections.abc import Hashable
from enum import Enum, StrEnum, auto
from functools import cache
from typing import NamedTuple


class Stream(StrEnum):
    COMPUTE = auto()
    GATHER = auto()
    REDUCE = auto()
    REPLICAS = auto()
    UPLOAD = auto()  # This and the next two serve offload alone.
    DOWNLOAD = auto()
    HOST = auto()  # The calling thread.


class Verb(Enum):
    __hash__ = object.__hash__  # Enum's own is written in Python.

    PACK = auto()  # Allocate what the gather fills, and cast this rank's shards into it.
    GATHER = auto()
    UNFLATTEN = auto()  # Fill the gathered weights that did not come directly.
    RELEASE = auto()  # Let the gather buffer go.
    FREE = auto()  # Let the gathered weights go.
    PACK_GRADS = auto()  # Allocate the reduce buffers, and pack what does not go directly.
    REDUCE = auto()
    DELIVER = auto()  # Finish and hand over the gradients, and let the reduce buffers go.
    WAIT = auto()  # Hold `stream` back until the unit's action `after` has finished.
    PACK_SHARDS = auto()  # Copy delivered gradients into one buffer, for the replicas' average.
    AVERAGE = auto()
    UNPACK_SHARDS = auto()
    STAGE = auto()  # Allocate room on the device for offloaded masters.
    UPLOAD = auto()
    UNSTAGE = auto()
    DOWNLOAD = auto()  # Copy delivered gradients to the host.
    SETTLE = auto()  # Hand them over there, and let them go on the device.


class Action(NamedTuple):
    verb: Verb
    unit: int
    stream: Stream = Stream.COMPUTE
    after: Verb | None = None


Actions = tuple[Action, ...]


class Visit(NamedTuple):
    unit: int
    gathers: bool


class Schedule:
    """Prefetches one unit ahead, and keeps at most one reduction in flight.

    A *pass* is an outermost forward or backward. Each is expected to visit units in the order of
    the last pass of its kind that began at the same unit. A wrong guess costs one gather.

    A single rank has no collective to hide. It fills weights when they are needed and delivers
    gradients when they are ready, all on the compute stream.
    """

    def __init__(self, single_rank: bool) -> None:
        self._single_rank = single_rank
        self._history: dict[tuple[Hashable, int], list[Visit]] = {}
        self._kind: Hashable = None
        self._visits: list[Visit] = []
        self._cursor = 0
        self._prefetched: int | None = None
        self._reducing: int | None = None

    def pass_starts(self, kind: Hashable) -> None:
        self._kind, self._visits, self._cursor = kind, [], 0

    def unit_starts(self, unit: int, gathers: bool) -> Actions:
        """`unit` is about to compute. Unless it `gathers`, its weights are there already."""
        self._visits.append(Visit(unit, gathers))
        upcoming = self._predict(unit)
        if self._single_rank:
            return _fill_in_place(unit) if gathers else ()
        actions: Actions = ()
        if gathers:
            if self._prefetched == unit:
                self._prefetched = None
            else:
                actions += self._drop_gather() + _start_gather(unit)
        # The next gather is queued before the wait for this one, so the network never idles.
        # A unit does not prefetch itself: its forward may edit its weights.
        if upcoming is not None and upcoming not in (unit, self._prefetched):
            actions += self._drop_gather() + _start_gather(upcoming)
            self._prefetched = upcoming
        if gathers:
            actions += _finish_gather(unit, wanted=True)
        return actions

    def unit_ends(self, unit: int) -> Actions:
        return _free(unit)

    def gradients_ready(self, unit: int) -> Actions:
        # Finishing the last reduction first bounds memory to one set of reduce buffers.
        actions = self._finish_reducing() + self._start_reducing(unit)
        if self._single_rank:
            actions += self._finish_reducing()
        return actions

    def gradients_needed(self) -> Actions:
        return self._finish_reducing()

    def pass_ends(self) -> Actions:
        # A prefetch must not outlive its pass: the masters may change before the next.
        if self._visits:
            self._history[self._kind, self._visits[0].unit] = self._visits
        return self.drop_prefetch()

    def drop_prefetch(self) -> Actions:
        """The masters may be about to change."""
        return self._drop_gather()

    def _predict(self, unit: int) -> int | None:
        """The next unit that was gathered after this point last time."""
        past = self._past()
        for here in range(self._cursor, len(past)):
            if past[here].unit == unit:
                self._cursor = here + 1
                for later in range(here + 1, len(past)):
                    if past[later].gathers:
                        return past[later].unit
                break
        return None

    def _past(self) -> list[Visit]:
        return self._history.get((self._kind, self._visits[0].unit), [])

    def _start_reducing(self, unit: int) -> Actions:
        self._reducing = unit
        return (Action(Verb.PACK_GRADS, unit),) if self._single_rank else _start_reduction(unit)

    def _finish_reducing(self) -> Actions:
        unit, self._reducing = self._reducing, None
        if unit is None:
            return ()
        return (Action(Verb.DELIVER, unit),) if self._single_rank else _finish_reduction(unit)

    def _drop_gather(self) -> Actions:
        unit, self._prefetched = self._prefetched, None
        return () if unit is None else _finish_gather(unit, wanted=False)


@cache
def _start_gather(unit: int) -> Actions:
    return (
        Action(Verb.PACK, unit),
        Action(Verb.WAIT, unit, Stream.GATHER, after=Verb.PACK),
        Action(Verb.GATHER, unit, Stream.GATHER),
    )


@cache
def _finish_gather(unit: int, wanted: bool) -> Actions:
    uses = [Action(Verb.UNFLATTEN, unit)] if wanted else []
    return Action(Verb.WAIT, unit, after=Verb.GATHER), *uses, Action(Verb.RELEASE, unit)


@cache
def _fill_in_place(unit: int) -> Actions:
    return Action(Verb.PACK, unit), Action(Verb.UNFLATTEN, unit), Action(Verb.RELEASE, unit)


@cache
def _free(unit: int) -> Actions:
    return (Action(Verb.FREE, unit),)


@cache
def _start_reduction(unit: int) -> Actions:
    return (
        Action(Verb.PACK_GRADS, unit),
        Action(Verb.WAIT, unit, Stream.REDUCE, after=Verb.PACK_GRADS),
        Action(Verb.REDUCE, unit, Stream.REDUCE),
    )


@cache
def _finish_reduction(unit: int) -> Actions:
    return Action(Verb.WAIT, unit, after=Verb.REDUCE), Action(Verb.DELIVER, unit)
