"""Times calls on the device, apart from the time that the host takes to issue them."""

import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

ON_GPU = torch.cuda.is_available()
SIMULATED = ON_GPU and "fakegpu" in sys.modules  # tests/cuda_sim loads that along with torch.
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")

_WARM_UPS = 1 if SIMULATED else 3  # A compiled twin may compile more than once.
_REPEATS = 1 if SIMULATED else 25
_CACHE_BYTES = 1024 if SIMULATED else 256 << 20  # More than any GPU's L2.
_HEAD_STARTS = (2_000_000, 16_000_000, 128_000_000)  # Clock cycles: about 1, 8 and 64 ms.


class Timing(NamedTuple):
    """Medians, in seconds. On a CPU the two are the same."""

    device: float
    host: float
    waits_for_host: bool = False  # If so, `device` includes some of the host's time.


def measured(value: float) -> float:
    """A reading of a clock. On the simulator it is NaN, and so is all that is derived from it."""
    return math.nan if SIMULATED else value


def measure(call: Callable[[], object]) -> Timing:
    """Times a call by itself, from a cold cache."""
    if not ON_GPU:
        seconds = _on_host(call)
        return Timing(seconds, seconds)
    for _ in range(_WARM_UPS):
        call()
    for head_start in _HEAD_STARTS:
        timings = [_on_gpu(call, head_start) for _ in range(_REPEATS)]
        ahead = [timing for timing in timings if not timing.waits_for_host]
        if enough := 2 * len(ahead) > len(timings):
            timings = ahead
            break
    device = statistics.median(timing.device for timing in timings)
    host = statistics.median(timing.host for timing in timings)
    return Timing(measured(device), measured(host), not enough)


def measure_in_a_row(call: Callable[[], object], repeats: int) -> list[float]:
    """Each call's seconds, when the host does not wait for the device in between."""
    if not ON_GPU:
        return [_on_host(call) for _ in range(repeats)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return [measured(start.elapsed_time(end) / 1e3) for start, end in itertools.pairwise(events)]


def _on_host(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _on_gpu(call: Callable[[], object], head_start: int) -> Timing:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The cache is filled by reading. After a write, the call would pay for writing it back.
    torch.zeros(_CACHE_BYTES // 4, device="cuda").sum()
    # In training the host runs ahead of the device. Stalling the device has the same effect, if
    # the stall lasts until the host has issued the whole call.
    torch.cuda._sleep(head_start)
    start.record()
    host = _on_host(call)
    end.record()
    stall_was_over = start.query()
    end.synchronize()
    return Timing(start.elapsed_time(end) / 1e3, host, stall_was_over)
