"""The ranks that share a model: their process group and device, and exchanges outside a step."""

import socket
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tsharded import _torch
from tsharded.crowd import Crowd
from tsharded.layout import rows_per_rank
from tsharded.streams import CpuStreams, CudaStreams, streams_for

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Those along one dimension of a mesh. A model's own are the ones that it is sharded over."""

    mesh: DeviceMesh  # Of the masters, so it also has the two dimensions below. This one is last.
    device: torch.device
    rank: int
    world: int
    _: KW_ONLY
    replicas: "Ranks | None" = None
    tensor: "Ranks | None" = None  # Of tensor parallelism.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "group"}

    @cached_property
    def group(self) -> dist.ProcessGroup:
        return self.mesh.get_group(self.mesh.ndim - 1)

    @property
    def crowd(self) -> Crowd:
        """All ranks that share the model."""
        return Crowd(tuple(axis for axis in (self.replicas, self.tensor, self) if axis))

    @property
    def alone(self) -> bool:
        """Whether there is no one to hear from, as in torch's fake process group."""
        return self.world == 1 or dist.get_backend(self.group) == "fake"

    def streams(self) -> CpuStreams | CudaStreams:
        return streams_for(self.device)

    def on_one_node(self) -> bool:
        """Every rank must call this. A fake group is taken to have eight ranks to a node."""
        return self.world <= 8 if self.alone else len(set(self.exchange(socket.gethostname()))) == 1

    def from_first(self, tensor: torch.Tensor, first: int = 0) -> torch.Tensor:
        """The first rank's `tensor`, on the device. The argument is left as it is."""
        if self.alone or not tensor.numel():
            return tensor.to(self.device)
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        if self.rank == first:
            result.copy_(tensor)
        dist.broadcast(_as_bytes(result), group=self.group, group_src=first)
        return result

    def concatenate(self, shard: torch.Tensor, rows: int) -> torch.Tensor:
        """All ranks' shards of a tensor with `rows` rows, as one. It may be `shard` itself."""
        if self.world == 1:
            return shard
        whole = shard.new_empty((self.world, rows_per_rank(rows, self.world), *shard.shape[1:]))
        if whole.numel():
            whole[self.rank, : len(shard)] = shard
            _torch.all_gather(_as_bytes(whole), _as_bytes(whole[self.rank]), group=self.group)
        return whole.flatten(0, 1)[:rows]

    def exchange(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order."""
        if self.alone:
            return [value]
        values = [value] * self.world
        dist.all_gather_object(values, value, group=self.group)
        return values


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Backends each lack some dtypes, but all have bytes."""
    return tensor.view(-1).view(torch.uint8)


def along(mesh: DeviceMesh, device: torch.device) -> Ranks:
    """Of a mesh with one dimension."""
    return Ranks(mesh, device, mesh.get_local_rank(), mesh.size())
