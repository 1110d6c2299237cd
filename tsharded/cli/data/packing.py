"""Packs whole examples into rows, with little padding and in bounded memory."""

import bisect
import itertools
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tsharded.cli.data.rows import PADDING, UNTRAINED
from tsharded.cli.data.tally import Tally

_WINDOW = 10_000  # Examples that are packed together. More would save almost no padding.


class Packer:
    """Keeps marked examples in a file until all are known, since the longest may set `seq_len`."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._lengths = array("q")

    def close(self) -> None:
        self._file.close()

    def add(self, marked: np.ndarray) -> None:
        self._file.write(marked.tobytes())
        self._lengths.append(len(marked))

    @property
    def longest(self) -> int:
        return max(self._lengths, default=0)

    def rows(self, seq_len: int, tally: Tally) -> Iterator[np.ndarray]:
        """Yield rows of `seq_len` marked tokens. Examples that are cut or dropped are counted."""
        examples = self._cut_to(seq_len, tally)
        while window := list(itertools.islice(examples, _WINDOW)):
            for indices in best_fit([len(example) for example in window], seq_len):
                row = np.concatenate([window[index] for index in indices])
                yield np.pad(row, (0, seq_len - len(row)), constant_values=PADDING)

    def _cut_to(self, seq_len: int, tally: Tally) -> Iterator[np.ndarray]:
        self._file.seek(0)
        for length in self._lengths:
            kept = np.frombuffer(self._file.read(4 * length), np.int32)[:seq_len].copy()
            if (kept & UNTRAINED).all():
                tally.too_long += 1
                continue
            tally.cut += length > seq_len
            tally.packed += 1
            yield kept


def best_fit(lengths: Sequence[int], room: int) -> list[list[int]]:
    """Return the indices in each row. The longest goes first, into the fullest row that fits."""
    rows: list[list[int]] = []
    free: list[tuple[int, int]] = []  # The room that is left, and the row's number, in order.
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect.bisect_left(free, (lengths[index], 0))
        if place == len(free):
            free.append((room, len(rows)))
            rows.append([])
        left, number = free.pop(place)
        rows[number].append(index)
        bisect.insort(free, (left - lengths[index], number))
    return rows
