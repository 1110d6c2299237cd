"""What the stages of `make gpu` share: their options, their time, and their file of results."""

import argparse
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from perf import runner
from perf.journal import FAILED, OPTION, PASSED
from perf.report import add_out, describe, path_of, refuse_a_rehearsal, write
from perf.runner import Batch
from perf.timing import DEVICE, ON_GPU, SIMULATED, measured

SECONDS = 420  # With Python's start and the workers' end, a stage takes less than 8 minutes.


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = add_out(argparse.ArgumentParser(description=description, allow_abbrev=False))
    parser.add_argument(
        "--seconds",
        type=float,
        default=SECONDS if ON_GPU and not SIMULATED else float("inf"),
        help="leave out what is not done by then",
    )
    parser.add_argument(
        "--resume", type=Path, metavar="FOLDER", help="go on from the results in this folder"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="WORD", help="just the jobs named with one of these"
    )
    parser.add_argument(OPTION, type=Path, help=argparse.SUPPRESS)
    return parser


def patience(seconds: float) -> float:
    """How long to wait for a job that cannot take more than `seconds` on a GPU."""
    return seconds if ON_GPU and not SIMULATED else 5 * seconds


class Stage:
    """Runs jobs until its time is up, and rewrites its file of results as each one ends."""

    def __init__(
        self,
        name: str,
        options: argparse.Namespace,
        settings: dict[str, Any] | None = None,
        always: Collection[str] = (),
    ) -> None:
        """A resumed run must have the same `settings`. `--only` leaves the jobs `always` in."""
        refuse_a_rehearsal(options.out)
        self.deadline = time.monotonic() + options.seconds
        self.path = path_of(name, DEVICE, options.out)
        self.rows: dict[str, dict[str, Any]] = {}
        self._only = options.only
        self._always = always
        self._planned: list[str] = []
        self._header = describe(DEVICE) | {"settings": settings or {}}
        if options.resume:
            self._resume(path_of(name, DEVICE, options.resume))
        self._tried_before = set(self.rows)

    def _resume(self, path: Path) -> None:
        if not path.exists():
            print(f"There is no {path}, so this starts from the beginning.")
            return
        earlier = json.loads(path.read_text("utf-8"))
        for key in ("versions", "settings"):
            if earlier.get(key) != self._header[key]:
                sys.exit(
                    f"Cannot go on from {path}: its {key} are {earlier.get(key)}, and this run's "
                    f"are {self._header[key]}. Run without resuming."
                )
        self.rows = {row["job"]: row for row in earlier["rows"]}
        self._planned = earlier["left out"]

    def plan(self, names: Iterable[str]) -> None:
        """Lists these jobs as left out until they have ended, however this process ends."""
        self._planned = list(dict.fromkeys([*self._planned, *self.to_do(names)]))
        self._save()

    def to_do(self, names: Iterable[str]) -> list[str]:
        passed = {row["job"] for row in self.passed()}
        return [name for name in names if self._is_chosen(name) and name not in passed]

    def _is_chosen(self, name: str) -> bool:
        return not self._only or name in self._always or any(word in name for word in self._only)

    def forget(self, is_stale: Callable[[str], bool]) -> None:
        """Drops what the resumed run says of these jobs."""
        self.rows = {name: row for name, row in self.rows.items() if not is_stale(name)}
        self._planned = [name for name in self._planned if not is_stale(name)]

    def run(self, batches: list[Batch], lanes: int = 1) -> None:
        """What the resumed run tried goes last, or one hang could use up every run's time."""
        self.plan(name for batch in batches for name in batch.names)
        missing, again = [], []
        for batch in batches:
            names = self.to_do(batch.names)
            missing.append(replace(batch, names=[n for n in names if n not in self._tried_before]))
            again.append(replace(batch, names=[n for n in names if n in self._tried_before]))
        runner.run(missing + again, self.add, self.deadline, lanes)

    def add(self, row: dict[str, Any]) -> None:
        if "seconds" in row:
            row = row | {"seconds": measured(row["seconds"])}
        self.rows[row["job"]] = row
        self._save()
        print(_line(row), flush=True)

    def passed(self) -> list[dict[str, Any]]:
        return [row for row in self.rows.values() if row["outcome"] == PASSED]

    def failures(self) -> list[dict[str, Any]]:
        return [row for row in self.rows.values() if row["outcome"] == FAILED]

    def left_out(self) -> list[str]:
        return [name for name in self._planned if name not in self.rows]

    def _save(self) -> None:
        results = {"left out": self.left_out(), "rows": list(self.rows.values())}
        write(self.path, self._header | results)


def conclude(*stages: Stage) -> bool:
    """Prints how the stages went. Returns whether they had any job, and none failed."""
    for stage in stages:
        for row in stage.failures():
            print(_line(row))
        counts = Counter(row["outcome"] for row in stage.rows.values())
        counts["left out"] = len(stage.left_out())
        summary = ", ".join(f"{count} {outcome}" for outcome, count in (+counts).items())
        print(f"{stage.path}: {summary or 'no job was chosen'}")
        if stage.left_out():
            print(f"To go on, pass RESUME={stage.path.parent} to make, or --resume to the module.")
    if SIMULATED:
        print("This was a rehearsal on the simulator, which gives no times: they read nan.")
    had_jobs = any(stage.rows or stage.left_out() for stage in stages)
    return had_jobs and not any(stage.failures() for stage in stages)


def _line(row: dict[str, Any]) -> str:
    cause = f": {row['cause']}" if "cause" in row else ""
    return f"{row['outcome']:<7} {row['job']}{cause}"
