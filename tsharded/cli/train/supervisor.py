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
_MAX_REPORT = 12_000  # Characters of a report, so that the first fits into a pipe.


def end_with_torchrun() -> None:
    """Have this rank killed when the torchrun that is its parent ends.

    It does nothing if the parent is a shell in between. A SIGTERM ends a shell at once, and the
    rank would then be killed while it saves.
    """
    with suppress(OSError):
        parent = os.getppid()
        if is_torchelastic_launched() and Path(f"/proc/{parent}/exe").samefile("/proc/self/exe"):
            _end_with(parent)


def _end_with(launcher: int) -> None:
    """Have Linux kill this process when its parent ends, also if it is stopped or blocked then."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != launcher:  # It had ended already.
        os.kill(os.getpid(), signal.SIGKILL)


class Supervisor:
    """Carries errors from the ranks to the launcher, which makes it and passes it to them."""

    def __init__(self, start_method: str) -> None:
        self._launcher = os.getpid()
        self._reports = multiprocessing.get_context(start_method).SimpleQueue()
        self._killed: set[int | None] = set()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """In a rank: send an error to the launcher, and then wait to be killed.

        If the rank exited, the others' collectives would fail for that reason, and their errors
        might reach the launcher before the real one.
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
        """In the launcher: kill all ranks soon after one has failed or died.

        torch's launcher would wait 30 s for ranks that are blocked in a collective.
        """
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

    def first_error(self, failed: ChildFailedError) -> str:
        """The message of the error that ended the run."""
        rank, failure = failed.get_first_failure()
        if failure.pid in self._killed and not self._reports.empty():
            return self._reports.get()
        message = f"rank {rank} ended with exit code {failure.exitcode}."
        if failure.exitcode == -signal.SIGKILL:
            message += " That usually means that the machine ran out of memory."
        return message


def _report(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)[:_MAX_REPORT]
    summary = f"rank {os.environ['RANK']} failed: {type(error).__name__}: {error}"
    stack = "".join(traceback.format_exception(error))
    return f"{summary[: _MAX_REPORT // 2]}\n\n{stack[-_MAX_REPORT // 2 :]}"
