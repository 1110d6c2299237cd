"""The sequence of this rank's collectives, as the training thread announces them.

Each collective has a tag, and the tracker remembers which tag followed which the last time. All
ranks share that history. So ranks that repeat it match each other, and go ahead with no extra
communication. A rank that is about to do anything else first waits at a barrier in the store, until
all ranks have come with the same tag. If rank 1 skips a layer, it waits there instead of starting
the wrong all-gather. So two different collectives are never paired.
"""

import threading
import weakref
from collections import deque
from concurrent.futures import Future
from types import TracebackType
from typing import NamedTuple

import torch
import torch.distributed as dist

from tsharded._compat import _c10d
from tsharded.desync.diagnosis import FIRST_TAG, Record, Tag

_LOG_LENGTH = 4096  # More tags than a host can run ahead of its device.
_HISTORY_LIMIT = 50_000  # Reached only by a program that keeps making new models.
_ABORT_SECONDS = 30


class StoreBarrier(NamedTuple):
    """The training thread waits for `released`, while the store client counts the ranks."""

    record: Record
    expected: Tag | None  # What a rank that is not at the barrier went on to do.
    released: threading.Event


class TrackerState(NamedTuple):
    """Replaced as a whole, so that no other thread sees half of a change."""

    record: Record  # The latest.
    barrier: StoreBarrier | None  # The one for that record, if it needed one.


class SequenceTracker:
    """One for all models on the same ranks. Code that may block on those ranks runs `with` it."""

    def __init__(self, members: tuple[int, ...], store_prefix: str, timeout: float) -> None:
        self.members = members  # Global ranks.
        self.store_prefix = store_prefix
        self.timeout = timeout
        self.rank = dist.get_rank()
        # Weak, because destroying the default group must free its store.
        self.world_group = weakref.ref(dist.group.WORLD)
        self.training_thread = threading.get_ident()
        self.models = 0  # How many have been sharded on these ranks.
        self.copies: list[int] = []  # Serial numbers of copied models, in the order of first use.
        self._next_tag: dict[Tag, Tag] = {}

        # All ranks must change these two at the same position, or only some would reach a barrier.
        self.barrier_at_next_tag = False  # Even if that tag is the expected one.
        self.background_save: Future[None] | None = None  # Until a barrier finds it done on all.

        # The training thread writes these, and the store client and the watchdog read them.
        first = Record(0, FIRST_TAG, _c10d.collectives_issued(self.world_group()))
        self.state = TrackerState(first, None)
        self.log = deque([first], _LOG_LENGTH)
        self.blocking_depth = 0  # Above zero inside a barrier, or inside a `with` of the tracker.
        self.device_done: torch.cuda.Event | None = None  # Recorded after the latest collective.
        self.backend_error = ""  # Of the first collective that failed.
        self.closed = False  # Set at exit. Exit handlers that run later go unchecked.
        self.changed = threading.Event()  # Wakes the store client.

        # The store client and the watchdog write these.
        self.seconds_waited = 0.0
        self.heartbeats = 0  # How many all ranks have sent, in all their slow work.
        self.fault: str | None = None  # The message that every later call raises.
        self.failed = threading.Event()
        self.aborted = threading.Event()
        self._fault_lock = threading.Lock()

    @property
    def alive(self) -> bool:
        """Whether the process still runs, in the default group that this tracker was made for."""
        world = self.world_group()
        return not self.closed and world is not None and world is dist.group.WORLD

    def announce(self, tag: Tag, meet: bool = False) -> None:
        """Return once it is safe to do what `tag` says.

        With `meet`, wait at a barrier even for the expected tag, unless it repeats the last one.
        """
        self.check()
        if self.closed:
            return
        last = self.state.record
        record = Record(last.position + 1, tag, _c10d.collectives_issued(self.world_group()))
        expected = self._next_tag.get(last.tag)
        self.log.append(record)
        barrier_forced = self.barrier_at_next_tag or (meet and tag != last.tag)
        self.barrier_at_next_tag = False
        if tag == expected and not barrier_forced:
            self.state = TrackerState(record, None)
            return
        if len(self._next_tag) >= _HISTORY_LIMIT:
            self._next_tag.clear()
        self._next_tag[last.tag] = tag
        self._wait_at(StoreBarrier(record, expected, threading.Event()))

    def meet(self, tag: Tag) -> None:
        """Wait at a barrier until all ranks have come with `tag`, whatever the last tag was."""
        self.barrier_at_next_tag = True
        self.announce(tag)

    def _wait_at(self, barrier: StoreBarrier) -> None:
        self.state = TrackerState(barrier.record, barrier)
        self.blocking_depth += 1
        self.changed.set()
        try:
            while not (self.fault or barrier.released.wait(1)):
                if not self.alive:
                    self.fail("the process group of this sharded model has been destroyed.")
        except BaseException as error:
            # A signal handler raised. This rank cannot know whether the others passed the barrier.
            self.fail(
                f"rank {self.rank} was interrupted by {type(error).__name__} while it was "
                f"{barrier.record.tag.doing}, so it is out of step with the other ranks."
            )
            self._wait_for_abort()
            raise
        finally:
            self.blocking_depth -= 1
        self.check()

    def check(self) -> None:
        """Raise the fault, if there has been one."""
        if self.fault:
            self._wait_for_abort()
            raise RuntimeError(self.fault)

    def _wait_for_abort(self) -> None:
        """Hold an error back until the watchdog has aborted the process groups.

        The user's `except` or `finally` may destroy the groups. If that started before the abort,
        NCCL's shutdown would wait for ever for the stuck collective.
        """
        self.aborted.wait(_ABORT_SECONDS)
        self.aborted.set()

    def fail(self, message: str) -> None:
        """Record a fault, which is permanent. Any thread may, and the first message stands."""
        with self._fault_lock:
            self.fault = self.fault or message
        self.failed.set()
        self.changed.set()
        barrier = self.state.barrier
        if barrier is not None:
            barrier.released.set()

    def use_device(self, device: torch.device) -> None:
        if device.type == "cuda" and self.device_done is None:
            self.device_done = torch.cuda.Event()

    def __enter__(self) -> None:
        self.blocking_depth += 1

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                if self.device_done is not None and not torch.cuda.is_current_stream_capturing():
                    self.device_done.record()
            elif str(error) != self.fault and _c10d.is_from_collective(error) and self.alive:
                # The backend's error names no rank and no module, so wait for a diagnosis that
                # does. If none comes, the watchdog ends this wait with a message of its own.
                self.backend_error = self.backend_error or str(error).partition("\n")[0][:200]
                self.failed.wait()
                self._wait_for_abort()
                raise RuntimeError(self.fault) from None
        finally:
            self.blocking_depth -= 1
