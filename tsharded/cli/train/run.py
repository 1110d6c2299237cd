"""One rank's run, from building the model to exporting it."""

from collections import defaultdict
from contextlib import closing, suppress

import tsharded
from tsharded.cli.errors import UserError, advising_in_flags, say, writing
from tsharded.cli.train.checkpointer import Checkpointer
from tsharded.cli.train.health import Diverged
from tsharded.cli.train.loop import Loop, check_drift
from tsharded.cli.train.metrics import MetricsLogger
from tsharded.cli.train.model import stop_generating_at
from tsharded.cli.train.prepare import PreparedRun
from tsharded.cli.train.ranks import Ranks
from tsharded.cli.train.step_runner import StepRunner
from tsharded.config.options import FP8_FORMATS


@advising_in_flags()
def train(run: PreparedRun, ranks: Ranks) -> bool:
    """Train as one rank. Returns True if the run finished, and False if a SIGTERM saved it."""
    return _Training(run, ranks).train()


class _Training:
    """What comes before the loop, and the three ways for it to end: finished, stopped, diverged."""

    def __init__(self, run: PreparedRun, ranks: Ranks) -> None:
        self._run = run
        self._dir = run.dir
        self._ranks = ranks
        self._runner = StepRunner(run, ranks)
        self._metrics = MetricsLogger(run, ranks.device)
        self._checkpointer = Checkpointer(run, self._runner, self._metrics, ranks)

    def train(self) -> bool:
        self._ranks.run_on_rank0(self._introduce)
        if self._run.options.resume:
            self._checkpointer.resume()
        with self._ranks.deferring_sigterm(), self._metrics.reporting():
            self._write_record(exported=self._run.exported)
            try:
                finished = self._run_to_the_end()
            except UserError:
                # All ranks raise a `UserError` together. After any other error, the ranks are out
                # of step, and this call could hang.
                self._ranks.run_on_rank0(self._draw)
                raise
            self._ranks.run_on_rank0(self._draw)
        return finished

    def _run_to_the_end(self) -> bool:
        loop = Loop(self._run, self._runner, self._metrics, self._checkpointer, self._ranks)
        try:
            with closing(self._metrics), self._checkpointer.saving_in_background():
                stopped = loop.run()
        except Diverged as error:
            advice = self._give_up()
            raise UserError(f"{error} {advice}") from None
        if stopped:
            self._stop()
        else:
            self._finish()
        return not stopped

    def _give_up(self) -> str:
        """Leave the folder ready for `--resume`. Returns what the user should know and do."""
        step = self._checkpointer.leave_last_good()
        if self._run.exported:
            sentences = [f"{self._dir.model} is still that of step {self._run.exported}."]
        else:
            sentences = ["No model was written."]
        with suppress(UserError):  # A full disk must not hide why the run ended.
            self._checkpointer.save_diverged()
            sentences.append(f"Step {self._runner.step} is set aside in {self._dir.diverged}.")
        start = f"go on from step {step}, the last good checkpoint" if step else "start again"
        sentences.append(
            f"To {start}, repeat the command with --resume --out {self._dir.path} and a lower "
            "--lr. A longer --warmup, a wider --precision or more --rollback may help too."
        )
        return " ".join(sentences)

    def _stop(self) -> None:
        """Save the run after a SIGTERM."""
        step = self._runner.step
        check_drift(tsharded.stats(self._runner.model), step)
        self._checkpointer.save()
        self._ranks.run_on_rank0(
            say,
            f"Stopped by SIGTERM and saved at step {step} of {self._run.options.steps}. To go on, "
            f"run the same command with --resume --out {self._dir.path}",
        )

    def _finish(self) -> None:
        """Export the model, and save the last step.

        The model comes first: it is smaller than a checkpoint, and the disk may hold only one.
        """
        try:
            self._export()
        except UserError:
            with suppress(OSError):
                self._dir.model.rmdir()  # Only if it is empty, when it might pass for a model.
            with suppress(UserError):
                self._checkpointer.save()
            raise
        try:
            self._checkpointer.save()
        except UserError as error:
            message = f"The last step has no checkpoint, which only more --steps need: {error}"
            self._ranks.run_on_rank0(say, message)
        self._ranks.run_on_rank0(self._dir.remove_scratch)
        if self._ranks.rank == 0:
            message = f"{self._metrics.summary()} The model is in {self._dir.model}"
            if self._run.options.lora:
                message += f", and the adapter in {self._dir.adapter}"
            print(message, flush=True)

    def _export(self) -> None:
        model = self._runner.model
        tokenizer = self._run.tokenizer
        has_adapter = self._run.options.lora is not None
        if self._run.closing_token is not None:
            stop_generating_at(model, self._run.closing_token)
        self._write_record(exported=0)  # If the export is cut short, --resume then repeats it.
        with writing(self._dir.model):
            tsharded.export(self._dir.model, model, tokenizer=tokenizer, merge=has_adapter)
        if has_adapter:
            with writing(self._dir.adapter):
                tsharded.export(self._dir.adapter, model, tokenizer=tokenizer)
        self._write_record(exported=self._runner.step)

    def _write_record(self, exported: int) -> None:
        self._ranks.run_on_rank0(self._dir.write_record, self._run.settings, exported)

    def _introduce(self) -> None:
        """Print what is being trained, and in fp8 which layers stay in bf16."""
        message = f"{self._title()}, {len(self._run.dataset):,} rows of data"
        if self._run.held_out is not None:
            message += f" and {len(self._run.held_out):,} held out"
        print(message, flush=True)
        if self._run.dataset.whole_epochs:
            options = self._run.options
            epoch = self._run.dataset.steps_in_an_epoch(options.batch_size)
            print(f"Steps: {options.steps:,}, of which {epoch:,} make an epoch.", flush=True)
        if self._run.has_examples and not self._runner.can_pack:
            print("This model cannot keep packed examples apart, so each gets a row.", flush=True)
        if self._runner.precision not in FP8_FORMATS:
            return
        by_reason = defaultdict(list)
        for path, reason in tsharded.bf16_layers(self._runner.model).items():
            by_reason[reason].append(path)
        for reason, (path, *others) in by_reason.items():
            more = f" (as do {len(others)} more)" if others else ""
            print(f"{path} stays in bf16{more}: {reason}", flush=True)

    def _draw(self) -> None:
        self._metrics.draw(self._title(), [each["to"] for each in self._runner.rollbacks])

    def _title(self) -> str:
        options = self._run.options
        size = self._ranks.size
        noun = "ranks" if size > 1 else "rank"
        title = f"{options.model} in {self._runner.precision} on {size} {self._ranks.device.type}"
        title += f" {noun}"
        if options.shard_size is not None and options.shard_size < size:
            title += f" in groups of {options.shard_size}"
        if options.context_parallel > 1:
            title += f", {options.context_parallel} to a row"
        return title
