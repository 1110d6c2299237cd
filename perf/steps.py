"""Times a Llama's training step under each runtime: over torchrun's ranks, or one fake of eight."""

import argparse
import gc
import math
import os
import statistics
import time
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist

from perf.contenders import Contender, fsdp2, ours
from perf.fake_ranks import fake_group, filled_reductions
from perf.report import add_out, print_table, save
from perf.shapes import BLOCKS
from perf.timing import DEVICE, ON_GPU
from tsharded.config import FP8_FORMATS

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first match counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}

BASELINE = "FSDP2 bf16"


def contenders() -> dict[str, Contender]:
    found: dict[str, Contender] = {BASELINE: fsdp2, "tsharded bf16": ours}
    found |= {f"tsharded bf16, {t}": partial(ours, transport=t) for t in ("packed", "direct")}
    found |= {f"tsharded {name}": partial(ours, precision=name) for name in FP8_FORMATS}
    for name in ("bf16", "fp8"):
        found[f"tsharded {name}, compiled"] = partial(ours, precision=name, compiled=True)
    rivals: dict[str, str | None] = {BASELINE: None}
    if find_spec("torchao"):
        rivals["FSDP2 + torchao fp8"] = "torchao"
    if ON_GPU and find_spec("transformer_engine"):
        rivals["FSDP2 + TE fp8"] = "TE"
    for name, fp8 in rivals.items():
        found[name] = partial(fsdp2, fp8=fp8)
        found[f"{name}, compiled"] = partial(fsdp2, fp8=fp8, compiled=True)
    return found


def _now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def run(contender: Contender, options: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device(DEVICE.type):
        step = contender(BLOCKS[options.block].llama(options.layers))
        torch.manual_seed(dist.get_rank())
        tokens = torch.randint(256, (options.batch_size, options.seq_len))
    losses = [step(tokens).item() for _ in range(options.warm_up)]
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(options.steps):
        began = _now()
        loss = step(tokens)
        times.append(_now() - began)
    if not math.isfinite(loss.item()):  # Such a step would be skipped, and so be quick.
        raise FloatingPointError("the loss is not finite")
    peak = torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None
    return {"ms": 1e3 * statistics.median(times), "peak GiB": peak, "first loss": losses[0]}


def rates(ms: float, baseline: float, options: argparse.Namespace) -> dict[str, Any]:
    """MFU is of the bf16 peak, also for fp8. It counts the blocks, with causal attention."""
    block, speed = BLOCKS[options.block], options.batch_size * options.seq_len / ms * 1e3
    flops = (
        6 * options.layers * (sum(map(math.prod, block.shapes())) + block.width * options.seq_len)
    )
    card = torch.cuda.get_device_name() if ON_GPU else ""
    peak = next((peak for name, peak in PEAKS.items() if name in card), None)
    mfu = speed * flops / peak / 1e12 if peak else None
    return {"tokens/s a rank": speed, "MFU": mfu, "share of FSDP2's time": ms / baseline}


def compare(options: argparse.Namespace, real: bool) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for name, contender in contenders().items():
        if name != BASELINE and options.only and not any(word in name for word in options.only):
            continue
        try:
            result = run(contender, options)
        except Exception as error:  # Such as a recipe that this card lacks.
            if name == BASELINE:
                raise
            rows.append({"runtime": name, "failed": f"{type(error).__name__}: {error}"[:200]})
        else:
            baseline = rows[0] if rows else result
            # The fake group's weights are not the model's, so there is nothing to compare.
            if real and abs(result["first loss"] / baseline["first loss"] - 1) > 0.02:
                raise AssertionError(f"{name} gives another loss than FSDP2: {result}, {baseline}")
            rows.append({"runtime": name, **result, **rates(result["ms"], baseline["ms"], options)})
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    return rows


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--block", choices=BLOCKS, default="llama-8b" if ON_GPU else "small")
    sizes = {"layers": (8, 4), "batch-size": (2, 1), "seq-len": (4096, 128), "steps": (10, 9)}
    for name, (on_gpu, on_cpu) in (sizes | {"warm-up": (3, 2)}).items():
        parser.add_argument(f"--{name}", type=int, default=on_gpu if ON_GPU else on_cpu)
    parser.add_argument(
        "--only", nargs="+", metavar="WORD", help="runtimes named with one of these"
    )
    options = parser.parse_args()
    real = int(os.environ.get("WORLD_SIZE", 1)) > 1
    with ExitStack() as stack:
        if not real:  # FSDP2 skips its copies on one rank.
            stack.enter_context(fake_group(8))
            stack.enter_context(filled_reductions())
        else:
            if ON_GPU:
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("nccl" if ON_GPU else "gloo")
            stack.callback(dist.destroy_process_group)
        rows, world, backend = compare(options, real), dist.get_world_size(), dist.get_backend()
        if dist.get_rank() == 0:
            group = f"{world} ranks over {backend}" if real else "one rank of a fake group of 8"
            print(f"{options.layers} {options.block} blocks on {group}")
            print_table(rows)
            settings = {key: value for key, value in vars(options).items() if key != "out"}
            name = f"steps-{world}" if real else "steps-fake"
            save(name, DEVICE, options.out, group=group, settings=settings, rows=rows)


if __name__ == "__main__":
    main()
