"""Brings a step's numbers from the device to the host, without waiting for any later step."""

import time
from collections.abc import Sequence

import torch


def is_asynchronous(device: torch.device) -> bool:
    """Whether an operator only queues work on `device`, so that the host can run ahead of it."""
    return device.type == "cuda"


class Timestamp:
    """The time at which the device has done all the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._on_host = time.perf_counter()
        self._event: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Timestamp") -> float:
        """The time since `earlier`, by the device's clock. Call `wait` first."""
        if self._event is None or earlier._event is None:
            return self._on_host - earlier._on_host
        return earlier._event.elapsed_time(self._event) / 1e3


class AsyncScalars:
    """Scalars on their way to the host.

    `Tensor.item` would queue its copy at the time of the read, behind the next step, and the GPU
    would stand idle from the end of that step until the host had queued more. These copies are
    queued at once, and the read waits only for the event behind them.
    """

    def __init__(self, scalars: Sequence[torch.Tensor], device: torch.device) -> None:
        # torch gives a non-blocking copy from a GPU a pinned buffer, from its cache of them.
        self._copies = [scalar.to("cpu", non_blocking=True) for scalar in scalars]
        self.arrival = Timestamp(device)

    def read(self) -> list[float]:
        self.arrival.wait()
        return [copy.item() for copy in self._copies]


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Upload a tensor. A copy from pageable memory may wait for the step that the GPU is in."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
