"""Trains a small Llama on real text with the small optimizer and with fp32 AdamW."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch

import tsharded
from perf.report import Row, add_out, print_table, save
from perf.shapes import Block
from tsharded.config.options import MasterFormat

BLOCK, LAYERS, BATCH, LENGTH = Block(128, 384, 64), 2, 8, 64
USUAL, TINY = 5e-4, 1e-6  # Learning rates.


class PlainAdamW(torch.optim.AdamW):
    """torch's AdamW on one rank's shards. On bf16 masters themselves, it would be refused."""

    def __init__(self, params: Any, lr: float) -> None:
        self._masters = list(params)
        super().__init__([master.detach().to_local() for master in self._masters], lr=lr)

    def step(self, closure: Any = None) -> Any:
        for shard, master in zip(self.param_groups[0]["params"], self._masters, strict=True):
            shard.grad = master.grad.to_local()
            master.grad = None
        return super().step(closure)


# The masters' format and the optimizer. All compute in bf16.
CONTENDERS: dict[str, tuple[MasterFormat, Callable[..., torch.optim.Optimizer]]] = {
    "fp32": ("fp32", tsharded.AdamW),
    "small": ("bf16", partial(tsharded.AdamW, state="8bit")),
    "plain bf16": ("bf16", PlainAdamW),
}


def train(contender: str, lr: float, seed: int, steps: int) -> dict[str, Any]:
    """A seed fixes the first weights, which bf16 holds exactly, and the order of the bytes."""
    master, make_optimizer = CONTENDERS[contender]
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    rows = text.unfold(0, LENGTH, LENGTH).long()
    torch.manual_seed(seed)
    model = BLOCK.llama(LAYERS)
    for param in model.parameters():
        param.data.copy_(param.bfloat16())
    tsharded.shard(model, precision=tsharded.Precision(master=master))
    optimizer, losses = make_optimizer(model.parameters(), lr=lr), []
    for batch in torch.randperm(len(rows))[: steps * BATCH].view(steps, BATCH):
        loss = model(input_ids=rows[batch], labels=rows[batch]).loss
        loss.backward()
        tsharded.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 4))
    return {"optimizer": contender, "lr": lr, "seed": seed, "losses": losses}


def summary(runs: list[dict[str, Any]], last: int = 50) -> list[Row]:
    """Each run's mean loss at its end, and how it compares with the fp32 run of its seed."""
    ends = {
        (r["optimizer"], r["lr"], r["seed"]): statistics.mean(r["losses"][-last:]) for r in runs
    }
    rows: list[Row] = []
    for run, ((name, lr, seed), end) in zip(runs, ends.items(), strict=True):
        first, base = run["losses"][0], ends["fp32", lr, seed]
        rows.append(
            {"optimizer": name, "lr": lr, "seed": seed, "first loss": first, "last loss": end}
            | {"% above fp32": 100 * (end / base - 1)}
            | {"% of fp32's fall": 100 * (first - end) / (first - base)}
        )
    return rows


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    plans = [(name, USUAL, seed) for seed in range(options.seeds) for name in ("fp32", "small")]
    plans += [(name, TINY, 0) for name in CONTENDERS]
    runs = [train(*plan, options.steps) for plan in plans]
    print_table(rows := summary(runs))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    save("small-curves", device, options.out, rows=rows, runs=runs)


if __name__ == "__main__":
    main()
