"""Keeps the ranks together in what happens on the host: files, errors and signals."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tsharded.agreement import watched
from tsharded.cli.errors import UserError
from tsharded.meshes import find_ranks

T = TypeVar("T")

# The others wait while rank 0 tokenizes, which can take hours. If it dies, they hear at once.
# From `shard` on, `watching` ends a wait after the model's timeout.
_PATIENCE = timedelta(days=7)


class Team:
    def __init__(self) -> None:
        ranks = find_ranks(nn.Module(), None)  # Starts the process group as `shard` would.
        self.rank, self.world, self.device = ranks.rank, ranks.world, ranks.device
        self.group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._mesh, self._signalled = ranks.mesh, False

    def in_groups_of(self, size: int | None) -> DeviceMesh:
        """A mesh that shards over `size` consecutive ranks, and replicates across the groups."""
        if size is None or size == self.world:
            return self._mesh
        shape, names = (self.world // size, size), ("replica", "shard")
        return init_device_mesh(self.device.type, shape, mesh_dim_names=names)

    def watching(self, doing: str) -> AbstractContextManager[None]:
        """Around what waits for the other ranks, so that the error says who kept it waiting."""
        return watched(self._mesh, doing)

    def first(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` on rank 0. All ranks get its result, or its `UserError`."""
        outcome: list[Any] = [_attempt(work, arguments) if self.rank == 0 else None]
        with self.watching(f"waiting for rank 0's {work.__name__}()"):
            dist.broadcast_object_list(outcome, group=self.group, group_src=0)
        result, error = outcome[0]
        if error:
            raise error
        return result

    def each(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` on every rank. A `UserError` on one is raised on all."""
        result, error = _attempt(work, arguments)
        with self.watching(f"waiting for every rank's {work.__name__}()"):
            errors = self.gather(error)
        if error := next(filter(None, errors), None):
            raise error
        return result

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world
        dist.all_gather_object(values, value, group=self.group)
        return values

    def sum(self, value: float, name: str) -> float:
        total = torch.tensor(value, dtype=torch.float64)
        with self.watching(f"adding up {name}"):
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
        return self.sum(self._signalled, "the signals to stop") > 0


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
