"""Runs collectives and copies beside compute: on CUDA streams, or on gloo's threads on a CPU."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist

# Streams have names. Any other than these two is a side stream, which is made when first used.
COMPUTE = "compute"
HOST = "host"  # The calling thread.

Handles = Sequence[dist.Work | None]

# Starts one or more collectives or copies. It takes torch's `async_op`, and returns their handles.
Launch = Callable[[bool], Handles]

Event = TypeVar("Event")


class Streams(Protocol[Event]):
    """Each implementation has its own type of event, which callers only pass on."""

    def mark(self) -> Event:
        """Return an event for all that the compute stream has been given so far."""

    def launch(self, stream: str, start: Launch) -> Event:
        """Start work on a side stream, and return the event of its end."""

    def wait(self, stream: str, event: Event) -> None:
        """Hold `stream` back until `event` has happened."""


class CpuStreams:
    """Compute is the calling thread, and a collective's handles serve as its event."""

    def mark(self) -> Handles:
        return []

    def launch(self, stream: str, start: Launch) -> Handles:
        return start(True)

    def wait(self, stream: str, event: Handles) -> None:
        for handle in event:
            if handle is not None:
                handle.wait()


class CudaStreams:
    """Compute is whichever stream is current."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side_streams: dict[str, torch.cuda.Stream] = {}

    def mark(self) -> torch.cuda.Event:
        return torch.cuda.current_stream(self._device).record_event()

    def launch(self, stream: str, start: Launch) -> torch.cuda.Event:
        # A synchronous NCCL collective runs on the current stream and does not block the host.
        # It protects no tensor: the schedule's waits do that.
        side = self._side_stream(stream)
        try:
            with torch.cuda.stream(side):
                start(False)
        except BaseException:
            # What was issued before the error still runs, and its memory is about to be freed.
            self.wait(COMPUTE, side.record_event())
            raise
        return side.record_event()

    def wait(self, stream: str, event: torch.cuda.Event) -> None:
        if stream == COMPUTE:
            torch.cuda.current_stream(self._device).wait_event(event)
        elif stream == HOST:
            event.synchronize()
        else:
            self._side_stream(stream).wait_event(event)

    def _side_stream(self, name: str) -> torch.cuda.Stream:
        if name not in self._side_streams:
            # High priority lets a collective's few blocks start among a matmul's many.
            self._side_streams[name] = torch.cuda.Stream(self._device, priority=-1)
        return self._side_streams[name]


def streams_for(device: torch.device) -> Streams:
    return CudaStreams(device) if device.type == "cuda" else CpuStreams()
