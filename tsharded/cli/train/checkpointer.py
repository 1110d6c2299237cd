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
from tsharded.cli.train.metrics import Report
from tsharded.cli.train.prepare import Job
from tsharded.cli.train.ranks import Team
from tsharded.cli.train.resume import check_same
from tsharded.cli.train.step_runner import StepRunner
from tsharded.desync import report_progress


class Checkpoints:
    def __init__(self, job: Job, learner: StepRunner, report: Report, team: Team) -> None:
        self._job, self._learner, self._report, self._team = job, learner, report, team
        self._partial = job.folder.checkpoints / ".partial"
        self._saved = None if job.options.rollback else 0  # A rollback may need step 0.

    def save(self) -> None:
        """Save the present step, unless that has been done."""
        learner, team = self._learner, self._team
        if learner.step == self._saved:
            return
        path = self._job.folder.checkpoint(learner.step)
        good_before = learner.health.last_good
        if learner.is_good():
            learner.health.last_good = learner.step
        self._write(path)
        team.first(self._remove_old, good_before)
        self._saved = learner.step

    def leave_last_good(self) -> int:
        """Make the last good checkpoint the newest. Returns its step, or 0 if there is none."""
        steps = self._team.first(self._job.folder.saved_steps)
        last_good = self._learner.health.last_good
        self._team.first(self._remove, [step for step in steps if step > last_good])
        return max((step for step in steps if step <= last_good), default=0)

    def save_diverged(self) -> None:
        """Without it, a run that failed in its last steps could lose all of its work."""
        self._team.first(self._discard, self._job.folder.diverged)
        self._write(self._job.folder.diverged)

    def resume(self) -> None:
        folder, team = self._job.folder, self._team
        steps = team.first(folder.saved_steps)
        if path := self._load_newest(steps):
            team.first(say, f"Resuming from step {self._learner.step}, in {path}")
        elif steps:
            raise UserError(
                f"no checkpoint in {folder.checkpoints} is whole. Restore one from a backup, or "
                "choose another --out to start again."
            )
        else:
            team.first(say, f"{folder.path} has no checkpoint yet, so the run starts at step 1.")

    def go_back(self, steps: list[int]) -> bool:
        """To the newest whole one of `steps`, if there is one. All later checkpoints go."""
        if not self._load_newest(steps):
            return False
        saved = self._team.first(self._job.folder.saved_steps)
        self._team.first(self._remove, [step for step in saved[::-1] if step > self._learner.step])
        return True

    def _load_newest(self, steps: list[int]) -> Path | None:
        folder, learner, team = self._job.folder, self._learner, self._team
        damaged: list[Path] = []
        for step in reversed(steps):
            path = folder.checkpoint(step)
            try:
                extra = tsharded.load(path, learner.model, learner.optimizer)
            except DamagedCheckpoint as error:
                team.first(say, str(error))
                damaged.append(path)
                continue
            except (OSError, ValueError) as error:
                raise UserError(f"cannot resume from {path}: {error}") from error
            if not isinstance(extra, dict) or extra.get("step") != step:
                raise UserError(f"{path} is not this run's step {step}. Move it away.")
            check_same(extra["settings"], self._job.settings, path)
            learner.restore(extra)
            self._saved = step
            team.first(_set_aside, damaged)
            return path
        return None

    def _write(self, path: Path) -> None:
        learner = self._learner
        extra = learner.state() | {"settings": self._job.settings}
        self._team.first(self._report.sync)
        self._team.first(self._clear_partial)
        with writing(path):
            tsharded.save(self._partial, learner.model, learner.optimizer, extra=extra)
        self._team.first(self._publish, path)

    def _publish(self, path: Path) -> None:
        with writing(path):
            self._partial.rename(path)
            sync_folder(path.parent)  # A power cut must not keep only the removals that follow.

    def _remove_old(self, good_before: int) -> None:
        """`good_before` is the last good step before the one that has just been saved."""
        options = self._job.options
        learner = self._learner
        steps = self._job.folder.saved_steps()
        good = [step for step in steps if step <= good_before or step == learner.health.last_good]
        kept = {*good[-options.keep :], learner.step}
        if options.rollback:  # It needs the newest that is clear of any spike.
            clear = learner.spikes.last_good(learner.step)
            needed = max((step for step in steps if step <= clear), default=0)
            kept.update(step for step in steps if step >= needed)
        self._remove([step for step in steps if step not in kept])

    def _remove(self, steps: list[int]) -> None:
        for step in steps:
            self._discard(self._job.folder.checkpoint(step))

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
