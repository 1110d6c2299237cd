"""Groups of worker processes that stay alive from test to test. Each is a real process group."""

import gc
import importlib
import multiprocessing
import os
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from functools import cache
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIMULATED = DEVICE == "cuda" and "FAKE_GPU" in os.environ

# A test that hangs fails after this long.
PATIENCE = 90 if DEVICE == "cuda" and not SIMULATED else 240

_HOST = "127.0.0.1"

_context = multiprocessing.get_context("forkserver")
# Ranks are forked from a process that has imported these, so that no rank has to.
_preloaded = ["torch", "torch._dynamo", "tsharded", "tsharded.api", "pytest"]
if DEVICE == "cpu":  # These may ask the driver for its GPUs, which a forked child cannot then use.
    _preloaded += ["transformers.models.llama.modeling_llama", "transformers.trainer", "peft"]
    _preloaded += ["torch._inductor.compile_fx", "tsharded.pipelining"]
_context.set_forkserver_preload(_preloaded)


class RankError(AssertionError):
    pass


class Pool:
    def __init__(self, world, backend):
        self._store = dist.TCPStore(_HOST, 0, is_master=True, wait_for_workers=False)
        self._pipes, self._processes = [], []
        self._groups = [1] * world
        for rank in range(world):
            ours, theirs = _context.Pipe()
            arguments = (theirs, rank, world, backend, self._store.port)
            process = _context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, arguments, patience=PATIENCE):
        """Call `function` on every rank. After a failure the ranks are out of step: close them."""
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        waiting, deadline = list(self._pipes), time.monotonic() + patience
        while waiting:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                raise RankError(f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang")
            for pipe in ready:
                waiting.remove(pipe)
                rank = self._pipes.index(pipe)
                try:
                    failure, self._groups[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = "the process died"
                if failure:
                    raise RankError(f"on rank {rank}:\n{failure}")

    @property
    def groups(self):
        """How many process groups the ranks hold, added up over the ranks."""
        return sum(self._groups)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        del self._store


def backend_for(world):
    if DEVICE == "cpu":
        return "gloo"
    return "nccl" if world <= torch.cuda.device_count() or _nccl_shares_a_gpu() else "gloo"


@cache
def _nccl_shares_a_gpu():
    pool = Pool(torch.cuda.device_count() + 1, "nccl")
    try:
        pool.run(_add_up, {}, patience=60)
    except RankError:
        return False
    finally:
        pool.close()
    return True


def _add_up():
    total = torch.ones((), device=DEVICE)
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size()


def prepare_process(rank, world):
    torch.set_num_threads(1)
    # With more ranks than cores, gloo's polling thread would wake, take the core from the thread
    # that holds its lock, and spin. Under this policy a thread that wakes waits for its turn.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.backends.cudnn.allow_tf32 = False
        if world > torch.cuda.device_count():
            # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")


def _serve(pipe, rank, world, backend, port):
    prepare_process(rank, world)
    timeout = timedelta(seconds=PATIENCE)
    store = dist.TCPStore(_HOST, port, timeout=timeout)
    dist.init_process_group(backend, None, timeout, world, rank, store)
    gc.freeze()  # Tests that collect garbage need not walk through all of torch.
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name)(**arguments)
        except BaseException:
            failure = traceback.format_exc()
        else:
            failure = None
        pipe.send((failure, len(dist.distributed_c10d._world.pg_map)))
