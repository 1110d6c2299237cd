"""Replays a tape's allocations through the model of the allocator, skipped blocks included.

Where a tensor lands depends on exactly which others were freed before it. A tape holds only a few
of a model's blocks, so the replay must work out whose tensor each repeated entry frees. To that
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


class _Life(NamedTuple):
    """Where on the tape a tensor is allocated, and where it is freed."""

    start: int
    end: int


@dataclass(eq=False)
class _Series:
    """Tensors of one size, such as each block's input."""

    lives: list[_Life]
    blocks: deque[Block] = field(default_factory=deque)  # Of those that are allocated now.

    def is_a_stack(self) -> bool:
        """Activations are freed in the reverse order, and prefetched weights in the same."""
        return min(self.lives).end > max(self.lives).end

    def last_end(self) -> int:
        return max(life.end for life in self.lives)


def reserved_bytes(timeline: Timeline) -> int:
    """The most that the caching allocator reserves, from the start of the tape to its end."""
    return _Replay(timeline).run().reserved


class _Replay:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        # Both are by position on the tape.
        self._grows = {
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
            if (size := self._grows[position].by) > 0:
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
        for position, grow in self._grows.items():
            tensor = origins.get(grow.allocation, grow.allocation), abs(grow.by)
            if grow.by > 0:
                starts[tensor] = position
                series[position] = _Series([_Life(position, _NEVER)])
            else:
                start = starts.pop(tensor)
                series[start] = series[position] = _Series([_Life(start, position)])
        return series

    def _drop_sums_in_place(self) -> dict[Allocation, Allocation]:
        """Leave out a sum's allocation and its first term's free, if that follows at once.

        Returns, for each such sum, the tensor that first had its memory.
        """
        origins: dict[Allocation, Allocation] = {}
        grows = list(self._grows.items())
        for index, (position, (allocation, size)) in enumerate(grows):
            if (term := allocation.adds_to) is None or size < 0:
                continue
            for later, grow in grows[index + 1 : index + 3]:  # The other term may go first.
                if grow == (term, -size):
                    origins[allocation] = origins.get(term, term)
                    del self._grows[position], self._grows[later]
        return origins

    def _join_counterparts(self, repeat: Repeat) -> None:
        """The repeated blocks do what those before them did, in the same order."""
        earlier = self._by_change(self._between(repeat.model, repeat.start))
        for position in self._between(repeat.start, repeat.end):
            if alike := earlier[self._grows[position].by]:
                self._join(alike.popleft(), position)

    def _join_prefetches(self, repeat: Repeat) -> None:
        """A prefetched weight outlives both stretches, so neither allocates what either frees.

        Without this, each repetition would allocate a block's weights and free none.
        """
        unmatched = list(filter(self._stands_alone, self._between(repeat.start, repeat.end)))
        frees = [position for position in unmatched if self._grows[position].by < 0]
        allocations = [position for position in unmatched if self._grows[position].by > 0]
        # This puts gradient shards last, which may have the size of a weight.
        allocations.sort(key=lambda position: self._series[position].last_end())
        by_size = self._by_change(allocations)
        for position in frees:
            if alike := by_size[-self._grows[position].by]:
                self._join(alike.popleft(), position)

    def _stands_alone(self, position: int) -> bool:
        """Whether no other repeated entry allocates or frees a tensor of the same series."""
        marks = {mark for life in self._series[position].lives for mark in life}
        return marks & self._repeated == {position}

    def _by_change(self, positions: Iterable[int]) -> defaultdict[int, deque[int]]:
        result: defaultdict[int, deque[int]] = defaultdict(deque)
        for position in positions:
            result[self._grows[position].by].append(position)
        return result

    def _join(self, first: int, second: int) -> None:
        kept = self._series[first]
        other = self._series[second]
        if kept is not other:
            kept.lives += other.lives
            for life in other.lives:
                self._series[life.start] = kept
                if life.end != _NEVER:
                    self._series[life.end] = kept

    def _between(self, start: int, end: int) -> list[int]:
        return [position for position in range(start, end) if position in self._grows]

    def _whole_model(self) -> Iterator[int]:
        """The positions of allocations and frees, as a run of all blocks would go through them."""
        everything = self._timeline.positions(0, len(self._timeline.records))
        for count, stretch in groupby(filter(self._grows.__contains__, everything), self._copies):
            yield from list(stretch) * count

    def _copies(self, position: int) -> int:
        """Shards and their state are made outside the passes, where no stretch is repeated."""
        allocation = self._grows[position].allocation
        return allocation.copies if allocation.kind in (Kind.SHARDS, Kind.OPTIMIZER) else 1
