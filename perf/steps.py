"""Stage 3 of `make gpu`: a Llama's training step under each runtime, and a profile of ours."""

import argparse
import gc
import importlib.metadata
import io
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from perf import profiling, rivals
from perf.contenders import Contender, fsdp2, ours, runtime_alone
from perf.fake_ranks import fake_group, filled_reductions
from perf.journal import SKIPPED, Journal, failure, serve
from perf.report import print_table
from perf.runner import Batch
from perf.shapes import BLOCKS
from perf.stage import Stage, conclude, parser_for, patience
from perf.timing import DEVICE, ON_GPU, SIMULATED, measure_in_a_row

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first match counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}

# Defaults on a GPU, on the simulator and on a CPU.
SIZES: dict[str, tuple[Any, Any, Any]] = {
    "block": ("llama-8b", "minute", "small"),
    "layers": (8, 2, 4),
    "vocabulary": (256, 256, 256),
    "batch_size": (2, 1, 1),
    "seq_len": (4096, 16, 128),
    "steps": (10, 1, 9),
    "warm_up": (3, 1, 2),
}


class Entry(NamedTuple):
    contender: Contender
    package: str | None = None  # What it needs besides torch and transformers.
    profiled: bool = False
    needs_gpu: bool = False


BASELINE = "FSDP2 bf16"
PROFILE = ": profile"  # After a runtime's name, this names the job that profiles it.

fused = partial(ours, fuse_loss=True)

# The most valuable first.
ENTRIES = {
    BASELINE: Entry(fsdp2),
    "tsharded fp8": Entry(partial(fused, precision="fp8"), profiled=True),
    "FSDP2 + torchao fp8, compiled": Entry(partial(fsdp2, fp8="torchao", compiled=True), "torchao"),
    "tsharded bf16": Entry(fused, profiled=True),
    "FSDP2 bf16, compiled": Entry(partial(fsdp2, compiled=True)),
    "FSDP2 + Liger bf16": Entry(partial(fsdp2, liger=True), "liger_kernel", needs_gpu=True),
    "tsharded fp8, FlashAttention 3": Entry(
        partial(fused, precision="fp8", flash_3=True), "flash_attn_3", needs_gpu=True
    ),
    "tsharded fp8, unfused": Entry(partial(runtime_alone, precision="fp8")),
    "tsharded bf16, unfused": Entry(runtime_alone),
    "tsharded fp8-rowwise": Entry(partial(fused, precision="fp8-rowwise")),
    "tsharded fp8-blockwise": Entry(partial(fused, precision="fp8-blockwise")),
    "tsharded fp8, compiled": Entry(partial(fused, precision="fp8", compiled=True), profiled=True),
    "FSDP2 + torchao fp8": Entry(partial(fsdp2, fp8="torchao"), "torchao"),
    "tsharded bf16, compiled": Entry(partial(fused, compiled=True)),
    "tsharded bf16, unfused, packed": Entry(partial(runtime_alone, transport="packed")),
    "tsharded bf16, unfused, direct": Entry(partial(runtime_alone, transport="direct")),
    "FSDP2 + TE fp8": Entry(partial(fsdp2, fp8="TE"), "transformer_engine", needs_gpu=True),
    "FSDP2 + TE fp8, compiled": Entry(
        partial(fsdp2, fp8="TE", compiled=True), "transformer_engine", needs_gpu=True
    ),
}


# In a worker.


@contextmanager
def process_group(ranks: str, first_job: str) -> Iterator[None]:
    if ranks == "fake":
        with fake_group(8), filled_reductions():
            yield
        return
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # Under the user's own torchrun, one store serves each worker in turn.
    store, rank, world = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(first_job, store)
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=store, rank=rank, world_size=world)
    yield
    dist.destroy_process_group()  # Not after a failure, when it would wait for the other ranks.


def do(job: str, options: argparse.Namespace) -> dict[str, Any]:
    torch.compiler.reset()
    # Otherwise a model that recompiles for each block would run eagerly, under the wrong name.
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    gc.collect()
    runtime = job.removesuffix(PROFILE)
    entry = ENTRIES[runtime]
    torch.manual_seed(0)
    with torch.device(DEVICE.type):
        model = BLOCKS[options.block].llama(options.layers, options.vocabulary)
    train = entry.contender(model)
    torch.manual_seed(dist.get_rank())
    shape = (options.batch_size, options.seq_len)
    tokens = torch.randint(options.vocabulary, shape, device=DEVICE.type)
    losses: list[torch.Tensor] = []

    def step() -> None:
        losses.append(train(tokens))

    for _ in range(options.warm_up):
        step()
    figures = profile(step) if job.endswith(PROFILE) else speed(step, options)
    if not math.isfinite(losses[-1].item()):  # Such a step would be skipped, and so be quick.
        raise FloatingPointError("the loss is not finite")
    packages = filter(None, ["transformers", entry.package])
    versions = {package: importlib.metadata.version(package) for package in packages}
    return {"runtime": runtime, **figures, "first loss": losses[0].item(), "versions": versions}


