"""`tsharded plan`."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import tsharded
from tsharded.cli.errors import UserError, first_line
from tsharded.cli.flags import add_count, add_memory_flags, whole_number
from tsharded.config.options import PRECISIONS, TRANSPORTS, FrozenFormat, MasterFormat, as_precision
from tsharded.planning.gpus import GPUS, find_gpu
from tsharded.planning.hf_models import with_lora
from tsharded.planning.result import describe


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    count = partial(add_count, parser)
    add("model", metavar="NAME_OR_FOLDER", help="a hub name, a model's folder or a config.json")
    count("--gpus", 8, "GPUs, eight to a node", dest="world_size")
    count("--replicas", 1, "groups that each shard the whole model")
    count("--tensor", 1, "ranks of tensor parallelism")
    count("--stages", 1, "pipeline stages, with --accumulate microbatches")
    add(
        "--gpu",
        default="h100",
        help=f"{', '.join(gpu.name for gpu in GPUS)}, or figures such as "
        "memory=24,tflops=121,bandwidth=300 (default: h100)",
    )
    count("--seq-len", None, "tokens a row (needed for models that read text)")
    count("--batch-size", None, "rows a step, over all GPUs together (default: one for each)")
    add("--precision", choices=PRECISIONS, help="default: bf16 on GPUs that have it, or else fp16")
    add(
        "--lora",
        type=whole_number(),
        metavar="RANK",
        help="freeze the model, and train adapters of this rank on its linear layers",
    )
    add_memory_flags(parser)
    add("--no-reshard", action="store_false", dest="reshard", help="keep weights until backward")
    add("--transport", choices=TRANSPORTS, default="auto", help="how bytes travel")
    add("--json", action="store_true", dest="as_json", help="print JSON instead of a table")


def run_plan(
    model: str,
    gpu: str,
    precision: str | None,
    master: MasterFormat,
    frozen: FrozenFormat | None,
    lora: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    if frozen and not lora:
        raise UserError(f"--frozen {frozen} needs frozen weights. Add --lora, as in --lora 16.")
    try:
        formats = as_precision(precision or find_gpu(gpu).precision)
        formats = replace(formats, master=master, frozen=frozen)
        planned = with_lora(model, lora) if lora else model
        result = tsharded.plan(planned, gpu=gpu, precision=formats, **options)
    except ValueError as error:
        raise UserError(str(error)) from error
    except Exception as error:  # From the model's own code, as it is built or run.
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(
            f"{model!r} does not run on the meta device ({reason}). If it needs other inputs, pass "
            "them to tsharded.plan in Python."
        ) from error
    print(json.dumps(asdict(result), indent=1) if as_json else describe(result, _as_flags))


def _as_flags(changes: Mapping[str, Any]) -> str:
    """Spell the changes of an alternative as flags."""
    added = []
    dropped = []
    for name, value in changes.items():
        word = "gpus" if name == "world_size" else name.replace("_", "-")
        if name in ("reshard", "fuse_loss"):  # The command has these on unless it is told not to.
            dropped.append(f"without --no-{word}")
        else:
            added.append(f"--{word}" if value is True else f"--{word} {value}")
    return " ".join(added + dropped)
