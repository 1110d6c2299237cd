"""Tells a lasting loss spike from noise. Plain Python."""

import math
import statistics
from dataclasses import dataclass, field

LASTING = 8  # Bad steps in a row.
MARGIN = 5  # Steps. The update that starts a spike comes before the first loss that shows it.

_HISTORY, _LEAST_HISTORY = 50, 5
_DEVIATIONS, _SHARE, _NATS = 6, 0.1, 0.1


@dataclass
class Spikes:
    """Its fields are saved with a checkpoint."""

    usual: list[float] = field(default_factory=list)  # The latest losses of steps that were good.
    bad: int = 0  # Steps in a row.
    cause: str = ""

    def see(self, loss: float, finite: bool) -> None:
        """`finite` is about the gradients."""
        if not (finite and math.isfinite(loss)):
            self.cause = "the gradients were not finite"
        elif loss > (limit := self._limit()):
            self.cause = f"the loss was above {limit:.3f}"
        else:
            self.usual, self.bad = [*self.usual, loss][-_HISTORY:], 0
            return
        self.bad += 1

    def last_good(self, step: int) -> int:
        """The latest step that is clear of the present bad ones, and of any that follow `step`."""
        return step - self.bad + 1 - MARGIN

    def _limit(self) -> float:
        if len(self.usual) < _LEAST_HISTORY:
            return math.inf
        median = statistics.median(self.usual)
        deviation = statistics.median(abs(loss - median) for loss in self.usual)
        return median + max(_DEVIATIONS * deviation, _SHARE * median, _NATS)
