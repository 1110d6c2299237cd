"""The ranks that share a model, and the collectives that they run outside a training step."""

import math
import socket
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tsharded._compat import _c10d, _collectives
from tsharded.comm.streams import Streams, streams_for

T = TypeVar("T")

_RANKS_IN_A_FAKE_NODE = 8


def rows_per_rank(rows: int, ranks: int) -> int:
    return -(-rows // ranks)


def own_rows(rows: int, rank: int, ranks: int) -> slice:
    """The rows of `rank`, as DTensor's `Shard(0)` deals them: the last ranks may get none."""
    chunk = rows_per_rank(rows, ranks)
    return slice(min(rank * chunk, rows), min((rank + 1) * chunk, rows))


@dataclass(frozen=True)
class MeshAxis:
    """The ranks along one dimension of a mesh, which form one process group."""

    device_mesh: DeviceMesh  # The axis is its last dimension.
    device: torch.device
    rank: int
    size: int

    @classmethod
    def of(cls, device_mesh: DeviceMesh, device: torch.device) -> Self:
        """The axis of a mesh that has one dimension."""
        return cls(device_mesh, device, device_mesh.get_local_rank(), device_mesh.size())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "group"}

    @cached_property
    def group(self) -> dist.ProcessGroup:
        return self.device_mesh.get_group(self.device_mesh.ndim - 1)

    @property
    def is_trivial(self) -> bool:
        """Whether there is no other rank to hear from, as in torch's fake process group."""
        return self.size == 1 or dist.get_backend(self.group) == "fake"

    def new_streams(self) -> Streams:
        return streams_for(self.device)

    def new_subgroup(self, places: range) -> "MeshAxis":
        """Make an axis of the ranks at `places`. All of them, and no others, must call."""
        ranks = dist.get_process_group_ranks(self.group)
        group = _c10d.new_group_of_members(
            [ranks[place] for place in places],
            dist.get_backend(self.group),
            _c10d.timeout_of(self.group, self.device),
        )
        return MeshAxis.of(DeviceMesh.from_group(group, self.device.type), self.device)

    def on_one_node(self) -> bool:
        """Whether all these ranks are on one machine. Every rank must call this."""
        if self.is_trivial:
            return self.size <= _RANKS_IN_A_FAKE_NODE
        return len(set(self.all_gather_object(socket.gethostname()))) == 1

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        """Return the `tensor` of rank `source`, on the device. The argument is left as it is."""
        if self.is_trivial or not tensor.numel():
            return tensor.to(self.device)
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        if self.rank == source:
            result.copy_(tensor)
        dist.broadcast(_as_bytes(result), group=self.group, group_src=source)
        return result

    def all_gather_rows(self, shard: torch.Tensor, rows: int) -> torch.Tensor:
        """Join all ranks' shards of a tensor with `rows` rows. The result may be `shard` itself."""
        if self.size == 1:
            return shard
        whole = shard.new_empty((self.size, rows_per_rank(rows, self.size), *shard.shape[1:]))
        if whole.numel():
            own = whole[self.rank]
            own[: len(shard)] = shard
            _collectives.all_gather(_as_bytes(whole), _as_bytes(own), group=self.group)
        return whole.flatten(0, 1)[:rows]

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        if self.is_trivial:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Each backend lacks some dtypes, but all have bytes."""
    return tensor.view(-1).view(torch.uint8)


@dataclass(frozen=True)
class ShardMesh:
    """All ranks that share some parameters, by what each axis does with them.

    Its collectives go along one axis after another. One group of all its ranks would be quicker,
    but torch can make a new group only with the help of every rank of the job.
    """

    shard: MeshAxis  # Splits each parameter by rows.
    _: KW_ONLY
    replicate: MeshAxis | None = None  # HSDP: holds further copies of each shard.
    tensor: MeshAxis | None = None  # Tensor parallelism has split parameters along it already.
    pipeline: MeshAxis | None = None  # Only for work that spans the stages, such as a checkpoint.
    # Only of a unit of experts: the neighbours, who have the layer's other experts. They do not
    # share its parameters, so this is none of its `axes`.
    expert: MeshAxis | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh of the masters. It has a dimension for each axis but the pipeline's."""
        return self.shard.device_mesh

    @property
    def device(self) -> torch.device:
        return self.shard.device

    @property
    def batches(self) -> int:
        """How many ranks' tokens a sum of gradients over the `shard` axis comes from."""
        return self.shard.size * (1 if self.expert is None else self.expert.size)

    @cached_property
    def axes(self) -> tuple[MeshAxis, ...]:
        """The axes that this mesh has, outermost first."""
        every = (self.pipeline, self.replicate, self.tensor, self.shard)
        return tuple(axis for axis in every if axis is not None)

    @property
    def rank(self) -> int:
        """This rank's number among all of the mesh."""
        rank = 0
        for axis in self.axes:
            rank = rank * axis.size + axis.rank
        return rank

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def is_trivial(self) -> bool:
        return all(axis.is_trivial for axis in self.axes)

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values = [value]
        for axis in reversed(self.axes):
            values = [each for part in axis.all_gather_object(values) for each in part]
        return values

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the first rank's `tensor`, on the device. The argument is left as it is."""
        for axis in self.axes:
            tensor = axis.broadcast(tensor)
        return tensor

    def members(self) -> list[int]:
        """The global ranks, in rank order, given that the mesh has a stride for each dimension."""
        own = dist.get_rank()
        members = [own]
        for axis in self.axes:
            offsets = [other - own for other in dist.get_process_group_ranks(axis.group)]
            members = [member + offset for member in members for offset in offsets]
        return members

    def store(self) -> dist.Store:
        """A key-value store that these ranks have to themselves."""
        if len(self.axes) == 1:
            return self.shard.group.get_group_store()
        assert dist.group.WORLD is not None
        # The hash of integers is the same in every process.
        prefix = f"tsharded/mesh/{hash(tuple(self.members()))}"
        return dist.PrefixStore(prefix, dist.group.WORLD.get_group_store())
