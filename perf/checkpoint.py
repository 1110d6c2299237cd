"""Times `save` and `load` for a model of many small tensors, where bytes hardly matter.

It starts its own CPU ranks and uses only the public API. So to time another checkout, run it as a
file, with that checkout on the path:

    PYTHONPATH=OTHER:OTHER/kernels python -P perf/checkpoint.py --out FOLDER
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tsharded
from perf.report import Row, add_out, print_table, save

WIDTH = 16
LINEARS_IN_A_BLOCK = 5


def build(tensors: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    """A sharded model with about `tensors` parameters, and an AdamW that has taken one step."""
    blocks = [
        nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LINEARS_IN_A_BLOCK)))
        for _ in range(tensors // (2 * LINEARS_IN_A_BLOCK))
    ]
    model = tsharded.shard(nn.Sequential(*blocks), precision="fp32", units=blocks)
    optimizer = tsharded.AdamW(model.parameters())
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    return model, optimizer


def _seconds(call: Callable[[], object], repeats: int) -> tuple[float, float]:
    """The medians of the time that passes during a call, and of this process's CPU time."""
    elapsed, cpu = [], []
    for _ in range(repeats):
        dist.barrier()
        began, cpu_began = time.perf_counter(), time.process_time()
        call()
        elapsed.append(time.perf_counter() - began)
        cpu.append(time.process_time() - cpu_began)
    return statistics.median(elapsed), statistics.median(cpu)


def _measure(folder: Path, tensors: int, repeats: int) -> Iterator[Row]:
    """Save on these ranks. Then load that, and what fewer ranks have saved in `folder`."""
    model, adamw = build(tensors)
    count = len(list(model.parameters()))
    ranks = dist.get_world_size()
    for state, optimizer in (("model", None), ("model and AdamW", adamw)):
        steps: list[tuple[Callable[..., object], int]] = [(tsharded.save, ranks)]
        steps += [(tsharded.load, n) for n in (1, 2) if n == ranks or (folder / str(n)).exists()]
        for function, savers in steps:
            call = partial(function, folder / str(savers) / state, model, optimizer)
            elapsed, cpu = _seconds(call, repeats)
            yield {
                "call": function.__name__,
                "state": state,
                "ranks": ranks,
                "saved on": savers,
                "ms a tensor": 1e3 * elapsed / count,
                "CPU ms a tensor": 1e3 * cpu / count,
            }


def _run_rank(
    rank: int, ranks: int, store: Path, folder: Path, tensors: int, repeats: int
) -> list[Row]:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    rows = list(_measure(folder, tensors, repeats))
    dist.destroy_process_group()
    return rows


def measure(tensors: int, repeats: int) -> list[Row]:
    """Rank 0's rows. One rank runs a second time, to load what two have saved."""
    rows: dict[tuple[object, ...], Row] = {}
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for turn, ranks in enumerate((1, 2, 1)):
            arguments = (ranks, folder / f"store-{turn}", folder, tensors, repeats)
            with ProcessPoolExecutor(ranks, fork) as pool:
                results = [pool.submit(_run_rank, rank, *arguments) for rank in range(ranks)]
                for row in results[0].result():
                    rows[row["call"], row["state"], ranks, row["saved on"]] = row
    return [rows[key] for key in sorted(rows)]


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rows = measure(options.tensors, options.repeats)
    print_table(rows)
    settings = {"tensors": options.tensors, "repeats": options.repeats}
    save("checkpoint", torch.device("cpu"), options.out, **settings, rows=rows)


if __name__ == "__main__":
    main()
