"""What a checkpoint's metadata says: its items, and where their chunks lie. Plain data."""

import math
import operator
from typing import NamedTuple

import torch


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: "Box") -> "Box":
        """The part that is in both boxes. It may have no elements."""
        if self == other:
            return self
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = map(min, self._ends(), other._ends())
        sizes = tuple(max(0, end - start) for start, end in zip(starts, ends, strict=True))
        return Box(starts, sizes)

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        spans = zip(self.offsets, self._ends(), outer.offsets, strict=True)
        return tuple(slice(start - origin, end - origin) for start, end, origin in spans)

    def _ends(self) -> tuple[int, ...]:
        return tuple(map(operator.add, self.offsets, self.sizes))


class Chunk(NamedTuple):
    """The output of one `torch.save`, inside a data file."""

    box: Box
    file: str
    start: int
    length: int


class Item(NamedTuple):
    """A stored tensor. With no dtype it is any other value, pickled in a single chunk."""

    path: tuple[str | int, ...]  # Its place in the nested state dict.
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    chunks: tuple[Chunk, ...]
    kind: str | None = None  # "split", "replicated" or "plain". Only tsharded records it.

    @classmethod
    def of_one_rank(cls, key: str) -> "Item":
        """A value that only one rank has, such as "random.3". It has no chunk yet."""
        return cls(tuple(key.split(".", 1)), None, (), ())

    @property
    def key(self) -> str:
        return ".".join(map(str, self.path))

    def parts_in(self, box: Box) -> list[tuple[Chunk, Box]]:
        """The chunks that hold some of `box`, each with the part of it that they hold."""
        overlaps = [(chunk, chunk.box.overlap(box)) for chunk in self.chunks]
        return [(chunk, part) for chunk, part in overlaps if part.numel]
