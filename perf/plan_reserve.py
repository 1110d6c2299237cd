"""Puts `tsharded.plan`'s reserved memory beside that of torch's real allocator, on the simulator.

    FAKE_DRY=1 tests/cuda_sim/run python -m perf.plan_reserve

Each run is the first of its ranks, at full size and with every layer. No values are computed.
"""

import argparse
import copy
import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import tsharded
from perf.llamas import SIZES, llama
from perf.report import Row, add_out, print_table, save
from perf.shapes import QWEN3_30B
from tsharded import Precision
from tsharded.comm.mesh import MeshAxis
from tsharded.planning.hf_models import build_model, with_lora

WORLD = 8
TOKENS = 4096
GIB = 1 << 30

SMALL: dict[str, Any] = {"precision": Precision(master="bf16"), "state": "8bit", "recompute": True}
LONG: dict[str, Any] = {"precision": "fp8", "seq_len": 8192}
SHARED: dict[str, Any] = {"seq_len": 131_072, "context_parallel": WORLD}
QLORA: dict[str, Any] = {"precision": Precision(frozen="nf4"), "lora": 16, "recompute": True}
# The keywords of `plan`, the sequences in a microbatch and LoRA's rank, by the run's name. That
# starts with the model's size. The loss is fused, as in `tsharded train`.
RUNS: dict[str, dict[str, Any]] = {
    "70B": SMALL,
    "70B, fp8": SMALL | {"precision": Precision(master="bf16", fp8="tensorwise")},
    "70B, packed": SMALL | {"transport": "packed"},
    "70B, QLoRA on two L40S": QLORA | {"world_size": 2, "gpu": "l40s"},
    "8B": {},
    "8B, unfused": {"fuse": False, "fuse_loss": False},
    "8B, fp8": {"precision": "fp8"},
    "8B, rowwise fp8": {"precision": "fp8-rowwise"},
    "8B, packed": {"transport": "packed"},
    "8B, no reshard": {"reshard": False},
    "8B, recompute": {"recompute": True},
    "8B, recompute, two parts": {"recompute": True, "accumulate": 2},
    "8B, recompute, small optimizer": SMALL,
    "8B, fp8, 2 x 8,192 tokens": LONG | {"sequences": 2},
    "8B, fp8, recompute, 4 x 8,192 tokens": LONG | {"sequences": 4, "recompute": True},
    "8B, 131,072 shared tokens": SHARED | {"recompute": True},
    "8B, fp8, 131,072 shared tokens": SHARED | {"precision": "fp8"},
    "Qwen3-30B-A3B, experts over 8": SMALL | {"expert_parallel": 8},
    "Qwen3-30B-A3B, experts over 4": SMALL | {"expert_parallel": 4},
}


@contextmanager
def first_of(ranks: int) -> Iterator[None]:
    """A real `ProcessGroupNCCL`, whose other ranks do not exist."""
    with ExitStack() as stack:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(mock.patch.object(MeshAxis, "is_trivial", True))
        # transformers reads from the GPU whether rows are packed, and a dry run has no answer.
        packing = "transformers.masking_utils.find_packed_sequence_indices"
        stack.enter_context(mock.patch(packing, return_value=None))
        yield


def simulated(
    model: Any,
    steps: int,
    sequences: int,
    seq_len: int,
    state: str = "fp32",
    accumulate: int = 1,
    **options: Any,
) -> tuple[int, int]:
    """The most bytes that a run allocates, and the most that the allocator reserves for it."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model = tsharded.shard(copy.deepcopy(model), **options).to_empty(device="cuda")
    optimizer = tsharded.AdamW(model.parameters(), state=state, max_grad_norm=1.0)
    batch = torch.zeros((sequences, seq_len), dtype=torch.int64, device="cuda")
    for _ in range(steps):
        for _ in range(accumulate):
            model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def compare(name: str, steps: int) -> Row:
    size = name.partition(",")[0]
    config = llama(size) if size in SIZES else QWEN3_30B.config(layers=48, vocabulary=151936)
    options: dict[str, Any] = {"seq_len": TOKENS, "fuse_loss": True, **RUNS[name]}
    sequences = options.pop("sequences", 1)
    ranks = options.pop("world_size", WORLD)
    gpu = options.pop("gpu", "h100")
    config.dtype = torch.bfloat16  # That of its files, which a frozen weight keeps.
    model = with_lora(config, options.pop("lora")) if "lora" in options else build_model(config)
    with first_of(ranks):
        allocated, reserved = simulated(model, steps, sequences, **options)
    rows = ranks * sequences * options.get("accumulate", 1) // options.get("context_parallel", 1)
    plan = tsharded.plan(model, world_size=ranks, gpu=gpu, batch_size=rows, **options)
    planned = plan.peak_bytes + plan.reserve["allocator"]
    outside = plan.reserve_bytes - plan.reserve["allocator"]
    return {
        "run": name,
        "ranks": ranks,
        "simulated allocated GiB": allocated / GIB,
        "planned peak GiB": plan.peak_bytes / GIB,
        "simulated reserved GiB": reserved / GIB,
        "planned reserved GiB": planned / GIB,
        "% error": round(100 * (planned / reserved - 1), 1),
        "with NCCL and the context, GiB": (reserved + outside) / GIB,
    }


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS), metavar="NAME")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    if not (os.environ.get("FAKE_GPU") and os.environ.get("FAKE_DRY")):
        parser.error("start it with `FAKE_DRY=1 tests/cuda_sim/run python -m perf.plan_reserve`.")
    rows = [compare(name, options.steps) for name in options.runs]
    print_table(rows)
    about = {"method": "simulated", "steps": options.steps}
    save("plan-reserve", torch.device("cuda"), options.out, **about, rows=rows)


if __name__ == "__main__":
    main()
