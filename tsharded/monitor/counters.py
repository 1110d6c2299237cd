"""What a runtime counts as it goes: its collectives, and how long it waits for them.

A step only adds to a count. Bytes come from the layouts, when somebody asks.
"""

import math
import time
from collections import defaultdict, deque
from typing import Any

import torch

from tsharded.comm.mesh import ShardMesh
from tsharded.runtime.formats import GatherLayout
from tsharded.runtime.reduce_scatter import Plan
from tsharded.runtime.schedule import Verb

_PENDING = 1024  # Pairs of events, above which the finished ones are added up.


class HostClock:
    """On a CPU, a wait blocks the calling thread."""

    def __init__(self) -> None:
        self._seconds: dict[Verb | None, float] = defaultdict(float)

    def now(self) -> Any:
        return time.perf_counter()

    def add(self, awaited: Verb | None, start: Any) -> None:
        self._seconds[awaited] += time.perf_counter() - start

    def take(self) -> dict[Verb | None, float] | None:
        """Seconds since the last call, by what was waited for."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds


class DeviceClock(HostClock):
    """On a GPU, a wait holds back the compute stream, so it lies between two events there.

    Those cost host time, so none is recorded until the clock has first been read.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._running = device, False
        self._pending: deque[tuple[Verb | None, Any, Any]] = deque()

    def now(self) -> Any:
        if not self._running or torch.cuda.is_current_stream_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def add(self, awaited: Verb | None, start: Any) -> None:
        self._pending.append((awaited, start, self.now()))
        while len(self._pending) > _PENDING and self._pending[0][2].query():
            self._add_oldest()

    def take(self) -> dict[Verb | None, float] | None:
        ran, self._running = self._running, True
        while self._pending:
            self._pending[0][2].synchronize()
            self._add_oldest()
        return super().take() if ran else None

    def _add_oldest(self) -> None:
        awaited, start, end = self._pending.popleft()
        self._seconds[awaited] += start.elapsed_time(end) / 1e3


class Meter:
    def __init__(self, mesh: ShardMesh) -> None:
        self._mesh, self._since = mesh, time.perf_counter()
        self.clock = DeviceClock(mesh.device) if mesh.device.type == "cuda" else HostClock()
        self.gathers: dict[GatherLayout, int] = defaultdict(int)
        self.reductions: dict[Plan, int] = defaultdict(int)
        self.averaged = 0  # Bytes of the buffers that were all-reduced over the replicas.

    def take(self) -> dict[str, Any]:
        """What has happened since the last call."""
        waits, now = self.clock.take(), time.perf_counter()
        seconds, self._since = now - self._since, now
        result: dict[str, Any] = {"seconds": seconds, "bytes_sent": self._take_bytes()}
        for name, verbs in ("gather", [Verb.GATHER]), ("reduce", [Verb.REDUCE, Verb.AVERAGE]):
            waited = None if waits is None else math.fsum(waits[verb] for verb in verbs)
            result[f"{name}_wait_seconds"] = waited
        return result

    def _take_bytes(self) -> int:
        """A rank sends one slot to each other rank, and an all-reduce is two such exchanges."""
        slots = sum(count * _gather_slot(cargo) for cargo, count in self.gathers.items())
        slots += sum(count * _reduce_slot(plan) for plan, count in self.reductions.items())
        replicas = self._mesh.replicate.size if self._mesh.replicate else 1
        sent = slots * (self._mesh.shard.size - 1) + 2 * self.averaged * (replicas - 1) // replicas
        self.gathers.clear()
        self.reductions.clear()
        self.averaged = 0
        return sent


def _gather_slot(cargo: GatherLayout) -> int:
    return cargo.layout.size + sum(cargo.layout.spans[index].chunk for index in cargo.direct)


def _reduce_slot(plan: Plan) -> int:
    direct = sum(math.prod(param.shape) * param.dtype.itemsize for param in plan.direct)
    with_flags = plan.layout.size if plan.packed else plan.layout.spans[-1].chunk
    return direct // plan.mesh.shard.size + with_flags
