"""A run's checkpoints: saves them, keeps the last few, and finds the newest whole one.

A folder has a step's name only while it is whole: it is written and removed under another. So a
kill never leaves anything that looks like damage, and damage is never taken for a kill.

A step is good if it shows no sign of divergence (`StepRunner.is_good`). Others are saved too,
since the run may recover, and a stop must not lose its work. But that checkpoint displaces no good
one, and the next save or a failure removes it.
"""

import itertools
import os
import shutil
from pathlib import Path

import tsharded
from tsharded import files
from tsharded.cli.errors import UserError, say, writing
from tsharded.cli.train.metrics import MetricsLogger
from tsharded.cli.train.prepare import PreparedRun
from tsharded.cli.train.ranks import Ranks
from tsharded.cli.train.resume import check_same
from tsharded.cli.train.step_runner import StepRunner
from tsharded.desync import report_progress


class Checkpointer:
    def __init__(
        self, run: PreparedRun, runner: StepRunner, metrics: MetricsLogger, ranks: Ranks
    ) -> None:
        self._run = run
        self._runner = runner
        self._metrics = metrics
        self._ranks = ranks
        self._partial = run.dir.checkpoints / ".partial"
        # Step 0 counts as saved, unless a rollback may have to return to it.
        self._saved_step = None if run.options.rollback else 0

    def save(self) -> None:
        """Save the present step, unless that has been done."""
        runner = self._runner
        if runner.step == self._saved_step:
            return
        path = self._run.dir.checkpoint(runner.step)
        good_before = runner.health.last_good
        if runner.is_good():
            runner.health.last_good = runner.step
        self._write(path)
        self._ranks.run_on_rank0(self._remove_old, good_before)
        self._saved_step = runner.step

    def leave_last_good(self) -> int:
        """Make the last good checkpoint the newest. Returns its step, or 0 if there is none."""
        steps = self._ranks.run_on_rank0(self._run.dir.saved_steps)
        last_good = self._runner.health.last_good
        self._ranks.run_on_rank0(self._remove, [step for step in steps if step > last_good])
        return max((step for step in steps if step <= last_good), default=0)

    def save_diverged(self) -> None:
        """Save the step at which the run failed, which may be all that is left of its work."""
        self._ranks.run_on_rank0(self._discard, self._run.dir.diverged)
        self._write(self._run.dir.diverged)

    def resume(self) -> None:
        """Load the newest whole checkpoint, if the run has saved any."""
        run_dir = self._run.dir
        steps = self._ranks.run_on_rank0(run_dir.saved_steps)
        path = self._load_newest(steps)
        if path is not None:
            self._ranks.run_on_rank0(say, f"Resuming from step {self._runner.step}, in {path}")
        elif steps:
            raise UserError(
                f"no checkpoint in {run_dir.checkpoints} is whole. Restore one from a backup, or "
                "choose another --out to start again."
            )
        else:
            self._ranks.run_on_rank0(
                say, f"{run_dir.path} has no checkpoint yet, so the run starts at step 1."
            )

    def go_back(self, steps: list[int]) -> bool:
        """Load the newest whole one of `steps` and remove all later ones, or return False."""
        if not self._load_newest(steps):
            return False
        saved = self._ranks.run_on_rank0(self._run.dir.saved_steps)
        later = [step for step in reversed(saved) if step > self._runner.step]
        self._ranks.run_on_rank0(self._remove, later)
        return True

    def _load_newest(self, steps: list[int]) -> Path | None:
        """Load the newest of `steps` that is not damaged, and return its folder."""
        runner = self._runner
        damaged: list[Path] = []
        for step in reversed(steps):
            path = self._run.dir.checkpoint(step)
            try:
                extra = tsharded.load(path, runner.model, runner.optimizer)
            except tsharded.DamagedCheckpoint as error:
                self._ranks.run_on_rank0(say, str(error))
                damaged.append(path)
                continue
            except (OSError, ValueError) as error:
                raise UserError(f"cannot resume from {path}: {error}") from error
            if not isinstance(extra, dict) or extra.get("step") != step:
                raise UserError(f"{path} is not this run's step {step}. Move it away.")
            check_same(extra["settings"], self._run.settings, path)
            runner.restore(extra)
            self._saved_step = step
            self._ranks.run_on_rank0(_set_aside, damaged)
            return path
        return None

    def _write(self, path: Path) -> None:
        runner = self._runner
        extra = runner.state() | {"settings": self._run.settings}
        self._ranks.run_on_rank0(self._metrics.sync)
        self._ranks.run_on_rank0(self._clear_partial)
        with writing(path):
            tsharded.save(self._partial, runner.model, runner.optimizer, extra=extra)
        self._ranks.run_on_rank0(self._publish, path)

    def _publish(self, path: Path) -> None:
        with writing(path):
            files.rename(self._partial, path)

    def _remove_old(self, good_before: int) -> None:
        """Remove all but the last `--keep` good checkpoints, and the one that was just saved.

        `good_before` was the last good step before that one.
        """
        options = self._run.options
        runner = self._runner
        steps = self._run.dir.saved_steps()
        good = [step for step in steps if step <= good_before or step == runner.health.last_good]
        kept = {*good[-options.keep :], runner.step}
        if options.rollback:  # A rollback needs the newest checkpoint from before any spike.
            clear = runner.spikes.last_good(runner.step)
            needed = max((step for step in steps if step <= clear), default=0)
            kept.update(step for step in steps if step >= needed)
        self._remove([step for step in steps if step not in kept])

    def _remove(self, steps: list[int]) -> None:
        for step in steps:
            self._discard(self._run.dir.checkpoint(step))

    def _discard(self, path: Path) -> None:
        self._clear_partial()
        if os.path.lexists(path):
            with writing(path):
                files.rename(path, self._partial)
            self._clear_partial()

    def _clear_partial(self) -> None:
        with writing(self._partial):
            if self._partial.is_symlink():
                self._partial.unlink()
            elif self._partial.exists():
                # On a network file system, freeing one rank's file can take a while.
                for file in filter(Path.is_file, list(self._partial.iterdir())):
                    file.unlink()
                    report_progress()
                shutil.rmtree(self._partial)


def _set_aside(damaged: list[Path]) -> None:
    """Rename damaged checkpoints. They must not count among those kept, but may be repaired."""
    for path in damaged:
        names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
        with writing(path):
            aside = next(name for name in names if not name.exists())
            files.rename(path, aside)
        say(f"Moved {path} to {aside}")
