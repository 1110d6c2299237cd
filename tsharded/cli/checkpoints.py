"""A run's checkpoints: saves them, keeps the last few, and finds the newest whole one.

A folder has a step's name only while it is whole: it is written and removed under another. So a
kill never leaves anything that looks like damage, and damage is never taken for a kill.
"""

import itertools
import shutil
from pathlib import Path

import tsharded
from tsharded.checkpoint.errors import DamagedCheckpoint
from tsharded.checkpoint.folder import sync as sync_folder
from tsharded.cli.errors import UserError, say, writing
from tsharded.cli.job import Job
from tsharded.cli.learner import Learner
from tsharded.cli.report import Report
from tsharded.cli.settings import check_same
from tsharded.cli.team import Team


class Checkpoints:
    def __init__(self, job: Job, learner: Learner, report: Report, team: Team) -> None:
        self._job, self._learner, self._report, self._team = job, learner, report, team
        self._partial = job.folder.checkpoints / ".partial"
        self._saved = 0

    def save(self) -> None:
        """Save the present step, unless that has been done."""
        learner, team = self._learner, self._team
        if learner.step == self._saved:
            return
        path = self._job.folder.checkpoint(learner.step)
        extra = learner.state() | {"settings": self._job.settings}
        team.first(self._report.sync)
        team.first(self._clear_partial)
        with writing(path):
            tsharded.save(self._partial, learner.model, learner.optimizer, extra=extra)
        team.first(self._publish, path)
        self._saved = learner.step

    def resume(self) -> None:
        folder, learner, team = self._job.folder, self._learner, self._team
        damaged: list[Path] = []
        for step in reversed(team.first(folder.saved_steps)):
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
            team.first(say, f"Resuming from step {step}, in {path}")
            return
        if damaged:
            raise UserError(
                f"no checkpoint in {folder.checkpoints} is whole. Restore one from a backup, or "
                "choose another --out to start again."
            )
        team.first(say, f"{folder.path} has no checkpoint yet, so the run starts at step 1.")

    def _publish(self, path: Path) -> None:
        folder = self._job.folder
        with writing(path):
            self._partial.rename(path)
            sync_folder(folder.checkpoints)  # A power cut must not keep only the removals below.
        for step in folder.saved_steps()[: -self._job.options.keep]:
            with writing(folder.checkpoint(step)):
                folder.checkpoint(step).rename(self._partial)
            self._clear_partial()

    def _clear_partial(self) -> None:
        with writing(self._partial):
            if self._partial.is_symlink():
                self._partial.unlink()
            elif self._partial.exists():
                shutil.rmtree(self._partial)


def _set_aside(damaged: list[Path]) -> None:
    """A damaged checkpoint must not count as one of those kept, but may yet be repaired."""
    for path in damaged:
        names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
        with writing(path):
            aside = path.rename(next(name for name in names if not name.exists()))
        say(f"Moved {path} to {aside}")
