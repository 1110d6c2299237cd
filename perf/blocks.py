"""Stage 4 of `make gpu`: a Llama block and a block of experts, beside their rivals.

On a GPU it times their forward and backward.
Without one it counts their traffic, launches and saved bytes.
"""

import argparse
import importlib
import importlib.metadata
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

import tsharded
from perf import contenders, rivals
from perf.block_counts import count_eager
from perf.fake_ranks import fake_group
from perf.journal import Journal, serve
from perf.report import print_table
from perf.runner import ROOT, Batch
from perf.shapes import BLOCKS, MIXTURES
from perf.stage import Stage, conclude, parser_for, patience
from perf.timing import DEVICE, ON_GPU, SIMULATED, measure
from tsharded.cli.train.no_padding import NoPadding

BLOCK = "minute" if SIMULATED else "llama-8b" if ON_GPU else "narrow"
BATCH = (1, 16) if SIMULATED else (2, 4096)  # The sequences that are timed, and their length.

_SIMULATOR = str(ROOT / "tests/cuda_sim/run")
_SHOWN = ("job", "traffic", "launches", "saved", "method", "ms", "host ms", "waits for host")


class Entry(NamedTuple):
    prepare: Callable[[Any], object]  # Changes a `LlamaModel` or a `Qwen3MoeModel` in place.
    package: str | None = None  # What it needs besides torch and transformers.
    compiled: bool = False
    has_experts: bool = False


def _ours(model: Any, **options: Any) -> None:
    # At full size the defaults send a block's parameters directly.
    options |= {"kernels": "triton", "transport": "direct"}
    tsharded.shard(model, units=model.layers, mesh=contenders.mesh_for(model), **options)


def _plain(model: Any) -> None:
    model.bfloat16()


def _liger(model: Any) -> None:
    contenders.use_liger(model.bfloat16())
    if not ON_GPU:
        _let_the_interpreter_run_liger()


def _let_the_interpreter_run_liger() -> None:
    """The interpreter has no libdevice, and gives a kernel a float where a GPU gives a tensor."""
    vars(importlib.import_module("liger_kernel.ops.rms_norm"))["rsqrt"] = lambda x: tl.rsqrt(x)
    convert = interpreter._implicit_cvt

    def with_floats(arg: object) -> object:
        if type(arg) is not float:
            return convert(arg)
        handle = interpreter.TensorHandle(np.array([arg], dtype=np.float32), tl.float32)
        return tl.tensor(handle, tl.float32)

    interpreter._implicit_cvt = with_floats


def _torchao(model: Any) -> None:
    ao = importlib.import_module("torchao.float8")
    ao.convert_to_float8_training(model.bfloat16().layers)


_RECIPES = ("fp8", "bf16", "fp8-rowwise", "fp8-blockwise")

# The most valuable first.
ENTRIES = {
    **{f"tsharded {name}": Entry(partial(_ours, precision=name)) for name in _RECIPES},
    "PyTorch bf16": Entry(_plain),
    "torchao fp8, compiled": Entry(_torchao, "torchao", compiled=True),
    "PyTorch bf16, compiled": Entry(_plain, compiled=True),
    "experts: tsharded bf16": Entry(_ours, has_experts=True),
    "experts: tsharded fp8": Entry(partial(_ours, precision="fp8"), has_experts=True),
    "experts: transformers grouped_mm": Entry(_plain, has_experts=True),
    "experts: transformers grouped_mm, compiled": Entry(_plain, compiled=True, has_experts=True),
    **{
        f"tsharded {name}, unfused": Entry(partial(_ours, precision=name, fuse=False))
        for name in _RECIPES
    },
    "Liger bf16": Entry(_liger, "liger_kernel"),  # Last, since its patches stay in the process.
}


# In a worker.


