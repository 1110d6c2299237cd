"""Counts the bytes that a runtime sends, and how long its compute waits for them."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from tsharded.runtime.runtime import Observer, Runtime
from tsharded.runtime.schedule import Action, Op
from tsharded.runtime.transfer import GatherJob, Work

_PENDING = 1024  # Pairs of events, above which the finished ones are added up.


class _Stopwatch:
    """Adds a block's time to a total. It runs for every wait, and a generator would be slower."""

    def __init__(self, totals: dict[str, float], name: str) -> None:
        self._totals = totals
        self._name = name

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._totals[self._name] += time.perf_counter() - self._start


class HostClock:
    """On a CPU, a wait blocks the calling thread."""

    running = True

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)

    def timing(self, awaited: str) -> AbstractContextManager[None]:
        return _Stopwatch(self._seconds, awaited)

    def take(self) -> dict[str, float] | None:
        """Return the seconds since the last call, by what was waited for."""
        seconds = self._seconds
        self._seconds = defaultdict(float)
        return seconds


class DeviceClock(HostClock):
    """On a GPU, a wait holds back the compute stream, so it lies between two events there.

    Events cost host time, so this clock does not run until it has first been read.
    """

    running = False

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._pending: deque[tuple[str, torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextmanager
    def timing(self, awaited: str) -> Iterator[None]:
        if torch.cuda.is_current_stream_capturing():  # Such events could not be read.
            yield
            return
        start = self._now()
        yield
        self._pending.append((awaited, start, self._now()))
        while len(self._pending) > _PENDING and self._pending[0][2].query():
            self._add_oldest()

    def take(self) -> dict[str, float] | None:
        was_running = self.running
        self.running = True
        while self._pending:
            self._pending[0][2].synchronize()
            self._add_oldest()
        return super().take() if was_running else None

    def _now(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _add_oldest(self) -> None:
        awaited, start, end = self._pending.popleft()
        self._seconds[awaited] += start.elapsed_time(end) / 1e3


class Counters(Observer):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        device = runtime.mesh.device
        self.clock = DeviceClock(device) if device.type == "cuda" else HostClock()
        self._since = time.perf_counter()
        self._bytes_sent = 0

    @staticmethod
    def of(runtime: Runtime) -> "Counters":
        return next(each for each in runtime.observers if isinstance(each, Counters))

    def watched_ops(self) -> list[Op]:
        return [Op.WAIT] if self.clock.running else []

    def around_action(self, action: Action) -> AbstractContextManager[None]:
        if action.transfer.uses_host_memory:  # Only waits for the other ranks count.
            return nullcontext()
        return self.clock.timing("gather" if isinstance(action.job, GatherJob) else "reduce")

    def on_launch(self, work: Work) -> None:
        self._bytes_sent += work.bytes_sent

    def take(self) -> dict[str, float | None]:
        """Return what has happened since the last call."""
        waits = self.clock.take()
        now = time.perf_counter()
        result = {
            "seconds": now - self._since,
            "bytes_sent": self._bytes_sent,
            "gather_wait_seconds": None if waits is None else waits["gather"],
            "reduce_wait_seconds": None if waits is None else waits["reduce"],
        }
        self._since = now
        self._bytes_sent = 0
        return result
