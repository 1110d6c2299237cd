"""The thread that talks to the other ranks, through the default group's store.

No other thread of ours touches the store, since a call to one whose host is stopped never returns.

| Key | Holds |
|---|---|
| `<position>/<digest>` | How many have come to a meeting with one tag |
| `<position>/<digest>/all` | That all have |
| `<position>/<digest>/saving` | That some rank's background save was still running there |
| `life` | How many signs of life the ranks' slow work has given |
| `notice` | The number of the latest round of questions, or the verdict |
| `status/<rank>` | A rank's answer |
| `heard` | How many have the verdict |

A rank that has waited for a while becomes the *judge*, unless there is one. Only the judge reads
the statuses, so the store's work grows in proportion to the number of ranks.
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

ROUNDS = 6  # How many a rank has to answer in.

_VERDICT = "!"
_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent))


def tick_for(ranks: int) -> float:
    """The length of a round in seconds. All ranks together ask 2,000 times a second at most."""
    return max(0.25, ranks / 2000)


class StoreClient:
    def __init__(self, ledger: SequenceTracker, store: dist.Store) -> None:
        self._ledger, self._store = ledger, store
        self._size, self._tick = len(ledger.members), tick_for(len(ledger.members))
        self._on_nccl = dist.get_backend() == "nccl"
        self.lost_store = False
        self.met = 0
        self._last_key = ""
        self._notice, self._quiet = "0", 0  # And for how many ticks it has not changed.
        self._asked = 0  # How many rounds in a row this rank has been the judge of.
        self._last_report = progress.last_report()
        store.add("life", 0)
        store.compare_set("notice", "", self._notice)
        self._answer(Status())

    def run(self) -> None:
        ledger = self._ledger
        self._next_tick = time.monotonic() + self._tick
        try:
            while self._goes_on():
                ledger.news.clear()
                if (meeting := ledger.state[1]) and not meeting.over.is_set():
                    self._attend(meeting)
                elif self._goes_on():
                    ledger.news.wait(self._tick)
            if ledger.fault:  # If it is this rank's own, the others have not heard of it.
                self._pronounce(ledger.fault)
            else:
                self._answer(replace(self._status(), left=True))
        except (RuntimeError, OSError):
            self.lost_store = True  # No fault, unless this rank still needs the others.
        finally:
            del self._store

    def _goes_on(self) -> bool:
        if self._ledger.fault or not self._ledger.alive:
            return False
        if time.monotonic() >= self._next_tick:
            self._give_sign_of_life()
            self._listen()
            self._next_tick = time.monotonic() + self._tick
        return True

    def _give_sign_of_life(self) -> None:
        ledger = self._ledger
        reported = progress.last_report()
        waits = ledger.busy or ledger.waited  # Slow work can itself be held up by a dead rank.
        if reported != self._last_report or (progress.may_be_working(ledger.timeout) and not waits):
            self._store.add("life", 1)
        self._last_report = reported

    def _attend(self, meeting: StoreBarrier) -> None:
        store, (position, tag, _) = self._store, meeting.mark
        key = f"{position}/{hashlib.sha256(repr(tag).encode()).hexdigest()[:16]}"
        save = self._ledger.background_save
        if save is not None and not save.done():
            store.set(f"{key}/saving", "1")
        began, last = time.monotonic(), store.add(key, 1) == self._size
        if last:
            store.set(f"{key}/all", "1")
            self._ledger.came_last += 1
        while not (last or store.check([f"{key}/all"])):
            # The store's own wait would leave questions unanswered.
            time.sleep(min(self._tick, max(25e-6 * self._size, (time.monotonic() - began) / 16)))
            if not self._goes_on():
                return
        if save is not None and not store.check([f"{key}/saving"]):
            self._ledger.background_save = None
        self.met, old, self._last_key = position, self._last_key, key
        meeting.over.set()
        if last and old:  # All have come here, so all have left that one.
            store.delete_key(old)
            store.delete_key(f"{old}/all")
            if save is not None:
                store.delete_key(f"{old}/saving")

    def _listen(self) -> None:
        ledger = self._ledger
        notice, life = (value.decode() for value in self._store.multi_get(["notice", "life"]))
        ledger.signs_of_life = int(life)
        if notice.startswith(_VERDICT):
            return self._accept(notice)
        if notice != self._notice:
            self._notice, self._quiet, self._asked = notice, 0, 0
            return self._answer(self._status())
        self._quiet += 1
        if not (ledger.waited or ledger.broken):
            self._asked = 0
        elif self._asked and (message := self._judge()):
            self._accept(self._pronounce(message))
        elif self._asked or self._quiet > 2:
            question = f"{_round_of(notice) + 1} {ledger.rank}"
            if self._store.compare_set("notice", notice, question).decode() == question:
                self._notice, self._asked = question, self._asked + 1

    def _judge(self) -> str | None:
        ledger, now = self._ledger, _round_of(self._notice)
        answers = self._store.multi_get([f"status/{rank}" for rank in ledger.members])
        statuses = dict(zip(ledger.members, map(_decode, answers), strict=True))
        statuses[ledger.rank] = self._status()
        oldest = now - min(self._asked, ROUNDS)
        silent = {rank for rank, s in statuses.items() if s.round <= oldest and not s.left}
        if silent and self._asked < ROUNDS:
            return None
        return (
            diagnosis.disagreement(statuses)
            or diagnosis.desertion(statuses, list(ledger.log))
            or diagnosis.absence(statuses, silent, ledger.timeout)
        )

    def _pronounce(self, message: str) -> str:
        """Returns the verdict that stands, which is the first."""
        notice = self._notice
        while not notice.startswith(_VERDICT):
            notice = self._store.compare_set("notice", notice, _VERDICT + message).decode()
        return notice

    def _accept(self, notice: str) -> None:
        # The error may end this process, and with it the store that the others have yet to read.
        self._notice = notice
        with suppress(RuntimeError, OSError):
            heard, deadline = self._store.add("heard", 1), time.monotonic() + 4 * self._tick
            while heard < self._size and time.monotonic() < deadline:
                time.sleep(self._tick / 4)
                heard = int(self._store.get("heard"))
        self._ledger.fail(notice.removeprefix(_VERDICT))

    def _answer(self, status: Status) -> None:
        self._store.set(f"status/{self._ledger.rank}", json.dumps(asdict(status)))

    def _status(self) -> Status:
        ledger = self._ledger
        # Read before the state, so that no collective of a later tag is counted.
        issued = _c10d.collectives_issued(world) if (world := ledger.world()) else 0
        frame = sys._current_frames().get(ledger.thread)
        call, (mark, meeting) = _c10d.blocking_call(frame), ledger.state
        return Status(
            mark.position,
            mark.tag,
            self.met,
            held=meeting is not None and mark.position > self.met,
            expected=meeting and meeting.expected,
            waited=ledger.waited,
            broken=ledger.broken,
            left=_c10d.is_destroying_world(frame),  # NCCL waits there for the other ranks.
            strays=issued - mark.issued if call or self._on_nccl else 0,
            place=_place(frame),
            round=_round_of(self._notice),
        )


def _round_of(notice: str) -> int:
    return int(notice.partition(" ")[0])


def _decode(answer: bytes) -> Status:
    fields = json.loads(answer)
    tags = {name: fields[name] and Tag(*fields[name]) for name in ("tag", "expected")}
    return Status(**fields | tags)


def _place(frame: FrameType | None) -> str:
    """The innermost line of the user's own code, and the function that it has got to."""
    if frame is None:
        return "in a thread that has ended"
    paths = sysconfig.get_paths()
    libraries = (*_LIBRARIES, paths["stdlib"], paths["purelib"], "<frozen")
    lines = [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)]
    file, line = next((pair for pair in lines if not pair[0].startswith(libraries)), lines[0])
    return f"in {frame.f_code.co_name}() at {file}:{line}"
