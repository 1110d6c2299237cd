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
from tsharded.cli.train.checkpointer import Checkpoints
from tsharded.cli.train.health import PATIENCE
from tsharded.cli.train.metrics import Report
from tsharded.cli.train.prepare import Job
from tsharded.cli.train.ranks import Team
from tsharded.cli.train.rollback import one_bad_step_from_rollback, roll_back
from tsharded.cli.train.step_runner import Outcome, StepRunner
from tsharded.cli.train.watch import announce_skip, check_drift, stats_are_due


class Loop:
    def __init__(
        self, job: Job, learner: StepRunner, report: Report, checkpoints: Checkpoints, team: Team
    ) -> None:
        self._job = job
        self._learner = learner
        self._report = report
        self._checkpoints = checkpoints
        self._team = team

    def run(self) -> bool:
        """Take the steps that are left. Returns whether a SIGTERM came."""
        learner = self._learner
        self._begin()
        while True:
            learner.read_next_batch()
            if self._team.told_to_stop():
                self._record([learner.read_step() for _ in range(learner.unread)])
                return True
            if learner.step == self._job.options.steps:
                return False
            learner.take_step()
            outcomes = []
            # The first read may itself be a reason to catch up.
            while learner.unread > self._lead():
                outcomes.append(learner.read_step())
            self._record(outcomes)
            if not learner.unread:
                self._roll_back_or_save()

    def _begin(self) -> None:
        options = self._job.options
        learner = self._learner
        last = self._team.first(self._report.open, learner.step, options.steps)
        if last and "eval_loss" not in last and (missing := learner.evaluate()):
            self._team.first(self._report.amend, missing)
        if options.rollback:
            self._checkpoints.save()  # The first steps need something to go back to.
        tsharded.stats(learner.model)  # The first logged ones then cover steps alone.

    def _lead(self) -> int:
        """How many steps may stay unread while the next is queued. See Note [Running ahead]."""
        options = self._job.options
        learner = self._learner
        must_catch_up = (
            stats_are_due(options, learner.step, learner.runs_ahead)  # As they are at every save.
            or learner.evaluation_is_due()
            or learner.skips > 0  # Another skip needs its stats, and too many end the run.
            or one_bad_step_from_rollback(options, learner.spikes)
            or learner.health.high + 1 >= PATIENCE
        )
        return 1 if learner.runs_ahead and not must_catch_up else 0

    def _record(self, outcomes: list[Outcome]) -> None:
        learner = self._learner
        team = self._team
        for outcome in outcomes:
            stats = None
            due = stats_are_due(self._job.options, outcome.step, learner.runs_ahead)
            if due or outcome.skipped:
                stats = tsharded.stats(learner.model)
            values = {"loss": outcome.loss, "grad_norm": outcome.grad_norm, "lr": outcome.lr}
            if outcome.step == learner.step:
                values |= learner.evaluate()
            if team.rank == 0:
                announce_skip(outcome, outcomes[-1], stats)
                speed = outcome.tokens_per_second
                team.deferring_error(self._report.step, outcome.step, values, speed, stats)
            check_drift(stats, learner.step)

    def _roll_back_or_save(self) -> None:
        options = self._job.options
        learner = self._learner
        if roll_back(self._job, learner, self._checkpoints, self._team):
            self._team.first(self._report.open, learner.step, options.steps)
            return
        learner.check_progress()
        if options.save_every and learner.step % options.save_every == 0:
            self._checkpoints.save()
