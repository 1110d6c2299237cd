"""Starts the ranks with torch's launcher, or runs as one if torchrun has started them."""

import logging
import multiprocessing
import os
import signal
import sys
import uuid
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from tsharded.cli.errors import UserError
from tsharded.cli.job import Job, prepared
from tsharded.cli.options import Options
from tsharded.cli.team import joined
from tsharded.cli.train import train

START_METHOD = "spawn"  # CUDA does not survive a fork.
STOPPED = 128 + signal.SIGTERM


def launch(options: Options) -> None:
    started = dist.is_initialized() or ("RANK" in os.environ and "WORLD_SIZE" in os.environ)
    if not (_run_as_rank(options) if started else _start_ranks(options)):
        sys.exit(STOPPED)


def _run_as_rank(options: Options) -> bool:
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if options.nproc not in (None, ranks):
        raise UserError(f"torchrun started {ranks} ranks here. Leave out --nproc.")
    _check_gpus(ranks)
    with joined() as team, ExitStack() as claim:
        job = team.first(claim.enter_context, prepared(options))
        finished = job is None or train(job, team)
        team.first(claim.close)  # torchrun ends all ranks as soon as one exits with a code.
    return finished


def _start_ranks(options: Options) -> bool:
    ranks = options.nproc or torch.cuda.device_count() or 2
    _check_gpus(ranks)
    # Otherwise every rank would take every core.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // ranks)))
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method=START_METHOD,
        # On SIGTERM it would kill the ranks after 30 s, and a large save takes longer.
        signals_to_handle="SIGINT,SIGHUP,SIGQUIT",
    )
    # The launcher would log each failure that is reported below.
    for name in ("torch.distributed.elastic", "torch.multiprocessing.spawn"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    before = signal.signal(signal.SIGTERM, _pass_on)
    try:
        with prepared(options) as job:
            return job is None or elastic_launch(config, _rank)(job)[0]
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as failed:
        if failed.get_first_failure()[1].exitcode == -signal.SIGTERM:
            return False  # A rank defers the signal whenever it has something to save.
        raise UserError(_first_failure(failed)) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _pass_on(*_: object) -> None:
    if not (ranks := multiprocessing.active_children()):
        sys.exit(STOPPED)
    for rank in ranks:
        rank.terminate()


def _rank(job: Job) -> bool:
    with job.folder.shared(), joined() as team:
        return train(job, team)


def _check_gpus(ranks: int) -> None:
    gpus = torch.cuda.device_count()
    if 0 < gpus < ranks:
        raise UserError(
            f"{ranks} ranks need {ranks} GPUs, and this machine shows {gpus}. Start fewer ranks, "
            'or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )


def _first_failure(failed: ChildFailedError) -> str:
    rank, failure = failed.get_first_failure()
    report = failure.message
    if not isinstance(report, dict):
        hint = " That usually means that the machine ran out of memory." * (failure.exitcode == -9)
        return f"rank {rank} ended with exit code {failure.exitcode}.{hint}"
    kind, _, message = report["message"].partition(": ")
    if kind == UserError.__name__:
        return message
    return f"rank {rank} failed.\n{report['extraInfo']['py_callstack']}"
