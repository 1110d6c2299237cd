"""Puts `tsharded.plan`'s step times beside torchtitan's published runs, and times the planner."""

import argparse
import itertools
import time
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import tsharded
from perf.llamas import llama
from perf.report import Row, add_out, print_table, save
from tsharded.config.options import PrecisionName

# From benchmarks/llama3_h100_202412_torchtitan.md and asyncTP_llama3_h100_2025-06_torchtitan.md in
# pytorch/torchtitan. The length of a row and the selective policy are in the commits named there.
CARD, TOKENS, ROWS = "h100,memory=96,bandwidth=2400", 8192, 2
# Model, GPUs, precision, whether compiled, and tokens a second for each GPU.
PUBLISHED: list[tuple[str, int, PrecisionName, bool, float]] = [
    ("8B", 8, "bf16", False, 5762),
    ("8B", 128, "bf16", False, 5605),
    ("8B", 8, "bf16", True, 6667),
    ("8B", 8, "fp8", True, 8532),
    ("70B", 256, "bf16", True, 597.3),
    ("70B", 256, "fp8", True, 809.8),
    ("70B", 256, "fp8-rowwise", True, 599.6),
]


def _selective() -> Any:
    """Keeps the results of attention and of every other bf16 matmul."""
    counts = {False: itertools.count(), True: itertools.count()}

    def keeps(context: Any, func: Any, *_: Any, **__: Any) -> bool:
        if func is torch.ops.aten.mm.default:
            return next(counts[context.is_recompute]) % 2 == 0
        return "scaled_dot_product" in str(func)

    return create_selective_checkpoint_contexts(keeps)


def beside_published(
    size: str, gpus: int, precision: PrecisionName, compiled: bool, rate: float
) -> Row:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(llama(size))
    if size == "8B":
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": _selective})
    plan = tsharded.plan(
        model,
        world_size=gpus,
        gpu=CARD,
        seq_len=TOKENS,
        batch_size=ROWS * gpus,
        precision=precision,
        recompute=size != "8B",
    )
    published = ROWS * TOKENS / rate
    return {
        "run": f"{size}, {gpus} GPUs, {precision}{', compiled' * compiled}",
        "published tokens/s": rate,
        "published s": published,
        "modelled s": plan.step_seconds,
        "% error": round(100 * (plan.step_seconds / published - 1), 1),
        "planned GiB": plan.peak_bytes / (1 << 30),
    }


def planning_time(size: str, gpus: int) -> Row:
    """With no option, so that the search runs too."""
    start = time.process_time()
    plan = tsharded.plan(llama(size), world_size=gpus, seq_len=4096)
    seconds = time.process_time() - start
    return {"model": size, "GPUs": gpus, "fits": plan.fits, "CPU seconds": seconds}


def main() -> None:
    options = add_out(argparse.ArgumentParser(description=__doc__)).parse_args()
    print_table(rows := [beside_published(*run) for run in PUBLISHED])
    print_table(times := [planning_time(size, n) for size in ("70B", "405B") for n in (8, 1024)])
    save("plan-times", torch.device("cpu"), options.out, rows=rows, planning=times)


if __name__ == "__main__":
    main()
