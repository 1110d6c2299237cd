"""Puts `tsharded.plan`'s step times beside published runs, and times the planner."""

import argparse
import itertools
import time
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import tsharded
from perf.llamas import llama
from perf.report import Row, add_out, print_table, save
from perf.shapes import QWEN3_30B
from tsharded.config.options import PrecisionName
from tsharded.planning.gpus import GIB

TOKENS = 8192  # In a sequence.
CAPPED = "h100,memory=96,bandwidth=2400"


class Run(NamedTuple):
    size: str
    gpus: int
    precision: PrecisionName
    fused: bool  # By a compiler or by hand. Our fused blocks and loss stand in for either.
    rate: float  # Tokens a second for each GPU.
    card: str = CAPPED
    trainer: str = "torchtitan"


# torchtitan's are from llama3_h100_202412_torchtitan.md, asyncTP_llama3_h100_2025-06_torchtitan.md
# and llama3-8b_h200_202506_trainy-whitefiber.md in its benchmarks/. The length of a sequence and
# the selective policy are in the commits named there. Megatron's is from Megatron-Bridge's summary
# of performance for 25.11.
PUBLISHED = [
    Run("8B", 8, "bf16", False, 5762),
    Run("8B", 128, "bf16", False, 5605),
    Run("8B", 8, "bf16", True, 6667),
    Run("8B", 8, "fp8", True, 8532),
    Run("70B", 256, "bf16", True, 597.3),
    Run("70B", 256, "fp8", True, 809.8),
    Run("70B", 256, "fp8-rowwise", True, 599.6),
    Run("8B", 32, "fp8", True, 10938, card="h200"),
    Run("8B", 8, "fp8", True, 14451, card="h100", trainer="Megatron"),
]

# Our own steps of Llama 3 8B on eight H100s: the sequences of each GPU, and keywords of `plan`.
FUSED: dict[str, Any] = {"fuse_loss": True}
OURS: dict[str, tuple[int, dict[str, Any]]] = {
    "fp8": (2, FUSED | {"precision": "fp8"}),
    "fp8, recompute": (4, FUSED | {"precision": "fp8", "recompute": True}),
    "bf16": (2, FUSED),
    "fp8, unfused, two microbatches": (2, {"precision": "fp8", "fuse": False, "accumulate": 2}),
}

# Steps of Qwen3-30B-A3B: the H100s, the sequences of each, and keywords of `plan`.
MIXTURE_TOKENS = 4096  # In a sequence.
_SMALL_STATE = {"state": "8bit", "precision": tsharded.Precision(master="bf16")}
MIXTURES: dict[str, tuple[int, int, dict[str, Any]]] = {
    "bf16, small optimizer": (8, 4, FUSED | _SMALL_STATE),
    "bf16, recompute": (8, 4, FUSED | {"recompute": True}),
    "bf16, two nodes": (16, 3, FUSED),
    "bf16, unfused, recompute": (8, 4, FUSED | {"recompute": True, "fuse": False}),
}


def _selective() -> Any:
    """Keeps the results of attention and of every other bf16 matmul."""
    counts = {False: itertools.count(), True: itertools.count()}

    def keeps(context: Any, func: Any, *_: Any, **__: Any) -> bool:
        if func is torch.ops.aten.mm.default:
            return next(counts[context.is_recompute]) % 2 == 0
        return "scaled_dot_product" in str(func)

    return create_selective_checkpoint_contexts(keeps)


def beside_published(run: Run) -> Row:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(llama(run.size))
    backends = [SDPBackend.FLASH_ATTENTION]  # torch did not yet prefer cuDNN.
    sequences = 2
    accumulate = 1
    if run.trainer == "Megatron":
        backends.append(SDPBackend.CUDNN_ATTENTION)
        sequences = accumulate = 16
    elif run.size == "8B":
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": _selective})
    with sdpa_kernel(backends):
        plan = tsharded.plan(
            model,
            world_size=run.gpus,
            gpu=run.card,
            seq_len=TOKENS,
            batch_size=sequences * run.gpus,
            accumulate=accumulate,
            precision=run.precision,
            recompute=run.size != "8B",
            fuse=run.fused,
            fuse_loss=run.fused,
        )
    published = sequences * TOKENS / run.rate
    name = f"{run.trainer}, {run.size}, {run.gpus} x {plan.gpu}, {run.precision}"
    return {
        "run": name + (", fused" if run.fused else ""),
        "published tokens/s": run.rate,
        "published s": published,
        "modelled s": plan.step_seconds,
        "% error": round(100 * (plan.step_seconds / published - 1), 1),
        "planned GiB": plan.peak_bytes / GIB,
    }


def our_step(name: str) -> Row:
    sequences, options = OURS[name]
    return {"run": name, **_step(llama("8B"), 8, sequences, TOKENS, options)}


def mixture_step(name: str) -> Row:
    gpus, sequences, options = MIXTURES[name]
    config = QWEN3_30B.config(layers=48, vocabulary=151936)
    return {"run": name, "GPUs": gpus, **_step(config, gpus, sequences, MIXTURE_TOKENS, options)}


def _step(config: Any, gpus: int, sequences: int, length: int, options: dict[str, Any]) -> Row:
    sizes: dict[str, Any] = {"world_size": gpus, "seq_len": length, "batch_size": gpus * sequences}
    plan = tsharded.plan(config, **sizes, **options)
    return {
        "tokens a GPU": sequences * length,
        "modelled s": plan.step_seconds,
        "modelled tokens/s": sequences * length / plan.step_seconds,
        "peak GiB": plan.peak_bytes / GIB,
        "with the reserve, GiB": (plan.peak_bytes + plan.reserve_bytes) / GIB,
        "fits": plan.fits,
    }


def planning_time(size: str, gpus: int) -> Row:
    """With no option, so that the search runs too."""
    start = time.process_time()
    plan = tsharded.plan(llama(size), world_size=gpus, seq_len=4096)
    seconds = time.process_time() - start
    return {"model": size, "GPUs": gpus, "fits": plan.fits, "CPU seconds": seconds}


def main() -> None:
    options = add_out(argparse.ArgumentParser(description=__doc__)).parse_args()
    print_table(rows := [beside_published(run) for run in PUBLISHED])
    print_table(ours := [our_step(name) for name in OURS])
    print_table(mixtures := [mixture_step(name) for name in MIXTURES])
    print_table(times := [planning_time(size, n) for size in ("70B", "405B") for n in (8, 1024)])
    tables = {"rows": rows, "ours": ours, "mixtures": mixtures, "planning": times}
    save("plan-times", torch.device("cpu"), options.out, **tables)


if __name__ == "__main__":
    main()