def do(name: str, block: str, count: bool) -> dict[str, Any]:
    import transformers

    entry = ENTRIES[name]
    width = (MIXTURES if entry.has_experts else BLOCKS)[block].width

    def build(layers: int) -> Any:
        torch.manual_seed(0)
        with DEVICE:
            if entry.has_experts:
                model = transformers.Qwen3MoeModel(MIXTURES[block].config(layers))
            else:
                model = BLOCKS[block].llama(layers).model
        entry.prepare(model)
        return model

    # Times are of a true single rank, since a fake group's gathers may give weights of garbage.
    with fake_group(8 if count else 1), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fp8 on a CPU")
        if not count:
            figures = time_block(build, width, entry.compiled)
        elif entry.compiled:
            from perf.inductor_counts import count_compiled  # Importing Inductor takes seconds.

            figures = count_compiled(build(1), width) | {"method": "Inductor's estimate"}
        else:
            figures = count_eager(build, width) | {"method": "counted"}
    packages = filter(None, ["transformers", entry.package])
    versions = {package: importlib.metadata.version(package) for package in packages}
    return figures | {"block": block, "versions": versions}


def time_block(build: Callable[[int], Any], width: int, compiled: bool) -> dict[str, Any]:
    """A block's times, with its matmuls and attention: what a second block adds to a model's."""
    tokens = torch.randint(256, BATCH, device=DEVICE)
    grad = torch.randn(*BATCH, width, dtype=torch.bfloat16, device=DEVICE)
    mask = NoPadding.like(tokens)  # Without it, each forward would wait for the GPU.

    def step(model: Any) -> None:
        model(tokens, attention_mask=mask).last_hidden_state.backward(grad)
        model.zero_grad()

    timings = []
    torch.compiler.reset()
    for model in map(build, (1, 2)):
        if compiled:
            for layer in model.layers:
                layer.compile(fullgraph=True)
        timings.append(measure(partial(step, model)))
    one, two = timings
    return {
        "ms": 1e3 * (two.device - one.device),
        "host ms": 1e3 * (two.host - one.host),
        "waits for host": one.waits_for_host or two.waits_for_host,
    }


# In the runner.


def batches(stage: Stage, options: argparse.Namespace, scratch: Path) -> list[Batch]:
    """Neighbours share a process if they can."""
    found: list[Batch] = []
    for name in stage.to_do(ENTRIES):
        entry = ENTRIES[name]
        paths = rivals.paths_for(stage, name, entry.package, options.wheels, scratch)
        if paths is None:
            continue
        batch = replace(_worker_for(entry, options.block), paths=paths)
        if found and replace(found[-1], names=[]) == batch:
            found[-1].names.append(name)
        else:
            found.append(replace(batch, names=[name]))
    return found


def _worker_for(entry: Entry, block: str) -> Batch:
    """How to start the process of a job."""
    worker = ["-m", "perf.blocks", f"--block={block}"]
    batch = Batch([], worker, patience(120))
    if ON_GPU:
        return batch
    if entry.compiled:
        arguments = [*worker, "--count", "--block=llama-8b"]
        dry = {"FAKE_DRY": "1", "CUDA_VISIBLE_DEVICES": "0"}
        return replace(batch, arguments=arguments, environment=dry, launcher=[_SIMULATOR])
    # Unlike ours, Liger's kernels run on a CPU only if the whole process interprets them.
    interpreted = {"TRITON_INTERPRET": "1"} if entry.package == "liger_kernel" else {}
    return replace(batch, arguments=[*worker, "--count"], environment=interpreted)


def run(options: argparse.Namespace, scratch: Path) -> bool:
    stage = Stage("blocks", options, {"block": options.block})
    stage.run(batches(stage, options, scratch))
    print_table([{key: row[key] for key in _SHOWN if key in row} for row in stage.passed()])
    return conclude(stage)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--block", choices=BLOCKS, default=BLOCK)
    parser.add_argument("--wheels", type=Path, default=rivals.WHEELS, help="a folder of rivals")
    parser.add_argument("--count", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.journal:
        serve(Journal(options.journal), partial(do, block=options.block, count=options.count))
        return
    with tempfile.TemporaryDirectory() as scratch:
        succeeded = run(options, Path(scratch))
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
