"""One rank's run, from building the model to exporting it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import tsharded
from tsharded.cli.errors import UserError, advising_in_flags, say, writing
from tsharded.cli.train.checkpointer import Checkpointer
from tsharded.cli.train.health import BlownUp
from tsharded.cli.train.loop import Loop
from tsharded.cli.train.metrics import MetricsLogger
from tsharded.cli.train.prepare import PreparedRun
from tsharded.cli.train.ranks import Ranks
from tsharded.cli.train.step_runner import StepRunner
from tsharded.cli.train.watch import check_drift
from tsharded.config.options import FP8_FORMATS


@advising_in_flags()
def train(run: PreparedRun, ranks: Ranks) -> bool:
    """Returns whether the run finished. If not, a SIGTERM stopped it and it is saved."""
    options, run_dir = run.options, run.dir
    runner, metrics = StepRunner(run, ranks), MetricsLogger(run, ranks.device)
    checkpointer = Checkpointer(run, runner, metrics, ranks)
    ranks.run_on_rank0(_introduce, run, runner, ranks)
    if options.resume:
        checkpointer.resume()
    with ranks.deferring_sigterm():
        ranks.run_on_rank0(run_dir.write_record, run.settings, run.exported)
        with _drawing(run, runner, metrics, ranks):
            try:
                with closing(metrics):
                    stopped = Loop(run, runner, metrics, checkpointer, ranks).run()
            except BlownUp as error:
                raise UserError(f"{error} {_give_up(run, runner, checkpointer)}") from None
            if stopped:
                _stop(run, runner, checkpointer, ranks)
            else:
                _finish(run, runner, metrics, checkpointer, ranks)
    return not stopped


@contextmanager
def _drawing(
    run: PreparedRun, runner: StepRunner, metrics: MetricsLogger, ranks: Ranks
) -> Iterator[None]:
    """At the end, unless an error has left the ranks out of step. A `UserError` is on all."""

    def draw() -> None:
        metrics.draw(_title(run, runner, ranks), [each["to"] for each in runner.rollbacks])

    try:
        yield
    except UserError:
        ranks.run_on_rank0(draw)
        raise
    ranks.run_on_rank0(draw)


def _give_up(run: PreparedRun, runner: StepRunner, checkpointer: Checkpointer) -> str:
    """Leave the folder ready for `--resume`. Returns what the user should know and do."""
    run_dir = run.dir
    step = checkpointer.leave_last_good()
    kept = f"{run_dir.model} is still that of step {run.exported}"
    sentences = [f"{kept if run.exported else 'No model was written'}."]
    with suppress(UserError):  # A full disk must not hide why the run ended.
        checkpointer.save_diverged()
        sentences.append(f"Step {runner.step} is set aside in {run_dir.diverged}.")
    start = f"go on from step {step}, the last good checkpoint" if step else "start again"
    sentences.append(
        f"To {start}, repeat the command with --resume --out {run_dir.path} and a lower --lr. "
        "A longer --warmup, a wider --precision or more --rollback may help too."
    )
    return " ".join(sentences)


def _stop(run: PreparedRun, runner: StepRunner, checkpointer: Checkpointer, ranks: Ranks) -> None:
    check_drift(tsharded.stats(runner.model), runner.step)
    checkpointer.save()
    ranks.run_on_rank0(
        say,
        f"Stopped by SIGTERM and saved at step {runner.step} of {run.options.steps}. To go on, "
        f"run the same command with --resume --out {run.dir.path}",
    )


def _finish(
    run: PreparedRun,
    runner: StepRunner,
    metrics: MetricsLogger,
    checkpointer: Checkpointer,
    ranks: Ranks,
) -> None:
    """The model comes first: it is smaller than a checkpoint, and the disk may hold only one."""
    options, run_dir = run.options, run.dir
    try:
        _export(run, runner, ranks)
    except UserError:
        with suppress(OSError):
            run_dir.model.rmdir()  # Only if it is empty, when it might pass for a model.
        with suppress(UserError):
            checkpointer.save()
        raise
    try:
        checkpointer.save()
    except UserError as error:
        ranks.run_on_rank0(
            say, f"The last step has no checkpoint, which only more --steps need: {error}"
        )
    ranks.run_on_rank0(run_dir.remove_scratch)
    if ranks.rank == 0:
        adapter = f", and the adapter in {run_dir.adapter}" if options.lora else ""
        print(f"{metrics.summary()} The model is in {run_dir.model}{adapter}", flush=True)


def _export(run: PreparedRun, runner: StepRunner, ranks: Ranks) -> None:
    run_dir, lora = run.dir, bool(run.options.lora)
    ranks.run_on_rank0(
        run_dir.write_record, run.settings, 0
    )  # If this is cut short, --resume repeats it.
    with writing(run_dir.model):
        tsharded.export(run_dir.model, runner.model, tokenizer=run.tokenizer, merge=lora)
    if lora:
        with writing(run_dir.adapter):
            tsharded.export(run_dir.adapter, runner.model, tokenizer=run.tokenizer)
    ranks.run_on_rank0(run_dir.write_record, run.settings, runner.step)


def _title(run: PreparedRun, runner: StepRunner, ranks: Ranks) -> str:
    where = f"{ranks.size} {ranks.device.type} rank{'s' * (ranks.size > 1)}"
    if (size := run.options.shard_size or ranks.size) < ranks.size:
        where += f" in groups of {size}"
    return f"{run.options.model} in {runner.precision} on {where}"


def _introduce(run: PreparedRun, runner: StepRunner, ranks: Ranks) -> None:
    rows = f"{len(run.dataset):,} rows of data"
    if run.held_out:
        rows += f" and {len(run.held_out):,} held out"
    print(f"{_title(run, runner, ranks)}, {rows}", flush=True)
    if runner.precision not in FP8_FORMATS:
        return
    by_reason = defaultdict(list)
    for path, reason in tsharded.bf16_layers(runner.model).items():
        by_reason[reason].append(path)
    for reason, (path, *others) in by_reason.items():
        more = f" (as do {len(others)} more)" if others else ""
        print(f"{path} stays in bf16{more}: {reason}", flush=True)
