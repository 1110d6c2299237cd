"""Says which rows a step takes, from the seed and the step alone and with no table of rows."""

import hashlib
from dataclasses import dataclass

import torch

from tsharded.cli.data.token_file import TokenFile

_ALL = slice(None)


@dataclass(frozen=True)
class TokenDataset:
    """Some of a corpus's rows, spread over all of it."""

    corpus: TokenFile
    places: range

    def __len__(self) -> int:
        return len(self.places)

    def split(self, count: int) -> tuple["TokenDataset", "TokenDataset"]:
        return TokenDataset(self.corpus, self.places[:count]), TokenDataset(
            self.corpus, self.places[count:]
        )

    def batch(self, step: int, size: int, seed: int, only: slice = _ALL) -> torch.Tensor:
        """The global batch of `step`, counted from 1. Each pass has every row, in a new order.

        Just the rows that `only` picks from the batch are read.
        """
        draws = range((step - 1) * size, step * size)[only]
        places = (divmod(draw, len(self)) for draw in draws)
        return self._read([shuffled(at, len(self), f"{seed} {epoch}") for epoch, at in places])

    def part(self, start: int, size: int, only: slice = _ALL) -> torch.Tensor:
        return self._read(list(range(len(self))[start : start + size][only]))

    def _read(self, indices: list[int]) -> torch.Tensor:
        rows = len(self.corpus)
        return self.corpus.read(shuffled(self.places[index], rows, "split") for index in indices)


def shuffled(index: int, count: int, key: str) -> int:
    """Where the permutation of `range(count)` that `key` picks sends `index`.

    A Feistel network permutes the numbers of so many bits. Repeating it until the result is in
    range permutes the range.
    """
    bits = max(2, (count.bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            noise = hashlib.blake2s(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) % (1 << bits)
        if (index := left << bits | right) < count:
            return index
