"""Runs several `tsharded train` commands on one pair of simulated GPUs, to import only once.

`tests/cuda_sim/run PYTHON -m tests.cli.simulated_ranks FOLDER` runs those in FOLDER/commands.json.
For each, rank N writes what each step cost to `costs-N.json` in the run's folder.
"""

import json
import shutil
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

RANKS = 2
SENDERS = ("broadcast", "broadcast_object_list", "all_gather_object")


def as_if_killed_after(step, whole, out):
    """Copy a finished run, without all that came after the checkpoint of `step`."""
    shutil.copytree(whole, out, ignore=shutil.ignore_patterns("model", "step-*", "costs-*"))
    checkpoint = f"checkpoints/step-{step}"
    shutil.copytree(whole / checkpoint, out / checkpoint)


@contextmanager
def counting(path):
    """A step's cost is all that happens from its start to the start of the next."""
    import fakegpu

    from tsharded.cli.train.step_runner import StepRunner

    totals, take_step = {}, StepRunner.take_step

    def counted(runner):
        sent = {name: sender.call_count for name, sender in senders.items()}
        totals[runner.step + 1] = Counter(fakegpu.counts() | sent)
        take_step(runner)

    with ExitStack() as stack:
        senders = {
            name: stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
            for name in SENDERS
        }
        stack.enter_context(mock.patch.object(StepRunner, "take_step", counted))
        yield
    costs = {
        step: {name: totals[following][name] - before for name, before in totals[step].items()}
        for step, following in pairwise(totals)
    }
    path.write_text(json.dumps(costs))


def serve(rank, folder):
    # Not before the fork: transformers asks the driver for its GPUs, which a child then cannot use.
    from tsharded.cli.main import main
    from tsharded.cli.train.metrics import MetricsLogger

    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{folder}/store", world_size=RANKS, rank=rank)
    for each in json.loads((folder / "commands.json").read_text()):
        out = Path(each["out"])
        if rank == 0 and "copy_of" in each:
            as_if_killed_after(each["step"], Path(each["copy_of"]), out)
        # A picture takes longer than one of these runs.
        with counting(out / f"costs-{rank}.json"), mock.patch.object(MetricsLogger, "draw"):
            main(each["arguments"])
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(serve, (Path(sys.argv[1]),), RANKS, start_method="fork")
