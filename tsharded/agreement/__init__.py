"""Turns ranks that disagree, die or get stuck into one error on every rank.

`voice` says what a model is about to do, and `ledger` holds the rank back if that is not what all
expect. `courier` talks to the other ranks, `verdict` decides what went wrong, and `watchdog` frees
a rank that is blocked.
"""

from tsharded.agreement.voice import Voice, before_step, together, watched

__all__ = ["Voice", "before_step", "together", "watched"]
