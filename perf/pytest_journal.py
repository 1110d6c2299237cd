"""A plugin that makes pytest a worker of `perf.runner`, with each test as a job."""

import sys
from pathlib import Path
from typing import Any

import pytest

from perf.journal import OPTION, SKIPPED, Journal, failure, show_stacks_when_stopped

COLLECTION = "collection"  # The one job of `--collect-only`. Its row lists the "tests".


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(OPTION, type=Path)


def pytest_configure(config: pytest.Config) -> None:
    show_stacks_when_stopped()
    journal = Journal(config.getoption(OPTION))
    config.pluginmanager.register(
        _Lister(journal) if config.option.collectonly else _Tester(journal)
    )


class _Lister:
    """Each file's import is a job too, so that the runner can tell which one crashed or hung."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            self._journal.start(collector.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._journal.write(report.nodeid, _failure(report) if report.failed else {})

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # pytest also gets here after an error in its arguments, with nothing collected.
        if session.items:
            self._journal.write(COLLECTION, {"tests": [item.nodeid for item in session.items]})


class _Tester:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._entries: dict[str, Any] = {}

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        names = set(self._journal.names())
        items[:] = [item for item in items if item.nodeid in names]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._entries = {}
        self._journal.start(nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Is called for a test's setup, call and teardown. The first failure counts."""
        if report.failed and "log" not in self._entries:
            self._entries = _failure(report)
        elif report.skipped:
            reason = (
                report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            )
            self._entries = {"outcome": SKIPPED, "cause": reason}

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        error = _cuda_error()
        if error and "log" not in self._entries:
            self._entries = failure(f"the test left CUDA unusable: {error}")
        self._journal.write(nodeid, self._entries)
        if error:  # Every later test would fail with it. The runner gives them a new process.
            pytest.exit(error)


def _failure(report: pytest.TestReport | pytest.CollectReport) -> dict[str, Any]:
    text = report.longreprtext
    crash = getattr(report.longrepr, "reprcrash", None)
    cause = crash.message if crash else text
    # A rank's traceback, or an import's, names its error last.
    if crash is None or "Traceback" in cause:
        cause = cause.strip().rpartition("\n")[2]
    return failure(cause, f"{report.capstderr}\n{text}")


def _cuda_error() -> str | None:
    """The error of a kernel that has faulted. It lasts as long as the process."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error)
    return None
