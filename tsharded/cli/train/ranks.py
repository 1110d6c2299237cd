"""The ranks of a training run, and what they do on the host: file work, sums and signals."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tsharded.cli.errors import UserError
from tsharded.comm.mesh import ShardMesh
from tsharded.desync import watch_collective
from tsharded.hosts.group import HostGroup
from tsharded.hosts.startup import find_mesh

T = TypeVar("T")

# The others wait while rank 0 tokenizes, which can take hours. If it dies, gloo tells them at once.
# From `shard` on, desync detection ends a wait for a rank that is stuck.
_GLOO_TIMEOUT = timedelta(days=7)


class _GlooHostGroup(HostGroup):
    """Communicates over the run's gloo group, so that no call waits for a GPU."""

    # Any other error is a bug, and should end its rank with its own traceback.
    shared_errors = UserError

    def __init__(self, mesh: ShardMesh, group: dist.ProcessGroup, doing: str) -> None:
        super().__init__(mesh, keep=(UserError,))
        self._group = group
        self._waiting_for = doing

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self._mesh.size
        with self.waiting():
            dist.all_gather_object(values, value, group=self._group)
        return values

    def broadcast_object(self, value: T) -> T:
        # A true broadcast: the prepared run holds a tokenizer, too large to send once per rank.
        values = [value]
        with self.waiting():
            dist.broadcast_object_list(values, group=self._group, group_src=0)
        return values[0]

    def waiting(self) -> AbstractContextManager[None]:
        """Wrap a collective, so that a timeout names the rank that kept the others waiting.

        Never wrap work in it: a rank in here counts as waiting, and its slow write as stuck.
        """
        return watch_collective(self._mesh.device_mesh, self._waiting_for)


class Ranks:
    """All ranks of the job. Every rank must make the same calls, except for `deferring_error`."""

    def __init__(self) -> None:
        self._mesh = find_mesh(nn.Module(), None)  # Starts the process group as `shard` would.
        self.rank = self._mesh.rank
        self.size = self._mesh.size
        self.device = self._mesh.device
        # Unlike a background save's group, torch knows this one, so a desync error aborts it too.
        group = dist.new_group(backend="gloo", timeout=_GLOO_TIMEOUT)
        assert isinstance(group, dist.ProcessGroup)
        self.group = group
        self._got_sigterm = False
        self._deferred_error: UserError | None = None

    def in_groups_of(self, size: int | None) -> DeviceMesh:
        """Return a mesh that shards over `size` consecutive ranks, and replicates across those."""
        if size is None or size == self.size:
            return self._mesh.device_mesh
        shape = (self.size // size, size)
        return init_device_mesh(self.device.type, shape, mesh_dim_names=("replica", "shard"))

    def _hosts(self, doing: str) -> _GlooHostGroup:
        return _GlooHostGroup(self._mesh, self.group, doing)

    # Work that can fail

    def run_on_rank0(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` on rank 0. All ranks get its result, or its `UserError`.

        The others wait on the host, however long it takes. See Note [Slow is not stuck].
        """
        hosts = self._hosts(f"waiting for rank 0's {work.__name__}()")
        return hosts.run_on_rank0(lambda: self._run(work, *arguments))

    def run_all(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` on every rank. A `UserError` on one is raised on all."""
        hosts = self._hosts(f"waiting for every rank's {work.__name__}()")
        return hosts.run_all(lambda: self._run(work, *arguments))

    def deferring_error(self, work: Callable[..., T], *arguments: Any) -> T | None:
        """Run `work` on this rank with no collective, as file work inside a step must.

        After a `UserError` this returns None, and no further work is run. The next `told_to_stop`
        raises the error on all ranks, as does the next `run_on_rank0` if it is rank 0's.
        """
        try:
            return self._run(work, *arguments)
        except UserError as error:
            self._deferred_error = error
            return None

    def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        self._raise_deferred_error()
        return work(*arguments)

    def _raise_deferred_error(self) -> None:
        error = self._deferred_error
        self._deferred_error = None
        if error is not None:
            raise error

    # Collectives on the host. `name` says what is sent, for the error after a timeout.

    def all_gather_object(self, value: T) -> list[T]:
        return self._hosts("waiting for every rank").all_gather_object(value)

    def broadcast(self, tensor: torch.Tensor, name: str) -> None:
        """Fill a tensor in host memory with rank 0's."""
        with self._hosts(f"waiting for {name} from rank 0").waiting():
            dist.broadcast(tensor, group=self.group, group_src=0)

    def sum(self, value: float, name: str) -> float:
        return self.sum_each([value], name)[0]

    def sum_each(self, values: list[float], name: str) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            with self._hosts(f"adding up {name}").waiting():
                dist.all_reduce(totals, group=self.group)
        return totals.tolist()

    # Stopping

    @contextmanager
    def deferring_sigterm(self) -> Iterator[None]:
        """Inside this block a SIGTERM is only noted, for `told_to_stop` to report."""

        def note_sigterm(number: int, frame: FrameType | None) -> None:
            self._got_sigterm = True

        previous_handler = signal.signal(signal.SIGTERM, note_sigterm)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous_handler)

    def told_to_stop(self) -> bool:
        """Whether any rank has had a SIGTERM. All get the same answer, or a deferred error."""
        failed = self._deferred_error is not None
        signals, failures = self.sum_each([self._got_sigterm, failed], "the signals to stop")
        if failures:
            self._hosts("telling each other what went wrong").run_all(self._raise_deferred_error)
        return signals > 0


@contextmanager
def joined() -> Iterator[Ranks]:
    """Start the process group if there is none, and destroy what was started after a clean run."""
    existed = dist.is_initialized()
    ranks = Ranks()
    yield ranks
    # Not in a `finally`: NCCL's shutdown waits for the other ranks, which may be stuck or dead.
    dist.destroy_process_group(ranks.group if existed else None)
