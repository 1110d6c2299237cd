"""Gives a rank its own sequences of each batch, in microbatches on its device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from tsharded.cli.data.rows import Rows
from tsharded.cli.train.async_scalars import to_device
from tsharded.cli.train.packed_attention import Packing
from tsharded.cli.train.prepare import PreparedRun
from tsharded.cli.train.ranks import Ranks

Reader = Callable[[slice], torch.Tensor]  # Reads those sequences of one batch.


@dataclass(frozen=True)
class Microbatch:
    inputs: torch.Tensor
    targets: torch.Tensor
    packing: Packing | None  # If some row holds several examples.


@dataclass(frozen=True)
class Batch:
    """This rank's microbatches of one batch, and the batch's tokens on all ranks together."""

    microbatches: list[Microbatch]
    tokens: int  # Without padding.
    trained_tokens: int


class MicrobatchLoader:
    """Reads this rank's sequences of a batch. Every rank must make the same calls.

    A read that fails gives no microbatches, and the next `Ranks.told_to_stop` raises its error on
    all ranks.
    """

    def __init__(self, run: PreparedRun, ranks: Ranks, can_pack: bool) -> None:
        """Unless the model `can_pack`, it gets the same examples, each in a row of its own."""
        self._run = run
        self._ranks = ranks
        self._can_pack = can_pack
        # The neighbours of context parallelism are one reader: they take the same sequences.
        self._neighbours = run.options.context_parallel
        self._reader = ranks.rank // self._neighbours
        self._readers = ranks.size // self._neighbours
        can_read = all(token_file.is_here() for token_file in run.token_files)
        self._all_can_read = ranks.sum(can_read, "the ranks that see the tokens") == ranks.size

    def training(self, number: int) -> Batch:
        """The training batch with that number, counted from 1."""
        options = self._run.options
        dataset = self._run.dataset
        read = partial(dataset.batch, number, options.batch_size, options.seed)
        return self._batch(read, len(dataset.draws(number, options.batch_size)))

    def held_out(self, start: int) -> Batch:
        """The held-out batch that begins with sequence number `start`."""
        dataset = self._run.held_out
        assert dataset is not None
        size = min(self._run.options.batch_size, len(dataset) - start)
        return self._batch(partial(dataset.in_order, start, size), size)

    def _batch(self, read: Reader, size: int) -> Batch:
        if not self._all_can_read:
            read = self._from_rank_0(read, size).__getitem__
        own = self._ranks.deferring_error(self._read_own, read, size) or []
        if self._run.has_examples or self._run.dataset.whole_epochs:
            tokens, trained_tokens, count = self._totals(own)
        else:  # Every row is full, and all of it is trained.
            tokens = trained_tokens = size * self._run.options.seq_len
            count = len(own)
        if own:
            own += [own[-1].untrained()] * (count - len(own))
        return Batch(list(map(self._microbatch, own)), tokens, trained_tokens)

    def _totals(self, own: list[Rows]) -> tuple[int, int, int]:
        """Count all ranks' tokens, those that are trained, and the most microbatches of a rank."""
        ranks = self._ranks
        counted = [rows for rows in own if rows.trained_tokens]
        counts = [len(own) * (rank == ranks.rank) for rank in range(ranks.size)]
        sums = [sum(rows.tokens for rows in counted), sum(rows.trained_tokens for rows in counted)]
        tokens, trained_tokens, *counts = map(int, ranks.sum_each([*sums, *counts], "the tokens"))
        return tokens // self._neighbours, trained_tokens // self._neighbours, max(counts)

    def _from_rank_0(self, read: Reader, size: int) -> torch.Tensor:
        """Broadcast the whole batch, for nodes that do not see the token file that rank 0 wrote."""
        ranks = self._ranks
        batch = ranks.deferring_error(read, slice(None)) if ranks.rank == 0 else None
        if batch is None:  # Rank 0 broadcasts after a failed read too, since the others wait.
            batch = torch.zeros((size, self._run.options.seq_len + 1), dtype=torch.int32)
        ranks.broadcast(batch, "the batch")
        return batch

    def _read_own(self, read: Reader, size: int) -> list[Rows]:
        """Read and split this rank's sequences.

        A rank with no sequence left must still join the collectives. It takes the batch's first,
        whose loss then does not count.
        """
        count = min(self._run.options.accumulate, math.ceil(size / self._readers))
        own = read(slice(self._reader, None, self._readers))
        parts = []
        for sequences in own.tensor_split(count):
            rows = Rows.of(sequences) if len(sequences) else Rows.of(read(slice(1))).untrained()
            parts += rows.one_example_a_row() if rows.are_packed and not self._can_pack else [rows]
        return parts

    def _microbatch(self, rows: Rows) -> Microbatch:
        device = self._ranks.device
        inputs, targets = to_device(torch.stack([rows.inputs, rows.targets]), device)
        packing = Packing.of(rows.lengths, inputs.shape[1], device) if rows.are_packed else None
        return Microbatch(inputs, targets, packing)
