"""What a process does as it exits, so that it neither cuts the other ranks off nor hangs on them.

The host runs ahead of its GPU, so a program can end while its last collectives are still queued.
torch would then abort the communicators, and with them what the other ranks have yet to receive.

1. Wait for the device, as for any collective: until a diagnosis or the timeout.
2. Tell the other ranks that this one has gone.
3. Shut NCCL down if all ranks are exiting, since that waits for them. If some work on or are dead,
   abort it, which an idle device makes harmless.

A rank that is failing takes only the second step, so that its launcher hears of it at once.
"""

import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from multiprocessing.util import Finalize

import torch
import torch.distributed as dist

from tsharded._compat import _c10d, standby
from tsharded.desync import registry
from tsharded.desync.tracker import SequenceTracker

GRACE_SECONDS = 10.0  # For the other ranks to reach their own exit.

_POLL_SECONDS = 0.02
_ALL_EXIT = "all"
_SOME_EXIT = "some"


class _Shutdown:
    """This process's exit handler, and what it has to clean up."""

    def __init__(self) -> None:
        self.gpus: set[torch.device] = set()
        self.owns_group = False
        # Unlike `atexit`, this also runs in multiprocessing's children. Elsewhere it runs after
        # every exit handler that was registered since torch's import, which may need the group.
        Finalize(None, self._run, exitpriority=0)

    def _run(self) -> None:
        watchdogs = registry.watchdogs()
        trackers = [watchdog.tracker for watchdog in watchdogs if watchdog.tracker.alive]
        backend = dist.get_backend() if dist.is_initialized() else None
        uses_nccl = bool(self.gpus and backend != "fake" and _c10d.gpu_backends())
        failing = _is_failing() or _has_fault(trackers)
        idle = uses_nccl and not failing and self._wait_for_gpus(trackers)
        for watchdog in watchdogs:
            watchdog.close()
        if idle and _all_ranks_exit(trackers):
            _c10d.shut_down_gpu_backends()
        elif idle:
            _c10d.abort_gpu_backends()
        # A process can abort if it exits under gloo's threads. Destroying the group waits for no
        # other rank if it is gloo's or has one rank, and is left out otherwise.
        if self.owns_group and backend and (backend == "gloo" or dist.get_world_size() == 1):
            dist.destroy_process_group()

    def _wait_for_gpus(self, trackers: Sequence[SequenceTracker]) -> bool:
        """Return whether the GPUs finish their queued work. If not, abort the communicators."""

        def synchronize() -> bool:
            for gpu in self.gpus:
                torch.cuda.synchronize(gpu)
            return True

        group_timeout = _c10d.timeout_of(dist.group.WORLD, next(iter(self.gpus)))
        timeouts = [tracker.timeout + registry.MARGIN for tracker in trackers]
        seconds = max(timeouts, default=registry.default_timeout(group_timeout))
        call = standby.start(synchronize)
        with ExitStack() as stack:
            for tracker in trackers:  # Their watchdogs find out whom the device is waiting for.
                stack.enter_context(tracker)
            _poll(lambda: call.done() or _has_fault(trackers), seconds)
        if _returned_true(call) and not _has_fault(trackers):
            return True
        if not _has_fault(trackers):  # After a fault, a watchdog logs it and aborts.
            logging.getLogger("tsharded").error(
                "tsharded, rank %d: exiting although the GPU has not finished its work. Most "
                "likely another rank has died: read its output.",
                dist.get_rank(),
            )
            _c10d.abort_gpu_backends()
        # The abort ends `synchronize`. A thread that left torch any later could crash the exit.
        wait([call], GRACE_SECONDS)
        return False


_shutdowns: dict[int, _Shutdown] = {}  # By process id: a fork inherits no finalizer.


def prepare_exit(device: torch.device, owns_group: bool = False) -> None:
    """Register the exit handler. `owns_group` says that tsharded started the group."""
    if os.getpid() not in _shutdowns:
        _shutdowns[os.getpid()] = _Shutdown()
    shutdown = _shutdowns[os.getpid()]
    shutdown.owns_group |= owns_group
    if device.type == "cuda":
        shutdown.gpus.add(device)
        standby.prepare()


def _is_failing() -> bool:
    """Whether an exception is ending the process. The status of `sys.exit` is rarely known."""
    error = sys.exception()  # A child of multiprocessing runs its finalizers under it.
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None or hasattr(sys, "last_value")


def _all_ranks_exit(trackers: Sequence[SequenceTracker]) -> bool:
    """Wait a little for the other ranks to come here. All that do get the same answer."""
    size = dist.get_world_size()
    if size == 1:
        return True
    # A store outlives a restart by torchrun, and an earlier attempt's count must not be used.
    names = [tracker.store_prefix for tracker in trackers if len(tracker.members) == size]
    name = names[0] if names else f"tsharded-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    assert dist.group.WORLD is not None
    store = dist.PrefixStore(f"{name}/exit", dist.group.WORLD.get_group_store())

    def all_arrived_or_decided() -> bool:
        return store.add("arrived", 0) == size or store.check(["decision"])

    def vote() -> bool:
        store.add("arrived", 1)
        in_time = _poll(all_arrived_or_decided, GRACE_SECONDS)
        # The first rank to decide does so for all. If one shut NCCL down while another aborted it,
        # the first would wait for ever.
        decision = store.compare_set("decision", "", _ALL_EXIT if in_time else _SOME_EXIT)
        store.add("heard", 1)
        if dist.get_rank() == 0:  # It may host the store, which the others have yet to read.
            _poll(lambda: store.add("heard", 0) == store.add("arrived", 0), GRACE_SECONDS)
        return decision.decode() == _ALL_EXIT

    call = standby.start(vote)  # A call to a store whose host is stopped never returns.
    wait([call], 3 * GRACE_SECONDS)
    return _returned_true(call)


def _returned_true(call: Future[bool]) -> bool:
    """False also if `call` still runs, or has raised on a failed device or a lost store."""
    return call.done() and call.exception() is None and call.result()


def _has_fault(trackers: Sequence[SequenceTracker]) -> bool:
    return any(tracker.fault for tracker in trackers)


def _poll(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
