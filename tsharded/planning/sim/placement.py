"""Replays a timeline's allocations through the model of the allocator, skipped blocks included.

A tensor's address depends on exactly which others were freed before it. A timeline holds only a few
of a model's blocks, so the replay must work out whose tensor each repeated record frees. To that
end, the tensors that play the same part in each block form a *series*.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from tsharded.planning.sim.heap import Block, Heap
from tsharded.planning.sim.timeline import Allocation, Kind, MemoryChange, Repeat, Timeline

_NEVER = sys.maxsize


class _Lifetime(NamedTuple):
    """The positions on the timeline at which a tensor is allocated and freed."""

    start: int
    end: int


@dataclass(eq=False)
class _Series:
    """Tensors of one size, such as each block's input."""

    lifetimes: list[_Lifetime]
    blocks: deque[Block] = field(default_factory=deque)  # Of those that are allocated now.

    def is_a_stack(self) -> bool:
        """Whether the last in is the first out, as for activations. Weights are a queue."""
        return min(self.lifetimes).end > max(self.lifetimes).end

    def last_end(self) -> int:
        return max(lifetime.end for lifetime in self.lifetimes)


def reserved_bytes(timeline: Timeline) -> int:
    """The most that the caching allocator reserves over the whole timeline."""
    return _Replay(timeline).run().reserved


class _Replay:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        # Both are by position on the timeline.
        self._changes = {
            position: record
            for position, record in enumerate(timeline.records)
            if type(record) is MemoryChange and record.allocation.kind is not Kind.HOST
        }
        self._series = self._one_for_each_tensor()
        self._repeated = {
            position for repeat in timeline.repeats for position in range(repeat.start, repeat.end)
        }
        for repeat in timeline.repeats:
            self._join_counterparts(repeat)
        for repeat in timeline.repeats:
            self._join_prefetches(repeat)

    def run(self) -> Heap:
        heap = Heap()
        distinct = set(self._series.values())
        stacks = {series for series in distinct if series.is_a_stack()}
        last_ends = {series.last_end() for series in distinct} - self._repeated
        for position in self._whole_model():
            series = self._series[position]
            size = self._changes[position].by
            if size > 0:
                series.blocks.append(heap.allocate(size))
            elif position in last_ends:
                # `zero_grad` goes over the blocks that ran, and stands for the skipped ones too.
                while series.blocks:
                    heap.free(series.blocks.pop())
            elif series.blocks:
                heap.free(series.blocks.pop() if series in stacks else series.blocks.popleft())
        return heap

    def _one_for_each_tensor(self) -> dict[int, _Series]:
        series = {}
        starts = {}
        origins = self._drop_sums_in_place()
        for position, change in self._changes.items():
            tensor = origins.get(change.allocation, change.allocation), abs(change.by)
            if change.by > 0:
                starts[tensor] = position
                series[position] = _Series([_Lifetime(position, _NEVER)])
            else:
                start = starts.pop(tensor)
                series[start] = series[position] = _Series([_Lifetime(start, position)])
        return series

    def _drop_sums_in_place(self) -> dict[Allocation, Allocation]:
        """Leave out a sum's allocation and its first term's free, if that follows at once.

        Returns, for each such sum, the tensor that first had its memory.
        """
        origins: dict[Allocation, Allocation] = {}
        changes = list(self._changes.items())
        for index, (position, (allocation, size)) in enumerate(changes):
            term = allocation.adds_to
            if term is None or size < 0:
                continue
            for later, change in changes[index + 1 : index + 3]:  # The other term may go first.
                if change == (term, -size):
                    origins[allocation] = origins.get(term, term)
                    del self._changes[position], self._changes[later]
        return origins

    def _join_counterparts(self, repeat: Repeat) -> None:
        """Put each repeated record in one series with its counterpart in the preceding blocks."""
        earlier = self._by_change(self._between(repeat.previous_start, repeat.start))
        for position in self._between(repeat.start, repeat.end):
            alike = earlier[self._changes[position].by]
            if alike:
                self._join(alike.popleft(), position)

    def _join_prefetches(self, repeat: Repeat) -> None:
        """Put the weights that a repeat frees in one series with those that it prefetches.

        A prefetched weight outlives the repeat, so the repeat frees none of the weights that it
        allocates. Without this, each repetition would allocate a block's weights and free none.
        """
        unmatched = list(filter(self._stands_alone, self._between(repeat.start, repeat.end)))
        frees = [position for position in unmatched if self._changes[position].by < 0]
        allocations = [position for position in unmatched if self._changes[position].by > 0]
        # This puts gradient shards last, which may have the size of a weight.
        allocations.sort(key=lambda position: self._series[position].last_end())
        by_size = self._by_change(allocations)
        for position in frees:
            alike = by_size[-self._changes[position].by]
            if alike:
                self._join(alike.popleft(), position)

    def _stands_alone(self, position: int) -> bool:
        """Whether no other repeated record allocates or frees a tensor of the same series."""
        positions = {
            end_point for lifetime in self._series[position].lifetimes for end_point in lifetime
        }
        return positions & self._repeated == {position}

    def _by_change(self, positions: Iterable[int]) -> defaultdict[int, deque[int]]:
        result: defaultdict[int, deque[int]] = defaultdict(deque)
        for position in positions:
            result[self._changes[position].by].append(position)
        return result

    def _join(self, first: int, second: int) -> None:
        kept = self._series[first]
        other = self._series[second]
        if kept is not other:
            kept.lifetimes += other.lifetimes
            for lifetime in other.lifetimes:
                self._series[lifetime.start] = kept
                if lifetime.end != _NEVER:
                    self._series[lifetime.end] = kept

    def _between(self, start: int, end: int) -> list[int]:
        return [position for position in range(start, end) if position in self._changes]

    def _whole_model(self) -> Iterator[int]:
        """The positions of allocations and frees, as a run of all blocks would go through them."""
        everything = self._timeline.positions(0, self._timeline.position)
        for count, stretch in groupby(filter(self._changes.__contains__, everything), self._copies):
            yield from list(stretch) * count

    def _copies(self, position: int) -> int:
        """How many times to replay the record at `position`.

        Shards and optimizer state are made outside forward and backward, so no `Repeat` covers
        those of the skipped blocks.
        """
        allocation = self._changes[position].allocation
        return allocation.copies if allocation.kind in (Kind.SHARDS, Kind.OPTIMIZER) else 1
