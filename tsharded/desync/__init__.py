"""Turns ranks that disagree, die or get stuck into one error on every rank.

`voice` says what a model is about to do, and `ledger` holds the rank back if that is not what all
expect. `courier` talks to the other ranks, `verdict` decides what went wrong, and `watchdog` frees
a rank that is blocked. `progress` tells slow ranks from stuck ones, and `departure` ends a process.
"""

from tsharded.desync.announce import (
    before_step,
    gather_after_work,
    note_background_save,
    together,
    watched,
    working_together,
)
from tsharded.desync.progress import report_progress, slow_work
from tsharded.desync.shutdown import prepare_exit

__all__ = [
    "before_step",
    "gather_after_work",
    "note_background_save",
    "prepare_exit",
    "report_progress",
    "slow_work",
    "together",
    "watched",
    "working_together",
]
