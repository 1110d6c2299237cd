"""Starts the ranks with torch's launcher, or runs as one if torchrun has started them."""

import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import uuid
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from tsharded.cli.errors import UserError
from tsharded.cli.train.options import TrainOptions
from tsharded.cli.train.prepare import PreparedRun, prepare_run
from tsharded.cli.train.ranks import joined
from tsharded.cli.train.run import train
from tsharded.cli.train.supervisor import Supervisor, end_with_torchrun

START_METHOD = "spawn"  # CUDA does not survive a fork.
STOPPED = 128 + signal.SIGTERM


def launch(options: TrainOptions) -> None:
    """Train, and exit with the code of a SIGTERM if one has stopped the run."""
    is_a_rank = dist.is_initialized() or ("RANK" in os.environ and "WORLD_SIZE" in os.environ)
    finished = _run_as_rank(options) if is_a_rank else _start_ranks(options)
    if not finished:
        sys.exit(STOPPED)


@record  # For torchrun's summary, which starts with the earliest error.
def _run_as_rank(options: TrainOptions) -> bool:
    """Train as one of the ranks that torchrun has started. Returns whether the run finished."""
    nproc = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if options.nproc not in (None, nproc):
        raise UserError(f"torchrun started {nproc} ranks here. Leave out --nproc.")
    _check_gpus(nproc)
    end_with_torchrun()
    with joined() as ranks, ExitStack() as claim:
        _check_groups(options, ranks.size)
        launchers = sorted(set(filter(None, ranks.all_gather_object(_launcher()))))
        run = ranks.run_on_rank0(claim.enter_context, prepare_run(options, launchers))
        finished = run is None or train(run, ranks)
        # No rank may exit before rank 0 has tidied the folder, or torchrun would end rank 0 too.
        ranks.run_on_rank0(claim.close)
    return finished


def _start_ranks(options: TrainOptions) -> bool:
    """Start the ranks on this machine, and wait for them. Returns whether the run finished."""
    nproc = options.nproc or torch.cuda.device_count() or 2
    _check_gpus(nproc)
    _check_groups(options, nproc)
    # Otherwise every rank would take every core.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // nproc)))
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=nproc,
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
    supervisor = Supervisor(START_METHOD)
    before = signal.signal(signal.SIGTERM, _forward_sigterm)
    try:
        with prepare_run(options) as run, supervisor.supervising():
            if run is None:
                return True
            return elastic_launch(config, _rank)(_copies_of(run, nproc), supervisor)[0]
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as failed:
        if failed.get_first_failure()[1].exitcode == -signal.SIGTERM:
            # The rank had nothing to save yet, or it would have deferred the signal.
            return False
        raise UserError(supervisor.first_error(failed)) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _forward_sigterm(*_: object) -> None:
    """Pass the launcher's SIGTERM on to the ranks, which save the run."""
    ranks = multiprocessing.active_children()
    if not ranks:
        sys.exit(STOPPED)
    for rank in ranks:
        rank.terminate()


def _copies_of(run: PreparedRun, count: int) -> "multiprocessing.Queue[bytes]":
    """One for each rank.

    As an argument, the run would be written to each new process by a call that never returns if
    that process dies first. A queue writes from a thread of its own.
    """
    copies: multiprocessing.Queue[bytes] = multiprocessing.get_context(START_METHOD).Queue()
    copies.cancel_join_thread()
    pickled = pickle.dumps(run)
    for _ in range(count):
        copies.put(pickled)
    return copies


def _rank(copies: "multiprocessing.Queue[bytes]", supervisor: Supervisor) -> bool:
    run: PreparedRun = pickle.loads(copies.get())
    with supervisor.reporting(), run.dir.shared(), joined() as ranks:
        return train(run, ranks)


def _check_gpus(ranks: int) -> None:
    gpus = torch.cuda.device_count()
    if 0 < gpus < ranks:
        raise UserError(
            f"{ranks} ranks need {ranks} GPUs, and this machine shows {gpus}. Start fewer ranks, "
            'or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )


def _check_groups(options: TrainOptions, ranks: int) -> None:
    size = options.shard_size or ranks
    if ranks % size:
        raise UserError(
            f"{ranks} ranks do not make groups of --shard-size {size}. Choose a divisor of {ranks}."
        )
    groups = {"expert": options.expert_parallel, "context": options.context_parallel}
    for kind, neighbours in groups.items():
        if size % neighbours:
            raise UserError(
                f"--{kind}-parallel {neighbours} does not divide the {size} ranks that shard the "
                f"model. Choose a divisor of {size}."
            )


def _launcher() -> str | None:
    """Name the torchrun that started this rank, by the folder that it keeps for its attempts.

    That tells a restart, which resumes, from another launch. torchrun's count of restarts would
    not do: a start that was refused somebody else's --out is restarted too, and a node whose own
    ranks did not fail counts nothing.
    """
    logs, found, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")
    return f"{socket.gethostname()}:{logs}" if found else None
