"""How ranks coordinate outside a training step: they share results, and errors too.

If one rank raised alone, say on a full disk, the others would wait for it in their next collective.
So work that can fail runs through a `HostGroup`, which raises the error on every rank.
"""

import atexit
import hashlib
import pickle
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from tsharded import desync
from tsharded.comm.mesh import ShardMesh

T = TypeVar("T")

# Rank 0 is the one that scripts send alone into a save by mistake, so it gives up early. It is also
# the one that logs and uploads, so the others wait for it as long as a collective would.
RANK0_BARRIER_TIMEOUT = timedelta(minutes=2)
BARRIER_TIMEOUT = timedelta(minutes=30)

# For one piece of a background save on the slowest disk. A rank that dies is noticed at once.
_BACKGROUND_TIMEOUT = timedelta(hours=2)
_HEARTBEATS_PER_TIMEOUT = 12

_PLAIN_ERRORS = (OSError, TypeError, ValueError, RuntimeError)

# By the mesh's innermost group, so that they are freed with it, and then by the mesh's members.
_background_groups: WeakKeyDictionary[
    dist.ProcessGroup, dict[tuple[int, ...], dist.ProcessGroupGloo]
] = WeakKeyDictionary()
atexit.register(_background_groups.clear)  # A process can abort if it exits under gloo's threads.


