"""Times each kernel at other block sizes and warps. With --write, the winners become defaults."""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from perf import bandwidth, runner
from perf.jobs import Benchmark
from perf.journal import PASSED, Journal, serve
from perf.report import SIMULATOR, Row, print_table
from perf.runner import Batch
from perf.stage import Stage, conclude, parser_for, patience
from perf.timing import ON_GPU, SIMULATED, measure
from tsharded_kernels.launch import TILINGS, Kernel, Tiling
from tsharded_kernels.registry import KERNEL_SETS


class Subject(NamedTuple):
    kernel: Kernel
    jobs: list[str]  # One tiling serves them all, so their times are added.
    benchmark: Benchmark  # The first of them, which says what tilings to try.


SIZE = ("llama-8b", 8) if ON_GPU and not SIMULATED else ("minute", 2)
MARGIN = 0.98  # A winner must beat the default by more than noise.

_COMPILE_SECONDS = 60
_WORKER = ["-m", "perf.sweep"]


def subjects() -> list[Subject]:
    """The kernels that have a benchmark on this device, in the order of tilings.json."""
    found: dict[str, Subject] = {}
    for job, benchmark in bandwidth.jobs().items():
        for kernel in benchmark.kernels:
            subject = found.setdefault(kernel.name, Subject(kernel, [], benchmark))
            subject.jobs.append(job)
    return [found[name] for name in settings()["tilings"] if name in found]


def candidates(subject: Subject) -> Iterator[Tiling]:
    """Tilings in which a thread takes one to eight 16-byte accesses, or only other warps."""
    if subject.benchmark.tilings:
        yield from subject.benchmark.tilings
        return
    itemsize = subject.benchmark.itemsize
    if itemsize is None:
        yield from (subject.kernel.tiling._replace(warps=warps) for warps in (8, 16, 32))
        return
    for warps in (2, 4, 8, 16):
        for accesses in (1, 2, 4, 8):
            block = 32 * warps * accesses * 16 // itemsize
            yield Tiling(block, max(32 * warps, block // 8), warps)


def trials() -> dict[str, tuple[Subject, Tiling]]:
    """Each kernel's default comes first. Without a GPU, one other keeps this code in use."""
    found = {}
    for subject in subjects():
        default = subject.kernel.tiling
        others = [tiling for tiling in candidates(subject) if tiling != default]
        for tiling in [default, *(others if ON_GPU else others[-1:])]:
            name = f"{subject.kernel.name}: block {tiling.block}, {tiling.warps} warps"
            found[f"{name}, the default" if tiling == default else name] = (subject, tiling)
    return found


def do(name: str, compile_only: bool = False) -> dict[str, Any]:
    (kernel, jobs, _), tiling = trials()[name]
    row = {"kernel": kernel.name, **tiling._asdict(), "default": tiling == kernel.tiling}
    row["us"] = 0.0
    with mock.patch.object(kernel, "tiling", tiling):
        for job in (bandwidth.build(name, *SIZE) for name in jobs):
            call = job.call(KERNEL_SETS["triton"])
            if compile_only:
                call()
            else:
                row |= bandwidth.check(call, job)
                row["us"] += measure(call).device * 1e6
        row["spills"] = kernel.spills()
    return row


def settings() -> dict[str, Any]:
    """Times of other defaults must not be mixed in by a resumed run."""
    return {"tilings": json.loads(TILINGS.read_text("utf-8"))}


def planned(options: argparse.Namespace) -> Stage:
    stage = Stage("sweep", options, settings())
    stage.plan(trials())
    return stage


def run(stage: Stage) -> None:
    names = stage.to_do(trials())
    if ON_GPU:
        _compile_ahead(names, min(stage.deadline, time.monotonic() + patience(_COMPILE_SECONDS)))
    stage.run([Batch(names, _WORKER, patience(45))])


def _compile_ahead(names: list[str], deadline: float) -> None:
    """Fills Triton's cache on all cores. What fails here fails again when it is timed."""
    lanes = min(16, len(os.sched_getaffinity(0)))  # Each takes up to 4 GB of the GPU.
    worker = [*_WORKER, "--compile-only"]
    batches = [Batch(names[lane::lanes], worker, patience(45)) for lane in range(lanes)]
    runner.run(batches, lambda row: None, deadline, lanes)


def winners(rows: Sequence[Row]) -> list[Row]:
    """For each kernel whose default was timed, the best sound tiling, if it is clearly faster."""
    right = [row for row in rows if row["outcome"] == PASSED]
    found: list[Row] = []
    for default in (row for row in right if row["default"]):
        rivals = [row for row in right if row["kernel"] == default["kernel"] and not row["spills"]]
        best = min(rivals, key=lambda row: row["us"], default=default)
        winner = best if best["us"] < MARGIN * default["us"] else default
        columns = {key: winner[key] for key in ("kernel", "block", "edge", "warps", "us")}
        found.append(columns | {"default us": default["us"]})
    return found


def apply(results: Path, tilings_file: Path = TILINGS) -> None:
    """Makes the winners of a saved sweep the defaults."""
    record = json.loads(results.read_text("utf-8"))
    if "cuda" not in record["versions"] or SIMULATOR in record["hardware"]:
        sys.exit(f"{results} is from {record['hardware']}. Only a real GPU's times choose tilings.")
    tilings = json.loads(tilings_file.read_text("utf-8"))
    for row in winners(record["rows"]):
        tilings[row["kernel"]] = {key: row[key] for key in ("block", "edge", "warps")}
    lines = (f" {json.dumps(name)}: {json.dumps(tiling)}" for name, tiling in tilings.items())
    tilings_file.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--write", action="store_true", help=f"put the winners in {TILINGS.name}")
    parser.add_argument("--saved", type=Path, metavar="FILE", help="read this sweep, and run none")
    parser.add_argument("--compile-only", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.journal:
        serve(Journal(options.journal), partial(do, compile_only=options.compile_only))
        return
    results, succeeded = options.saved, True
    if results is None:
        if options.write and (SIMULATED or not ON_GPU):
            parser.error("--write needs a real GPU, or a sweep from one in --saved")
        stage = planned(options)
        run(stage)
        succeeded = conclude(stage)
        results = stage.path
    elif not (results.is_file() and results.name.startswith("sweep-")):
        parser.error(f"--saved takes a sweep-*.json of `make gpu-kernels`, not {results}")
    print_table(winners(json.loads(results.read_text("utf-8"))["rows"]))
    if options.write:
        apply(results)
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
