"""The kernels as the planner runs them: each operation's cost function, on a simulated device."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import ParamSpec, TypeVar

import torch

from tsharded.planning.cost_model import HOST_BANDWIDTH, HOST_SMALL_ADAMW
from tsharded.planning.sim.dispatch_mode import SimulatedDevice
from tsharded.planning.sim.timeline import Kind, Work
from tsharded_kernels.cost import Role
from tsharded_kernels.registry import Operation

P = ParamSpec("P")
R = TypeVar("R")

_KINDS = {
    Role.GATHERED: Kind.GATHERED,
    Role.BUFFER: Kind.BUFFERS,
    Role.GRADIENT: Kind.GRADIENTS,
    Role.LOGITS: Kind.LOGITS,
}


class FakeKernels:
    """A `KernelSet` that computes nothing, and puts time and memory on the device's timeline."""

    name = "simulated"

    def __init__(self, device: SimulatedDevice) -> None:
        self._meter = _TimelineMeter(device)

    def __getitem__(self, operation: Operation[P, R]) -> Callable[P, R]:
        return partial(operation.cost, self._meter)


class _TimelineMeter:
    """A `Meter`, where its methods are described."""

    def __init__(self, device: SimulatedDevice) -> None:
        self._device = device

    def move(self, nbytes: int) -> None:
        self._device.move(nbytes)

    def label(
        self, tensors: Iterable[torch.Tensor | None], role: Role, unless: Role | None = None
    ) -> None:
        kept = None if unless is None else _KINDS[unless]
        for tensor in tensors:
            if tensor is not None and self._device.allocation(tensor).kind is not kept:
                self._device.label([tensor], _KINDS[role])

    def move_whole_model(self, tensors: Sequence[torch.Tensor]) -> None:
        nbytes = sum(tensor.nbytes * self.copies(tensor) for tensor in tensors)
        if self.is_on_host(tensors[0]):
            self._work_on_host(nbytes / HOST_BANDWIDTH)
        else:
            self.move(nbytes)

    def copies(self, tensor: torch.Tensor) -> int:
        return self._device.allocation(tensor).copies

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        return self._device.is_on_host(tensor)

    def compute_on_host(self, elements: int) -> None:
        # The low-bit AdamW is the one such twin whose speed has been measured.
        self._work_on_host(elements * HOST_SMALL_ADAMW)

    def _work_on_host(self, seconds: float) -> None:
        self._device.timeline.records.append(Work(seconds, on_host=True))
