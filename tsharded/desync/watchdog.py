"""The thread that times this rank's waits, and aborts its collectives once there is a fault."""

import logging
import threading
import time

import torch.distributed as dist

from tsharded._compat import _c10d
from tsharded.desync import diagnosis
from tsharded.desync.store_client import ROUNDS_TO_ANSWER, StoreClient, tick_for
from tsharded.desync.tracker import SequenceTracker

_logger = logging.getLogger("tsharded")

_TICKS_BEFORE_WAITING = 4  # A rank counts as waiting once it has announced no tag for this long.
_TICKS_FOR_DIAGNOSIS = 5 * ROUNDS_TO_ANSWER  # After these, a rank gives up without the coordinator.
_MIN_CLOSE_SECONDS = 2.0


class Watchdog:
    """Starts and owns a tracker's two threads: the store client's, and its own."""

    def __init__(self, tracker: SequenceTracker, store: dist.Store) -> None:
        self.tracker = tracker
        self._client = StoreClient(tracker, store)
        self._tick = tick_for(len(tracker.members))
        self._client_thread = threading.Thread(
            target=self._client.run, name="tsharded-store", daemon=True
        )
        self._thread = threading.Thread(target=self._run, name="tsharded-watchdog", daemon=True)
        self._client_thread.start()
        self._thread.start()

    def close(self) -> None:
        """At exit, tell the other ranks that this one has gone, and wait a little for the threads.

        A thread that is still inside torch when the interpreter ends can abort the process.
        """
        self.tracker.closed = True
        self.tracker.changed.set()
        seconds = max(_MIN_CLOSE_SECONDS, 8 * self._tick)
        self._client_thread.join(seconds)
        if self.tracker.fault:
            self._thread.join(seconds)

    def _run(self) -> None:
        tracker = self.tracker
        self._watch_until_fault()
        if tracker.fault and tracker.alive:
            # A thread that is blocked in a collective of the user's own gets only the backend's
            # error from the abort, so the diagnosis is logged too.
            _logger.error("tsharded, rank %d: %s", tracker.rank, tracker.fault)
            _c10d.abort_all()
        tracker.aborted.set()

    def _watch_until_fault(self) -> None:
        """Keep `tracker.seconds_waited` up to date, once in each tick."""
        tracker = self.tracker
        state = tracker.state
        heartbeats = tracker.heartbeats
        ticks_in_state = 0
        ticks_overdue = 0
        idle = False  # Whether the rank is in code of its own, and waits for nobody.
        while tracker.alive:
            began = time.monotonic()
            if tracker.failed.wait(self._tick):
                return
            # Time in which this process did not run, as when the whole job is paused, is no wait.
            elapsed = min(time.monotonic() - began, 2 * self._tick)
            if tracker.state is not state:
                state = tracker.state
                ticks_in_state = 0
                idle = False
                tracker.seconds_waited = 0
            heard_heartbeat = heartbeats != tracker.heartbeats
            heartbeats = tracker.heartbeats

            ticks_in_state += 1
            if ticks_in_state >= _TICKS_BEFORE_WAITING:
                # An idle device is not asked again: a query spoils the capture of a CUDA graph.
                idle = not tracker.blocking_depth and (idle or not self._device_waits())
                tracker.seconds_waited = 0 if idle else self._waited(elapsed, heard_heartbeat)

            overdue = tracker.backend_error or tracker.seconds_waited > tracker.timeout
            ticks_overdue = ticks_overdue + 1 if overdue else 0
            at_barrier = state.barrier is not None and not state.barrier.released.is_set()
            misses_store = self._client.lost_store and (tracker.backend_error or at_barrier)
            if ticks_overdue > _TICKS_FOR_DIAGNOSIS or misses_store:
                tracker.fail(self._diagnose_without_store())

    def _waited(self, elapsed: float, heard_heartbeat: bool) -> float:
        if heard_heartbeat:
            # The count starts again, but above zero, so that the rank goes on asking the others
            # where they are. See Note [Slow is not stuck].
            return elapsed
        before = self.tracker.seconds_waited or (_TICKS_BEFORE_WAITING - 1) * self._tick
        return before + elapsed

    def _device_waits(self) -> bool:
        event = self.tracker.device_done
        try:
            return event is not None and not event.query()
        except RuntimeError:  # The device has failed. The training thread gets that error too.
            return False

    def _diagnose_without_store(self) -> str:
        tracker = self.tracker
        doing = tracker.state.record.tag.doing
        wait = f"rank {tracker.rank} was {doing}, and waited for the others"
        host = "rank 0, which hosts the process group's store unless torchrun does,"
        if self._client.lost_store:
            return (
                f"the store is gone: {wait}. Most likely {host} has exited or was killed. If it "
                "ran out of batches, give every rank the same number."
            )
        cause = f"the store does not answer, so most likely {host} is stopped or cut off"
        return diagnosis.timeout_message(wait, cause, tracker.backend_error, tracker.timeout)
