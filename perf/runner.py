"""Runs jobs in worker processes, so that no job's exception, crash or hang hides another."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from perf.journal import FAILED, OPTION, STARTED, Journal, failure

ROOT = Path(__file__).parent.parent

Report = Callable[[dict[str, Any]], None]  # Takes a row. A later row of a job replaces the earlier.

_GRACE = 5  # Seconds from SIGTERM to SIGKILL, in which torchrun ends its ranks.


@dataclass(frozen=True)
class Batch:
    """Jobs that share a process for as long as it lives."""

    names: list[str]
    arguments: list[str]  # Of Python.
    patience: float  # Seconds that the process's start, a job or its exit may take.
    paths: list[Path] = field(default_factory=list)  # To import from.
    environment: dict[str, str] = field(default_factory=dict)  # Beside this process's.
    launcher: list[str] = field(default_factory=list)  # A command to put before Python.


def run(batches: Iterable[Batch], report: Report, deadline: float, lanes: int = 1) -> None:
    """Runs the batches in order, `lanes` at a time, and reports each job as it ends.

    Jobs that have not ended at `deadline`, a time of `time.monotonic`, are not reported.
    """
    waiting = deque(batch for batch in batches if batch.names)
    running: list[_Worker] = []
    # Workers have process groups of their own, so a signal that ends us would leave them running.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < lanes:
                running.append(_Worker(waiting.popleft(), report))
            time.sleep(0.05)
            for worker in list(running):
                if ending := worker.poll():
                    running.remove(worker)
                    if rest := worker.settle(ending):
                        waiting.appendleft(replace(worker.batch, names=rest))
    finally:
        signal.signal(signal.SIGTERM, handler)
        for worker in running:
            worker.stop()


class _Worker:
    def __init__(self, batch: Batch, report: Report) -> None:
        self.batch = batch
        self._report = report
        self._started: dict[str, float] = {}
        self._rows: dict[str, dict[str, Any]] = {}
        self._last_heard = time.monotonic()
        self._folder = tempfile.TemporaryDirectory(prefix="perf-")
        folder = Path(self._folder.name)
        self._journal = Journal(folder)
        self._journal.assign(batch.names)
        paths = [*batch.paths, ROOT, ROOT / "kernels", *filter(None, [os.getenv("PYTHONPATH")])]
        with (folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [
                    *batch.launcher,
                    sys.executable,
                    "-u",
                    "-X",
                    "faulthandler",
                    *batch.arguments,
                    f"{OPTION}={folder}",
                ],
                env=os.environ
                | batch.environment
                | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def poll(self) -> str | None:
        """Reports the jobs that have ended. Returns how the process ended, if it has or must."""
        code = self._process.poll()
        self._read_journal()
        if code is not None and code < 0:
            return f"the process crashed: {signal.strsignal(-code)}"
        if code is not None:
            return f"the process exited with code {code}"
        if time.monotonic() - self._last_heard > self.batch.patience:
            return f"the process hung: no progress in {self.batch.patience:g} s"
        return None

    def settle(self, ending: str) -> list[str]:
        """Fails the jobs that the ending is due to. Returns those that a new process should do."""
        log = self.stop()
        blamed = [name for name in self._started if name not in self._rows]
        explained = blamed or any(row["outcome"] == FAILED for row in self._rows.values())
        if self._process.returncode and not explained:
            blamed = list(self._rows)[-1:]  # A crash or a hang on the way out, after this job.
        rest = [name for name in self.batch.names if name not in self._rows and name not in blamed]
        if rest == self.batch.names:  # A broken import, say. A new process would get no further.
            blamed += rest
            rest = []
        for name in blamed:
            self._finish(self._rows.get(name, {"job": name}) | failure(ending, log))
        return rest

    def stop(self) -> str:
        """Ends the process and all that it started. Returns its output."""
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self._process.pid, signal.SIGTERM)
            self._process.wait(_GRACE)
        # A process that is stuck in the driver may outlast even this. The other jobs go on.
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(_GRACE)
        self._read_journal()
        with self._folder as folder:
            return Path(folder, "log").read_text("utf-8", errors="replace")

    def _read_journal(self) -> None:
        for row in self._journal.new_rows():
            self._last_heard = time.monotonic()
            earlier = self._rows.get(row["job"])
            if row["outcome"] == STARTED:
                self._started.setdefault(row["job"], self._last_heard)
            # Of the rows of several ranks, the first counts, unless a later rank fails.
            elif earlier is None or (row["outcome"] == FAILED and earlier["outcome"] != FAILED):
                self._finish(row)

    def _finish(self, row: dict[str, Any]) -> None:
        self._rows[row["job"]] = row
        now = time.monotonic()
        self._report(row | {"seconds": round(now - self._started.get(row["job"], now), 1)})
