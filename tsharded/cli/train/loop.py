"""One rank's training loop.

Note [Running ahead]
On a GPU the host queues step n + 1 before it reads step n's loss, so the GPU always has work. A
queued step cannot be taken back. So the host first *catches up*, and reads every queued step,
wherever something needs the weights of one exact step or might end the run there: a checkpoint, a
held-out loss, `tsharded.stats`, a stop, and a loss that could set off a rollback or a replay. The
run is then the same as if each loss had been read at once. All ranks decide alike, from the step's
number and from numbers that they share.
"""

import math
from collections.abc import Mapping
from typing import Any

import tsharded
from tsharded.cli.errors import UserError, say
from tsharded.cli.train.checkpointer import Checkpointer
from tsharded.cli.train.health import LASTING_SPIKE, PATIENCE, Diverged
from tsharded.cli.train.metrics import MetricsLogger
from tsharded.cli.train.prepare import PreparedRun
from tsharded.cli.train.ranks import Ranks
from tsharded.cli.train.step_runner import StepResult, StepRunner

# How often `tsharded.stats` is logged.
_STATS_IN_A_RUN = 20
_MAX_STATS_GAP = 50  # Steps.
_MIN_STATS_GAP_AHEAD = 10  # A call drains the GPU, which a short run must not do in every step.

_NAMES_SHOWN = 3


