"""The interface of parameter formats, which say in what form a weight is all-gathered.

`PlainFormat` in all_gather.py is the usual one, and fp8/format.py has another.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import torch

from tsharded._compat import _dtensor
from tsharded.comm.mesh import MeshAxis, ShardMesh, own_rows
from tsharded.params.param import CASTABLE, ShardedParam
from tsharded.runtime.layout import place
from tsharded.weights.storage import GatheredStorage
from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.fsdp.unflatten import UNFLATTEN
from tsharded_kernels.registry import KernelSet

Storage = TypeVar("Storage", bound=GatheredStorage)

_CAST_TARGETS = (torch.float32, torch.bfloat16, torch.float16)


class Payload(NamedTuple):
    """A tensor that an all-gather carries for a parameter, such as its values or its scales.

    Each rank supplies its own rows, which are dealt out as a master's are. A scalar has no rows,
    so every rank supplies all of it.
    """

    shape: tuple[int, ...]  # Of the whole tensor.
    dtype: torch.dtype
    # Whether it has an all-gather of its own, and not a place in the unit's buffer. That pays where
    # `param.direct` is set. That flag also chooses how the gradient travels, and this one does not.
    direct: bool = False


class AllGatherBuffer(NamedTuple):
    """Three views of the bytes that one all-gather fills in place."""

    flat: torch.Tensor
    by_rank: torch.Tensor  # With one row for each rank.
    local_input: torch.Tensor  # This rank's row.

    @staticmethod
    def over(flat: torch.Tensor, axis: MeshAxis) -> "AllGatherBuffer":
        by_rank = flat.view(axis.size, -1)
        return AllGatherBuffer(flat, by_rank, by_rank[axis.rank])


class Slot(NamedTuple):
    """Where one payload lies: at `span` in each rank's row of `buffer`."""

    payload: Payload
    span: Span
    buffer: AllGatherBuffer

    def whole(self, kernels: KernelSet) -> torch.Tensor:
        """Copy the payload into a new tensor, once the all-gather has finished."""
        shape, dtype, _ = self.payload
        tensor = torch.empty(shape, dtype=dtype, device=self.buffer.flat.device)
        kernels[UNFLATTEN]([self.buffer.by_rank], [self.span], [tensor])
        return tensor


class ParamFormat(ABC, Generic[Storage]):
    """How some parameters travel in an all-gather, and what their modules are given.

    `pack` and `unflatten` get all of a unit's parameters that have this format at once, so that one
    kernel launch can serve them all. Their `slots`, and their results, have one item for each
    payload: those of the first parameter, then those of the second, and so on.
    """

    @abstractmethod
    def payloads(self, param: ShardedParam) -> list[Payload]:
        """Return what travels for `param`. It must be the same on every rank."""

    @abstractmethod
    def allocate(self, param: ShardedParam, device: torch.device) -> Storage:
        """Return new memory for the gathered weight."""

    def allocate_all(
        self, params: Sequence[ShardedParam], device: torch.device
    ) -> Sequence[Storage]:
        """Do `allocate` for each of `params`. A format whose weights share memory overrides it."""
        return [self.allocate(param, device) for param in params]

    @abstractmethod
    def pack(
        self,
        params: Sequence[ShardedParam],
        shards: Sequence[torch.Tensor],
        slots: Sequence[Slot],
        kernels: KernelSet,
    ) -> Sequence[torch.Tensor | None]:
        """Return this rank's rows of each payload, made from its `shards` of the masters.

        The runtime copies the rows of all formats into their slots in one launch, and casts floats
        to fp32, bf16 or fp16 on the way. For a payload that the format always writes into its slot
        itself, it returns None.
        """

    @abstractmethod
    def unflatten(
        self, storages: Sequence[Storage], slots: Sequence[Slot], kernels: KernelSet
    ) -> Sequence[torch.Tensor | None]:
        """Return the tensor that each payload belongs in, now that the all-gather has finished.

        The runtime then copies the bytes, for all formats in one launch, so each tensor must have
        its payload's size and dtype. For a payload that the format has read from its slot itself,
        as with `Slot.whole`, it returns None.
        """

    def in_place_target(self, storage: Storage) -> torch.Tensor | None:
        """Return memory of `storage` for its one direct payload to be all-gathered straight into.

        That saves a copy, except while a graph is reading the weight. So `unflatten` must still
        return this tensor for that payload.
        """
        return None

    def direct_buffers(
        self, params: Sequence[ShardedParam], device: torch.device
    ) -> Mapping[ShardedParam, torch.Tensor]:
        """Return new bytes for the one direct payload of any of `params`, for one all-gather.

        A format that keeps such buffers as its weights can place them side by side. The runtime
        allocates the others.
        """
        return {}

    def masters_changed(self, params: Sequence[ShardedParam]) -> None:
        """Forget anything that was derived from these masters earlier in the running pass."""


