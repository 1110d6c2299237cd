"""How much of the gathers' time prefetch hides, on a network that is slowed down on purpose.

One rank of a fake group does the real compute on a CPU. Each gather ends a fixed time after the
one before it, or after its own start if that is later, as on one link.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from perf.contenders import runtime_alone
from perf.fake_ranks import fake_group, filled_reductions
from perf.report import Row, add_out, print_table, save
from perf.shapes import BLOCKS
from tsharded.runtime.all_gather import AllGatherWork
from tsharded.runtime.schedule import Schedule


class Link:
    def __init__(self, delay: float) -> None:
        self.delay, self.free_at = delay, 0.0
        self.busy = self.waited = 0.0

    def send(self) -> Any:
        end = self.free_at = max(self.free_at, time.perf_counter()) + self.delay
        self.busy += self.delay

        def wait() -> None:
            left = max(0, end - time.perf_counter())
            self.waited += left
            time.sleep(left)

        return argparse.Namespace(wait=wait)


@contextmanager
def delayed(link: Link, prefetch: bool) -> Iterator[None]:
    gather = AllGatherWork.launch
    with ExitStack() as stack:
        slow = lambda self, async_op: [*gather(self, async_op), link.send()]  # noqa: E731
        stack.enter_context(mock.patch.object(AllGatherWork, "launch", slow))
        if not prefetch:
            stack.enter_context(mock.patch.object(Schedule, "_expected_after", return_value=[]))
        yield


def measure(block: str, layers: int, tokens: int, repeats: int) -> list[Row]:
    model, batch = BLOCKS[block].llama(layers), torch.zeros(1, tokens).long()
    step = runtime_alone(model, precision="fp32")

    def timed(delay: float, prefetch: bool) -> tuple[float, Link]:
        times, link = [], Link(delay)
        with delayed(link, prefetch):
            for _ in range(repeats):
                began = time.perf_counter()
                step(batch)
                times.append(time.perf_counter() - began)
        return statistics.median(times), link

    for _ in range(3):
        step(batch)
    began = time.perf_counter()
    with torch.no_grad():
        model(batch)
    forward = (time.perf_counter() - began) / layers
    rows: list[Row] = []
    for share in (0.5, 1, 2):
        without, (seconds, link) = timed(share * forward, False)[0], timed(share * forward, True)
        rows.append(
            {
                "gather / block's forward": share,
                "ms of gathers": 1e3 * link.busy / repeats,
                "ms a step, no prefetch": 1e3 * without,
                "ms a step": 1e3 * seconds,
                "share hidden": 1 - link.waited / link.busy,
            }
        )
    return rows


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--block", choices=BLOCKS, default="small")
    for name, default in {"layers": 8, "tokens": 128, "repeats": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with fake_group(8), filled_reductions():
        rows = measure(options.block, options.layers, options.tokens, options.repeats)
    print_table(rows)
    save("overlap", torch.device("cpu"), options.out, layers=options.layers, rows=rows)


if __name__ == "__main__":
    main()
