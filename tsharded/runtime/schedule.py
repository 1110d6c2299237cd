"""Decides the order of all transfers: events go in, and actions come out. It touches no tensor.

Note [Streams]
Every kernel and every allocation is on the compute stream. Only a transfer's `launch` runs beside
it, on that transfer's own stream. So each buffer needs just two waits, and no `record_stream`:

    compute   PREPARE --+- (other units compute) -+- WAIT, FINISH, RELEASE
                        |                         |
    side                +--------- LAUNCH --------+

Without the first, a collective could send a buffer that is not packed yet. Without the second,
compute could read a weight that has not arrived, or the allocator could hand the buffer to another
kernel while the collective still uses it.

Note [Collective order]
NCCL matches collectives by their order alone, so all ranks must launch the same ones in the same
order. Decisions here depend on nothing but the events, so ranks that see the same events do.
"""

from collections.abc import Hashable
from enum import IntEnum, auto
from typing import NamedTuple

from tsharded.runtime.formats import GatherLayout
from tsharded.runtime.transfer import GatherJob, GatherTransfer, GradJob, GradTransfer, Transfer
from tsharded.runtime.unit import Unit


class Op(IntEnum):  # Unlike a plain Enum, it is hashed without a call into Python.
    PREPARE = auto()  # These four call the method of the same name in `Work`.
    LAUNCH = auto()
    FINISH = auto()
    RELEASE = auto()
    WAIT = auto()  # Hold the compute stream back until the launch has finished.
    WAIT_ON_HOST = auto()  # Block the host until the transfer's latest launch has finished.
    POSTPONE = auto()  # Leave the rest of the chain for a later backward.
    DRAIN = auto()  # Tell the transfer that no more work is coming soon.


class Action(NamedTuple):
    op: Op
    transfer: Transfer
    job: GatherJob | GradJob


class _Visit(NamedTuple):
    """A unit's turn to compute."""

    unit: Unit
    layout: GatherLayout
    gathers: bool  # False if its weights were there already.


class _Reduction(NamedTuple):
    """A job, and how far along its reduce chain it is."""

    job: GradJob
    chain: tuple[GradTransfer, ...]
    link: int
    postpones: bool


