"""One rank's training loop."""

import shutil
import time
from collections import defaultdict
from contextlib import closing, suppress

import tsharded
from tsharded.cli.checkpoints import Checkpoints
from tsharded.cli.errors import UserError, advising_in_flags, say, writing
from tsharded.cli.job import Job
from tsharded.cli.learner import Learner
from tsharded.cli.report import Report
from tsharded.cli.team import Team
from tsharded.config import FP8_FORMATS


@advising_in_flags()
def train(job: Job, team: Team) -> bool:
    """Returns whether the run finished. If not, a SIGTERM stopped it and it is saved."""
    options, folder = job.options, job.folder
    learner, report = Learner(job, team), Report(folder.metrics, team.device)
    checkpoints = Checkpoints(job, learner, report, team)
    team.first(_introduce, job, learner, team)
    if options.resume:
        checkpoints.resume()
    with team.deferring_sigterm():
        team.first(folder.write_record, job.settings, job.exported)
        with closing(report):
            stopped = _take_steps(job, learner, report, checkpoints, team)
        if stopped:
            checkpoints.save()
            team.first(
                say,
                f"Stopped by SIGTERM and saved at step {learner.step} of {options.steps}. To go "
                f"on, run the same command with --resume --out {folder.path}",
            )
        else:
            _finish(job, learner, report, checkpoints, team)
    return not stopped


def _take_steps(
    job: Job, learner: Learner, report: Report, checkpoints: Checkpoints, team: Team
) -> bool:
    """Returns whether a SIGTERM came."""
    options = job.options
    last = team.first(report.open, learner.step, options.steps)
    if last and "eval_loss" not in last and (missing := learner.evaluate()):
        team.first(report.amend, missing)
    while not team.told_to_stop():
        if learner.step == options.steps:
            return False
        started = time.perf_counter()
        values = learner.take_step()
        speed = options.batch_size * options.seq_len / (time.perf_counter() - started)
        team.first(report.step, learner.step, values | learner.evaluate(), speed)
        learner.check_progress()
        if options.save_every and learner.step % options.save_every == 0:
            checkpoints.save()
    return True


def _finish(
    job: Job, learner: Learner, report: Report, checkpoints: Checkpoints, team: Team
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
    if team.rank == 0:
        shutil.rmtree(folder.scratch, ignore_errors=True)
        adapter = f", and the adapter in {folder.adapter}" if options.lora else ""
        print(f"{report.summary()} The model is in {folder.model}{adapter}", flush=True)


def _export(job: Job, learner: Learner, team: Team) -> None:
    folder, lora = job.folder, bool(job.options.lora)
    team.first(folder.write_record, job.settings, 0)  # If this is cut short, --resume repeats it.
    with writing(folder.model):
        tsharded.export(folder.model, learner.model, tokenizer=job.tokenizer, merge=lora)
    if lora:
        with writing(folder.adapter):
            tsharded.export(folder.adapter, learner.model, tokenizer=job.tokenizer)
    team.first(folder.write_record, job.settings, learner.step)


def _introduce(job: Job, learner: Learner, team: Team) -> None:
    ranks = f"{team.world} {team.device.type} rank{'s' * (team.world > 1)}"
    rows = f"{len(job.rows):,} rows of data"
    if job.held_out:
        rows += f" and {len(job.held_out):,} held out"
    print(f"{job.options.model} in {learner.precision} on {ranks}, {rows}", flush=True)
    if learner.precision not in FP8_FORMATS:
        return
    by_reason = defaultdict(list)
    for path, reason in tsharded.bf16_layers(learner.model).items():
        by_reason[reason].append(path)
    for reason, (path, *others) in by_reason.items():
        more = f" (as do {len(others)} more)" if others else ""
        print(f"{path} stays in bf16{more}: {reason}", flush=True)
