"""Gives a rank its own sequences of each batch, in microbatches on its device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from tsharded.cli.train.prepare import PreparedRun
from tsharded.cli.train.ranks import Ranks

Reader = Callable[[slice], torch.Tensor]  # Reads those sequences of one batch.


@dataclass(frozen=True)
class Microbatch:
    tokens: torch.Tensor
    # A rank with no sequence left must still join the collectives. It takes the batch's first,
    # whose loss then does not count.
    is_filler: bool


class MicrobatchLoader:
    """Reads this rank's sequences of a batch. Every rank must make the same calls.

    A read that fails gives no microbatches, and the next `Ranks.told_to_stop` raises its error on
    all ranks.
    """

    def __init__(self, run: PreparedRun, ranks: Ranks) -> None:
        self._run = run
        self._ranks = ranks
        can_read = all(token_file.is_here() for token_file in run.token_files)
        self._all_can_read = ranks.sum(can_read, "the ranks that see the tokens") == ranks.size

    def training(self, number: int) -> list[Microbatch]:
        """The microbatches of the training batch with that number, counted from 1."""
        options = self._run.options
        read = partial(self._run.dataset.batch, number, options.batch_size, options.seed)
        return self._microbatches(read, options.batch_size)

    def held_out(self, start: int) -> list[Microbatch]:
        """The microbatches of the held-out batch that begins with sequence number `start`."""
        dataset = self._run.held_out
        assert dataset is not None
        size = min(self._run.options.batch_size, len(dataset) - start)
        return self._microbatches(partial(dataset.in_order, start, size), size)

    def _microbatches(self, read: Reader, size: int) -> list[Microbatch]:
        if not self._all_can_read:
            read = self._from_rank_0(read, size).__getitem__
        return self._ranks.deferring_error(self._read_own, read, size) or []

    def _from_rank_0(self, read: Reader, size: int) -> torch.Tensor:
        """Broadcast the whole batch, for nodes that do not see the token file that rank 0 wrote."""
        ranks = self._ranks
        batch = ranks.deferring_error(read, slice(None)) if ranks.rank == 0 else None
        if batch is None:  # Rank 0 broadcasts after a failed read too, since the others wait.
            batch = torch.zeros((size, self._run.options.seq_len + 1), dtype=torch.int32)
        ranks.broadcast(batch, "the batch")
        return batch

    def _read_own(self, read: Reader, size: int) -> list[Microbatch]:
        """Read and split this rank's sequences. All ranks get the same number of microbatches."""
        ranks = self._ranks
        count = min(self._run.options.accumulate, math.ceil(size / ranks.size))
        own = read(slice(ranks.rank, None, ranks.size))
        microbatches = []
        for sequences in own.tensor_split(count):
            is_filler = len(sequences) == 0
            tokens = read(slice(1)) if is_filler else sequences
            microbatches.append(Microbatch(self._upload(tokens), is_filler))
        return microbatches

    def _upload(self, tokens: torch.Tensor) -> torch.Tensor:
        device = self._ranks.device
        tokens = tokens.long()
        if device.type == "cuda":
            # A copy from pageable memory may wait for the step that the GPU is still working on.
            tokens = tokens.pin_memory()
        return tokens.to(device, non_blocking=True)
