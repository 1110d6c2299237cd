"""The thread that times this rank's waits, and frees it once the ranks have failed."""

import logging
import threading
import time

import torch.distributed as dist

from tsharded._compat import _c10d
from tsharded.desync import diagnosis
from tsharded.desync.store_client import ROUNDS, StoreClient, tick_for
from tsharded.desync.tracker import SequenceTracker

_logger = logging.getLogger("tsharded")

_PAUSE = 4  # Ticks without progress, before a rank counts as waiting.


class Watchdog:
    def __init__(self, ledger: SequenceTracker, store: dist.Store) -> None:
        self.ledger, self._courier = ledger, StoreClient(ledger, store)
        self._tick = tick_for(len(ledger.members))
        self._threads = [
            threading.Thread(target=work, name=f"tsharded-{name}", daemon=True)
            for name, work in (("courier", self._courier.run), ("watchdog", self._run))
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Tell the others at exit. A thread that is still inside torch could also abort it."""
        self.ledger.closed = True
        self.ledger.news.set()
        self._threads[0].join(8 * self._tick)
        if self.ledger.fault:
            self._threads[1].join(8 * self._tick)

    def _run(self) -> None:
        ledger = self.ledger
        state, still, overdue, idle = ledger.state, 0, 0, False
        signs_of_life = ledger.signs_of_life
        while ledger.alive:
            began = time.monotonic()
            if ledger.failed.wait(self._tick):
                break
            # Time in which this process did not run, as when the whole job is paused, is no wait.
            passed = min(time.monotonic() - began, 2 * self._tick)
            if ledger.state is not state:
                state, still, idle, ledger.waited = ledger.state, 0, False, 0
            progressed = signs_of_life != ledger.signs_of_life
            signs_of_life = ledger.signs_of_life
            if (still := still + 1) >= _PAUSE:
                # A device is asked no more than it must be: that spoils a CUDA graph's capture.
                idle = not ledger.busy and (idle or not self._device_waits())
                # After progress the count starts again, but the rank goes on asking the others
                # where they are. See Note [Slow is not stuck].
                before = 0 if progressed else ledger.waited or (_PAUSE - 1) * self._tick
                ledger.waited = 0 if idle else before + passed
            # The judge has had its time when this has been so for a while.
            overdue = overdue + 1 if ledger.broken or ledger.waited > ledger.timeout else 0
            needs_store = ledger.broken or (state[1] and not state[1].over.is_set())
            if overdue > 5 * ROUNDS or (self._courier.lost_store and needs_store):
                ledger.fail(self._own_verdict())
        if ledger.fault and ledger.alive:
            # A thread that is blocked in a collective of the user's gets only the backend's error.
            _logger.error("tsharded, rank %d: %s", ledger.rank, ledger.fault)
            _c10d.abort_all()
        ledger.aborted.set()

    def _device_waits(self) -> bool:
        event = self.ledger.device_done
        try:
            return event is not None and not event.query()
        except RuntimeError:  # The training thread gets the device's error too.
            return False

    def _own_verdict(self) -> str:
        ledger = self.ledger
        wait = f"rank {ledger.rank} was {ledger.state[0].tag.doing}, and waited for the others"
        host = "rank 0, which hosts the process group's store unless torchrun does,"
        if self._courier.lost_store:
            return (
                f"the store is gone: {wait}. Most likely {host} has exited or was killed. If it "
                "ran out of batches, give every rank the same number."
            )
        cause = f"the store does not answer, so most likely {host} is stopped or cut off"
        return diagnosis.gave_up(wait, cause, ledger.broken, ledger.timeout)