class Loop:
    def __init__(
        self,
        run: PreparedRun,
        runner: StepRunner,
        metrics: MetricsLogger,
        checkpointer: Checkpointer,
        ranks: Ranks,
    ) -> None:
        self._options = run.options
        self._dir = run.dir
        self._runner = runner
        self._metrics = metrics
        self._checkpointer = checkpointer
        self._ranks = ranks

    def run(self) -> bool:
        """Take the steps that are left. Returns whether a SIGTERM came."""
        runner = self._runner
        self._begin()
        while True:
            runner.read_next_batch()
            if self._ranks.told_to_stop():
                self._log([runner.read_step() for _ in range(runner.unread)])
                return True
            if runner.step == self._options.steps:
                return False
            self._checkpointer.finish_saving(wait=False)
            runner.take_step()
            results = []
            # The first read may itself be a reason to catch up.
            while runner.unread > self._max_unread():
                results.append(runner.read_step())
            self._log(results)
            if not runner.unread:
                self._roll_back_or_save()

    def _begin(self) -> None:
        runner = self._runner
        last = self._ranks.run_on_rank0(self._metrics.open, runner.step, self._options.steps)
        if last and "eval_loss" not in last:
            # A SIGTERM may have cut short the held-out loss of the step that the run resumes from.
            evaluation = runner.evaluate()
            if evaluation:
                self._ranks.run_on_rank0(self._metrics.amend, evaluation)
        if self._options.rollback:
            self._checkpointer.save()  # The first steps need something to go back to.
        tsharded.stats(runner.model)  # Resets the counters, which have counted loading the model.

    def _max_unread(self) -> int:
        """How many steps may stay unread while the next is queued. See Note [Running ahead]."""
        runner = self._runner
        next_may_roll_back = self._options.rollback > 0 and runner.spikes.bad + 1 >= LASTING_SPIKE
        must_catch_up = (
            self._stats_are_due(runner.step)  # As they are at every save.
            or runner.evaluation_is_due()
            or runner.skips > 0  # Another skip needs its stats, and too many end the run.
            or next_may_roll_back
            or runner.health.high + 1 >= PATIENCE
        )
        return 1 if runner.runs_ahead and not must_catch_up else 0

    def _stats_are_due(self, step: int) -> bool:
        options = self._options
        # A checkpoint keeps only one replica's weights, so drift must be looked for before it.
        if step == options.steps or (options.save_every and step % options.save_every == 0):
            return True
        gap = min(_MAX_STATS_GAP, math.ceil(options.steps / _STATS_IN_A_RUN))
        if self._runner.runs_ahead:
            gap = max(gap, _MIN_STATS_GAP_AHEAD)
        return step % gap == 0

    def _log(self, results: list[StepResult]) -> None:
        """Log the steps that were just read, with the stats and the held-out loss that are due."""
        runner = self._runner
        for result in results:
            stats = None
            if result.skipped or self._stats_are_due(result.step):
                stats = tsharded.stats(runner.model)
            values = {"loss": result.loss, "grad_norm": result.grad_norm, "lr": result.lr}
            if result.step == runner.step:
                values |= runner.evaluate()
            if self._ranks.rank == 0:
                _announce_skip(result, results[-1], stats)
                speed = result.tokens_per_second
                self._ranks.deferring_error(self._metrics.step, result.step, values, speed, stats)
            check_drift(stats, runner.step)

    def _roll_back_or_save(self) -> None:
        options = self._options
        runner = self._runner
        if options.rollback and runner.spikes.bad >= LASTING_SPIKE:
            self._roll_back()
            self._ranks.run_on_rank0(self._metrics.open, runner.step, options.steps)
            return
        runner.check_progress()
        if options.save_every and runner.step % options.save_every == 0:
            self._checkpointer.save()

    def _roll_back(self) -> None:
        """Load a checkpoint from before the spike, and skip all batches from there to here."""
        runner = self._runner
        allowed = self._options.rollback
        step = runner.step
        last_batch = runner.batch_number()
        onset = step - runner.spikes.bad + 1
        trouble = f"{runner.spikes.cause} in steps {onset} to {step}"
        if len(runner.rollbacks) >= allowed:
            raise Diverged(f"{trouble}, and --rollback {allowed} is used up.")

        self._checkpointer.finish_saving()
        saved = self._ranks.run_on_rank0(self._dir.saved_steps)
        candidates = [each for each in saved if each <= runner.spikes.last_good(step)]
        if not candidates and saved and saved[0] < onset:
            # No checkpoint is well clear of a spike that comes early in a run, or soon after
            # --rollback was added on resuming. The oldest is the best that there is.
            candidates = [saved[0]]
        if not self._checkpointer.go_back(candidates):
            raise UserError(
                f"{trouble}, and no whole checkpoint is from before that. Start again in another "
                "--out, with --rollback from the start."
            )

        first_batch = runner.batch_number() + 1
        runner.rollbacks.append(
            {"from": step, "to": runner.step, "skipped": [first_batch, last_batch], "why": trouble}
        )
        # The rollback goes on disk only now that the later checkpoints are gone. After a kill
        # before this line, the resumed run meets the same spike and rolls back again.
        self._ranks.run_on_rank0(self._dir.write_rollbacks, runner.rollbacks)
        self._ranks.run_on_rank0(
            say,
            f"Rollback {len(runner.rollbacks)} of {allowed}: {trouble}. Going back to step "
            f"{runner.step}, and skipping batches {first_batch} to {last_batch}.",
        )


def check_drift(stats: Mapping[str, Any] | None, step: int) -> None:
    """End the run if `stats` say that the replicas' weights are no longer equal."""
    if stats and stats["drifted"]:
        raise UserError(
            f"at step {step} the replicas hold different values of {_some(stats['drifted'])}. "
            "That points to faulty hardware. Nothing was saved since they parted, so --resume "
            "goes on with equal ones."
        )


def _announce_skip(result: StepResult, latest: StepResult, stats: Mapping[str, Any] | None) -> None:
    """If the step was skipped, say which gradients were not finite.

    `stats` were taken after the `latest` step, which on a GPU may be the one after `result`.
    """
    if not result.skipped or result.is_finding_its_scale or not (stats and stats["non_finite"]):
        return
    if latest.skipped and latest.step != result.step:  # `stats` name only the latest skip's.
        say(f"Step {result.step} was skipped, like the next.")
    else:
        names = _some(stats["non_finite"])
        say(f"Step {result.step} was skipped: the gradient was not finite in {names}.")


def _some(paths: list[str]) -> str:
    text = ", ".join(f"'{path}'" for path in paths[:_NAMES_SHOWN])
    if len(paths) > _NAMES_SHOWN:
        text += f" and {len(paths) - _NAMES_SHOWN} more"
    return text
