"""Which rows a rank owns, and where they lie in a collective's buffer. Plain Python."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tsharded_kernels.fsdp.spans import Span

# Vector accesses in the kernels and NCCL's fast paths both need this, in bytes.
ALIGNMENT = 16

# Below this many elements, a collective of its own should cost more than the copies it saves.
DIRECT_ELEMENTS = 1 << 20
FEW = 4


@dataclass(frozen=True)
class Layout:
    """A buffer of one slot for each rank. Every slot has `size` bytes and the same `spans`."""

    spans: tuple[Span, ...]
    size: int


def rows_per_rank(rows: int, world: int) -> int:
    return -(-rows // world)


def own_rows(rows: int, rank: int, world: int) -> slice:
    """The rows of `rank`, as DTensor's `Shard(0)` deals them: the last ranks may get none."""
    chunk = rows_per_rank(rows, world)
    return slice(min(rank * chunk, rows), min((rank + 1) * chunk, rows))


def go_direct(
    shapes: Sequence[Sequence[int]], world: int, transport: str, one_node: bool
) -> list[bool]:
    """Which of a unit's parameters travel in their own memory, without a buffer."""
    if world == 1:  # Nothing travels, so a buffer would only add copies.
        return [True] * len(shapes)
    sizes = [math.prod(shape) for shape in shapes]
    # The last condition aligns every rank's rows, even at one byte an element.
    can = [
        bool(shape and size) and shape[0] % world == 0 and size // world % ALIGNMENT == 0
        for shape, size in zip(shapes, sizes, strict=True)
    ]
    if transport == "direct":
        return can
    # All-to-all sends each rank's gradient over the network, where a reduce-scatter can add up
    # a node's first.
    if transport == "packed" or not one_node:
        return [False] * len(can)
    large = [able and size >= DIRECT_ELEMENTS for able, size in zip(can, sizes, strict=True)]
    # A buffer takes three launches and a collective in each step, which a few norms do not repay.
    return can if all(can) and any(large) and large.count(False) <= FEW else large


def place(tensors: Sequence[tuple[Sequence[int], int, bool]], world: int) -> Layout:
    """`pack`, but the span of a tensor that goes direct is in a buffer that it fills alone."""
    packed = pack(tuple((shape, size) for shape, size, direct in tensors if not direct), world)
    shared = iter(packed.spans)
    spans = (
        _span(shape, size, world) if direct else next(shared) for shape, size, direct in tensors
    )
    return Layout(tuple(spans), packed.size if packed.spans else 0)


@lru_cache(maxsize=1024)
def pack(tensors: tuple[tuple[Sequence[int], int], ...], world: int) -> Layout:
    """Lay out tensors given as (shape, bytes of an element).

    A scalar has no rows to split, so every slot holds it whole.
    """
    return _place(_span(shape, itemsize, world) for shape, itemsize in tensors)


def _span(shape: Sequence[int], itemsize: int, world: int) -> Span:
    if not shape:
        return Span(0, itemsize, itemsize, stride=0)
    row = math.prod(shape[1:]) * itemsize
    chunk = rows_per_rank(shape[0], world) * row
    return Span(0, chunk, shape[0] * row, stride=chunk)


def _place(spans: Iterable[Span]) -> Layout:
    placed, size = [], 0
    for span in spans:
        placed.append(span._replace(offset=size))
        size += -(-span.chunk // ALIGNMENT) * ALIGNMENT
    return Layout(tuple(placed), max(size, ALIGNMENT))
