"""Brings the first real error of the ranks to their launcher, and leaves none of them running."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch.distributed import is_torchelastic_launched
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from tsharded.cli.errors import UserError

_PR_SET_PDEATHSIG = 1
_GRACE = 0.5  # Seconds for the launcher to see a rank that has died, before it kills the rest.
_LONGEST = 12_000  # Characters of a report, so that the first fits into a pipe.


def end_with_torchrun() -> None:
    """Unless a shell stands in between: a SIGTERM ends that at once, and the rank has to save."""
    with suppress(OSError):
        parent = os.getppid()
        if is_torchelastic_launched() and Path(f"/proc/{parent}/exe").samefile("/proc/self/exe"):
            _end_with(parent)


def _end_with(launcher: int) -> None:
    """Have Linux kill this process when its parent ends, also if it is stopped or blocked then."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != launcher:
        os.kill(os.getpid(), signal.SIGKILL)


class Supervisor:
    """Made by the launcher, and passed to the ranks."""

    def __init__(self, start_method: str) -> None:
        self._launcher = os.getpid()
        self._reports = multiprocessing.get_context(start_method).SimpleQueue()
        self._killed: set[int | None] = set()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Around a rank's work. One that fails stays until it is killed.

        If it left, the others would fail for that reason, and might be the first to say so.
        """
        _end_with(self._launcher)
        try:
            yield
        except Exception as error:
            sys.stdout.flush()
            self._reports.put(_report(error))
            time.sleep(_GRACE)
            os.kill(self._launcher, signal.SIGALRM)
            while True:
                signal.pause()

    @contextmanager
    def supervising(self) -> Iterator[None]:
        """Around the launch. After a failure, torch would wait 30 s for ranks that are blocked."""
        handlers = {signal.SIGALRM: self._kill_ranks, signal.SIGCHLD: self._notice_death}
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            yield
        finally:
            signal.signal(signal.SIGCHLD, before[signal.SIGCHLD])
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before[signal.SIGALRM])

    def _notice_death(self, *_: object) -> None:
        with suppress(ChildProcessError):
            child = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if child is not None and child.si_status:
                signal.setitimer(signal.ITIMER_REAL, _GRACE)

    def _kill_ranks(self, *_: object) -> None:
        for rank in multiprocessing.active_children():
            self._killed.add(rank.pid)
            with suppress(ProcessLookupError):
                rank.kill()

    def first(self, failed: ChildFailedError) -> str:
        rank, failure = failed.get_first_failure()
        if failure.pid in self._killed and not self._reports.empty():
            return self._reports.get()
        hint = " That usually means that the machine ran out of memory." * (failure.exitcode == -9)
        return f"rank {rank} ended with exit code {failure.exitcode}.{hint}"


def _report(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)[:_LONGEST]
    summary = f"rank {os.environ['RANK']} failed: {type(error).__name__}: {error}"
    stack = "".join(traceback.format_exception(error))
    return f"{summary[: _LONGEST // 2]}\n\n{stack[-_LONGEST // 2 :]}"
