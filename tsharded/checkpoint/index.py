"""What a checkpoint's metadata says: its items, and where their chunks lie. Plain data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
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
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = map(min, self._ends(), other._ends())
        return Box(starts, tuple(max(0, b - a) for a, b in zip(starts, ends, strict=True)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        spans = zip(self.offsets, self._ends(), outer.offsets, strict=True)
        return tuple(slice(start - origin, end - origin) for start, end, origin in spans)

    def _ends(self) -> list[int]:
        return [offset + size for offset, size in zip(self.offsets, self.sizes, strict=True)]


class Chunk(NamedTuple):
    """The output of one `torch.save`, inside a data file."""

    box: Box
    file: str
    start: int
    length: int


@dataclass(frozen=True)
class Item:
    """A stored tensor or, with no dtype, any other value in a single chunk."""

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

    def parts_in(self, box: Box) -> Iterator[tuple[Chunk, Box]]:
        for chunk in self.chunks:
            if (part := chunk.box.overlap(box)).numel:
                yield chunk, part
