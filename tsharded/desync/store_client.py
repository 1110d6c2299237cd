"""The thread that talks to the other ranks, through the default group's store.

Neither the training thread nor the watchdog touches the store, since a call to a store whose host
is stopped never returns.

| Key | Holds |
|---|---|
| `<position>/<digest>` | How many ranks have reached a barrier with one tag |
| `<position>/<digest>/all` | That all have |
| `<position>/<digest>/saving` | That some rank's background save was still running there |
| `heartbeats` | How many the ranks' slow work has sent |
| `notice` | The number of the latest round and the rank that started it, or "!" and the diagnosis |
| `status/<rank>` | A rank's answer in the latest round that it has seen |
| `heard` | How many ranks have read the diagnosis |

A rank that has waited for a while becomes the *coordinator*, unless there is one. In each tick it
starts a round, in which every rank writes its status. Only the coordinator reads the statuses, so
the store's work grows in proportion to the number of ranks.
"""

import hashlib
import json
import sys
import sysconfig
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from types import FrameType

import torch
import torch.distributed as dist

from tsharded._compat import _c10d
from tsharded.desync import diagnosis, progress
from tsharded.desync.diagnosis import Status, Tag
from tsharded.desync.tracker import SequenceTracker, StoreBarrier

MIN_TICK_SECONDS = 0.25
ROUNDS_TO_ANSWER = 6  # A rank that has answered none of this many counts as silent.

_MAX_POLLS_PER_SECOND = 2000  # Of all ranks together.
_TICKS_BEFORE_TAKEOVER = 2  # With no new round for longer, there is no coordinator.
_DIAGNOSIS_PREFIX = "!"
_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent))


def tick_for(ranks: int) -> float:
    """Return the seconds between two polls of the store by one rank."""
    return max(MIN_TICK_SECONDS, ranks / _MAX_POLLS_PER_SECOND)


