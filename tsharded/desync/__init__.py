"""Turns ranks that disagree, die or get stuck into one error on every rank.

The training thread announces a *tag* before each collective, such as "calling 'layers.3'".

    announce      what the rest of tsharded calls around collectives of its own
    tracker       numbers the tags, and holds the rank at a barrier if one is not the expected one
    store_client  a thread that carries out those barriers, and collects the ranks' statuses
    diagnosis     pure rules that turn the statuses into an error message
    watchdog      a thread that times this rank's waits, and aborts its collectives after a fault
    progress      tells a slow rank from a stuck one
    registry      this process's trackers
    shutdown      what a process does as it exits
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
