"""Tells a model that has diverged from a loss that is only noisy. Plain Python.

Note [Replay]
One batch may be much harder than another, so no rise in the training loss proves anything. And no
step's loss shows what the latest update did. So a run remembers the few consecutive batches that
had its lowest loss, and *replays* them: it computes their loss again with the present weights. A
healthy model has trained on them since, and does about as well or better. The *rise* is how much
worse it does.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tsharded.cli.errors import UserError

PATIENCE = 50  # Steps in a row with a high loss, before a replay.

_WINDOW = 4  # Batches in a replay.
_DIVERGED_RISE = 1.0  # Nats.
_GOOD_RISE = 0.5  # Nats. Stricter, so that a slow divergence does not displace good checkpoints.
_ENOUGH_TOKENS = 100  # The loss of fewer moves by chance, and both limits widen.
_RECOVERING = 0.9  # A rise that has shrunk to this share since the last replay is given more time.


class BlownUp(UserError):
    """The weights are no longer worth training. All ranks raise it at the same step."""


@dataclass(frozen=True)
class Replay:
    before: float  # The mean loss that the batches had in training.
    now: float
    tokens: int

    @property
    def rise(self) -> float:
        return self.now - self.before if math.isfinite(self.now) else math.inf

    @property
    def is_good(self) -> bool:
        return self.rise <= _GOOD_RISE * self._widening

    @property
    def has_diverged(self) -> bool:
        return self.rise > _DIVERGED_RISE * self._widening

    @property
    def _widening(self) -> float:
        return max(1.0, math.sqrt(_ENOUGH_TOKENS / self.tokens))

    def error(self, step: int) -> BlownUp:
        return BlownUp(
            f"the model has diverged: after step {step}, its loss is {self.now:.3f} on batches "
            f"that had {self.before:.3f} earlier."
        )


@dataclass
class Health:
    """Its fields are saved with a checkpoint. A window is a list of [batch's number, loss]."""

    last_good: int = 0  # The step of the newest checkpoint that was good.
    best: list[list[Any]] = field(default_factory=list)  # The window to replay.
    latest: list[list[Any]] = field(default_factory=list)
    high: int = 0  # Steps in a row in which `latest` was far above `best`.
    earlier_rise: float | None = None  # When patience last ran out, if the loss has stayed high.

    def see(self, batch: int, loss: float) -> None:
        if not math.isfinite(loss):
            return  # Such a step is skipped, and skipped steps have a limit of their own.
        self.latest = [*self.latest, [batch, loss]][-_WINDOW:]
        # The first step counts alone too: at too high a rate, it is the only good one.
        if not self.best or mean_loss(self.latest) < mean_loss(self.best):
            self.best = self.latest
        if mean_loss(self.latest) > mean_loss(self.best) + _DIVERGED_RISE:
            self.high += 1
        else:
            self.high = 0
            self.earlier_rise = None

    def see_replay(self, replay: Replay) -> None:
        """Move on from batches that were only easy, as a healthy model may forget them in time."""
        is_short = len(self.best) < len(self.latest) == _WINDOW
        if replay.rise <= 0 or (is_short and replay.is_good):
            self.best = self.latest

    def is_hopeless(self, replay: Replay) -> bool:
        """Call this when patience has run out. If there is hope, patience starts again."""
        earlier_rise = self.earlier_rise
        self.high = 0
        self.earlier_rise = replay.rise if replay.has_diverged else None
        if math.isinf(replay.rise):
            return True
        if not replay.has_diverged or earlier_rise is None:
            return False
        return replay.rise > _RECOVERING * earlier_rise


def mean_loss(window: list[list[Any]]) -> float:
    return fmean(loss for _, loss in window)
