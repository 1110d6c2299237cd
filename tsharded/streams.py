"""Runs collectives and copies beside compute: on CUDA streams, or on gloo's threads on a CPU."""

from collections.abc import Callable
from typing import Any

import torch

from tsharded.schedule import Stream

# One or more of torch's collectives. It takes their `async_op`, and returns their handles.
Collective = Callable[[bool], list[Any]]

SIDE_STREAMS = (Stream.GATHER, Stream.REDUCE, Stream.REPLICAS, Stream.UPLOAD, Stream.DOWNLOAD)


class CpuStreams:
    """Compute is the calling thread, and a collective's handles serve as its event."""

    def mark(self) -> Any:
        """An event for all that the compute stream has been given so far."""
        return []

    def launch(self, stream: Stream, collective: Collective) -> Any:
        """Start a collective on a side stream, and return the event of its end."""
        return collective(True)

    def wait(self, stream: Stream, event: Any) -> None:
        for handle in event:
            handle.wait()


class CudaStreams:
    """Compute is whichever stream is current."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # High priority lets a collective's few blocks start among a matmul's many.
        self._side = {stream: torch.cuda.Stream(device, priority=-1) for stream in SIDE_STREAMS}

    def mark(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event()

    def launch(self, stream: Stream, collective: Collective) -> Any:
        # A synchronous NCCL collective runs on the current stream and does not block the host.
        # It protects no tensor: the schedule's waits do that.
        side = self._side[stream]
        try:
            with torch.cuda.stream(side):
                collective(False)
        except BaseException:
            # What was issued before the error still runs, and its memory is about to be let go.
            self.wait(Stream.COMPUTE, side.record_event())
            raise
        return side.record_event()

    def wait(self, stream: Stream, event: Any) -> None:
        if stream is Stream.COMPUTE:
            torch.cuda.current_stream(self._device).wait_event(event)
        elif stream is Stream.HOST:
            event.synchronize()
        else:
            self._side[stream].wait_event(event)


def streams_for(device: torch.device) -> CpuStreams | CudaStreams:
    return CudaStreams(device) if device.type == "cuda" else CpuStreams()
