"""Returns a run that has gone wrong to a good checkpoint, and past the batches that did it."""

from tsharded.cli.errors import UserError, say
from tsharded.cli.train.checkpointer import Checkpointer
from tsharded.cli.train.health import BlownUp
from tsharded.cli.train.options import TrainOptions
from tsharded.cli.train.prepare import PreparedRun
from tsharded.cli.train.ranks import Ranks
from tsharded.cli.train.spikes import LASTING, Spikes
from tsharded.cli.train.step_runner import StepRunner


def one_bad_step_from_rollback(options: TrainOptions, spikes: Spikes) -> bool:
    return options.rollback > 0 and spikes.bad + 1 >= LASTING


def roll_back(
    run: PreparedRun, runner: StepRunner, checkpointer: Checkpointer, ranks: Ranks
) -> bool:
    """Does so if it is due, and returns whether it was."""
    spikes, step, allowed = runner.spikes, runner.step, run.options.rollback
    if not allowed or spikes.bad < LASTING:
        return False
    onset, last_batch = step - spikes.bad + 1, runner.batch_number()
    trouble = f"{spikes.cause} in steps {onset} to {step}"
    if len(runner.rollbacks) >= allowed:
        raise BlownUp(f"{trouble}, and --rollback {allowed} is used up.")
    saved = ranks.run_on_rank0(run.dir.saved_steps)
    # Early in a run, or in one that has had --rollback only since it was resumed, none is clear.
    good = [each for each in saved if each <= spikes.last_good(step)]
    if not checkpointer.go_back(good or [each for each in saved[:1] if each < onset]):
        raise UserError(
            f"{trouble}, and no whole checkpoint is from before that. Start again in another "
            "--out, with --rollback from the start."
        )
    skipped = [runner.batch_number() + 1, last_batch]
    runner.rollbacks.append({"from": step, "to": runner.step, "skipped": skipped, "why": trouble})
    # Only now: after a kill before this, the run meets the same trouble and rolls back again.
    ranks.run_on_rank0(run.dir.write_rollbacks, runner.rollbacks)
    ranks.run_on_rank0(
        say,
        f"Rollback {len(runner.rollbacks)} of {allowed}: {trouble}. Going back to step "
        f"{runner.step}, and skipping batches {skipped[0]} to {skipped[1]}.",
    )
    return True
