"""Counts what a step costs one rank of eight beyond the model's own work, beside FSDP2."""

import argparse
import math
from functools import partial
from typing import Any
from unittest import mock

import torch

from perf.contenders import Contender, bare, fsdp2, runtime_alone
from perf.fake_ranks import fake_group
from perf.memory import Live
from perf.report import Row, add_out, print_table, save
from perf.shapes import BLOCKS, Block
from perf.traffic import Traffic, counting
from tsharded_kernels.launch import Kernel

WORLD = 8

CONTENDERS: dict[str, Contender] = {
    "FSDP2": fsdp2,
    "packed": partial(runtime_alone, transport="packed", kernels="triton"),
    "direct": partial(runtime_alone, transport="direct", kernels="triton"),
}


def _without_kernels() -> Any:
    # A mock would keep every tensor that it is given.
    return mock.patch.object(Kernel, "run", lambda *_: None)  # noqa: PT008


def traffic_of(contender: Contender, block: Block, layers: int) -> Traffic:
    """Of the second step, which finds the optimizer's state in place."""
    step, tokens = contender(block.llama(layers, vocabulary=16)), torch.zeros(1, 8).long()
    with counting(), _without_kernels():  # Tables are built once, for the tiling that counts.
        step(tokens)
    with counting() as traffic:
        if not step(tokens).isfinite():
            raise FloatingPointError("the loss is not finite, so the optimizer's step was skipped")
    return traffic


def peak_of(contender: Contender, block: Block, layers: int, tokens: int) -> int:
    """Of all live tensors in the second step. Kernels allocate nothing, so none need run."""
    with _without_kernels(), Live() as live:
        step = contender(block.llama(layers))
        for _ in range(2):
            live.peak = 0
            step(torch.zeros(1, tokens).long())
    return live.peak


def count(block: Block, layers: int) -> list[Row]:
    params = layers * sum(map(math.prod, block.shapes())) + block.width * (2 * 16 + 1)
    rows: list[Row] = []
    with fake_group(WORLD):
        own = traffic_of(bare, block, layers)
        for name, contender in CONTENDERS.items():
            traffic = traffic_of(contender, block, layers)
            rows.append(
                {
                    "runtime": name,
                    "memory bytes a parameter": (traffic.bytes.total() - own.bytes.total())
                    / params,
                    "bytes sent a parameter": traffic.sent / params,
                    "launches": traffic.launches.total() - own.launches.total(),
                    "peak bytes": peak_of(contender, BLOCKS["tiny"], 8, 128),
                }
            )
    return rows


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--layers", type=int, default=8)
    options = parser.parse_args()
    rows = count(BLOCKS["tiny"], options.layers)
    print_table(rows)
    save("counts", torch.device("cpu"), options.out, ranks=WORLD, layers=options.layers, rows=rows)


if __name__ == "__main__":
    main()
