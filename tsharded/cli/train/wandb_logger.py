"""Sends a run's numbers to Weights & Biases. Trouble with that service never stops the training.

A run folder is one W&B run, however often it is resumed. W&B's own step cannot go back, so the
charts are drawn over a metric named "step", and steps that a resume or a rollback repeats keep both
of their points.
"""

import os
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tsharded import desync, files
from tsharded.cli.errors import UserError, first_line, say, writing
from tsharded.cli.train.options import TrainOptions

PATIENCE = 30.0  # Seconds for the server, at the start and again at the end.


class WandbLogger:
    def __init__(self, options: TrainOptions, run_folder: Path) -> None:
        self._options = options
        self._run_folder = run_folder
        self._id = _run_id(run_folder / "wandb")
        try:
            self._run = self._start()
        except Exception as error:  # W&B has many kinds.
            raise UserError(
                f"cannot start Weights & Biases: {first_line(error)}. Correct that, or leave out "
                "--wandb."
            ) from error
        self._run.define_metric("*", step_metric="step")

    def write(self, numbers: dict[str, float]) -> None:
        if self._run is None:
            return
        try:
            self._run.log(numbers)
        except Exception as error:  # Its helper process may have been killed.
            self._run = None
            say(f"Weights & Biases gets no more numbers: {first_line(error)}.")

    def finish(self, failed: bool) -> None:
        if self._run is None:
            return
        try:
            with desync.slow_work():
                self._run.finish(exit_code=int(failed))
        except Exception as error:
            say(f"Weights & Biases may lack the last steps: {first_line(error)}.")

    def _start(self) -> Any:
        """Start online if that works, and otherwise offline. Nothing here asks a question."""
        import wandb

        if wandb.setup().settings.mode not in ("online", "run", "shared"):  # As in WANDB_MODE.
            return self._init()
        try:
            if wandb.login(prompt=False, verify=False):
                return self._init(resume="allow")
            reason = "you are not logged in. Run `wandb login`"
        except wandb.Error as error:
            reason = first_line(error)
            wandb.teardown()  # The failed start would keep the run's id in use.
        run = self._init(mode="offline")
        say(
            f"Weights & Biases logs offline: {reason}. To upload later, run `wandb sync "
            f"{Path(run.dir).parent}`."
        )
        return run

    def _init(self, **how: Any) -> Any:
        import wandb

        # `console` would take over the streams that the progress bar writes to.
        settings = wandb.Settings(console="off", init_timeout=PATIENCE, finish_timeout=PATIENCE)
        return wandb.init(
            project=self._options.wandb or os.environ.get("WANDB_PROJECT") or "tsharded",
            id=self._id,
            name=os.environ.get("WANDB_NAME") or self._run_folder.resolve().name,
            dir=self._run_folder,
            config=asdict(self._options),
            allow_val_change=True,  # A resumed run may have other options.
            settings=settings,
            **how,
        )


def _run_id(folder: Path) -> str:
    """The id that the run's first start chose."""
    file = folder / "run-id"
    with writing(file):
        if not file.exists():
            files.make_folder(folder)
            chosen = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(8)
            files.atomic_write(file, chosen.encode(), draft=folder / "run-id.draft")
        return file.read_text().strip()
