"""Process groups for one test each, whose ranks may fail, die or stop."""

import os
import signal
import time
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch import nn

import tsharded
from tests.models import Block, Stack, loss_of, rows
from tests.pool import DEVICE, PATIENCE, _context, backend_for, prepare_process
from tsharded.desync import registry, store_client

QUICK_TICK = 0.05

# Ranks on one GPU talk through sockets, so NCCL notices one that is gone. torch would then ask the
# store for dumps, sleep for a minute and end the process.
LEFT_TO_US = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
}


class Job:
    """Its blocks have one size, so a collective would succeed on the wrong one."""

    def __init__(self, steps=2, **options):
        self.model = tsharded.shard(Stack(), units=[Block], precision="fp32", **options)
        self.optimizer = tsharded.AdamW(self.model.parameters())
        for _ in range(steps):
            self.step()
        if DEVICE == "cuda":  # Or a rank that exits now would leave these steps unfinished.
            torch.cuda.synchronize()

    def backward(self, path=(0, 1, 2)):
        loss_of(self.model(rows(0, dist.get_rank()), path)).backward()

    def step(self, path=(0, 1, 2)):
        self.backward(path)
        self.optimizer.step()
        self.optimizer.zero_grad()


def tracker_of(model):
    return registry.tracker_of(next(model.parameters()).device_mesh)


def shorten_timeout(seconds):
    """From here on, so that a busy machine cannot make the first steps run out of it."""
    tsharded.shard(nn.Linear(2, 2), timeout=seconds)


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def stop_self():
    os.kill(os.getpid(), signal.SIGSTOP)


def outcomes(folder, program, *arguments, world=2, lost=(), tcp=False, quick=False):
    """Each rank's error, or None. All but the `lost` must also exit by themselves, and cleanly.

    With `tcp`, rank 0 hosts the store. With `quick`, ranks on CPUs poll five times as often, and so
    have a fifth of the time to answer the coordinator. Use it only where a rank that a busy machine
    holds up cannot change the outcome: two ranks that disagree, or one whose peer is lost for good.
    """
    pipes, processes, results = {}, [], {}
    port = _context.SimpleQueue() if tcp else None
    try:
        for rank in range(world):
            ours, theirs = _context.Pipe()
            place = (rank, world, backend_for(world), folder, port, quick)
            processes.append(
                _context.Process(target=_run, args=(theirs, place, program, arguments))
            )
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        # As with a harness that keeps them, no rank is freed by the exit of one that has failed.
        waiting = [pipe for pipe, rank in pipes.items() if rank not in lost]
        deadline = time.monotonic() + PATIENCE / 2
        while waiting:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[pipes[pipe] for pipe in waiting]} hang"
            for pipe in ready:
                waiting.remove(pipe)
                results[pipes[pipe]] = pipe.recv()
        for pipe, rank in pipes.items():
            if results.get(rank):
                pipe.send("exit")
        for rank in results:
            processes[rank].join(PATIENCE / 2)
            assert processes[rank].exitcode == 0, f"rank {rank} did not exit cleanly"
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[rank] for rank in sorted(results)]


def _run(pipe, place, program, arguments):
    rank, world, backend, folder, port, quick = place
    prepare_process(rank, world)
    os.environ.update(LEFT_TO_US)
    if quick and DEVICE == "cpu":
        store_client.MIN_TICK_SECONDS = QUICK_TICK
    torch.manual_seed(0)
    if port is None:
        store = dist.FileStore(str(folder / "store"), world)
    elif rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, world, is_master=True, wait_for_workers=False)
        for _ in range(1, world):
            port.put(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", port.get(), world)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    try:
        program(rank, *arguments)
    except RuntimeError as error:
        pipe.send(str(error))
        pipe.recv()
        dist.destroy_process_group()
    else:
        pipe.send(None)
