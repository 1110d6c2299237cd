"""Times each kernel beside ATen's operators, its compiled twin and a plain copy."""

import argparse
import itertools
from collections.abc import Callable

import torch

from perf.fp8_jobs import FP8_JOBS
from perf.jobs import JOBS, Call, Job, Shapes
from perf.report import Row, add_out, print_table, save
from perf.shapes import BLOCKS
from perf.timing import DEVICE, ON_GPU, measure
from tsharded_kernels.suite import SUITES


def jobs() -> dict[str, Callable[[Shapes, int], Job]]:
    has_fp8 = not ON_GPU or torch.cuda.get_device_capability() >= (8, 9)
    return JOBS | (FP8_JOBS if has_fp8 else {})


def build(name: str, block: str, world: int) -> Job:
    torch.manual_seed(0)
    with DEVICE:
        return jobs()[name](BLOCKS[block].shapes(), world)


def checked(job: Job) -> Call:
    """The kernel's call, once its first result has been found to be ATen's."""
    call = job.call(SUITES["triton"])
    torch.testing.assert_close(call(), job.aten(), rtol=1e-4, atol=1e-4, check_dtype=False)
    return call


def compiled_twin(job: Job) -> float | str:
    torch.compiler.reset()
    try:
        backend = "inductor" if ON_GPU else "eager"
        call = torch.compile(
            job.traceable or job.call(SUITES["torch"]), backend=backend, fullgraph=True
        )
        return measure(call).device * 1e6
    except Exception as error:  # A rival's failure is a result too.
        return f"failed: {type(error).__name__}"


def compare(job: Job, compiles: bool) -> Row:
    source, target = torch.zeros(2, job.bytes // 32 * 16, dtype=torch.uint8, device=DEVICE)
    ours, aten, copy = map(measure, (checked(job), job.aten, lambda: target.copy_(source)))
    return {
        "MB": job.bytes / 1e6,
        "us": ours.device * 1e6,
        "GB/s": job.bytes / ours.device / 1e9,
        "share of copy": copy.device / ours.device,
        "ATen us": aten.device * 1e6,
        "speed-up": aten.device / ours.device,
        "compiled twin us": compiled_twin(job) if compiles else "not run",
        "host us": ours.host * 1e6,
        "ATen host us": aten.host * 1e6,
    }


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled twins")
    options = parser.parse_args()
    if not ON_GPU:
        print("No GPU: these are times of Triton's interpreter, and say nothing of speed.")
    sizes = itertools.product(("llama-8b", "llama-70b"), (8, 64)) if ON_GPU else [("tiny", 2)]
    rows = [
        {"block": block, "ranks": world, "kernel": name}
        | dict(compare(build(name, block, world), not options.no_compile))
        for block, world in sizes
        for name in jobs()
    ]
    print_table(rows)
    save("kernels", DEVICE, options.out, rows=rows)


if __name__ == "__main__":
    main()
