"""Where the GPU's time goes in a step: its longest kernels, and how long it has nothing to do."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import current_flash_attention_impl
from torch.profiler import ProfilerActivity

_GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")  # Categories of the profiler's trace.

# The operators among which `scaled_dot_product_attention` chooses.
_ATTENTION = {
    "aten::_scaled_dot_product_cudnn_attention": "cuDNN",
    "aten::_scaled_dot_product_flash_attention": "flash",
    "aten::_scaled_dot_product_efficient_attention": "memory-efficient",
    "aten::_scaled_dot_product_flash_attention_for_cpu": "flash on a CPU",
    "aten::_scaled_dot_product_attention_math": "unfused",
}


def attention_kernels(step: Callable[[], object]) -> str:
    """Runs a step, and names the attention kernels that torch chose in it."""
    with torch.profiler.profile(activities=[ProfilerActivity.CPU]) as profiler:
        step()
    found = {_ATTENTION[event.name] for event in profiler.events() if event.name in _ATTENTION}
    flash = current_flash_attention_impl() or "FA2"
    return ", ".join(sorted(flash if name == "flash" else name for name in found))


def trace(step: Callable[[], object], steps: int) -> list[dict[str, Any]]:
    """The events of the GPU's work. Tracing the host's operators would slow the host down."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text("utf-8", errors="replace"))["traceEvents"]
    return [event for event in events if event.get("cat") in _GPU_WORK]


def summarise(events: list[dict[str, Any]], steps: int) -> dict[str, Any]:
    """Figures for one step. Events have a "name", and a start "ts" and a length "dur" in us."""
    events = sorted(events, key=lambda event: event["ts"])
    began = busy_until = events[0]["ts"]
    idle = 0.0
    lengths = defaultdict(list)
    for event in events:  # Those of different streams overlap.
        idle += max(0, event["ts"] - busy_until)
        busy_until = max(busy_until, event["ts"] + event["dur"])
        lengths[_shortened(event["name"])].append(event["dur"])
    span = busy_until - began
    kernels = [
        {
            "kernel": name,
            "ms": sum(each) / steps / 1e3,
            "share": sum(each) / span,
            "launches": len(each) / steps,
        }
        for name, each in lengths.items()
    ]
    return {
        "profiled ms": span / steps / 1e3,
        "idle share": idle / span,
        "launches": len(events) / steps,
        "kernels": sorted(kernels, key=lambda kernel: -kernel["ms"]),
    }


def _shortened(name: str) -> str:
    """ATen's kernels are told apart only deep inside the arguments of their templates."""
    return re.sub(r"void |at::|native::|c10::|\(anonymous namespace\)::", "", name)[:200]