def speed(step: Callable[[], None], options: argparse.Namespace) -> dict[str, Any]:
    """MFU is of the bf16 peak, also for fp8. It counts the matmuls, with causal attention."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    times = measure_in_a_row(step, options.steps)
    seconds = statistics.median(times)
    tokens_a_second = options.batch_size * options.seq_len / seconds
    block = BLOCKS[options.block]
    in_a_block = sum(map(math.prod, block.shapes())) + block.width * options.seq_len
    flops_a_token = 6 * (options.layers * in_a_block + block.width * options.vocabulary)
    card = torch.cuda.get_device_name() if ON_GPU else ""
    peak = next((peak for name, peak in PEAKS.items() if name in card), None)
    return {
        "ms": 1e3 * seconds,
        "least ms": 1e3 * min(times),
        "most ms": 1e3 * max(times),
        "tokens/s a rank": tokens_a_second,
        "MFU": tokens_a_second * flops_a_token / peak / 1e12 if peak else None,
        "peak GiB": torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None,
        "attention": profiling.attention_kernels(step),
    }


def profile(step: Callable[[], None]) -> dict[str, Any]:
    steps = 1 if SIMULATED else 3
    events = profiling.trace(step, steps)
    if SIMULATED:
        return {"outcome": SKIPPED, "cause": "the steps ran, but the simulator has no profile"}
    if not events:
        raise RuntimeError("the profiler saw no kernel. Is another profiler attached?")
    return profiling.summarise(events, steps)


# In the runner.


def batches(stage: Stage, options: argparse.Namespace, scratch: Path) -> list[Batch]:
    """On a GPU each runtime has a process, free of the others' memory and of Liger's patches."""
    worker = ["-m", "perf.steps", f"--ranks={options.ranks}"]
    worker += [f"--{name.replace('_', '-')}={getattr(options, name)}" for name in SIZES]
    if options.ranks != "fake" and "RANK" not in os.environ:
        torchrun = ["-m", "torch.distributed.run", "--standalone"]
        worker = [*torchrun, f"--nproc-per-node={options.ranks}", *worker]
    found = []
    for runtime, entry in ENTRIES.items():
        names = stage.to_do(
            [runtime, runtime + PROFILE] if entry.profiled and ON_GPU else [runtime]
        )
        if not names or (entry.needs_gpu and not ON_GPU):
            continue
        paths = rivals.paths_for(stage, runtime, entry.package, options.wheels, scratch)
        if paths is not None:
            found.append(Batch(names, worker, patience(120), paths))
    if ON_GPU:
        return found
    names = [name for batch in found for name in batch.names]
    return [Batch(names, worker, patience(120), [path for each in found for path in each.paths])]


def check_losses(stage: Stage) -> None:
    """Fails each runtime whose first loss is not FSDP2's."""
    expected = stage.rows.get(BASELINE, {}).get("first loss")
    for row in stage.passed() if expected else ():
        if abs(row["first loss"] / expected - 1) > 0.02:
            stage.add(row | failure(f"the first loss is {row['first loss']}, not {expected}"))


def show(stage: Stage) -> None:
    for row in stage.passed():
        if "kernels" in row:
            print(f"\n{row['runtime']}: the GPU is idle for {row['idle share']:.1%} of a step")
            print_table([each | {"kernel": each["kernel"][:90]} for each in row["kernels"][:12]])
    baseline = stage.rows.get(BASELINE, {}).get("ms")
    columns = ("runtime", "ms", "tokens/s a rank", "MFU", "peak GiB", "attention", "first loss")
    print()
    print_table(
        [
            {key: row[key] for key in columns}
            | {"share of FSDP2's time": row["ms"] / baseline if baseline else None}
            for row in stage.passed()
            if "ms" in row
        ]
    )


def run(options: argparse.Namespace, scratch: Path) -> bool:
    if int(os.environ.get("RANK", 0)) > 0:  # Under the user's own torchrun, rank 0 reports.
        options.out = scratch
        sys.stdout = io.StringIO()
    settings = {name: getattr(options, name) for name in ("ranks", *SIZES)}
    stage = Stage(f"steps-{options.ranks}", options, settings, always=[BASELINE])
    stage.run(batches(stage, options, scratch))
    if options.ranks != "fake":  # The fake group's weights are not the model's.
        check_losses(stage)
    show(stage)
    return conclude(stage)


def parse() -> argparse.Namespace:
    parser = parser_for(__doc__)
    for name, (on_gpu, simulated, on_cpu) in SIZES.items():
        default = simulated if SIMULATED else on_gpu if ON_GPU else on_cpu
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(default),
            default=default,
            choices=BLOCKS if name == "block" else None,
        )
    gpus = torch.cuda.device_count()
    parser.add_argument(
        "--ranks",
        # FSDP2 skips its copies on one rank, so one GPU plays a rank of eight.
        default=os.environ.get("WORLD_SIZE") or ("fake" if gpus == 1 else str(gpus or 2)),
        help='a number of processes, or "fake" for one rank of a fake group of eight',
    )
    parser.add_argument("--wheels", type=Path, default=rivals.WHEELS, help="a folder of rivals")
    options = parser.parse_args()
    if options.ranks != "fake" and not (options.ranks.isdigit() and int(options.ranks) > 0):
        parser.error(f'--ranks takes a number above 0 or "fake", not {options.ranks!r}')
    if options.ranks != "fake" and "RANK" not in os.environ and 0 < gpus < int(options.ranks):
        parser.error(f'--ranks {options.ranks} needs as many GPUs, not {gpus}. Try "fake".')
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    return options


def main() -> None:
    options = parse()
    if options.journal:
        journal = Journal(options.journal)
        with process_group(options.ranks, journal.names()[0]):
            serve(journal, partial(do, options=options))
        return
    with tempfile.TemporaryDirectory() as scratch:
        succeeded = run(options, Path(scratch))
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
