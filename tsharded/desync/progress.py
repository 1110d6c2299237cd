"""What this process says of its own slow work, such as writing files, while other ranks wait.

Note [Slow is not stuck]: the timeout counts from the last sign of life that any rank has given.
Each `report_progress` is one. So is being inside `slow_work`, for a limited time after the last
report, since a single call such as `fsync` can take long and cannot report.

That keeps only tsharded's own watchdog quiet. NCCL's ends the process when a collective has waited
for the group's timeout, whatever the reason. So ranks must wait for slow work on the host, as
`all_gather_after_slow_work` does, and issue their next NCCL collective after it.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

SILENT_TIMEOUTS = 10  # Slow work is stuck once it has reported nothing for this many timeouts.

_running: set[object] = set()  # A token for each `slow_work` that some thread is inside.
_reported_at = 0.0


@contextmanager
def slow_work() -> Iterator[None]:
    """Keep the ranks that wait for this one from timing out. Any thread may enter it."""
    token = object()
    report_progress()
    _running.add(token)
    try:
        yield
    finally:
        _running.discard(token)


def report_progress() -> None:
    """Say that another piece of the work is done. It costs one reading of the clock."""
    global _reported_at
    _reported_at = time.monotonic()


def last_report() -> float:
    """Its time, by `time.monotonic`."""
    return _reported_at


def may_be_working(timeout: float) -> bool:
    """Whether slow work is running, and cannot be called stuck yet."""
    # The others wait for one more timeout after this has turned false.
    patience = (SILENT_TIMEOUTS - 1) * timeout
    return bool(_running) and time.monotonic() - _reported_at < patience
