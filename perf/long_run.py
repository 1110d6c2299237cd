"""Samples each rank's memory over a long run whose steps take different paths.

Run it as `torchrun --standalone --nproc-per-node=2 -m perf.long_run`.
"""

import argparse
import gc
import os
import random
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import tsharded
from perf.report import Row, add_out, print_table, save
from perf.timing import DEVICE, ON_GPU
from tsharded._compat import _tensors

WIDTH, BLOCKS, SAMPLES = 16, 3, 10
PATHS = ("plain", "checkpoint", "reentrant", "no_sync", "gathered", "dropped", "eval", "frozen")


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(BLOCKS))
        self.gain, self.optional = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(WIDTH))

    def forward(self, order: list[int], path: str) -> torch.Tensor:
        x = torch.randn(4, WIDTH, device=DEVICE) * self.gain
        for block in map(self.blocks.__getitem__, order):
            if path in ("checkpoint", "reentrant", "gathered"):
                x = checkpoint(block, x, use_reentrant=path == "reentrant").tanh()
            else:
                x = block(x).tanh()
        if order[0] == dist.get_rank():
            x = x * self.optional
        return (x.float() - 0.5).square().mean()


def step(model: Model, optimizer: torch.optim.Optimizer, order: list[int], path: str) -> None:
    model.blocks[0].requires_grad_(path != "frozen")
    if path == "no_sync":
        with tsharded.no_sync(model):
            model(order[::-1], path).backward()
    elif path in ("dropped", "eval"):
        with torch.set_grad_enabled(path == "dropped"):
            model(order[::-1], path)
    with tsharded.gathered(model) if path == "gathered" else nullcontext():
        loss = model(order, path)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def sample() -> dict[str, int]:
    gc.collect()
    objects = gc.get_objects()
    # A DTensor has no memory of its own, and its shard is among the objects.
    tensors = (o for o in objects if issubclass(type(o), torch.Tensor) and not hasattr(o, "_spec"))
    storages = {
        _tensors.storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in tensors
    }
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "tensor bytes": sum(storages.values()),
        "Python objects": len(objects),
        "resident KiB": pages * os.sysconf("SC_PAGE_SIZE") // 1024,
    }


def run(steps: int, warm_up: int) -> list[Row]:
    model = Model()
    tsharded.shard(model, units=list(model.blocks))
    optimizer = tsharded.AdamW(model.parameters(), max_grad_norm=1.0)
    source, rows = random.Random(0), list[Row]()
    for number in range(1 - warm_up, steps + 1):
        if number >= 0 and number % max(1, steps // SAMPLES) == 0:
            step(model, optimizer, list(range(BLOCKS)), "plain")  # So that samples are alike.
            rows.append({"rank": dist.get_rank(), "step": number, **sample()})
        else:
            order = source.choices(range(BLOCKS), k=source.randint(1, 2))
            step(model, optimizer, order, source.choice(PATHS))
    return rows


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--warm-up", type=int, default=1000, help="until bounded logs are full")
    options = parser.parse_args()
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    own = run(options.steps, options.warm_up)
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    if dist.get_rank() == 0:
        print_table(rows := [row for each in everyones for row in each])
        save("long-run", DEVICE, options.out, warm_up=options.warm_up, rows=rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
