"""Stacks of experts under expert parallelism, of which each rank gathers only some.

Note [Dealing experts]
A stack's master is sharded by rows over all ranks, as any other is. So norms, optimizers,
checkpoints and loading know nothing of expert parallelism. Only the all-gather differs: a rank
gathers from its counterparts in the other groups of neighbours, and so computes with the experts
that those hold. With 8 experts, 4 ranks and `expert_parallel=2`:

    rank                0        1        2        3
    holds              0 1      2 3      4 5      6 7
    computes with    0 1 4 5  2 3 6 7  0 1 4 5  2 3 6 7
    sends tokens to     1        0        3        2
"""

from dataclasses import dataclass

import torch

from tsharded.comm.mesh import rows_per_rank
from tsharded.params.param import ShardedParam


@dataclass(frozen=True)
class Deal:
    """Which of the neighbours computes with which experts of one layer."""

    experts: int
    ranks: int  # That the masters are sharded over.
    neighbours: int

    @property
    def shard_rows(self) -> int:
        return rows_per_rank(self.experts, self.ranks)

    @property
    def is_even(self) -> bool:
        return self.experts % self.ranks == 0

    @property
    def room(self) -> int:
        """The most experts that a neighbour can get."""
        return self.shard_rows * self.ranks // self.neighbours

    def hand(self, neighbour: int) -> list[int]:
        """The experts of this neighbour, in the order in which it gathers them."""
        holder = self.shard_rows
        return [e for e in range(self.experts) if e // holder % self.neighbours == neighbour]

    def gathered_rows(self, neighbour: int) -> int:
        """How many experts its gathered stacks have room for. Any beyond its hand get no token.

        An all-gather splits rows as DTensor does. Where that is not how the hand is held, the
        stack is filled up until it is.
        """
        count = len(self.hand(neighbour))
        holders = self.ranks // self.neighbours
        is_split_alike = holders == 1 or rows_per_rank(count, holders) == self.shard_rows
        return count if is_split_alike else self.room


class DealtParam(ShardedParam):
    """The part of a stack that one neighbour gathers. It has the master of the whole stack."""

    takes_writes = False  # An index into it would not mean the expert that the writer thinks of.

    def __init__(self, whole: ShardedParam, deal: Deal, neighbour: int, direct: bool) -> None:
        vars(self).update(vars(whole))
        self.whole = whole
        self.shape = (deal.gathered_rows(neighbour), *whole.shape[1:])
        self.direct = direct
        hand = deal.hand(neighbour)
        self._experts = hand + hand[-1:] * (self.shape[0] - len(hand))

    def check_ready(self) -> None:
        self.whole.check_ready()

    def gathered_part(self, whole: torch.Tensor) -> torch.Tensor:
        # An index that is a list would be copied to the device, and the host would wait for that.
        rows = whole.unbind()
        return torch.stack([rows[expert] for expert in self._experts])
