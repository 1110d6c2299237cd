"""Tells trouble from a loss that is only noisy. Plain Python.

`Health` finds divergence, which ends a run. `Spikes` finds the lasting spikes that `--rollback`
undoes. The fields of both are keys in every checkpoint, so they cannot be renamed.

Note [Replay]
One batch may be much harder than another, so no rise in the training loss proves anything. And no
step's loss shows what the latest update did. So a run remembers the few consecutive batches that
had its lowest loss, and *replays* them: it computes their loss again with the present weights. A
healthy model has trained on them since, and does about as well or better. The *rise* is how much
worse it does.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from tsharded.cli.errors import UserError

PATIENCE = 50  # Steps in a row with a high loss, before a replay.

_WINDOW = 4  # Batches in a replay.
_DIVERGED_RISE = 1.0  # Nats.
_GOOD_RISE = 0.5  # Nats. Stricter, so that a slow divergence does not displace good checkpoints.
_ENOUGH_TOKENS = 100  # The loss of fewer moves by chance, and both limits widen.
_RECOVERING = 0.9  # A rise that has shrunk to this share since the last replay is given more time.

LASTING_SPIKE = 8  # Bad steps in a row, before a rollback.

_SPIKE_MARGIN = 5  # Steps. The update that starts a spike precedes the first loss to show it.
_MAX_HISTORY = 50  # Good steps, whose losses say what is usual.
_MIN_HISTORY = 5
# A loss is bad if it is above the usual one by all three of these.
_SPIKE_DEVIATIONS = 6  # Median absolute deviations.
_SPIKE_SHARE = 0.1
_SPIKE_NATS = 0.1

Window = list[list[Any]]  # [batch's number, loss] of consecutive steps. JSON has no tuples.


class Diverged(UserError):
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

    def error(self, step: int) -> Diverged:
        return Diverged(
            f"the model has diverged: after step {step}, its loss is {self.now:.3f} on batches "
            f"that had {self.before:.3f} earlier."
        )


@dataclass
class Health:
    """Follows the training loss, and chooses the batches to replay. See Note [Replay]."""

    last_good: int = 0  # The step of the newest checkpoint that was good.
    best: Window = field(default_factory=list)  # The window to replay.
    latest: Window = field(default_factory=list)
    high: int = 0  # Steps in a row in which `latest` was far above `best`.
    earlier_rise: float | None = None  # When patience last ran out, if the loss has stayed high.

    def add_step(self, batch: int, loss: float) -> None:
        if not math.isfinite(loss):
            return  # Such a step is skipped, and skipped steps have a limit of their own.
        self.latest = [*self.latest, [batch, loss]][-_WINDOW:]
        # The first step counts alone too: at too high a learning rate, it is the only good one.
        if not self.best or mean_loss(self.latest) < mean_loss(self.best):
            self.best = self.latest
        if mean_loss(self.latest) > mean_loss(self.best) + _DIVERGED_RISE:
            self.high += 1
        else:
            self.high = 0
            self.earlier_rise = None

    def add_replay(self, replay: Replay) -> None:
        """Make the latest batches the ones to replay, if the model has passed this replay.

        The best window may have had a low loss only because its batches were easy. A healthy model
        can forget them over a long run, and would then be taken for a diverged one.
        """
        is_short = len(self.best) < len(self.latest) == _WINDOW
        if replay.rise <= 0 or (is_short and replay.is_good):
            self.best = self.latest

    def is_hopeless(self, replay: Replay) -> bool:
        """Whether to end a run whose loss has been high for `PATIENCE` steps.

        It goes on, for that many steps more, unless two replays in a row show a divergence that is
        not shrinking.
        """
        earlier_rise = self.earlier_rise
        self.high = 0
        self.earlier_rise = replay.rise if replay.has_diverged else None
        if math.isinf(replay.rise):
            return True
        if not replay.has_diverged or earlier_rise is None:
            return False
        return replay.rise > _RECOVERING * earlier_rise


def mean_loss(window: Window) -> float:
    return fmean(loss for _, loss in window)


@dataclass
class Spikes:
    """Counts bad steps: those whose loss is far above the usual one, or is not finite."""

    usual: list[float] = field(default_factory=list)  # The latest losses of steps that were good.
    bad: int = 0  # Steps in a row.
    cause: str = ""  # Why the latest bad step was bad.

    def add_step(self, loss: float, finite_gradients: bool) -> None:
        limit = self._limit()
        if not (finite_gradients and math.isfinite(loss)):
            self.cause = "the gradients were not finite"
            self.bad += 1
        elif loss > limit:
            self.cause = f"the loss was above {limit:.3f}"
            self.bad += 1
        else:
            self.usual = [*self.usual, loss][-_MAX_HISTORY:]
            self.bad = 0

    def last_good(self, step: int) -> int:
        """The latest step that is clear of the present bad ones, and of any that follow `step`."""
        return step - self.bad + 1 - _SPIKE_MARGIN

    def _limit(self) -> float:
        if len(self.usual) < _MIN_HISTORY:
            return math.inf
        middle = median(self.usual)
        deviation = median(abs(loss - middle) for loss in self.usual)
        return middle + max(_SPIKE_DEVIATIONS * deviation, _SPIKE_SHARE * middle, _SPIKE_NATS)