class HostGroup:
    """The processes of a mesh. Every rank must make the same calls, in the same order.

    Args:
        doing: What a desync error says that a waiting rank was doing, as in "in tsharded.save".
            The ranks then wait for as long as one of them makes progress. Without it, desync
            detection is not involved, and the process group's own timeout applies.
        keep: Error classes that reach the other ranks as they are. Each must take a message. Any
            other error arrives as the nearest built-in class, since it may not survive pickling.
        reword: Makes the error for the ranks that did not fail, from the number and the error of
            one that did. Each rank that failed then raises its own.
    """

    # An error of any other class is raised only on its own rank.
    shared_errors: type[Exception] = Exception

    def __init__(
        self,
        mesh: ShardMesh,
        doing: str | None = None,
        *,
        keep: tuple[type[Exception], ...] = (),
        reword: Callable[[int, Exception], Exception] | None = None,
    ) -> None:
        self.rank = mesh.rank
        self._mesh = mesh
        self._doing = doing
        self._keep = keep
        self._reword = reword

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        if self._doing is None:
            return self._mesh.all_gather_object(value)
        return desync.all_gather_after_slow_work(self._mesh, self._doing, value)

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's `value`."""
        return self.all_gather_object(value)[0]

    def report_progress(self) -> None:
        """Call this during long work, so that the waiting ranks do not take it for stuck."""
        desync.report_progress()

    def run_and_gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all results in rank order.

        If it fails anywhere, every rank raises the error of the lowest rank that failed. So all
        take the same `except` branch.
        """
        result, error = self._attempt(work)
        outcomes = self.all_gather_object((result, self._for_other_ranks(error)))
        if error is not None and self._reword is not None:
            raise error
        for rank, (_, remote_error) in enumerate(outcomes):
            if error is not None and rank == self.rank:
                raise error
            if remote_error is not None:
                raise remote_error from error
        return [result for result, _ in outcomes]

    def run_all(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank, and return this rank's result. An error is raised on all."""
        own_result: list[T] = []
        self.run_and_gather(lambda: own_result.append(work()))
        return own_result.pop()

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone. Every rank gets its result, or its error."""
        result: Any
        result, error = self._attempt(work) if self.rank == 0 else (None, None)
        result, remote_error = self.broadcast_object((result, self._for_other_ranks(error)))
        if error is not None:
            raise error
        if remote_error is not None:
            raise remote_error
        return result

    def assert_same(self, compute: Callable[[], T], explain: Callable[[T, int, T], Exception]) -> T:
        """Run `compute` on every rank, and return its result if that has the same `repr` on all.

        Otherwise every rank raises `explain(rank 0's result, a rank that differs, its result)`.
        """
        own_result: list[T] = []

        def digest() -> bytes:
            # A result may list every parameter, and thousands of ranks may send one.
            own_result.append(compute())
            return hashlib.sha256(repr(own_result[0]).encode()).digest()

        digests = self.run_and_gather(digest)
        different = [rank for rank, each in enumerate(digests) if each != digests[0]]
        if not different:
            return own_result[0]
        other = different[0]
        results = self.all_gather_object(own_result if self.rank in (0, other) else [])
        raise explain(results[0][0], other, results[other][0])

    def barrier(self, call: str) -> None:
        """Wait until every rank has reached the function named `call`, or raise after a timeout.

        This guards calls that scripts tend to make on rank 0 alone. It uses only the store, and no
        collective, so a script may catch the error and go on training.
        """
        mesh = self._mesh
        if mesh.is_trivial:
            return
        store = mesh.store()
        counter = f"tsharded/barriers/{self.rank}"
        number = store.add(counter, 1)
        keys = [f"tsharded/barrier/{number}/{rank}" for rank in range(mesh.size)]
        timeout = RANK0_BARRIER_TIMEOUT if self.rank == 0 else BARRIER_TIMEOUT
        store.set(keys[self.rank], "here")
        try:
            store.wait(keys, timeout)
        except RuntimeError as error:
            # Withdraw, or this rank's next barrier would have another number than its peers'.
            store.delete_key(keys[self.rank])
            store.add(counter, -1)
            raise RuntimeError(
                f"rank {self.rank} called {call}, and not all other ranks followed within "
                f"{timeout.total_seconds():g} s. Each holds a part of the weights, so make this "
                "call on every rank, not under a test for the main process."
            ) from error
        # A slow rank may still be reading this barrier's keys, but all have left the one before.
        store.delete_key(f"tsharded/barrier/{number - 1}/{self.rank}")

    def _attempt(self, work: Callable[[], Any]) -> tuple[Any, Exception | None]:
        """Return the result of `work` and no error, or no result and its error."""
        try:
            with desync.slow_work():
                return work(), None
        except self.shared_errors as error:
            return None, error

    def _for_other_ranks(self, error: Exception | None) -> Exception | None:
        if error is None:
            return None
        if self._reword is not None:
            return self._reword(self.rank, error)
        copy = _picklable_copy(error, self._keep)
        copy.add_note(f"This happened on rank {self.rank}.")
        return copy


def _picklable_copy(error: Exception, keep: tuple[type[Exception], ...]) -> Exception:
    if isinstance(error, OSError) and error.errno is not None:
        return OSError(error.errno, error.strerror, error.filename)
    for kind in (*keep, *_PLAIN_ERRORS):
        if isinstance(error, kind):
            return kind(str(error))
    return RuntimeError(f"{type(error).__name__}: {error}")


class BackgroundHostGroup(HostGroup):
    """For a thread that runs beside training, and so must not use the mesh's process groups.

    It has a gloo group of its own, which is not registered with torch. So ranks outside the mesh
    need not help to create it, and a save outlives the `destroy_process_group` that ends a script.
    Construct it on the training thread.

    A wait outlasts that group's timeout as long as every rank makes progress. A rank that is still
    working joins an all-gather now and then with no value, as a heartbeat. Those that have finished
    send their value again in each all-gather, until one has every rank's.
    """

    def __init__(self, mesh: ShardMesh) -> None:
        super().__init__(mesh)
        self._group = None if mesh.is_trivial else _background_group(mesh)
        self._last_all_gather = time.monotonic()

    def all_gather_object(self, value: T) -> list[T]:
        while True:
            values = self._all_gather([value])
            if all(values):
                return [each[0] for each in values]

    def report_progress(self) -> None:
        super().report_progress()
        interval = _BACKGROUND_TIMEOUT.total_seconds() / _HEARTBEATS_PER_TIMEOUT
        if time.monotonic() - self._last_all_gather > interval:
            self._all_gather([])

    def _all_gather(self, value_or_nothing: list[T]) -> list[list[T]]:
        if self._group is None:
            return [value_or_nothing]
        values = _all_gather_pickled(self._group, value_or_nothing)
        self._last_all_gather = time.monotonic()
        return values


def _background_group(mesh: ShardMesh) -> dist.ProcessGroupGloo:
    groups = _background_groups.setdefault(mesh.axes[-1].group, {})
    members = tuple(mesh.members())
    if members not in groups:
        store = dist.PrefixStore(desync.new_store_prefix(mesh), mesh.store())
        groups[members] = dist.ProcessGroupGloo(store, mesh.rank, mesh.size, _BACKGROUND_TIMEOUT)
    return groups[members]


def _all_gather_pickled(group: dist.ProcessGroupGloo, value: T) -> list[T]:
    """Do what `dist.all_gather_object` does, which takes only groups that torch has registered."""

    def all_gather(own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(group.size())]
        group.allgather([parts], [own]).wait()  # type: ignore[attr-defined]
        return parts

    data = pickle.dumps(value)
    lengths = all_gather(torch.tensor([len(data)], device="cpu"))
    longest = max(int(length) for length in lengths)
    padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
    return [pickle.loads(part.numpy().tobytes()) for part in all_gather(padded)]
