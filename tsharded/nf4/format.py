"""The parameter format of NF4 weights: they travel as they are held, and are expanded on arrival.

Modules get ordinary tensors in the compute dtype, so every kind of forward works with them.
"""

from collections.abc import Sequence
from typing import cast

import torch

from tsharded.nf4.encoding import Nf4Encoding
from tsharded.params.param import ShardedParam
from tsharded.runtime.formats import ParamFormat, Payload, Slot
from tsharded.runtime.unit import Unit
from tsharded.shards.encoded import stored_in
from tsharded.weights.storage import DenseStorage, SharedMemory
from tsharded_kernels.nf4.expand import EXPAND_NF4
from tsharded_kernels.registry import KernelSet


class Nf4Storage(DenseStorage):
    """An expanded weight."""

    def write_error(self) -> RuntimeError:
        return _encoding_of(self.param).write_error()


class Nf4Format(ParamFormat[Nf4Storage]):
    """Each weight has one payload, its records."""

    def __init__(self, single_rank: bool) -> None:
        self._single_rank = single_rank
        self._stacks: list[list[ShardedParam]] = []

    def stack(self, params: Sequence[ShardedParam]) -> None:
        """Expand these weights side by side, so that one matmul can multiply by them all."""
        self._stacks.append(list(params))

    def payloads(self, param: ShardedParam) -> list[Payload]:
        return [Payload(_encoding_of(param).stored_shape, torch.uint8, self._stays_in_place(param))]

    def allocate(self, param: ShardedParam, device: torch.device) -> Nf4Storage:
        return Nf4Storage(param, device)

    def allocate_all(
        self, params: Sequence[ShardedParam], device: torch.device
    ) -> list[Nf4Storage]:
        shared: dict[ShardedParam, SharedMemory] = {}
        for stack in self._stacks:
            if all(param in params for param in stack):
                shared.update(dict.fromkeys(stack, SharedMemory(stack, device)))
        return [Nf4Storage(param, device, shared=shared.get(param)) for param in params]

    def direct_buffers(
        self, params: Sequence[ShardedParam], device: torch.device
    ) -> dict[ShardedParam, torch.Tensor]:
        in_place = filter(self._stays_in_place, params)
        return {param: stored_in(param.master).view(-1) for param in in_place}

    def pack(
        self,
        params: Sequence[ShardedParam],
        shards: Sequence[torch.Tensor],
        slots: Sequence[Slot],
        kernels: KernelSet,
    ) -> list[torch.Tensor | None]:
        pairs = zip(params, shards, strict=True)
        return [None if self._stays_in_place(param) else stored_in(shard) for param, shard in pairs]

    def unflatten(
        self, storages: Sequence[Nf4Storage], slots: Sequence[Slot], kernels: KernelSet
    ) -> list[None]:
        """Expand straight from the all-gather's buffer, in one launch."""
        targets = []
        for storage in storages:
            weight = storage.data
            is_transposed = _encoding_of(storage.param).inputs_first
            targets.append(weight.new_empty(weight.shape[::-1]) if is_transposed else weight)
        buffers = [slot.buffer.by_rank for slot in slots]
        kernels[EXPAND_NF4](buffers, [slot.span for slot in slots], targets)
        for storage, target in zip(storages, targets, strict=True):
            if target is not storage.data:
                storage.data.copy_(target.t())
        return [None] * len(slots)

    def _stays_in_place(self, param: ShardedParam) -> bool:
        """Whether the master is all of the records, on the device, and so can be the buffer."""
        return self._single_rank and not param.offloaded


def apply(units: Sequence[Unit]) -> None:
    """Give the format to every weight whose master is in NF4."""
    for unit in units:
        params = [param for param in unit.params if isinstance(param.encoding, Nf4Encoding)]
        format = Nf4Format(single_rank=unit.mesh.shard.size == 1)
        unit.set_plain_formats(dict.fromkeys(params, format))


def _encoding_of(param: ShardedParam) -> Nf4Encoding:
    return cast(Nf4Encoding, param.encoding)