class FormatGroup(NamedTuple):
    """The parameters of a unit that have one format."""

    format: ParamFormat
    params: list[ShardedParam]
    indices: list[int]  # Of those parameters in the unit.
    payloads: slice  # Of their payloads in the unit's layout.


class GatherLayout:
    """All that one all-gather of a unit carries, and where each payload lies in its buffers."""

    def __init__(
        self,
        unit: int,
        path: str,
        params: Sequence[ShardedParam],
        formats: Sequence[ParamFormat],
        mesh: ShardMesh,
        is_plain: bool = False,
    ) -> None:
        self.unit = unit  # Its index in the model.
        self.path = path
        self.params = tuple(params)
        self.formats = tuple(formats)
        self.mesh = mesh
        self.is_plain = is_plain  # Whether modules get plain tensors, as `gathered` needs.
        self.format_classes = set(map(type, formats))
        self.has_complex = any(param.dtype.is_complex for param in params)
        self.masters = [param.master for param in params]

        self.groups: list[FormatGroup] = []
        self.payloads: list[Payload] = []
        self._owners: list[int] = []  # The index of each payload's parameter.
        self.direct: dict[int, int] = {}  # From a direct payload's index to its parameter's.
        for format in dict.fromkeys(formats):
            indices = [index for index, own in enumerate(formats) if own is format]
            start = len(self.payloads)
            for index in indices:
                for payload in format.payloads(params[index]):
                    if payload.direct:
                        self.direct[len(self.payloads)] = index
                    self.payloads.append(payload)
                    self._owners.append(index)
            members = [params[index] for index in indices]
            payloads = slice(start, len(self.payloads))
            self.groups.append(FormatGroup(format, members, indices, payloads))

        sizes = [(each.shape, each.dtype.itemsize, each.direct) for each in self.payloads]
        placed = place(sizes, mesh.shard.size)
        self.spans = placed.spans
        self.packed_bytes = placed.size  # Of each rank's row in the unit's buffer.
        direct_bytes = sum(self.spans[index].chunk for index in self.direct)
        self.bytes_sent = (self.packed_bytes + direct_bytes) * (mesh.shard.size - 1)

    def allocate(self) -> list[GatheredStorage]:
        """Return new memory for each parameter."""
        storages: dict[int, GatheredStorage] = {}
        for group in self.groups:
            allocated = group.format.allocate_all(group.params, self.mesh.device)
            storages.update(zip(group.indices, allocated, strict=True))
        return [storages[index] for index in range(len(self.params))]

    def masters_changed(self) -> None:
        for group in self.groups:
            group.format.masters_changed(group.params)

    # The kernels copy bytes, so a format's mistake in a size or a dtype would give wrong weights.

    def check_rows(self, group: FormatGroup, sources: Sequence[torch.Tensor | None]) -> None:
        """Check what the format of `group` has returned from `pack`."""
        axis = self.mesh.shard
        for index, source in enumerate(sources, group.payloads.start):
            if source is None:
                continue
            shape, dtype, _ = self.payloads[index]
            if shape:
                rows = own_rows(shape[0], axis.rank, axis.size)
                param = self.params[self._owners[index]]
                if self.mesh.expert is not None and shape[0] == param.shape[0]:
                    rows = slice(
                        0, len(_dtensor.shard_in(param.master))
                    )  # Its stack may be padded.
                shape = (rows.stop - rows.start, *shape[1:])
            if source.dtype in CASTABLE and dtype in _CAST_TARGETS:
                fits = source.numel() == math.prod(shape)
            else:
                is_same = source.dtype == dtype or dtype.is_complex  # That comes as real pairs.
                fits = is_same and source.nbytes == math.prod(shape) * dtype.itemsize
            if not fits:
                raise self._mismatch(index, source, f"this rank's rows, of shape {list(shape)},")

    def check_whole(self, index: int, target: torch.Tensor | None) -> None:
        """Check a tensor that a format wants a payload in."""
        shape, dtype, _ = self.payloads[index]
        if target is not None and (target.dtype != dtype or target.numel() != math.prod(shape)):
            raise self._mismatch(index, target, f"room for the shape {list(shape)}")

    def _mismatch(self, index: int, tensor: torch.Tensor, wanted: str) -> ValueError:
        owner = self._owners[index]
        return ValueError(
            f"{type(self.formats[owner]).__name__} gave {tensor.dtype} of shape "
            f"{list(tensor.shape)} for a payload of '{self.params[owner].path}', which needs "
            f"{wanted} in {self.payloads[index].dtype}."
        )


class Slots(tuple[Slot, ...]):
    """The slot of each payload of a layout, in one all-gather."""

    @cached_property
    def local_inputs(self) -> list[torch.Tensor]:
        """This rank's row of each slot's buffer."""
        return [slot.buffer.local_input for slot in self]

    @cached_property
    def operands(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The outputs and the inputs of the collectives: one of each for every buffer."""
        buffers = {id(slot.buffer): slot.buffer for slot in self}.values()
        return [buffer.flat for buffer in buffers], [buffer.local_input for buffer in buffers]
