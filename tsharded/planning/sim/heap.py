"""A model of torch's CUDA caching allocator with expandable segments. Plain Python.

Each pool is one range of addresses, which grows by whole pages and never shrinks. So it reserves
more than is allocated whenever no single hole is large enough for a tensor.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

from tsharded.planning.gpus import MIB

ALIGNMENT = 512
LARGEST_SMALL = MIB  # Tensors of up to this size have a pool of their own.
SMALL_PAGE = 2 * MIB
LARGE_PAGE = 20 * MIB


class Block(NamedTuple):
    """The order of the fields is the allocator's order of preference."""

    size: int
    start: int


class Heap:
    def __init__(self) -> None:
        self._small = _Pool(SMALL_PAGE)
        self._large = _Pool(LARGE_PAGE)

    @property
    def reserved(self) -> int:
        """What `torch.cuda.max_memory_reserved` would say."""
        return self._small.end + self._large.end

    def allocate(self, size: int) -> Block:
        size = _round_up(size, ALIGNMENT)
        return self._pool(size).allocate(size)

    def free(self, block: Block) -> None:
        self._pool(block.size).free(block)

    def _pool(self, size: int) -> "_Pool":
        return self._small if size <= LARGEST_SMALL else self._large


class _Pool:
    def __init__(self, page: int) -> None:
        self._page = page
        self.end = 0  # Of the pages that have memory.
        self._top = 0  # The end of the highest block in use.
        # The free blocks below the top: sorted, and by both of their ends.
        self._holes: list[Block] = []
        self._starting_at: dict[int, Block] = {}
        self._ending_at: dict[int, Block] = {}

    def allocate(self, size: int) -> Block:
        """Take the smallest hole that is large enough, or else new addresses at the top."""
        index = bisect_left(self._holes, (size, 0))
        if index == len(self._holes):
            block = Block(size, self._top)
            self._top += size
            self.end = max(self.end, _round_up(self._top, self._page))
            return block
        hole = self._holes[index]
        self._remove(hole)
        if hole.size > size:
            self._add(Block(hole.size - size, hole.start + size))
        return Block(size, hole.start)

    def free(self, block: Block) -> None:
        start = block.start
        end = block.start + block.size
        below = self._ending_at.get(start)
        if below is not None:
            self._remove(below)
            start = below.start
        above = self._starting_at.get(end)
        if above is not None:
            self._remove(above)
            end += above.size
        if end == self._top:
            self._top = start
        else:
            self._add(Block(end - start, start))

    def _add(self, hole: Block) -> None:
        insort(self._holes, hole)
        self._starting_at[hole.start] = hole
        self._ending_at[hole.start + hole.size] = hole

    def _remove(self, hole: Block) -> None:
        del self._holes[bisect_left(self._holes, hole)]
        del self._starting_at[hole.start]
        del self._ending_at[hole.start + hole.size]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
