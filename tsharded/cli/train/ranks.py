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

from tsharded.cli.errors import UserError
from tsharded.desync import slow_work, watch_collective
from tsharded.hosts.startup import find_mesh

T = TypeVar("T")

# The others wait while rank 0 tokenizes, which can take hours. If it dies, they hear at once.
# From `shard` on, `_watching` ends a wait for a rank that is stuck.
_PATIENCE = timedelta(days=7)


class Ranks:
    def __init__(self) -> None:
        mesh = find_mesh(nn.Module(), None)  # Starts the process group as `shard` would.
        self.rank, self.size, self.device = mesh.rank, mesh.size, mesh.device
        self.group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._mesh = mesh.device_mesh
        self._signalled = False
        self._deferred: UserError | None = None

    def in_groups_of(self, size: int | None) -> DeviceMesh:
        """A mesh that shards over `size` consecutive ranks, and replicates across the groups."""
        if size is None or size == self.size:
            return self._mesh
        shape, names = (self.size // size, size), ("replica", "shard")
        return init_device_mesh(self.device.type, shape, mesh_dim_names=names)

    def _watching(self, doing: str) -> AbstractContextManager[None]:
        """Around what waits for the other ranks, so that the error says who kept it waiting.

        Never put it around work: a rank in here counts as waiting, and its slow write as stuck.
        """
        return watch_collective(self._mesh, doing)

    def run_on_rank0(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` on rank 0. All ranks get its result, or its `UserError`.

        The others wait on the host, however long it takes. See Note [Slow is not stuck].
        """
        outcome: list[Any] = [None]
        if self.rank == 0:
            with slow_work():
                outcome[0] = self._attempt(work, arguments)
        with self._watching(f"waiting for rank 0's {work.__name__}()"):
            dist.broadcast_object_list(outcome, group=self.group, group_src=0)
        result, error = outcome[0]
        if error:
            raise error
        return result

    def run_all(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` on every rank. A `UserError` on one is raised on all."""
        with slow_work():
            result, error = self._attempt(work, arguments)
        self._raise_on_all(error, f"waiting for every rank's {work.__name__}()")
        return result

    def _raise_on_all(self, own: UserError | None, doing: str) -> None:
        """Raise the error of the first rank that has one, if any has."""
        with self._watching(doing):
            errors = self.all_gather_object(own)
        if error := next(filter(None, errors), None):
            raise error

    def deferring_error(self, work: Callable[..., T], *arguments: Any) -> T | None:
        """Run `work` on this rank, with no word to the others, as a step's file work must.

        After a `UserError` there is no result, and no further work is run. The next
        `told_to_stop` raises the error on all ranks, as does the next `first` if it is rank 0's.
        """
        result, self._deferred = self._attempt(work, arguments)
        return result

    def _attempt(
        self, work: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> tuple[Any, UserError | None]:
        """The result or the error. A deferred error comes first, and is then given up."""
        if (error := self._deferred) is not None:
            self._deferred = None
            return None, error
        try:
            return work(*arguments), None
        except UserError as failure:
            return None, failure

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, tensor: torch.Tensor, name: str) -> None:
        """Fill a tensor in host memory with rank 0's."""
        with self._watching(f"waiting for {name} from rank 0"):
            dist.broadcast(tensor, group=self.group, group_src=0)

    def sum(self, value: float, name: str) -> float:
        return self._sums([value], name)[0]

    def _sums(self, values: list[float], name: str) -> list[float]:
        """On the hosts, so that no GPU is waited for."""
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            with self._watching(f"adding up {name}"):
                dist.all_reduce(totals, group=self.group)
        return totals.tolist()

    @contextmanager
    def deferring_sigterm(self) -> Iterator[None]:
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def told_to_stop(self) -> bool:
        """Whether any rank has had a SIGTERM. All get the same answer, or a deferred error."""
        failed = self._deferred is not None
        signals, failures = self._sums([self._signalled, failed], "the signals to stop")
        if failures:
            own = self._deferred
            self._deferred = None
            self._raise_on_all(own, "telling each other what went wrong")
        return signals > 0


@contextmanager
def joined() -> Iterator[Ranks]:
    existed = dist.is_initialized()
    ranks = Ranks()
    yield ranks
    # Not after a failure: NCCL's shutdown waits for the other ranks.
    dist.destroy_process_group(ranks.group if existed else None)
