"""One rank of 4,096: a dry run of a trillion parameters, and host time by the number of units."""

import argparse
import statistics
import time
import warnings
from unittest import mock

import torch

from perf.contenders import runtime_alone
from perf.dry_run import GIB, tracked_peak
from perf.fake_ranks import fake_group, idle_collectives
from perf.llamas import llama
from perf.report import Row, add_out, print_table, save
from perf.shapes import BLOCKS
from tsharded_kernels.launch import Kernel

WORLD, TOKENS = 4096, 1024


def trillion() -> Row:
    config, start = llama("1T"), time.process_time()
    peak = tracked_peak(config, TOKENS, WORLD)
    return {
        "layers": config.num_hidden_layers,
        "tracked GiB": peak / GIB,
        "CPU seconds": time.process_time() - start,
    }


def by_units(layers: int) -> Row:
    """In CPU time, with launches and collectives left out. A step includes the tiny model's own."""
    model, tokens = BLOCKS["minute"].llama(layers), torch.zeros(1, 8).long()
    start = time.thread_time()
    step = runtime_alone(model, kernels="triton")
    sharding, steps = time.thread_time() - start, []
    for _ in range(7):
        start = time.thread_time()
        step(tokens)
        steps.append(time.thread_time() - start)
    each = 1e3 / layers
    return {
        "units": layers,
        "shard, ms a unit": sharding * each,
        "step, ms a unit": statistics.median(steps[2:]) * each,
    }


def main() -> None:
    options = add_out(argparse.ArgumentParser(description=__doc__)).parse_args()
    torch.set_num_threads(1)
    idle = mock.patch.object(Kernel, "run", lambda *_: None)  # noqa: PT008
    with fake_group(WORLD), idle_collectives(), idle, warnings.catch_warnings(action="ignore"):
        rows = [by_units(layers) for layers in (2, 32, 320)][1:]  # The first pays for imports.
    print_table(rows)
    print_table([dry := trillion()])
    save("scale", torch.device("cpu"), options.out, ranks=WORLD, dry_run=dry, rows=rows)


if __name__ == "__main__":
    main()
