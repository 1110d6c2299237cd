"""`tsharded plan`."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import tsharded
from tsharded.cli.errors import UserError
from tsharded.config.options import PRECISIONS, TRANSPORTS, MasterFormat, as_precision
from tsharded.planning.gpus import GPUS, find_gpu
from tsharded.planning.result import describe


def add_plan(commands: Any) -> None:
    """`commands` are the main parser's subparsers."""
    summary = "predict a training step's memory and time, with no weights and no GPU"
    add = commands.add_parser("plan", help=summary, description=summary).add_argument

    def count(flag: str, meaning: str, **more: Any) -> None:
        add(flag, type=_count, metavar="N", help=meaning, **more)

    add("model", metavar="NAME_OR_FOLDER", help="a hub name, a model's folder or a config.json")
    count("--gpus", "GPUs, eight to a node (default: 8)", default=8, dest="world_size")
    count("--replicas", "groups that each shard the whole model (default: 1)", default=1)
    count("--tensor", "ranks of tensor parallelism (default: 1)", default=1)
    count("--stages", "pipeline stages, with --accumulate microbatches (default: 1)", default=1)
    add(
        "--gpu",
        default="h100",
        help=f"{', '.join(spec.name for spec in GPUS)}, or figures such as "
        "memory=24,tflops=121,bandwidth=300 (default: h100)",
    )
    count("--seq-len", "tokens a row (needed for models that read text)")
    count("--batch-size", "rows a step, over all GPUs together (default: one for each)")
    count("--accumulate", "take each step's rows in N parts, to save memory", default=1)
    add("--precision", choices=PRECISIONS, help="default: bf16 on GPUs that have it, or else fp16")
    add("--master", choices=("fp32", "bf16"), default="fp32", help="of shards and gradients")
    add("--state", choices=("fp32", "8bit"), default="fp32", help="of AdamW's moments")
    add("--recompute", action="store_true", help="run each block again in backward")
    add("--offload", action="store_true", help="keep shards and optimizer state on the host")
    add("--no-reshard", action="store_false", dest="reshard", help="keep weights until backward")
    add("--transport", choices=TRANSPORTS, default="auto", help="how bytes travel")
    add("--json", action="store_true", dest="as_json", help="print JSON instead of a table")


def run_plan(
    model: str, gpu: str, precision: str | None, master: MasterFormat, as_json: bool, **options: Any
) -> None:
    try:
        formats = replace(as_precision(precision or find_gpu(gpu).precision), master=master)
        result = tsharded.plan(model, gpu=gpu, precision=formats, **options)
    except ValueError as error:
        raise UserError(str(error)) from error
    except Exception as error:  # From the model's own code, as it is built or run.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"{model!r} does not run on the meta device ({type(error).__name__}: {reason}). If it "
            "needs other inputs, pass them to tsharded.plan in Python."
        ) from error
    print(json.dumps(asdict(result), indent=1) if as_json else describe(result, _as_flags))


def _as_flags(changes: Mapping[str, Any]) -> str:
    flags = []
    for name, value in changes.items():
        flag = "--gpus" if name == "world_size" else f"--{name.replace('_', '-')}"
        if name == "reshard":
            flags.append("without --no-reshard")
        else:
            flags.append(flag if value is True else f"{flag} {value}")
    return " ".join(sorted(flags, key=lambda flag: flag.startswith("without")))


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
