"""The save that is running beside training, if any. Its failure is never lost."""

import atexit
import concurrent.futures
import logging
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path


class _Save(concurrent.futures.Future[None]):
    """A future that knows whether anyone has asked for its outcome."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.was_asked = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_asked = True
        return error


_pending: list[_Save] = []  # At most one, so the host holds at most one copy of the state.
os.register_at_fork(after_in_child=_pending.clear)


def start(folder: Path, work: Callable[[], None]) -> concurrent.futures.Future[None]:
    """Run `work`, a save to `folder`, in a new thread."""
    future = _Save(folder)
    future.set_running_or_notify_cancel()  # No cancelling: the other ranks would wait for ever.

    def run() -> None:
        try:
            work()
        except BaseException as error:
            # Log it at once, since the next save, which would raise it, may be hours away.
            logging.getLogger("tsharded").error("A background save failed: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    # Python waits for a thread that is no daemon, and does so before it runs exit handlers.
    threading.Thread(target=run, name="tsharded-save", daemon=False).start()
    _pending.append(future)
    if multiprocessing.parent_process() is not None:
        _watch_childs_exit(os.getpid())
    return future


def wait_for_pending() -> None:
    """Wait for the pending save, and raise its error if nobody has asked for it."""
    concurrent.futures.wait(_pending)
    if not _pending:
        return
    future = _pending.pop()
    error = None if future.was_asked else future.exception()
    if error is not None:
        error.add_note(f"This is the failure of an earlier background save, to {future.folder}.")
        raise error


@cache
def _watch_childs_exit(pid: int) -> None:
    """Check at exit in a forked child of multiprocessing, which runs no `atexit` handlers.

    `pid` is only the cache's key, so that each process does this once.
    """
    # The lowest priority goes last, so the child's queues have been flushed by then.
    multiprocessing.util.Finalize(None, _fail_at_exit, exitpriority=-100)


@atexit.register
def _fail_at_exit() -> None:
    try:
        wait_for_pending()
    except Exception:
        traceback.print_exc()
        try:
            logging.shutdown()
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            os._exit(1)  # An exit handler has no other way to set the status.
