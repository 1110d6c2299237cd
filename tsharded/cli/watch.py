"""When a run calls `tsharded.stats`, and what it does about the answer."""

import math
from typing import Any

import tsharded
from tsharded.cli.errors import UserError, say
from tsharded.cli.learner import Learner
from tsharded.cli.options import Options
from tsharded.cli.team import Team

_LONGEST_GAP, _FEWEST = 50, 20  # Steps between calls, and calls in a run.
_SHOWN = 3


def stats_if_due(
    options: Options, learner: Learner, team: Team, grad_norm: float
) -> dict[str, Any] | None:
    """They are also due before a save, which would keep one replica and hide the drift."""
    step, gap = learner.step, min(_LONGEST_GAP, math.ceil(options.steps / _FEWEST))
    skipped = not math.isfinite(grad_norm)
    saves = step == options.steps or step % (options.save_every or options.steps) == 0
    if not (skipped or saves or step % gap == 0):
        return None
    stats = tsharded.stats(learner.model)
    if stats["non_finite"] and skipped and not learner.is_finding_its_scale():
        names = _some(stats["non_finite"])
        team.first(say, f"Step {step} was skipped: the gradient was not finite in {names}.")
    return stats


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
