"""Turns ranks that disagree, die or get stuck into one error on every rank.

`voice` says what a model is about to do, and `ledger` holds the rank back if that is not what all
expect. `courier` talks to the other ranks, `verdict` decides what went wrong, and `watchdog` frees
a rank that is blocked. `progress` tells slow ranks from stuck ones, and `departure` ends a process.
"""

from tsharded.desync.announce import (
    all_gather_after_slow_work,
    barrier,
    before_step,
    note_background_save,
    slow_work_then_barrier,
    watch_collective,
)
from tsharded.desync.progress import report_progress, slow_work
from tsharded.desync.registry import new_store_prefix
from tsharded.desync.shutdown import prepare_exit

__all__ = [
    "all_gather_after_slow_work",
    "barrier",
    "before_step",
    "new_store_prefix",
    "note_background_save",
    "prepare_exit",
    "report_progress",
    "slow_work",
    "slow_work_then_barrier",
    "watch_collective",
]
