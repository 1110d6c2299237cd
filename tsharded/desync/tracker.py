"""What this rank has done together with the others, as the training thread keeps it.

A tag is expected to be followed by what followed it last time. All ranks share that history, so
those that do the expected thing match, and go ahead without a word. Any other tag is a
*meeting*: the rank issues nothing until all have come with the same tag. So two different
collectives are never paired.
"""

import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future
from types import TracebackType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tsharded._compat import _c10d
from tsharded.desync.diagnosis import FIRST, Mark, Tag

_LOG = 4096  # More than a host can run ahead of its device.
_HISTORY = 50_000  # Reached only by a program that keeps making new models.
_ABORT_SECONDS = 30


class StoreBarrier(NamedTuple):
    mark: Mark
    expected: Tag | None
    over: threading.Event


class SequenceTracker:
    """One for all models on the same ranks. Code that may block on them runs `with` it."""

    def __init__(self, members: tuple[int, ...], name: str, timeout: float) -> None:
        """`name` is the prefix of its keys in the store."""
        self.members = members
        self.name = name
        self.timeout = timeout
        self.rank = dist.get_rank()
        self.world: Any = weakref.ref(dist.group.WORLD)  # Destroying it must free its store.
        self.thread = threading.get_ident()
        self.models = 0
        self.copies: list[int] = []  # In the order of first use, when each was made.
        self._follows: dict[Tag, Tag] = {}
        # All ranks change these two at the same position, or only some would come to a meeting.
        self.meets_next = False  # Whether the next tag is a meeting even if it is expected.
        self.background_save: Future[None] | None = None  # Until a meeting finds it done on all.

        # For monitoring: seconds that the host has spent in meetings, and how many it came to last.
        self.seconds_held, self.came_last = 0.0, 0

        # The other threads read these. `state` is one tuple, so that they see all of a change.
        first = Mark(0, FIRST, _c10d.collectives_issued(self.world()))
        self.state: tuple[Mark, StoreBarrier | None] = first, None
        self.log = deque([first], _LOG)
        self.busy = 0
        self.device_done: Any = None  # A CUDA event, behind the latest wait for a collective.
        self.broken = ""
        self.closed = False  # At exit. Handlers that run later go unchecked.
        self.news = threading.Event()

        # The other threads write these.
        self.waited = 0.0
        self.signs_of_life = 0  # How many the ranks have given, in all their slow work.
        self.fault: str | None = None
        self.failed = threading.Event()
        self.aborted = threading.Event()
        self._failing = threading.Lock()

    @property
    def alive(self) -> bool:
        world = self.world()
        return not self.closed and world is not None and world is dist.group.WORLD

    def announce(self, tag: Tag, meet: bool = False) -> None:
        """Return once it is safe to do what `tag` says. With `meet`, even if that is expected."""
        self.check()
        if self.closed:
            return
        last = self.state[0]
        mark = Mark(last.position + 1, tag, _c10d.collectives_issued(self.world()))
        expected = self._follows.get(last.tag)
        self.log.append(mark)
        must_meet = self.meets_next or (meet and tag != last.tag)
        self.meets_next = False
        if tag == expected and not must_meet:
            self.state = mark, None
            return
        if len(self._follows) >= _HISTORY:
            self._follows.clear()
        self._follows[last.tag] = tag
        self._meet(StoreBarrier(mark, expected, threading.Event()))

    def meet(self, tag: Tag) -> None:
        """Return once all ranks have come with `tag`, also if it is the same as the last."""
        self.meets_next = True
        self.announce(tag)

    def _meet(self, meeting: StoreBarrier) -> None:
        began = time.perf_counter()
        self.state = meeting.mark, meeting
        self.busy += 1
        self.news.set()
        try:
            while not (self.fault or meeting.over.wait(1)):
                if not self.alive:
                    self.fail("the process group of this sharded model has been destroyed.")
        except BaseException as error:  # From a signal. The others may or may not go on.
            self.fail(
                f"rank {self.rank} was interrupted by {type(error).__name__} while it was "
                f"{meeting.mark.tag.doing}, so it is out of step with the other ranks."
            )
            self._await_abort()
            raise
        finally:
            self.busy -= 1
        self.seconds_held += time.perf_counter() - began
        self.check()

    def check(self) -> None:
        if self.fault:
            self._await_abort()
            raise RuntimeError(self.fault)

    def _await_abort(self) -> None:
        """A handler may destroy the groups. If NCCL's shutdown came first, it would never end."""
        self.aborted.wait(_ABORT_SECONDS)
        self.aborted.set()

    def fail(self, message: str) -> None:
        """For good. Any thread may call this, and the first message stands."""
        with self._failing:
            self.fault = self.fault or message
        self.failed.set()
        self.news.set()
        if meeting := self.state[1]:
            meeting.over.set()

    def use_device(self, device: torch.device) -> None:
        if device.type == "cuda" and self.device_done is None:
            self.device_done = torch.cuda.Event()

    def __enter__(self) -> None:
        self.busy += 1

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                if self.device_done is not None and not torch.cuda.is_current_stream_capturing():
                    self.device_done.record()
            elif str(error) != self.fault and _c10d.is_from_collective(error) and self.alive:
                # The backend cannot say who or where. The watchdog bounds the wait for that.
                self.broken = self.broken or str(error).partition("\n")[0][:200]
                self.failed.wait()
                self._await_abort()
                raise RuntimeError(self.fault) from None
        finally:
            self.busy -= 1
