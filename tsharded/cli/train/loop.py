"""One rank's training loop.

Note [Running ahead]
On a GPU the host queues step n + 1 before it reads step n's loss, so the GPU always has work. A
queued step cannot be taken back. So the host first *catches up*, and reads every queued step,
wherever something needs the weights of one exact step or might end the run there: a checkpoint, a
held-out loss, `tsharded.stats`, a stop, and a loss that could set off a rollback or a replay. The
run is then the same as if each loss had been read at once. All ranks decide alike, from the step's
number and from numbers that they share.
"""

import tsharded
from tsharded.cli.train.checkpointer import Checkpointer
from tsharded.cli.train.health import PATIENCE
from tsharded.cli.train.metrics import MetricsLogger
from tsharded.cli.train.prepare import PreparedRun
from tsharded.cli.train.ranks import Ranks
from tsharded.cli.train.rollback import one_bad_step_from_rollback, roll_back
from tsharded.cli.train.step_runner import StepResult, StepRunner
from tsharded.cli.train.watch import announce_skip, check_drift, stats_are_due


class Loop:
    def __init__(
        self,
        run: PreparedRun,
        runner: StepRunner,
        metrics: MetricsLogger,
        checkpointer: Checkpointer,
        ranks: Ranks,
    ) -> None:
        self._run = run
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
                self._record([runner.read_step() for _ in range(runner.unread)])
                return True
            if runner.step == self._run.options.steps:
                return False
            runner.take_step()
            results = []
            # The first read may itself be a reason to catch up.
            while runner.unread > self._lead():
                results.append(runner.read_step())
            self._record(results)
            if not runner.unread:
                self._roll_back_or_save()

    def _begin(self) -> None:
        options = self._run.options
        runner = self._runner
        last = self._ranks.run_on_rank0(self._metrics.open, runner.step, options.steps)
        if last and "eval_loss" not in last and (missing := runner.evaluate()):
            self._ranks.run_on_rank0(self._metrics.amend, missing)
        if options.rollback:
            self._checkpointer.save()  # The first steps need something to go back to.
        tsharded.stats(runner.model)  # The first logged ones then cover steps alone.

    def _lead(self) -> int:
        """How many steps may stay unread while the next is queued. See Note [Running ahead]."""
        options = self._run.options
        runner = self._runner
        must_catch_up = (
            stats_are_due(options, runner.step, runner.runs_ahead)  # As they are at every save.
            or runner.evaluation_is_due()
            or runner.skips > 0  # Another skip needs its stats, and too many end the run.
            or one_bad_step_from_rollback(options, runner.spikes)
            or runner.health.high + 1 >= PATIENCE
        )
        return 1 if runner.runs_ahead and not must_catch_up else 0

    def _record(self, results: list[StepResult]) -> None:
        runner = self._runner
        ranks = self._ranks
        for result in results:
            stats = None
            due = stats_are_due(self._run.options, result.step, runner.runs_ahead)
            if due or result.skipped:
                stats = tsharded.stats(runner.model)
            values = {"loss": result.loss, "grad_norm": result.grad_norm, "lr": result.lr}
            if result.step == runner.step:
                values |= runner.evaluate()
            if ranks.rank == 0:
                announce_skip(result, results[-1], stats)
                speed = result.tokens_per_second
                ranks.deferring_error(self._metrics.step, result.step, values, speed, stats)
            check_drift(stats, runner.step)

    def _roll_back_or_save(self) -> None:
        options = self._run.options
        runner = self._runner
        if roll_back(self._run, runner, self._checkpointer, self._ranks):
            self._ranks.run_on_rank0(self._metrics.open, runner.step, options.steps)
            return
        runner.check_progress()
        if options.save_every and runner.step % options.save_every == 0:
            self._checkpointer.save()
