"""The learning rate's schedule. It has no state, so a resumed run needs only the step."""

import math
from collections.abc import Callable

# Each gives the share of the peak rate, for a progress from 0 to 1 after the warmup.
DECAYS: dict[str, Callable[[float], float]] = {
    "none": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def lr_factor(step: int, steps: int, warmup: int, decay: str) -> float:
    """The share of the peak rate at `step`, counted from 1. No step is wasted on a rate of zero."""
    if step <= warmup:
        return step / warmup
    return DECAYS[decay]((step - 1 - warmup) / (steps - warmup))
