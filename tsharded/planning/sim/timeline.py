"""What a step did, in the order in which the host issued it, and its replay. Plain Python."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from tsharded.comm.streams import COMPUTE, HOST

HOST_SECONDS = 10e-6  # To issue one operator or kernel.


class Kind(StrEnum):
    SHARDS = "shards"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    GATHERED = "gathered weights"
    BUFFERS = "buffers"
    ACTIVATIONS = "activations"
    LOGITS = "logits"
    HOST = "host"  # Whatever is offloaded.
    SCRATCH = "scratch"  # What a library keeps for itself. It counts as the allocator's reserve.


@dataclass(eq=False, slots=True)
class Allocation:
    """One storage. Its kind may become known only when it is used, so a replay reads it last."""

    size: int = 0
    kind: Kind = Kind.ACTIVATIONS
    copies: int = 1  # With those of the skipped blocks that its own block stands for.
    # For a sum of gradients: the first term, whose memory it takes if nothing else uses that.
    adds_to: "Allocation | None" = None


class MemoryChange(NamedTuple):
    allocation: Allocation
    by: int


class Work(NamedTuple):
    seconds: float
    on_host: bool = False


class Communication(NamedTuple):
    stream: Hashable
    seconds: float
    size: float | None  # None for a copy to or from the host.


class RecordEvent(NamedTuple):
    stream: Hashable


class WaitEvent(NamedTuple):
    """For a mark on `source`. It counts back from the latest, so that a stretch can be repeated."""

    stream: Hashable
    source: Hashable
    back: int


Record = MemoryChange | Work | Communication | RecordEvent | WaitEvent


class Repeat(NamedTuple):
    """The entries from `start` to `end` are gone through `times` more."""

    model: int  # From here to `start`, the blocks before did the same.
    start: int
    end: int
    times: int


class Totals(NamedTuple):
    seconds: float
    waiting: float  # For what is being sent, with nothing to compute.
    sending: float
    sent: float


class Timeline:
    def __init__(self) -> None:
        self.records: list[Record] = []
        self.repeats: list[Repeat] = []
        self._live: set[Allocation] = set()
        self._marks: defaultdict[Hashable, int] = defaultdict(int)
        self.start_measuring()

    def start_measuring(self) -> None:
        """`replay` begins here, with the memory that is held now."""
        self._start = len(self.records)
        self._held = [(allocation, allocation.size) for allocation in self._live]

    def resize(self, allocation: Allocation, size: int) -> None:
        """As torch does, it allocates the new size before it frees the old."""
        if size == allocation.size:
            return
        for change in (size, -allocation.size):
            if change:
                self.records.append(MemoryChange(allocation, change))
        allocation.size = size
        (self._live.add if size else self._live.discard)(allocation)

    def mark(self, stream: Hashable) -> tuple[Hashable, int]:
        self.records.append(RecordEvent(stream))
        self._marks[stream] += 1
        return stream, self._marks[stream]

    def wait(self, stream: Hashable, event: tuple[Hashable, int]) -> None:
        source, number = event
        self.records.append(WaitEvent(stream, source, self._marks[source] - number))

    def repeat(self, model: int, start: int, end: int, times: int) -> None:
        self.repeats.append(Repeat(model, start, end, times))

    def replay(self, laps: list[int]) -> tuple[dict[Kind, int], list[Totals]]:
        """The memory at the GPU's peak, and the totals up to each of the positions in `laps`.

        For the host, it gives the host's own peak.
        """
        memory = dict.fromkeys(Kind, 0)
        for allocation, size in self._held:
            memory[allocation.kind] += size * allocation.copies
        clocks, totals = _Clocks(), []
        on_host = most_on_host = memory.pop(Kind.HOST)
        del memory[Kind.SCRATCH]
        held = peak = sum(memory.values())
        at_peak = dict(memory)
        for start, end in zip([self._start, *laps], laps, strict=False):
            for record in map(self.records.__getitem__, self.positions(start, end)):
                if not isinstance(record, MemoryChange):
                    clocks.advance(record)
                elif record.allocation.kind is Kind.HOST:
                    most_on_host = max(most_on_host, on_host := on_host + record.by)
                elif record.allocation.kind is not Kind.SCRATCH:
                    memory[record.allocation.kind] += record.by
                    if (held := held + record.by) > peak:
                        peak, at_peak = held, dict(memory)
            totals.append(clocks.totals())
        return at_peak | {Kind.HOST: most_on_host}, totals

    def positions(self, start: int, end: int) -> Iterator[int]:
        """Those of the entries between the two, with all repetitions."""
        for repeat in sorted(self.repeats):
            if start < repeat.end <= end:
                yield from range(start, repeat.end)
                for _ in range(repeat.times):
                    yield from range(repeat.start, repeat.end)
                start = repeat.end
        yield from range(start, end)


class _Clocks:
    """When each stream will have finished what it has been given."""

    def __init__(self) -> None:
        self._ends: defaultdict[Hashable, float] = defaultdict(float)
        self._marks: defaultdict[Hashable, list[float]] = defaultdict(list)
        self._network = self._waiting = self._sending = self._sent = 0.0

    def advance(self, record: Record) -> None:
        ends, host = self._ends, self._ends[HOST]
        if type(record) is Work:
            ends[HOST] += record.seconds if record.on_host else HOST_SECONDS
            if not record.on_host:
                ends[COMPUTE] = self._busy_until() + record.seconds
        elif type(record) is Communication:
            end = max(ends[record.stream], host) + record.seconds
            if record.size is not None:
                # One communicator runs its collectives one after another, even across streams.
                end = self._network = max(end, self._network + record.seconds)
                self._sent += record.size
            self._sending += record.seconds
            self._hold(record.stream, end)
        elif type(record) is RecordEvent:
            self._marks[record.stream].append(ends[record.stream])
        elif type(record) is WaitEvent and record.back < len(marks := self._marks[record.source]):
            self._hold(record.stream, marks[~record.back])

    def _hold(self, stream: Hashable, until: float) -> None:
        if stream in (COMPUTE, HOST):
            self._waiting += max(0.0, until - self._busy_until())
        self._ends[stream] = max(self._ends[stream], until)

    def _busy_until(self) -> float:
        return max(self._ends[COMPUTE], self._ends[HOST])

    def totals(self) -> Totals:
        return Totals(self._busy_until(), self._waiting, self._sending, self._sent)
