"""How a worker process tells `perf.runner` which job it is on, and what came of it."""

import faulthandler
import json
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

# A job's row has its name under "job", one of these under "outcome", and its figures. Unless it
# passed, it also has a "cause" of one line, and perhaps a "log".
PASSED = "passed"
FAILED = "failed"
SKIPPED = "skipped"
STARTED = "started"  # Only ever in the journal.

OPTION = "--journal"  # The runner adds this to a worker's command, with the journal's folder.

_LOG_LINES = 80


def failure(cause: str, log: str = "") -> dict[str, Any]:
    """The entries of a failed job's row."""
    lines = [line[:300] for line in log.splitlines()[-_LOG_LINES:]]
    return {"outcome": FAILED, "cause": " ".join(cause.split())[:300], "log": lines}


class Journal:
    """A folder with the names of one worker's jobs, and a line of JSON for each of its rows."""

    def __init__(self, folder: Path) -> None:
        self._names = folder / "names.json"
        self._rows = folder / "rows.jsonl"
        self._rows_read = 0

    def assign(self, names: list[str]) -> None:
        self._names.write_text(json.dumps(names), "utf-8")
        self._rows.touch()

    def names(self) -> list[str]:
        return json.loads(self._names.read_text("utf-8"))

    def write(self, name: str, entries: Mapping[str, Any]) -> None:
        line = json.dumps({"job": name, "outcome": PASSED, **entries}) + "\n"
        # One unbuffered append, so that the lines of several ranks do not mix.
        with self._rows.open("ab", buffering=0) as file:
            file.write(line.encode())

    def start(self, name: str) -> None:
        self.write(name, {"outcome": STARTED})

    def new_rows(self) -> list[dict[str, Any]]:
        *lines, _unfinished = self._rows.read_bytes().split(b"\n")
        rows = [json.loads(line) for line in lines[self._rows_read :]]
        self._rows_read = len(lines)
        return rows


def show_stacks_when_stopped() -> None:
    """The runner ends a worker that hangs with SIGTERM. Its log then says where it hung."""
    assert sys.__stderr__ is not None
    faulthandler.register(signal.SIGTERM, sys.__stderr__, chain=True)


def serve(journal: Journal, do: Callable[[str], Mapping[str, Any]]) -> None:
    """Does the journal's jobs in turn, up to the first that raises.

    After an illegal access, say, every later CUDA call of this process would fail as well. So it
    exits, and the runner gives the remaining jobs to a new one.
    """
    show_stacks_when_stopped()
    for name in journal.names():
        journal.start(name)
        try:
            journal.write(name, do(name))
        except Exception as error:
            journal.write(name, failure(f"{type(error).__name__}: {error}", traceback.format_exc()))
            sys.exit(1)
