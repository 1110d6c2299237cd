"""Keeps the ranks together in what happens on the host: files, errors and signals."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from tsharded.cli.errors import UserError
from tsharded.meshes import find_ranks

T = TypeVar("T")

# The others wait while rank 0 tokenizes, which can take hours. If it dies, they hear at once.
_PATIENCE = timedelta(days=7)


class Team:
    def __init__(self) -> None:
        ranks = find_ranks(nn.Module(), None)  # Starts the process group as `shard` would.
        self.rank, self.world, self.device = ranks.rank, ranks.world, ranks.device
        self.group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._signalled = False

    def first(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` on rank 0. All ranks get its result, or its `UserError`."""
        outcome: list[Any] = [_attempt(work, arguments) if self.rank == 0 else None]
        dist.broadcast_object_list(outcome, group=self.group, group_src=0)
        result, error = outcome[0]
        if error:
            raise error
        return result

    def each(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` on every rank. A `UserError` on one is raised on all."""
        result, error = _attempt(work, arguments)
        errors: list[UserError | None] = [None] * self.world
        dist.all_gather_object(errors, error, group=self.group)
        if error := next(filter(None, errors), None):
            raise error
        return result

    def sum(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(total, group=self.group)
        return total.item()

    @contextmanager
    def deferring_sigterm(self) -> Iterator[None]:
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def told_to_stop(self) -> bool:
        """Whether any rank has had a SIGTERM. All get the same answer."""
        return self.sum(self._signalled) > 0


@contextmanager
def joined() -> Iterator[Team]:
    existed = dist.is_initialized()
    team = Team()
    yield team
    # Not after a failure: NCCL's shutdown waits for the other ranks.
    dist.destroy_process_group(team.group if existed else None)


def _attempt(work: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, UserError | None]:
    try:
        return work(*arguments), None
    except UserError as error:
        return None, error
