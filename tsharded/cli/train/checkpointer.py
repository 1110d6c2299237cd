"""A run's checkpoints: saves them, keeps the last few, and finds the newest whole one.

A folder has a step's name only while it is whole: it is written and removed under another. So a
kill never leaves anything that looks like damage, and damage is never taken for a kill.

A step is good if it shows no sign of divergence (`StepRunner.is_good`). Others are saved too,
since the run may recover, and a stop must not lose its work. But that checkpoint displaces no good
one, and the next save or a failure removes it.

A large periodic checkpoint is written while training goes on, if the host has room for a copy of
it. It gets its name between two later steps, and only then are older ones removed. Whatever else
looks at the checkpoints must call `finish_saving` first.
"""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tsharded
from tsharded import files
from tsharded.checkpoint.load import load_onto_frozen
from tsharded.checkpoint.save import Draft
from tsharded.cli.errors import UserError, say, writing
from tsharded.cli.train import background_save
from tsharded.cli.train.background_save import BackgroundSave
from tsharded.cli.train.frozen_base import check_same_base, describe_base
from tsharded.cli.train.metrics import MetricsLogger
from tsharded.cli.train.prepare import PreparedRun
from tsharded.cli.train.ranks import Ranks
from tsharded.cli.train.resume import check_same
from tsharded.cli.train.step_runner import StepRunner
from tsharded.desync import report_progress


@dataclass(frozen=True)
class _Saving:
    """What was decided at a checkpoint's step, and is carried out once its files are whole."""

    step: int
    good_before: int  # The last good step before it.
    obsolete: list[int]  # The steps whose checkpoints it replaces.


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
        # With LoRA the frozen base is not saved. A resumed run has loaded it from --model again.
        self._base = ranks.run_all(describe_base, run.options.model) if run.options.lora else None
        self._is_training = False
        self._pending: tuple[_Saving, BackgroundSave] | None = None
        self._has_said_why_it_waits = False

    @contextmanager
    def saving_in_background(self) -> Iterator[None]:
        """Wrap the training loop. However that ends, the last save is not left half done."""
        self._is_training = True
        try:
            yield
        except UserError:  # All ranks raise it together. After any other, they are out of step.
            self._finish_or_say()
            raise
        else:
            self._finish_or_say()
        finally:
            self._is_training = False
            if self._pending is not None:
                self._pending[1].close()

    def save(self) -> None:
        """Save the present step, unless that has been done."""
        runner = self._runner
        self.finish_saving()
        if runner.step == self._saved_step:
            return
        path = self._run.dir.checkpoint(runner.step)
        good_before = runner.health.last_good
        if runner.is_good():
            runner.health.last_good = runner.step
        obsolete = self._ranks.run_on_rank0(self._obsolete, good_before)
        saving = _Saving(runner.step, good_before, obsolete)
        if self._may_write_in_background():
            draft = self._begin(path, background=True)
            self._pending = (saving, BackgroundSave(draft, path, self._ranks))
        else:
            self._write(path)
            self._complete(saving)

    def finish_saving(self, *, wait: bool = True) -> None:
        """Complete the save that runs in the background, if there is one, or raise its error.

        Without `wait`, nothing happens until all ranks have written their files.
        """
        if self._pending is None:
            return
        saving, background = self._pending
        if not (wait or background.is_written()):
            return
        self._pending = None
        try:
            background.commit()
            self._ranks.run_on_rank0(self._publish, self._run.dir.checkpoint(saving.step))
        except UserError:
            self._runner.health.last_good = saving.good_before
            raise
        self._complete(saving)

    def _finish_or_say(self) -> None:
        """A failure must not hide why the loop ended, or keep the last step from being saved."""
        try:
            self.finish_saving()
        except UserError as error:
            self._ranks.run_on_rank0(say, f"A save in the background has failed: {error}")

    def _may_write_in_background(self) -> bool:
        runner = self._runner
        if not self._is_training or runner.step == self._run.options.steps:
            return False
        size = background_save.state_bytes(runner.optimizer)
        if max(self._ranks.all_gather_object(size)) < background_save.MIN_BYTES:
            return False
        if background_save.copies_fit(size, self._ranks):
            return True
        if not self._has_said_why_it_waits:
            self._has_said_why_it_waits = True
            reason = "Training waits for this checkpoint: the host has no room for a copy of it."
            self._ranks.run_on_rank0(say, reason)
        return False

    def _complete(self, saving: _Saving) -> None:
        self._ranks.run_on_rank0(self._remove, saving.obsolete)
        self._saved_step = saving.step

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
                extra = load_onto_frozen(path, runner.model, runner.optimizer)
            except tsharded.DamagedCheckpoint as error:
                self._ranks.run_on_rank0(say, str(error))
                damaged.append(path)
                continue
            except (OSError, ValueError) as error:
                raise UserError(f"cannot resume from {path}: {error}") from error
            if not isinstance(extra, dict) or extra.get("step") != step:
                raise UserError(f"{path} is not this run's step {step}. Move it away.")
            check_same(extra["settings"], self._run.settings, path)
            if extra.get("base"):
                self._ranks.run_all(
                    check_same_base, extra["base"], self._base, self._run.options.model
                )
            runner.restore(extra)
            self._saved_step = step
            self._ranks.run_on_rank0(_set_aside, damaged)
            return path
        return None

    def _write(self, path: Path) -> None:
        draft = self._begin(path, background=False)
        with writing(path):
            draft.finish(draft.hosts)
        self._ranks.run_on_rank0(self._publish, path)

    def _begin(self, path: Path, background: bool) -> Draft:
        runner = self._runner
        extra = runner.state() | {"settings": self._run.settings, "base": self._base}
        self._ranks.run_on_rank0(self._metrics.sync)
        self._ranks.run_on_rank0(self._clear_partial)
        with writing(path):
            return Draft(
                self._partial,
                runner.model,
                runner.optimizer,
                extra,
                background=background,
                without_frozen=self._run.options.lora is not None,
            )

    def _publish(self, path: Path) -> None:
        with writing(path):
            files.rename(self._partial, path)

    def _obsolete(self, good_before: int) -> list[int]:
        """All but the last `--keep` good checkpoints, once the present step has been saved.

        `good_before` was the last good step before that one.
        """
        options = self._run.options
        runner = self._runner
        steps = sorted({*self._run.dir.saved_steps(), runner.step})
        good = [step for step in steps if step <= good_before or step == runner.health.last_good]
        kept = {*good[-options.keep :], runner.step}
        if options.rollback:  # A rollback needs the newest checkpoint from before any spike.
            clear = runner.spikes.last_good(runner.step)
            needed = max((step for step in steps if step <= clear), default=0)
            kept.update(step for step in steps if step >= needed)
        return [step for step in steps if step not in kept]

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
