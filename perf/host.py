"""Times what each runtime adds to a step on the host, with a model too small to matter."""

import argparse
import time
import warnings
from functools import partial
from unittest import mock

import torch

from perf.contenders import Contender, bare, fsdp2, runtime_alone
from perf.fake_ranks import fake_group, idle_collectives
from perf.no_gpu import compile_for
from perf.report import Row, add_out, print_table, save
from perf.shapes import BLOCKS
from tsharded_kernels.launch import Kernel
from tsharded_kernels.multi_tensor import MultiTensorKernel

WORLD = 8


CONTENDERS: dict[str, Contender] = {
    "model alone": bare,
    "FSDP2": fsdp2,
    "packed": partial(runtime_alone, transport="packed", kernels="triton"),
    "direct": partial(runtime_alone, transport="direct", kernels="triton"),
}


def measure(layers: int, repeats: int) -> list[Row]:
    """The runtimes take turns, so that all meet the same noise."""
    steps = {name: make(BLOCKS["minute"].llama(layers)) for name, make in CONTENDERS.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    tokens = torch.zeros(1, 8).long()
    for _ in range(3 + repeats):
        for name, step in steps.items():
            began = time.perf_counter()
            step(tokens)
            times[name].append(1e3 * (time.perf_counter() - began))
    added = {
        name: torch.tensor(times[name][3:]) - torch.tensor(times["model alone"][3:])
        for name in steps
    }
    quartiles = torch.tensor([0.25, 0.5, 0.75])
    rows: list[Row] = []
    for name in list(steps)[1:]:
        low, share, high = (added[name] / added["FSDP2"]).quantile(quartiles).tolist()
        rows.append(
            {
                "runtime": name,
                "ms added": added[name].median().item(),
                "share of FSDP2's": share,
                "lower quartile": low,
                "upper quartile": high,
            }
        )
    return rows


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    compile_for(90)
    stub = mock.patch.object(Kernel, "run", Kernel.run_compiled)
    tiling = mock.patch.object(MultiTensorKernel, "tiling_on", lambda kernel, _: kernel.tiling)
    with (
        fake_group(WORLD),
        idle_collectives(),
        stub,
        tiling,
        warnings.catch_warnings(action="ignore"),
    ):
        rows = measure(options.layers, options.repeats)
    print_table(rows)
    save("host", torch.device("cpu"), options.out, ranks=WORLD, layers=options.layers, rows=rows)


if __name__ == "__main__":
    main()
