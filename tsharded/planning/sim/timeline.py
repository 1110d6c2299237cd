"""Records what a step does, in the order in which the host issues it. Plain Python.

A replay of the records gives the step's peak memory and its time. A *position* is an index into
the records.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

from tsharded.comm.streams import COMPUTE, HOST

HOST_SECONDS = 10e-6  # To issue one operator or kernel.


class Kind(StrEnum):
    """What memory is used for. The values are the keys of `Plan.memory`."""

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
    """The memory of one storage.

    Its kind is often known only once the tensor is used, so nothing reads it before the replay.
    """

    size: int = 0
    kind: Kind = Kind.ACTIVATIONS
    # Above 1 if it also stands for the same tensor in skipped blocks. See Note [Skipped blocks].
    copies: int = 1
    # For a sum of gradients: its first term. On a GPU, autograd adds into that term in place if
    # nothing else uses it.
    adds_to: "Allocation | None" = None


class MemoryChange(NamedTuple):
    allocation: Allocation
    by: int  # Bytes. Negative for a free.


class Work(NamedTuple):
    """An operator or kernel, on the compute stream or on the host."""

    seconds: float
    on_host: bool = False


class Communication(NamedTuple):
    """A collective, or a copy between the GPU and the host."""

    stream: Hashable
    seconds: float
    sent_bytes: float | None  # None for a copy.


class RecordEvent(NamedTuple):
    stream: Hashable


class WaitEvent(NamedTuple):
    """`stream` waits for an event that was recorded on `source`."""

    stream: Hashable
    source: Hashable
    # How many events `source` has recorded since that one. With an absolute number, each
    # repetition of a block would wait for the first one's event.
    age: int


Record = MemoryChange | Work | Communication | RecordEvent | WaitEvent


class Event(NamedTuple):
    stream: Hashable
    number: int  # Among the events of that stream.


class Repeat(NamedTuple):
    """The records from `start` to `end` are replayed `times` more, in place of skipped blocks."""

    previous_start: int  # From here to `start`, the preceding blocks did the same work.
    start: int
    end: int
    times: int


class Totals(NamedTuple):
    seconds: float
    exposed_seconds: float  # In which compute is idle, and waits for communication.
    communication_seconds: float
    sent_bytes: float


class Timeline:
    def __init__(self) -> None:
        self.records: list[Record] = []
        self.repeats: list[Repeat] = []
        self._live: set[Allocation] = set()
        self._event_counts: defaultdict[Hashable, int] = defaultdict(int)
        self.start_measuring()

    @property
    def position(self) -> int:
        """Where the next record will go."""
        return len(self.records)

    def start_measuring(self) -> None:
        """Make a replay begin here, with the memory that is held now."""
        self._start = self.position
        self._sizes_at_start = [(allocation, allocation.size) for allocation in self._live]

    def resize(self, allocation: Allocation, size: int) -> None:
        """Record a storage's new size. Like torch, it allocates the new before it frees the old."""
        if size == allocation.size:
            return
        if size:
            self.records.append(MemoryChange(allocation, size))
            self._live.add(allocation)
        else:
            self._live.discard(allocation)
        if allocation.size:
            self.records.append(MemoryChange(allocation, -allocation.size))
        allocation.size = size

    def record_event(self, stream: Hashable) -> Event:
        self.records.append(RecordEvent(stream))
        self._event_counts[stream] += 1
        return Event(stream, self._event_counts[stream])

    def wait_event(self, stream: Hashable, event: Event) -> None:
        age = self._event_counts[event.stream] - event.number
        self.records.append(WaitEvent(stream, event.stream, age))

    def repeat(self, previous_start: int, start: int, end: int, times: int) -> None:
        self.repeats.append(Repeat(previous_start, start, end, times))

    def peak_memory(self, end: int) -> dict[Kind, int]:
        """Replay up to the position `end`, and return the bytes of each kind at the GPU's peak.

        `Kind.HOST` has the host's own peak, which may come at another moment.
        """
        memory = dict.fromkeys(Kind, 0)
        for allocation, size in self._sizes_at_start:
            memory[allocation.kind] += size * allocation.copies
        del memory[Kind.SCRATCH]
        on_host = host_peak = memory.pop(Kind.HOST)
        on_gpu = gpu_peak = sum(memory.values())
        at_peak = dict(memory)
        for position in self.positions(self._start, end):
            record = self.records[position]
            if type(record) is not MemoryChange:
                continue
            kind = record.allocation.kind
            if kind is Kind.HOST:
                on_host += record.by
                host_peak = max(host_peak, on_host)
            elif kind is not Kind.SCRATCH:
                memory[kind] += record.by
                on_gpu += record.by
                if on_gpu > gpu_peak:
                    gpu_peak = on_gpu
                    at_peak = dict(memory)
        return at_peak | {Kind.HOST: host_peak}

    def totals(self, ends: list[int]) -> list[Totals]:
        """Replay, and return the running totals at each of the positions in `ends`."""
        clocks = _Clocks()
        totals = []
        for start, end in pairwise([self._start, *ends]):
            for position in self.positions(start, end):
                clocks.advance(self.records[position])
            totals.append(clocks.totals())
        return totals

    def positions(self, start: int, end: int) -> Iterator[int]:
        """Yield the positions from `start` to `end` in the order of a replay, repeats included."""
        for repeat in sorted(self.repeats):
            if start < repeat.end <= end:
                yield from range(start, repeat.end)
                for _ in range(repeat.times):
                    yield from range(repeat.start, repeat.end)
                start = repeat.end
        yield from range(start, end)


class _Clocks:
    """The time at which each stream, and the host, will have finished what it has been given."""

    def __init__(self) -> None:
        self._ends: defaultdict[Hashable, float] = defaultdict(float)
        self._event_times: defaultdict[Hashable, list[float]] = defaultdict(list)
        self._network_end = 0.0
        self._exposed_seconds = 0.0
        self._communication_seconds = 0.0
        self._sent_bytes = 0.0

    def advance(self, record: Record) -> None:
        if type(record) is Work:
            self._work(record)
        elif type(record) is Communication:
            self._communicate(record)
        elif type(record) is RecordEvent:
            self._event_times[record.stream].append(self._ends[record.stream])
        elif type(record) is WaitEvent:
            times = self._event_times[record.source]
            if record.age < len(times):  # An older event is from before the measured step.
                self._block(record.stream, until=times[-1 - record.age])

    def totals(self) -> Totals:
        return Totals(
            self._busy_until(), self._exposed_seconds, self._communication_seconds, self._sent_bytes
        )

    def _work(self, work: Work) -> None:
        if work.on_host:
            self._ends[HOST] += work.seconds
        else:
            self._ends[HOST] += HOST_SECONDS
            self._ends[COMPUTE] = self._busy_until() + work.seconds

    def _communicate(self, record: Communication) -> None:
        end = max(self._ends[record.stream], self._ends[HOST]) + record.seconds
        if record.sent_bytes is not None:
            # One communicator runs its collectives one after another, even across streams.
            end = max(end, self._network_end + record.seconds)
            self._network_end = end
            self._sent_bytes += record.sent_bytes
        self._communication_seconds += record.seconds
        self._block(record.stream, until=end)

    def _block(self, stream: Hashable, until: float) -> None:
        if stream in (COMPUTE, HOST):
            self._exposed_seconds += max(0.0, until - self._busy_until())
        self._ends[stream] = max(self._ends[stream], until)

    def _busy_until(self) -> float:
        return max(self._ends[COMPUTE], self._ends[HOST])
