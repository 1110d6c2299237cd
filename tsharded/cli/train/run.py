"""One rank's run, from building the model to exporting it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import tsharded
from tsharded.cli.errors import UserError, advising_in_flags, say, writing
from tsharded.cli.train.checkpointer import Checkpoints
from tsharded.cli.train.health import BlownUp
from tsharded.cli.train.loop import Loop
from tsharded.cli.train.metrics import Report
from tsharded.cli.train.prepare import Job
from tsharded.cli.train.ranks import Team
from tsharded.cli.train.step_runner import StepRunner
from tsharded.cli.train.watch import check_drift
from tsharded.config.options import FP8_FORMATS


@advising_in_flags()
def train(job: Job, team: Team) -> bool:
    """Returns whether the run finished. If not, a SIGTERM stopped it and it is saved."""
    options, folder = job.options, job.folder
    learner, report = StepRunner(job, team), Report(job, team.device)
    checkpoints = Checkpoints(job, learner, report, team)
    team.first(_introduce, job, learner, team)
    if options.resume:
        checkpoints.resume()
    with team.deferring_sigterm():
        team.first(folder.write_record, job.settings, job.exported)
        with _drawing(job, learner, report, team):
            try:
                with closing(report):
                    stopped = Loop(job, learner, report, checkpoints, team).run()
            except BlownUp as error:
                raise UserError(f"{error} {_give_up(job, learner, checkpoints)}") from None
            if stopped:
                _stop(job, learner, checkpoints, team)
            else:
                _finish(job, learner, report, checkpoints, team)
    return not stopped


@contextmanager
def _drawing(job: Job, learner: StepRunner, report: Report, team: Team) -> Iterator[None]:
    """At the end, unless an error has left the ranks out of step. A `UserError` is on all."""

    def draw() -> None:
        report.draw(_title(job, learner, team), [each["to"] for each in learner.rollbacks])

    try:
        yield
    except UserError:
        team.first(draw)
        raise
    team.first(draw)


def _give_up(job: Job, learner: StepRunner, checkpoints: Checkpoints) -> str:
    """Leave the folder ready for `--resume`. Returns what the user should know and do."""
    folder = job.folder
    step = checkpoints.leave_last_good()
    kept = f"{folder.model} is still that of step {job.exported}"
    sentences = [f"{kept if job.exported else 'No model was written'}."]
    with suppress(UserError):  # A full disk must not hide why the run ended.
        checkpoints.save_diverged()
        sentences.append(f"Step {learner.step} is set aside in {folder.diverged}.")
    start = f"go on from step {step}, the last good checkpoint" if step else "start again"
    sentences.append(
        f"To {start}, repeat the command with --resume --out {folder.path} and a lower --lr. "
        "A longer --warmup, a wider --precision or more --rollback may help too."
    )
    return " ".join(sentences)


def _stop(job: Job, learner: StepRunner, checkpoints: Checkpoints, team: Team) -> None:
    check_drift(tsharded.stats(learner.model), learner.step)
    checkpoints.save()
    team.first(
        say,
        f"Stopped by SIGTERM and saved at step {learner.step} of {job.options.steps}. To go on, "
        f"run the same command with --resume --out {job.folder.path}",
    )


def _finish(
    job: Job, learner: StepRunner, report: Report, checkpoints: Checkpoints, team: Team
) -> None:
    """The model comes first: it is smaller than a checkpoint, and the disk may hold only one."""
    options, folder = job.options, job.folder
    try:
        _export(job, learner, team)
    except UserError:
        with suppress(OSError):
            folder.model.rmdir()  # Only if it is empty, when it might pass for a model.
        with suppress(UserError):
            checkpoints.save()
        raise
    try:
        checkpoints.save()
    except UserError as error:
        team.first(say, f"The last step has no checkpoint, which only more --steps need: {error}")
    team.first(folder.remove_scratch)
    if team.rank == 0:
        adapter = f", and the adapter in {folder.adapter}" if options.lora else ""
        print(f"{report.summary()} The model is in {folder.model}{adapter}", flush=True)


def _export(job: Job, learner: StepRunner, team: Team) -> None:
    folder, lora = job.folder, bool(job.options.lora)
    team.first(folder.write_record, job.settings, 0)  # If this is cut short, --resume repeats it.
    with writing(folder.model):
        tsharded.export(folder.model, learner.model, tokenizer=job.tokenizer, merge=lora)
    if lora:
        with writing(folder.adapter):
            tsharded.export(folder.adapter, learner.model, tokenizer=job.tokenizer)
    team.first(folder.write_record, job.settings, learner.step)


def _title(job: Job, learner: StepRunner, team: Team) -> str:
    ranks = f"{team.world} {team.device.type} rank{'s' * (team.world > 1)}"
    if (size := job.options.shard_size or team.world) < team.world:
        ranks += f" in groups of {size}"
    return f"{job.options.model} in {learner.precision} on {ranks}"


def _introduce(job: Job, learner: StepRunner, team: Team) -> None:
    rows = f"{len(job.rows):,} rows of data"
    if job.held_out:
        rows += f" and {len(job.held_out):,} held out"
    print(f"{_title(job, learner, team)}, {rows}", flush=True)
    if learner.precision not in FP8_FORMATS:
        return
    by_reason = defaultdict(list)
    for path, reason in tsharded.bf16_layers(learner.model).items():
        by_reason[reason].append(path)
    for reason, (path, *others) in by_reason.items():
        more = f" (as do {len(others)} more)" if others else ""
        print(f"{path} stays in bf16{more}: {reason}", flush=True)
