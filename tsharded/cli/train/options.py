"""The flags of `tsharded train`."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tsharded.cli.flags import add_count, add_memory_flags, whole_number
from tsharded.cli.train.lr_schedule import DECAYS
from tsharded.config.options import KERNELS, PRECISIONS, Kernels, MasterFormat


@dataclass(frozen=True)
class TrainOptions:
    """One field for each flag. Some names are keys in a run's folder: see resume.py."""

    model: str
    data: list[Path] | None
    nproc: int | None
    shard_size: int | None
    timeout: float | None
    steps: int
    seq_len: int
    batch_size: int
    accumulate: int
    lr: float
    warmup: int
    decay: str
    lora: int | None
    precision: str | None
    kernels: Kernels
    master: MasterFormat
    state: str
    recompute: bool
    offload: bool
    fuse: bool
    fuse_loss: bool
    seed: int
    eval_data: list[Path] | None
    eval_share: float | None
    eval_every: int | None
    out: Path | None
    save_every: int | None
    keep: int
    resume: bool
    rollback: int
    tensorboard: bool


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    count = partial(add_count, parser)
    files = partial(add, nargs="+", action="extend", type=Path, metavar="FILE")
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="a hub name or a local folder")
    files(
        "--data",
        help='text files, or JSON records with a "text" or "messages" field '
        "(default: the language reference that ships with Python)",
    )
    count("--nproc", None, "ranks (default: all GPUs, or 2 on a CPU)")
    count("--shard-size", None, "shard in groups of N ranks, which are replicas (default: all)")
    stuck = "give up on a rank that keeps the others waiting (default: as the process group does)"
    add("--timeout", type=_positive("600"), metavar="SECONDS", help=stuck)
    count("--steps", 100, "optimizer steps")
    count("--seq-len", 128, "tokens a row")
    count("--batch-size", 8, "rows a step, over all ranks together")
    add("--lr", type=_positive("5e-5"), default=5e-5, metavar="X", help="default: 5e-5")
    count("--warmup", 0, "steps in which the rate rises to --lr", least=0)
    add("--decay", choices=DECAYS, default="none", help="of the rate, to zero (default: none)")
    add("--lora", type=whole_number(), metavar="RANK", help="train only LoRA adapters of this rank")
    add("--precision", choices=PRECISIONS, help="default: bf16 on GPUs that have it, fp32 on a CPU")
    add("--kernels", choices=KERNELS, default="auto", help="default: Triton on GPUs")
    count("--seed", 0, "of data order, dropout and adapters", least=0)

    add_memory_flags(parser)

    files("--eval-data", help="held-out files, in the formats of --data")
    add(
        "--eval-share",
        type=_positive("0.05", limit=1),
        metavar="X",
        help="or hold out this much of --data",
    )
    count("--eval-every", None, "steps between held-out losses (default: only after the last)")

    add("--out", type=Path, metavar="FOLDER", help="a new or empty folder (default: in runs/)")
    count("--save-every", None, "steps between checkpoints (default: on SIGTERM and at the end)")
    count("--keep", 2, "checkpoints to keep")
    add("--resume", action="store_true", help="continue --out from its newest whole checkpoint")
    count("--rollback", 0, "go back to a checkpoint after a loss spike, up to N times", least=0)
    add("--tensorboard", action="store_true", help="also log to FOLDER/tensorboard")


def _positive(example: str, limit: float = math.inf) -> Callable[[str], float]:
    """An argparse `type` for a number above 0 and below `limit`."""

    def number(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 < value < limit:
            span = "above 0" if limit == math.inf else f"between 0 and {limit}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a number {span}, such as {example}")
        return value

    return number