class StoreClient:
    def __init__(self, tracker: SequenceTracker, store: dist.Store) -> None:
        self._tracker = tracker
        self._store = store
        self._size = len(tracker.members)
        self._tick = tick_for(self._size)
        self._next_tick = time.monotonic() + self._tick
        self._on_nccl = dist.get_backend() == "nccl"
        self.lost_store = False
        self._last_barrier = 0  # Its position.
        self._last_barrier_key = ""
        self._notice = "0"  # As last read or written.
        self._ticks_without_notice = 0
        self._rounds_started = 0  # In a row. Above zero while this rank is the coordinator.
        self._last_report = progress.last_report()
        store.add("heartbeats", 0)
        store.compare_set("notice", "", self._notice)
        self._write_status(Status())

    def run(self) -> None:
        tracker = self._tracker
        try:
            while self._poll():
                tracker.changed.clear()
                barrier = tracker.state.barrier
                if barrier is not None and not barrier.released.is_set():
                    self._pass_barrier(barrier)
                elif self._poll():  # The `clear` may have hidden a fault, or the exit.
                    tracker.changed.wait(self._tick)
            if tracker.fault:  # If it is this rank's own, the others have not heard of it.
                self._publish(tracker.fault)
            else:
                self._write_status(replace(self._status(), exited=True))
        except (RuntimeError, OSError):
            self.lost_store = True  # This is a fault only if the rank still needs the others.
        finally:
            del self._store

    def _poll(self) -> bool:
        """Do a tick's work if it is due. Return False once the thread should end."""
        if self._tracker.fault or not self._tracker.alive:
            return False
        if time.monotonic() >= self._next_tick:
            self._send_heartbeat()
            self._read_notice()
            self._next_tick = time.monotonic() + self._tick
        return True

    def _send_heartbeat(self) -> None:
        """See Note [Slow is not stuck]."""
        tracker = self._tracker
        reported = progress.last_report()
        # Slow work can itself wait for a dead rank. Heartbeats would then put off the timeout.
        waits = tracker.blocking_depth or tracker.seconds_waited
        works = progress.may_be_working(tracker.timeout) and not waits
        if reported != self._last_report or works:
            self._store.add("heartbeats", 1)
        self._last_report = reported

    # Barriers

    def _pass_barrier(self, barrier: StoreBarrier) -> None:
        """Count this rank in, and release the training thread once all ranks have come."""
        store = self._store
        position, tag, _ = barrier.record
        key = f"{position}/{hashlib.sha256(repr(tag).encode()).hexdigest()[:16]}"
        save = self._tracker.background_save
        if save is not None and not save.done():
            store.set(f"{key}/saving", "1")
        began = time.monotonic()
        came_last = store.add(key, 1) == self._size
        if came_last:
            store.set(f"{key}/all", "1")
        # Poll, less often as time passes. In `store.wait` this thread could answer no round.
        while not (came_last or store.check([f"{key}/all"])):
            waited = time.monotonic() - began
            time.sleep(min(self._tick, max(25e-6 * self._size, waited / 16)))
            if not self._poll():
                return
        if save is not None and not store.check([f"{key}/saving"]):
            self._tracker.background_save = None
        previous_key = self._last_barrier_key
        self._last_barrier_key = key
        self._last_barrier = position
        barrier.released.set()
        if came_last and previous_key:  # All ranks are here, so all have left the one before.
            store.delete_key(previous_key)
            store.delete_key(f"{previous_key}/all")
            if save is not None:
                store.delete_key(f"{previous_key}/saving")

    # Rounds and the diagnosis

    def _read_notice(self) -> None:
        notice, heartbeats = map(bytes.decode, self._store.multi_get(["notice", "heartbeats"]))
        self._tracker.heartbeats = int(heartbeats)
        if notice.startswith(_DIAGNOSIS_PREFIX):
            self._accept_diagnosis(notice)
        elif notice != self._notice:  # Another rank has started a round.
            self._notice = notice
            self._ticks_without_notice = 0
            self._rounds_started = 0
            self._write_status(self._status())
        else:
            self._ticks_without_notice += 1
            self._coordinate()

    def _coordinate(self) -> None:
        """If this rank waits, diagnose the last round or start the next, unless another does."""
        tracker = self._tracker
        if not (tracker.seconds_waited or tracker.backend_error):
            self._rounds_started = 0
            return
        is_coordinator = self._rounds_started > 0
        message = self._diagnose() if is_coordinator else None
        if message:
            self._accept_diagnosis(self._publish(message))
        elif is_coordinator or self._ticks_without_notice > _TICKS_BEFORE_TAKEOVER:
            notice = f"{_round_of(self._notice) + 1} {tracker.rank}"
            if self._store.compare_set("notice", self._notice, notice).decode() == notice:
                self._notice = notice
                self._rounds_started += 1

    def _diagnose(self) -> str | None:
        tracker = self._tracker
        answers = self._store.multi_get([f"status/{rank}" for rank in tracker.members])
        statuses = dict(zip(tracker.members, map(_decode, answers), strict=True))
        statuses[tracker.rank] = self._status()
        too_old = _round_of(self._notice) - min(self._rounds_started, ROUNDS_TO_ANSWER)
        silent = {rank for rank, s in statuses.items() if s.round <= too_old and not s.exited}
        if silent and self._rounds_started < ROUNDS_TO_ANSWER:
            return None  # They may yet answer.
        return (
            diagnosis.find_mismatch(statuses)
            or diagnosis.find_exited(statuses, list(tracker.log))
            or diagnosis.find_timeout(statuses, silent, tracker.timeout)
        )

    def _publish(self, message: str) -> str:
        """Offer `message` as the diagnosis, and return the notice that stands: the first one."""
        notice = self._notice
        while not notice.startswith(_DIAGNOSIS_PREFIX):
            notice = self._store.compare_set("notice", notice, _DIAGNOSIS_PREFIX + message).decode()
        return notice

    def _accept_diagnosis(self, notice: str) -> None:
        self._notice = notice
        # The error may end this process, and with it the store. So let the others read it first.
        with suppress(RuntimeError, OSError):
            heard = self._store.add("heard", 1)
            deadline = time.monotonic() + 4 * self._tick
            while heard < self._size and time.monotonic() < deadline:
                time.sleep(self._tick / 4)
                heard = int(self._store.get("heard"))
        self._tracker.fail(notice.removeprefix(_DIAGNOSIS_PREFIX))

    # This rank's status

    def _write_status(self, status: Status) -> None:
        self._store.set(f"status/{self._tracker.rank}", json.dumps(asdict(status)))

    def _status(self) -> Status:
        tracker = self._tracker
        # Count before reading the state. The other way round, the training thread could go on in
        # between, and the collectives of its later tags would look untracked.
        world = tracker.world_group()
        issued = _c10d.collectives_issued(world) if world else 0
        frame = sys._current_frames().get(tracker.training_thread)
        # With NCCL the device can be blocked in a collective that the host has long left.
        may_be_blocked = _c10d.blocking_call(frame) or self._on_nccl
        record, barrier = tracker.state
        return Status(
            position=record.position,
            tag=record.tag,
            last_barrier=self._last_barrier,
            at_barrier=barrier is not None and record.position > self._last_barrier,
            expected=None if barrier is None else barrier.expected,
            seconds_waited=tracker.seconds_waited,
            backend_error=tracker.backend_error,
            exited=_c10d.is_destroying_world(frame),  # NCCL waits there for the other ranks.
            untracked_collectives=issued - record.issued if may_be_blocked else 0,
            place=_place(frame),
            round=_round_of(self._notice),
        )


def _round_of(notice: str) -> int:
    return int(notice.partition(" ")[0])


def _decode(answer: bytes) -> Status:
    fields = json.loads(answer)
    for name in ("tag", "expected"):
        if fields[name] is not None:
            fields[name] = Tag(*fields[name])
    return Status(**fields)


def _place(frame: FrameType | None) -> str:
    """Name the function that `frame` is in, and the innermost line of the user's own code."""
    if frame is None:
        return "in a thread that has ended"
    paths = sysconfig.get_paths()
    libraries = (*_LIBRARIES, paths["stdlib"], paths["purelib"], "<frozen")
    lines = [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)]
    file, line = next((pair for pair in lines if not pair[0].startswith(libraries)), lines[0])
    return f"in {frame.f_code.co_name}() at {file}:{line}"
