"""Stand-ins for the Triton kernels. Like those, they have no temporaries, which the twins do."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from tsharded.planning.cost_model import HOST_BANDWIDTH, HOST_SMALL_ADAMW
from tsharded.planning.sim.dispatch_mode import SimulatedDevice
from tsharded.planning.sim.timeline import Kind, Work
from tsharded_kernels.fp8.quantize import empty_quantized
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE, Quantized, ScaleGranularity
from tsharded_kernels.fp8.weight_shard import WeightShard
from tsharded_kernels.optim import grad_norm
from tsharded_kernels.registry import KernelSet

Tensors = Sequence[torch.Tensor]


class FakeKernels:
    """Each says how many bytes its kernel moves, and what the tensors that it is given are."""

    def __init__(self, device: SimulatedDevice) -> None:
        self._device = device

    def suite(self) -> KernelSet:
        kernels = {name: getattr(self, name) for name in KernelSet._fields}
        for name in ("cast_pack", "grad_sum"):
            kernels[name] = partial(partial, kernels[name])
        return KernelSet(**kernels)

    def cast_pack(self, dtypes: Any, spans: Any, shards: Tensors, slots: Tensors) -> None:
        self._device.label(slots, Kind.GATHERED)  # On one rank, no collective says so.
        pairs = zip(shards, dtypes, strict=True)
        self._device.move(sum(t.nbytes + t.numel() * dtype.itemsize for t, dtype in pairs))

    def quantize_pack(self, pieces: list[WeightShard], spans: Any, slots: Tensors) -> None:
        self._device.label(slots, Kind.GATHERED)
        self._device.move(sum(piece.shard.nbytes + piece.shard.numel() for piece in pieces))

    def unflatten(self, buffers: Tensors, spans: Any, tensors: Tensors) -> None:
        self._device.label(buffers, Kind.BUFFERS)
        self._device.label(tensors, Kind.GATHERED)
        self._device.move(2 * _size(tensors))

    unflatten_transposed = unflatten

    def grad_pack(self, grads: Any, spans: Any, scale: float, buffer: torch.Tensor) -> None:
        self._device.label(grads, Kind.GRADIENTS)
        self._device.move(_size(grads) + buffer.nbytes)

    def grad_sum(
        self, parts: int, scale: float, received: Tensors, shards: Tensors, adds: Sequence[bool]
    ) -> None:
        for tensor in received:
            if self._device.allocation(tensor).kind is not Kind.BUFFERS:  # On one rank.
                self._device.label([tensor], Kind.GRADIENTS)
        read = (shard for shard, add in zip(shards, adds, strict=True) if add)
        self._device.move(_size([*received, *shards, *read]))

    def quantize(
        self,
        matrix: torch.Tensor,
        grain: ScaleGranularity,
        scaling: Scaling,
        plain: bool,
        transposed: bool,
        fold: torch.Tensor | None = None,
    ) -> tuple[Quantized | None, Quantized | None]:
        if grain is not ScaleGranularity.BLOCK_1x128:
            self._device.move(matrix.nbytes)  # For the amax.
        self._device.move(matrix.nbytes + (plain + transposed) * matrix.numel())
        tokens, width = len(matrix) + -len(matrix) % MULTIPLE, matrix.shape[1]
        return (
            empty_quantized(tokens, width, grain, scaling, matrix.device) if plain else None,
            empty_quantized(width, tokens, grain, scaling, matrix.device) if transposed else None,
        )

    def scales(self, values: torch.Tensor, inverses: torch.Tensor, scaling: Scaling) -> None:
        self._device.label([values], Kind.BUFFERS)
        self._device.move(3 * values.nbytes)

    # These go over the whole model, so over its skipped blocks too.

    def shard_amax(self, pieces: list[WeightShard], device: torch.device) -> None:
        self._move_all([piece.shard for piece in pieces])

    def sum_squares(self, grads: Tensors, device: torch.device, trail: Any) -> torch.Tensor:
        self._move_all(grads)
        if trail is not None and not self._device.is_on_host(grads[0]):
            # The optimizer keeps a copy of these for good, which splits one of the heap's holes.
            block = grad_norm.KERNEL.tiling_on(device).block
            terms = sum(-(-t.numel() // block) * self._device.allocation(t).copies for t in grads)
            sums = torch.empty(terms, dtype=torch.float32, device=device)
            trail.append(grad_norm.Squares(grads, sums, block))
        return torch.empty((), dtype=torch.float64, device=device)

    def adamw(self, operands: Any, *_: Any) -> None:
        updated = [*operands.params, *(t for column in operands.state.values() for t in column)]
        self._move_all([*operands.grads, *updated, *updated])

    def small_adamw(self, operands: Any, *_: Any) -> None:
        if self._device.is_on_host(operands.params[0]):
            elements = sum(t.numel() * self._device.allocation(t).copies for t in operands.params)
            self._device.timeline.records.append(Work(elements * HOST_SMALL_ADAMW, on_host=True))
        else:
            self.adamw(operands)

    def _move_all(self, tensors: Tensors) -> None:
        size = sum(tensor.nbytes * self._device.allocation(tensor).copies for tensor in tensors)
        if self._device.is_on_host(tensors[0]):
            self._device.timeline.records.append(Work(size / HOST_BANDWIDTH, on_host=True))
        else:
            self._device.move(size)


def _size(tensors: Iterable[torch.Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
