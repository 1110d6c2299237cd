"""When a run calls `tsharded.stats`, and what it does about the answer."""

import math
from typing import Any

from tsharded.cli.errors import UserError, say
from tsharded.cli.train.options import TrainOptions
from tsharded.cli.train.step_runner import StepResult

_LONGEST_GAP, _FEWEST = 50, 20  # Steps between calls, and calls in a run.
_SHORTEST_GAP_AHEAD = 10  # A call drains the GPU, which a short run must not do in every step.
_SHOWN = 3


def stats_are_due(options: TrainOptions, step: int, runs_ahead: bool) -> bool:
    """They are also due before a save, which would keep one replica and hide the drift."""
    gap = min(_LONGEST_GAP, math.ceil(options.steps / _FEWEST))
    if runs_ahead:
        gap = max(gap, _SHORTEST_GAP_AHEAD)
    saves = step == options.steps or step % (options.save_every or options.steps) == 0
    return saves or step % gap == 0


def announce_skip(result: StepResult, latest: StepResult, stats: dict[str, Any] | None) -> None:
    """`stats` were taken after the `latest` step, which on a GPU may be the one after `result`."""
    if not result.skipped or result.is_finding_its_scale or not (stats and stats["non_finite"]):
        return
    if latest.skipped and latest.step != result.step:  # The names are those of the latest skip.
        say(f"Step {result.step} was skipped, like the next.")
    else:
        names = _some(stats["non_finite"])
        say(f"Step {result.step} was skipped: the gradient was not finite in {names}.")


def check_drift(stats: dict[str, Any] | None, step: int) -> None:
    if stats and stats["drifted"]:
        raise UserError(
            f"at step {step} the replicas hold different values of {_some(stats['drifted'])}. "
            "That points to faulty hardware. Nothing was saved since they parted, so --resume "
            "goes on with equal ones."
        )


def _some(paths: list[str]) -> str:
    more = f" and {len(paths) - _SHOWN} more" if paths[_SHOWN:] else ""
    return ", ".join(f"'{path}'" for path in paths[:_SHOWN]) + more
