"""Says which sequences a step takes, from the seed and the step alone.

Stored runs resume with this order, so it must never change.
"""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from tsharded.cli.data.token_file import TokenFile

_ALL = slice(None)


@dataclass(frozen=True)
class TokenDataset:
    """Some of the sequences of a token file.

    Attributes:
        places: The dataset's places in one fixed shuffle of the file. So a held-out share is spread
            over all of the data, and is the same for every seed.
        whole_epochs: Whether an epoch's last batch is short, and not filled from the next epoch.
    """

    file: TokenFile
    places: range
    whole_epochs: bool

    @classmethod
    def of(cls, file: TokenFile, whole_epochs: bool = False) -> "TokenDataset":
        return cls(file, range(len(file)), whole_epochs)

    def __len__(self) -> int:
        return len(self.places)

    def split(self, count: int) -> tuple["TokenDataset", "TokenDataset"]:
        """The first `count` sequences, and the rest."""
        return replace(self, places=self.places[:count]), replace(self, places=self.places[count:])

    def steps_in_an_epoch(self, size: int) -> int:
        return math.ceil(len(self) / size)

    def draws(self, step: int, size: int) -> range:
        """Number the sequences of `step`'s global batch, counting on through all epochs."""
        if not self.whole_epochs:
            return range((step - 1) * size, step * size)
        epoch, batch = divmod(step - 1, self.steps_in_an_epoch(size))
        return range(epoch * len(self), (epoch + 1) * len(self))[batch * size :][:size]

    def batch(self, step: int, size: int, seed: int, only: slice = _ALL) -> torch.Tensor:
        """Read the global batch of `step`, counted from 1, or `only` some of its sequences.

        Each epoch has every sequence once, in a new order.
        """
        indices = []
        for draw in self.draws(step, size)[only]:
            epoch, index = divmod(draw, len(self))
            indices.append(shuffled(index, len(self), key=f"{seed} {epoch}"))
        return self._read(indices)

    def in_order(self, start: int, size: int, only: slice = _ALL) -> torch.Tensor:
        """Read up to `size` sequences from `start` on, or `only` some of them."""
        return self._read(range(len(self))[start : start + size][only])

    def _read(self, indices: Iterable[int]) -> torch.Tensor:
        count = len(self.file)
        return self.file.read(shuffled(self.places[index], count, key="split") for index in indices)


def shuffled(index: int, count: int, key: str) -> int:
    """Where the permutation of `range(count)` that `key` picks sends `index`.

    It needs no table, however large `count` is. A Feistel network permutes the numbers of twice
    `bits` bits, and repeating it until the result is in range permutes the range.
    """
    bits = max(2, (count.bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            noise = hashlib.blake2s(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) % (1 << bits)
        index = left << bits | right
        if index < count:
            return index
