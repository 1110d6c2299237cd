"""A run's checkpoints: saves them, keeps the last few, and finds the newest whole one.

A folder has a step's name only while it is whole: it is written and removed under another. So a
kill never leaves anything that looks like damage, and damage is never taken for a kill.

A step that is not good is saved too, since the run may recover, and a stop must not cost it its
work. But that checkpoint displaces no good one, and the next save or a failure removes it.
"""

import itertools
import os
import shutil
from pathlib import Path

import tsharded
from tsharded.checkpoint.errors import DamagedCheckpoint
from tsharded.checkpoint.transaction import sync as sync_folder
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
        self._run, self._runner, self._metrics, self._ranks = run, runner, metrics, ranks
        self._partial = run.dir.checkpoints / ".partial"
        self._saved = None if run.options.rollback else 0  # A rollback may need step 0.

    def save(self) -> None:
        """Save the present step, unless that has been done."""
        runner, ranks = self._runner, self._ranks
        if runner.step == self._saved:
            return
        path = self._run.dir.checkpoint(runner.step)
        good_before = runner.health.last_good
        if runner.is_good():
            runner.health.last_good = runner.step
        self._write(path)
        ranks.run_on_rank0(self._remove_old, good_before)
        self._saved = runner.step

    def leave_last_good(self) -> int:
        """Make the last good checkpoint the newest. Returns its step, or 0 if there is none."""
        steps = self._ranks.run_on_rank0(self._run.dir.saved_steps)
        last_good = self._runner.health.last_good
        self._ranks.run_on_rank0(self._remove, [step for step in steps if step > last_good])
        return max((step for step in steps if step <= last_good), default=0)

    def save_diverged(self) -> None:
        """Without it, a run that failed in its last steps could lose all of its work."""
        self._ranks.run_on_rank0(self._discard, self._run.dir.diverged)
        self._write(self._run.dir.diverged)

    def resume(self) -> None:
        run_dir, ranks = self._run.dir, self._ranks
        steps = ranks.run_on_rank0(run_dir.saved_steps)
        if path := self._load_newest(steps):
            ranks.run_on_rank0(say, f"Resuming from step {self._runner.step}, in {path}")
        elif steps:
            raise UserError(
                f"no checkpoint in {run_dir.checkpoints} is whole. Restore one from a backup, or "
                "choose another --out to start again."
            )
        else:
            ranks.run_on_rank0(
                say, f"{run_dir.path} has no checkpoint yet, so the run starts at step 1."
            )

    def go_back(self, steps: list[int]) -> bool:
        """To the newest whole one of `steps`, if there is one. All later checkpoints go."""
        if not self._load_newest(steps):
            return False
        saved = self._ranks.run_on_rank0(self._run.dir.saved_steps)
        self._ranks.run_on_rank0(
            self._remove, [step for step in saved[::-1] if step > self._runner.step]
        )
        return True

    def _load_newest(self, steps: list[int]) -> Path | None:
        run_dir, runner, ranks = self._run.dir, self._runner, self._ranks
        damaged: list[Path] = []
        for step in reversed(steps):
            path = run_dir.checkpoint(step)
            try:
                extra = tsharded.load(path, runner.model, runner.optimizer)
            except DamagedCheckpoint as error:
                ranks.run_on_rank0(say, str(error))
                damaged.append(path)
                continue
            except (OSError, ValueError) as error:
                raise UserError(f"cannot resume from {path}: {error}") from error
            if not isinstance(extra, dict) or extra.get("step") != step:
                raise UserError(f"{path} is not this run's step {step}. Move it away.")
            check_same(extra["settings"], self._run.settings, path)
            runner.restore(extra)
            self._saved = step
            ranks.run_on_rank0(_set_aside, damaged)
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
            self._partial.rename(path)
            sync_folder(path.parent)  # A power cut must not keep only the removals that follow.

    def _remove_old(self, good_before: int) -> None:
        """`good_before` is the last good step before the one that has just been saved."""
        options = self._run.options
        runner = self._runner
        steps = self._run.dir.saved_steps()
        good = [step for step in steps if step <= good_before or step == runner.health.last_good]
        kept = {*good[-options.keep :], runner.step}
        if options.rollback:  # It needs the newest that is clear of any spike.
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
                path.rename(self._partial)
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
    """A damaged checkpoint must not count as one of those kept, but may yet be repaired."""
    for path in damaged:
        names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
        with writing(path):
            aside = path.rename(next(name for name in names if not name.exists()))
        say(f"Moved {path} to {aside}")
