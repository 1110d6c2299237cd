"""The flags of `tsharded train`."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tsharded.cli.data.marking import TRAIN_ON
from tsharded.cli.data.records import MEANINGS
from tsharded.cli.flags import add_count, add_memory_flags, whole_number
from tsharded.cli.train.lr_schedule import DECAYS
from tsharded.config.options import KERNELS, PRECISIONS, FrozenFormat, Kernels, MasterFormat

DEFAULT_STEPS = 100


@dataclass(frozen=True)
class TrainOptions:
    """One field for each flag. Some names are keys in a run's folder: see resume.py."""

    model: str
    data: list[Path] | None
    fields: list[tuple[str, str]] | None
    train_on: str
    nproc: int | None
    shard_size: int | None
    timeout: float | None
    epochs: int | None
    steps: int  # This and the next are 0 if left out, until prepare.py has settled them.
    seq_len: int
    batch_size: int
    accumulate: int
    lr: float
    warmup: int
    decay: str
    weight_decay: float
    max_grad_norm: float
    lora: int | None
    lora_alpha: float | None
    lora_dropout: float
    lora_targets: list[str] | None
    frozen: FrozenFormat | None
    precision: str | None
    kernels: Kernels
    master: MasterFormat
    state: str
    recompute: bool
    offload: bool
    fuse: bool
    fuse_loss: bool
    expert_parallel: int
    context_parallel: int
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
    wandb: str | None
    config: Path | None


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    count = partial(add_count, parser)
    files = partial(add, nargs="+", action="extend", type=Path, metavar="FILE")
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="a hub name or a local folder")
    files(
        "--data",
        help="conversations or text, in files, folders or hub datasets "
        "(default: the language reference that ships with Python)",
    )
    add(
        "--fields",
        nargs="+",
        action="extend",
        type=_field,
        metavar="MEANING=FIELD",
        help="what the records' fields mean, as in instruction=question output=answer",
    )
    add("--train-on", choices=TRAIN_ON, default="answers", help="default: the answers alone")
    count("--nproc", None, "ranks (default: all GPUs, or 2 on a CPU)")
    count("--shard-size", None, "shard in groups of N ranks, which are replicas (default: all)")
    stuck = "give up on a rank that keeps the others waiting (default: as the process group does)"
    add("--timeout", type=_positive("600"), metavar="SECONDS", help=stuck)
    length = partial(parser.add_mutually_exclusive_group().add_argument, metavar="N")
    length("--epochs", type=whole_number(), help="passes over the data")
    length("--steps", type=whole_number(), default=0, help=f"default: {DEFAULT_STEPS}")
    add(
        "--seq-len",
        type=whole_number(),
        default=0,
        metavar="N",
        help="tokens a row (default: 128, or up to 2,048 to fit the conversations)",
    )
    count("--batch-size", 8, "rows a step, over all ranks together")
    add("--lr", type=_positive("5e-5"), default=5e-5, metavar="X", help="default: 5e-5")
    count("--warmup", 0, "steps in which the rate rises to --lr", least=0)
    add("--decay", choices=DECAYS, default="none", help="of the rate, to zero (default: none)")
    number = partial(add, metavar="X")
    number(
        "--weight-decay", type=_not_negative("0.1"), default=0.0, help="of matrices (default: 0)"
    )
    number("--max-grad-norm", type=_not_negative("1"), default=1.0, help="default: 1; 0 for none")
    add("--lora", type=whole_number(), metavar="RANK", help="train only LoRA adapters of this rank")
    number("--lora-alpha", type=_positive("16"), help="default: twice the rank")
    number("--lora-dropout", type=_not_negative("0.05", limit=1), default=0.0, help="default: 0")
    add(
        "--lora-targets",
        nargs="+",
        action="extend",
        metavar="LAYER",
        help="such as q_proj v_proj (default: every linear layer but the head)",
    )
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
    project = "also log to Weights & Biases (default project: $WANDB_PROJECT, or tsharded)"
    add("--wandb", nargs="?", const="", metavar="PROJECT", help=project)
    add("--config", type=Path, metavar="FILE", help="a YAML file of these options; flags win")


def _field(text: str) -> tuple[str, str]:
    """An argparse `type` for one item of `--fields`."""
    meaning, equals, name = (part.strip().lower() for part in text.partition("="))
    if not equals or meaning not in MEANINGS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like output=answer. The meanings are {', '.join(MEANINGS)}"
        )
    return meaning, name


def _positive(example: str, limit: float = math.inf) -> Callable[[str], float]:
    """An argparse `type` for a number above 0 and below `limit`."""
    span = "above 0" if limit == math.inf else f"between 0 and {limit}"
    return _number(lambda value: 0 < value < limit, span, example)


def _not_negative(example: str, limit: float = math.inf) -> Callable[[str], float]:
    span = "of 0 or more" if limit == math.inf else f"from 0 to below {limit}"
    return _number(lambda value: 0 <= value < limit, span, example)


def _number(is_valid: Callable[[float], bool], span: str, example: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not is_valid(value):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number {span}, such as {example}")
        return value

    return number
