"""Writes a checkpoint's files in a thread while training goes on.

Unlike that of `tsharded.save(background=True)`, this thread only writes its own rank's files, and
never waits for another rank. The training threads commit the checkpoint between two steps. So a
rank that is stuck or dead ends the run within `--timeout`, as it does at any other time.
"""

import socket
import threading
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

import torch

from tsharded._compat import _dtensor
from tsharded.checkpoint.save import Draft, Written
from tsharded.cli.errors import writing
from tsharded.cli.train import host_memory
from tsharded.cli.train.ranks import Ranks
from tsharded.desync import report_progress

# Of the largest rank. Less is written in a moment, and is then safe from a crash a step sooner.
MIN_BYTES = 2**26
_MARGIN = 2  # Times the copy must fit, since writing takes buffers and other processes may grow.


class BackgroundSave:
    """Making one starts the thread. All ranks must make the same calls, except for `close`."""

    def __init__(self, draft: Draft, path: Path, ranks: Ranks) -> None:
        self._draft = draft
        self._path = path  # For messages.
        self._ranks = ranks
        self._written: Future[list[Written]] = Future()
        # A daemon, so that a rank which fails can exit at once.
        threading.Thread(target=self._write, name="tsharded-write", daemon=True).start()

    def is_written(self) -> bool:
        """Whether all ranks' threads have ended, so that `commit` will not wait."""
        return not self._ranks.sum(not self._written.done(), "the ranks that are still saving")

    def commit(self) -> None:
        """Wait for the files and make a checkpoint of them, or raise a `UserError` on all ranks."""
        try:
            own = self._ranks.run_all(self._wait_for_files)
            self._ranks.run_on_rank0(self._commit, self._ranks.all_gather_object(own))
        finally:
            self.close()

    def close(self) -> None:
        """Unlock the folder once the thread has ended. What was not committed is deleted."""
        self._written.add_done_callback(lambda _: self._draft.close())

    def _write(self) -> None:
        try:
            self._written.set_result(self._draft.write(report_progress))
        except BaseException as error:
            self._written.set_exception(error)

    def _wait_for_files(self) -> list[Written]:
        with writing(self._path):
            return self._written.result()

    def _commit(self, written: list[list[Written]]) -> None:
        with writing(self._path):
            self._draft.commit(written)


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """The size of this rank's trainable weights and their state, which a background save copies."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    state = [value for each in optimizer.state.values() for value in each.values()]
    tensors = [each for each in (*params, *state) if isinstance(each, torch.Tensor)]
    return sum(_dtensor.local(tensor).nbytes for tensor in tensors)


def copies_fit(own_bytes: int, ranks: Ranks) -> bool:
    """Whether every machine has room for the copies of all of its ranks, beside a step."""
    own = (socket.gethostname(), _MARGIN * own_bytes + host_memory.below_peak())
    reports = ranks.all_gather_object((*own, host_memory.available()))
    needed: Counter[str] = Counter()
    for host, size, _ in reports:
        needed[host] += size
    return all(needed[host] <= available for host, _, available in reports)
