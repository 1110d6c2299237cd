"""Runs a call in another thread, also while the process exits.

Python 3.12.0 to 3.12.2 refuse to start a thread from an exit handler, but threads that exist still
run. So on those versions some are started ahead. They can go once those versions are unsupported.
"""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_REFUSED_AT_EXIT = (3, 12) <= sys.version_info < (3, 12, 3)
_THREADS = 8  # One for a wait that may never end, and one to abort each communicator.

_queues: dict[int, SimpleQueue[Callable[[], None]]] = {}  # By process, as a fork has no threads.


def prepare() -> None:
    """Start the threads that `start` falls back on. Until then they sleep."""
    if not _REFUSED_AT_EXIT or os.getpid() in _queues:
        return
    queue = _queues[os.getpid()] = SimpleQueue()

    def serve() -> None:
        while True:
            queue.get()()

    for _ in range(_THREADS):
        threading.Thread(target=serve, name="tsharded-standby", daemon=True).start()


def start(call: Callable[[], T]) -> Future[T]:
    """Run `call` in a daemon thread, so that the process can exit even if it never returns."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="tsharded-call", daemon=True).start()
    except RuntimeError:
        if os.getpid() not in _queues:
            raise
        _queues[os.getpid()].put(run)
    return future
