"""Times the step of `perf.steps` with and without the check that ranks agree. Use torchrun."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist

from perf.contenders import runtime_alone
from perf.report import Row, add_out, print_table, save
from perf.shapes import BLOCKS
from perf.timing import DEVICE, ON_GPU
from tsharded.desync.tracker import SequenceTracker
from tsharded.runtime.tags import CollectiveTagger

CHECKS = [
    (CollectiveTagger, "announce_all_gathers"),
    (CollectiveTagger, "announce_reduction"),
    (SequenceTracker, "announce"),
]


def _say_nothing(*_: object, **__: object) -> None:
    """Far quicker to call than a mock."""


def _in_checks(step: Callable[[], object], repeats: int) -> float:
    """Milliseconds of each step that are spent inside the checks, timed directly."""
    spent, depth = [0.0], [0]

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def call(*args: object, **kwargs: object) -> None:
            began, depth[0] = time.perf_counter(), depth[0] + 1
            function(*args, **kwargs)
            depth[0] -= 1
            spent[-1] += 0 if depth[0] else time.perf_counter() - began

        return call

    with ExitStack() as stack:
        for owner, name in CHECKS:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        for _ in range(repeats):
            step()
            spent.append(0.0)
    return 1e3 * statistics.median(spent[:-1])


def measure(block: str, layers: int, tokens: int, repeats: int) -> Row:
    """The two take turns at going first. The idle threads run in both."""
    torch.manual_seed(0)
    with torch.device(DEVICE.type):
        step = runtime_alone(BLOCKS[block].llama(layers))
        batch = torch.randint(256, (1, tokens))
    for _ in range(3):
        step(batch)
    times = torch.zeros(2, repeats, dtype=torch.float64)
    for repeat in range(repeats):
        for checked in (repeat % 2, 1 - repeat % 2):
            with ExitStack() as stack:
                for owner, name in [] if checked else CHECKS:
                    stack.enter_context(mock.patch.object(owner, name, _say_nothing))
                began = time.perf_counter()
                step(batch).item()
                times[checked, repeat] = 1e3 * (time.perf_counter() - began)
    added = times[1] - times[0]
    # The range that holds the true median 19 times in 20, whatever the noise is like.
    spread = min(0.5, 0.98 / repeats**0.5)
    low, median, high = (added.quantile(0.5 + side * spread).item() for side in (-1, 0, 1))
    return {
        "block": block,
        "ms unchecked": times[0].median().item(),
        "ms added": median,
        "at least": low,
        "at most": high,
        "% added": 100 * median / times[0].median().item(),
        "ms inside the checks": _in_checks(lambda: step(batch), 5),
    }


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--repeats", type=int, default=40)
    options = parser.parse_args()
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    full = ("llama-8b", 8, 4096) if ON_GPU else ("small", 4, 128)
    # Tiny blocks need as many checks, and their step has far less noise.
    rows = [measure(*full, options.repeats), measure("minute", full[1], 8, 10 * options.repeats)]
    if dist.get_rank() == 0:
        print_table(rows)
        world = dist.get_world_size()
        save(f"agreement-{world}", DEVICE, options.out, repeats=options.repeats, rows=rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
