"""What this process reports of its own slow work, such as writing files, while other ranks wait.

Note [Slow is not stuck]: the timeout counts from the last heartbeat of any rank. A rank sends one
after it has called `report_progress`. It also sends them while it is inside `slow_work`, for a
limited time after its last report, since one call such as `fsync` can take long and cannot report.

Heartbeats keep only tsharded's own watchdog quiet. NCCL's ends the process once a collective has
waited for the group's timeout, whatever the reason. So ranks must wait for slow work on the host,
as `all_gather_after_slow_work` does, and issue their next NCCL collective only after it.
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
    """Return the time of the latest `report_progress`, by `time.monotonic`."""
    return _reported_at


def may_be_working(timeout: float) -> bool:
    """Whether slow work is running, and cannot be called stuck yet."""
    # One timeout less, since the other ranks wait for one more after the last heartbeat.
    allowed_silence = (SILENT_TIMEOUTS - 1) * timeout
    return bool(_running) and time.monotonic() - _reported_at < allowed_silence
