"""Times one kernel's job beside ATen's operators, a plain copy and its compiled twin."""

from typing import Any

import torch

from perf.expert_jobs import EXPERT_JOBS
from perf.fp8_jobs import FP8_JOBS
from perf.fused_jobs import FUSED_JOBS
from perf.jobs import JOBS, Benchmark, Call, Job
from perf.journal import failure
from perf.nf4_jobs import NF4_JOBS
from perf.shapes import BLOCKS
from perf.timing import DEVICE, ON_GPU, measure
from tsharded_kernels.registry import KERNEL_SETS


def jobs() -> dict[str, Benchmark]:
    """The benchmarks that this device can run. One that needs fp8 has "fp8" in its name."""
    has_fp8 = not ON_GPU or torch.cuda.get_device_capability() >= (8, 9)
    every = JOBS | FP8_JOBS | FUSED_JOBS | EXPERT_JOBS | NF4_JOBS
    return {name: benchmark for name, benchmark in every.items() if has_fp8 or "fp8" not in name}


def build(name: str, block: str, world: int) -> Job:
    """With new random values, so that no result of an earlier job is right if left in memory."""
    with DEVICE:
        return jobs()[name].build(BLOCKS[block].shapes(), world)


def check(call: Call, job: Job) -> dict[str, Any]:
    """A failure, unless the call's first result is right. Its time is of use even then."""
    try:
        if job.verify:
            job.verify(call())
        else:
            torch.testing.assert_close(call(), job.aten(), rtol=1e-4, atol=1e-4, check_dtype=False)
    except AssertionError as error:
        return failure(f"the result is wrong: {error}")
    return {}


def beside_aten(job: Job) -> dict[str, Any]:
    call = job.call(KERNEL_SETS["triton"])
    verdict = check(call, job)
    ours = measure(call)
    aten = measure(job.aten)
    # Zeros may move faster than real data.
    source, target = torch.randint(256, (2, job.bytes // 32 * 16), dtype=torch.uint8, device=DEVICE)
    copy = measure(lambda: target.copy_(source))
    return verdict | {
        "MB": job.bytes / 1e6,
        "us": ours.device * 1e6,
        "GB/s": job.bytes / ours.device / 1e9,
        "share of copy": copy.device / ours.device,
        "ATen us": aten.device * 1e6,
        "speed-up": aten.device / ours.device,
        "host us": ours.host * 1e6,
        "ATen host us": aten.host * 1e6,
        "waits for host": ours.waits_for_host,
        "ATen waits for host": aten.waits_for_host,
    }


def compiled_twin(job: Job) -> dict[str, Any]:
    torch.compiler.reset()
    twin = job.traceable or job.call(KERNEL_SETS["torch"])
    timing = measure(torch.compile(twin, backend="inductor" if ON_GPU else "eager", fullgraph=True))
    return {"compiled twin us": timing.device * 1e6, "twin waits for host": timing.waits_for_host}
