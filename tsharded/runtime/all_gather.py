"""A weight's way from its master to the matmul: pack, all-gather in place, unflatten.

A *packed* parameter is cast into this rank's row of a buffer that the whole unit shares. The
all-gather fills the other ranks' rows, and a second kernel copies the pieces into the weight.

A *direct* parameter is cast straight into this rank's rows of the gathered weight, and its own
all-gather fills in the rest, so there is nothing to unflatten. On a single rank every parameter is
direct, and the cast is all that there is to do.

What travels for a parameter is a *payload*, which by default is just its values. The unit's
*layout* (formats.py) lists its payloads, and gives each a *slot*: its place in a buffer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import torch

from tsharded._compat import _collectives
from tsharded.comm.streams import Handles
from tsharded.params.param import ShardedParam, as_real
from tsharded.runtime.formats import (
    AllGatherBuffer,
    GatherLayout,
    ParamFormat,
    Payload,
    Slot,
    Slots,
)
from tsharded.runtime.identity import IdentitySnapshot
from tsharded.runtime.transfer import Context, GatherJob, GatherTransfer, Work
from tsharded.runtime.weight_cache import GatheredWeights, Hold
from tsharded.weights.storage import DenseStorage, SharedMemory
from tsharded_kernels.fsdp.cast_pack import CAST_PACK, CastPackSpec
from tsharded_kernels.fsdp.unflatten import UNFLATTEN
from tsharded_kernels.registry import KernelSet


class PlainFormat(ParamFormat[DenseStorage]):
    """The weight travels as it is used: whole, in the compute dtype."""

    def payloads(self, param: ShardedParam) -> list[Payload]:
        return [Payload(param.shape, param.dtype, param.direct)]

    def allocate(self, param: ShardedParam, device: torch.device) -> DenseStorage:
        return DenseStorage(param, device, editable=True)

    def pack(
        self,
        params: Sequence[ShardedParam],
        shards: Sequence[torch.Tensor],
        slots: Sequence[Slot],
        kernels: KernelSet,
    ) -> list[torch.Tensor]:
        pairs = zip(params, shards, strict=True)
        return [as_real(shard) if param.dtype.is_complex else shard for param, shard in pairs]

    def unflatten(
        self, storages: Sequence[DenseStorage], slots: Sequence[Slot], kernels: KernelSet
    ) -> list[torch.Tensor]:
        return [storage.data for storage in storages]

    def in_place_target(self, storage: DenseStorage) -> torch.Tensor:
        return storage.data


class StackedFormat(PlainFormat):
    """Plain weights that are gathered side by side, so that one matmul can multiply by them all.

    They travel exactly as plain ones do. Only the places that they are written to differ.
    """

    def __init__(self, params: Sequence[ShardedParam]) -> None:
        """`params` have one dtype, and are in the order in which they are to lie."""
        self._params = list(params)

    def allocate_all(
        self, params: Sequence[ShardedParam], device: torch.device
    ) -> list[DenseStorage]:
        # Some of them may have been given another format since.
        shared = SharedMemory([param for param in self._params if param in params], device)
        return [DenseStorage(param, device, editable=True, shared=shared) for param in params]


_COPYING_FORMATS = {PlainFormat, StackedFormat}


class AllGather(GatherTransfer):
    """The last link of every gather chain."""

    name = "gather"
    prepare_name = "pack"
    finish_name = "unflatten"

    def __init__(self, single_rank: bool) -> None:
        self.overlaps = not single_rank
        # A cast kernel has a table of its inputs' sizes and dtypes, which takes longer to build
        # than to launch. So each is kept for as long as its inputs are the same tensors.
        self.casts: dict[GatherLayout, tuple[IdentitySnapshot, Callable[..., None]]] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (not self.overlaps,)

    def new_work(self, job: GatherJob, context: Context) -> "AllGatherWork":
        return AllGatherWork(self, job, context)


class AllGatherWork(Work):
    def __init__(self, transfer: AllGather, job: GatherJob, context: Context) -> None:
        self._job = job
        self.bytes_sent = job.layout.bytes_sent
        self.hold: Hold | None = None  # On the weights that direct payloads are written into.
        self._layout = job.layout
        # These formats need no checks, and no unflatten for what is all-gathered in place.
        self._only_copies = job.layout.format_classes <= _COPYING_FORMATS
        self._casts = transfer.casts
        self._kernels = context.kernels
        self._cache = context.cache
        self._filled: GatheredWeights | None = None

    def prepare(self) -> None:
        """Find a slot for each payload, and cast this rank's rows into it."""
        job = self._job
        layout = self._layout
        if layout.direct:
            self.hold = self._cache.hold_for_collective(layout, job.weights, job.expects_refillable)
        if self.hold is None:
            # If a graph is still reading the weights, the same collectives run into buffers of
            # their own, and `finish` copies from there.
            self._slots = self._find_slots(target=None)
        else:
            target = self.hold.weights
            self._cache.allocate(target)
            self._slots = target.all_slots or self._find_slots(target)

        shards = job.shards()
        if layout.is_plain and self._only_copies and not layout.has_complex:
            sources = list(shards)  # As `_pack` would give, in less of the host's time.
            slots = self._slots
        else:
            sources, slots = self._pack(shards)
        if sources:
            self._cast_kernel(sources, slots)(sources, slots.local_inputs)

    def _pack(self, shards: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Slots]:
        """Ask the formats for this rank's rows. Returns those left to copy, and their slots."""
        layout = self._layout
        sources = []
        slots = []
        for group in layout.groups:
            own_shards = [shards[index] for index in group.indices]
            own_slots = self._slots[group.payloads]
            packed = group.format.pack(group.params, own_shards, own_slots, self._kernels)
            if not self._only_copies:
                layout.check_rows(group, packed)
            for source, slot in zip(packed, own_slots, strict=True):
                if source is not None:
                    sources.append(source)
                    slots.append(slot)
        return sources, Slots(slots)

    def launch(self, async_op: bool) -> Handles:
        outputs, inputs = self._slots.operands
        return _collectives.all_gather_each(
            outputs, inputs, self._layout.mesh.shard.group, async_op
        )

    def finish(self) -> None:
        """Fill the weights with whatever the all-gather has not written into them already."""
        weights = self._job.weights
        assert weights is not None
        self._cache.allocate(weights)
        weights.note_fill()
        if not (self._only_copies and self._slots is weights.all_slots):
            self._unflatten(weights)
        self._filled = weights

    def release(self) -> None:
        if self.hold is not None:
            self._cache.after_collective(self.hold, was_needed=self.hold.weights is self._filled)

    def _unflatten(self, weights: GatheredWeights) -> None:
        layout = self._layout
        targets: list[torch.Tensor | None] = []
        for group in layout.groups:
            storages = [weights.storages[index] for index in group.indices]
            targets += group.format.unflatten(storages, self._slots[group.payloads], self._kernels)
        if not self._only_copies:
            for index, target in enumerate(targets):
                layout.check_whole(index, target)
        copies = [
            (slot.buffer.by_rank, slot.span, target)
            for index, (slot, target) in enumerate(zip(self._slots, targets, strict=True))
            if target is not None and slot is not weights.in_place_slots.get(index)
        ]
        if copies:
            buffers, spans, tensors = zip(*copies, strict=True)
            self._kernels[UNFLATTEN](buffers, spans, tensors)

    def _find_slots(self, target: GatheredWeights | None) -> Slots:
        layout = self._layout
        packed = self._new_buffer(layout.packed_bytes) if layout.packed_bytes else None
        offered: dict[ShardedParam, torch.Tensor] = {}
        for group in layout.groups:
            offered.update(group.format.direct_buffers(group.params, layout.mesh.device))
        slots = []
        for index, (payload, span) in enumerate(zip(layout.payloads, layout.spans, strict=True)):
            if payload.direct and layout.params[layout.direct[index]] in offered:
                flat = offered[layout.params[layout.direct[index]]]
                layout.check_whole(index, flat.view(payload.dtype))
                slots.append(Slot(payload, span, AllGatherBuffer.over(flat, layout.mesh.shard)))
            elif payload.direct:
                in_place = None if target is None else self._slot_in(target, index)
                slots.append(in_place or Slot(payload, span, self._new_buffer(span.chunk)))
            else:
                assert packed is not None
                slots.append(Slot(payload, span, packed))
        found = Slots(slots)
        if target is not None and len(target.in_place_slots) == len(slots):
            target.all_slots = found  # They hold no memory but the weights' own.
        return found

    def _slot_in(self, weights: GatheredWeights, index: int) -> Slot | None:
        """The slot of a direct payload in the memory of its own weight, if its format has one."""
        if index not in weights.in_place_slots:
            layout = self._layout
            param_index = layout.direct[index]
            tensor = layout.formats[param_index].in_place_target(weights.storages[param_index])
            if tensor is None:
                return None
            layout.check_whole(index, tensor)
            buffer = AllGatherBuffer.over(tensor.view(-1).view(torch.uint8), layout.mesh.shard)
            slot = Slot(layout.payloads[index], layout.spans[index], buffer)
            weights.in_place_slots[index] = slot
        return weights.in_place_slots[index]

    def _new_buffer(self, bytes_per_rank: int) -> AllGatherBuffer:
        axis = self._layout.mesh.shard
        flat = torch.empty(axis.size * bytes_per_rank, dtype=torch.uint8, device=axis.device)
        return AllGatherBuffer.over(flat, axis)

    def _cast_kernel(self, sources: list[torch.Tensor], slots: Slots) -> Callable[..., None]:
        kept = self._casts.get(self._layout)
        if kept is not None and kept[0].are(sources):
            return kept[1]
        # Kernels see a complex number as two fp32 ones.
        dtypes = [slot.payload.dtype for slot in slots]
        dtypes = [torch.float32 if dtype.is_complex else dtype for dtype in dtypes]
        spec = CastPackSpec(dtypes, [slot.span for slot in slots])
        kernel = partial(self._kernels[CAST_PACK], spec)
        self._casts[self._layout] = IdentitySnapshot(sources), kernel
        return kernel