class Schedule:
    """Hides each transfer behind other units' compute, and bounds the memory that this takes.

    A *pass* is an outermost forward or backward. Each is expected to visit the units in the order
    of the last pass of its kind that began at the same unit. While one unit computes, the next is
    being all-gathered, and the one after that is in the link before the all-gather, if its chain
    has one. A wrong guess costs a wasted all-gather, and nothing else.

    A unit's gradients move one link along their chain whenever the next unit's are ready. So each
    transfer has at most one job in flight, apart from the all-gather that compute is waiting for.
    """

    def __init__(self) -> None:
        self._history: dict[tuple[Hashable, GatherLayout], list[_Visit]] = {}
        self._kind: Hashable = None
        self._visits: list[_Visit] = []
        self._started: set[Unit] = set()
        self._cursor = 0  # How far this pass has followed the last one of its kind.
        self._has_long_chains = False  # Whether any unit so far has a link before its all-gather.
        self._has_dealt_units = False  # Whether any unit so far has an all-gather of its own.
        self._gathering: dict[GatherTransfer, tuple[_Visit, GatherJob]] = {}
        self._reducing: dict[GradTransfer, _Reduction] = {}
        # Transfers that may still be reading masters in host memory, with their latest layout.
        self._reading_host: dict[GatherTransfer, GatherLayout] = {}

    def pass_starts(self, kind: Hashable) -> None:
        self._kind = kind
        self._visits = []
        self._started = set()
        self._cursor = 0

    def pass_ends(self) -> list[Action]:
        if self._visits:
            self._history[self._kind, self._visits[0].layout] = self._visits
        return self.drop_prefetches()  # An optimizer may change the masters before the next pass.

    # Weights

    def unit_starts(self, unit: Unit, layout: GatherLayout, gathers: bool) -> list[Action]:
        """`unit` is about to compute. Unless it `gathers`, its weights are there already."""
        visit = _Visit(unit, layout, gathers)
        self._visits.append(visit)
        self._started.add(unit)
        if len(unit.gather) > 1:
            self._has_long_chains = True
        if unit.mesh.expert is not None:
            self._has_dealt_units = True
        expected = self._expected_after(visit)

        actions = []
        ending = []
        if gathers:
            last = unit.gather[-1]
            actions += self._gather_up_to(visit, len(unit.gather) - 1)
            _, job = self._gathering.pop(last)
            ending = [*_wait_and_finish(last, job), Action(Op.RELEASE, last, job)]
        # The next all-gather is queued before the wait for this one, so the network never idles.
        # A unit does not prefetch itself, since its forward may edit its weights.
        if expected and expected[0].layout is not layout and expected[0].unit.gather[-1].overlaps:
            actions += self._gather_up_to(expected[0], len(expected[0].unit.gather) - 1)
        actions += ending
        if self._has_dealt_units and len(expected) > 1:
            actions += self._prefetch_second(visit, *expected[:2])
        if self._has_long_chains:
            actions += self._read_ahead(visit, expected)
        return actions

    def drop_prefetches(self) -> list[Action]:
        """Give up all that was read ahead, and stop reading the masters, which may now change."""
        actions = []
        for transfer in list(self._gathering):
            actions += self._drop(transfer)
        for transfer, layout in self._reading_host.items():
            actions.append(Action(Op.WAIT_ON_HOST, transfer, GatherJob(layout)))
        self._reading_host = {}
        return actions

    def masters_will_change(self, unit: Unit) -> list[Action]:
        """As `drop_prefetches`, but only if a transfer may be reading the masters of `unit`.

        Otherwise an optimizer that steps in gradient hooks would have every unit gathered twice.
        """
        prefetched = (visit.unit.whole for visit, _ in self._gathering.values())
        return self.drop_prefetches() if self._reading_host or unit.whole in prefetched else []

    def _expected_after(self, visit: _Visit) -> list[_Visit]:
        """The next few visits that all-gathered after this point of the last such pass."""
        past = self._history.get((self._kind, self._visits[0].layout), [])
        for here in range(self._cursor, len(past)):
            if past[here].layout is visit.layout:
                self._cursor = here + 1
                count = max(len(visit.unit.gather), 1 + self._has_dealt_units)
                return _next_gathers(past, here + 1, count)
        return []

    def _prefetch_second(self, current: _Visit, first: _Visit, second: _Visit) -> list[Action]:
        """Prefetch the unit after the next too, if it has another all-gather than the next.

        A block and its dealt experts start their backwards almost at once, so neither one's compute
        could hide the other's all-gather.
        """
        chain = second.unit.gather
        is_own = chain[-1].overlaps and chain[-1] is not first.unit.gather[-1]
        if not is_own or second.unit.whole in (current.unit.whole, first.unit.whole):
            return []
        return self._gather_up_to(second, len(chain) - 1)

    def _read_ahead(self, current: _Visit, expected: list[_Visit]) -> list[Action]:
        """Start the links that come before the all-gather, for the units that are further off.

        A unit that has started in this pass may yet edit its weights, so it is not read so early.
        """
        actions = []
        for transfer, (visit, _) in list(self._gathering.items()):
            if visit.unit in self._started and transfer is not visit.unit.gather[-1]:
                actions += self._drop(transfer)

        nearer = [current.layout]
        for distance, visit in enumerate(expected):
            chain = visit.unit.gather
            # A single rank has no all-gather to start early, so the link before takes its place.
            link = len(chain) - 1 - distance - (0 if chain[-1].overlaps else 1)
            if link < 0 or visit.layout in nearer:
                break
            if link < len(chain) - 1 and visit.unit not in self._started:
                actions += self._gather_up_to(visit, link)
            nearer.append(visit.layout)
        return actions

    def _gather_up_to(self, visit: _Visit, link: int) -> list[Action]:
        """Have this link of the unit's gather chain in flight, after running those before it."""
        transfer = visit.unit.gather[link]
        if transfer in self._gathering and self._gathering[transfer][0].layout is visit.layout:
            return []
        actions = self._drop(transfer)
        if link == 0:
            job = GatherJob(visit.layout)
            actions.append(Action(Op.PREPARE, transfer, job))
        else:
            before = visit.unit.gather[link - 1]
            actions += self._gather_up_to(visit, link - 1)
            _, job = self._gathering.pop(before)
            actions += _wait_and_finish(before, job)
            actions += [Action(Op.PREPARE, transfer, job), Action(Op.RELEASE, before, job)]
        if transfer.overlaps:
            actions.append(Action(Op.LAUNCH, transfer, job))
        if transfer.uses_host_memory:
            self._reading_host[transfer] = visit.layout
        self._gathering[transfer] = visit, job
        return actions

    def _drop(self, transfer: GatherTransfer) -> list[Action]:
        """Let go of a job that was started early in vain."""
        if transfer not in self._gathering:
            return []
        _, job = self._gathering.pop(transfer)
        waits = [Action(Op.WAIT, transfer, job)] if transfer.overlaps else []
        return [*waits, Action(Op.RELEASE, transfer, job)]

    # Gradients

    def gradients_ready(
        self, unit: Unit, job: GradJob, postpones: bool = False, link: int = 0
    ) -> list[Action]:
        """Send `job` along the unit's reduce chain, from `link` on.

        If it `postpones`, it stops before the first transfer that can be postponed.
        """
        return self._start_link(_Reduction(job, unit.reduce, link, postpones))

    def gradients_needed(self) -> list[Action]:
        """Take every job to the end of its chain."""
        actions = []
        while self._reducing:
            earliest = min(self._reducing, key=lambda transfer: self._reducing[transfer].link)
            actions += self._finish_link(earliest, drains=True)
        return actions

    def reductions_in_flight(self) -> list[GradJob]:
        return [reduction.job for reduction in self._reducing.values()]

    def _start_link(self, reduction: _Reduction) -> list[Action]:
        job, chain, link, postpones = reduction
        if link == len(chain):
            return []
        transfer = chain[link]
        if postpones and transfer.can_be_postponed:
            return [Action(Op.POSTPONE, transfer, job)]
        # Finishing the transfer's last job first bounds its memory to one set of buffers.
        actions = self._finish_link(transfer)
        actions.append(Action(Op.PREPARE, transfer, job))
        self._reducing[transfer] = reduction
        if transfer.overlaps:
            return [*actions, Action(Op.LAUNCH, transfer, job)]
        return actions + self._finish_link(transfer)

    def _finish_link(self, transfer: GradTransfer, drains: bool = False) -> list[Action]:
        """Finish the job that is in `transfer`, if there is one, and start its next link."""
        if transfer not in self._reducing:
            return []
        reduction = self._reducing.pop(transfer)
        job, chain, link, _ = reduction
        actions = []
        if link + 1 < len(chain):
            # The job ahead may be of the same unit, if that is called twice. Its result would then
            # overwrite what this link adds to `.grad`, unless it is finished first.
            actions += self._finish_link(chain[link + 1])
        if transfer.uses_host_memory:
            actions += [Action(Op.WAIT_ON_HOST, transfer, job), Action(Op.FINISH, transfer, job)]
        else:
            actions += _wait_and_finish(transfer, job)
        actions.append(Action(Op.RELEASE, transfer, job))
        if drains:
            actions.append(Action(Op.DRAIN, transfer, job))
        return actions + self._start_link(reduction._replace(link=link + 1))


def _next_gathers(visits: list[_Visit], start: int, count: int) -> list[_Visit]:
    """Up to `count` of the `visits` that all-gathered, from `start` on."""
    found = []
    for index in range(start, len(visits)):
        if visits[index].gathers:
            found.append(visits[index])
            if len(found) == count:
                break
    return found


def _wait_and_finish(transfer: Transfer, job: GatherJob | GradJob) -> list[Action]:
    finish = Action(Op.FINISH, transfer, job)
    return [Action(Op.WAIT, transfer, job), finish] if transfer.overlaps else [finish]
