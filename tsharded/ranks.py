"""The ranks that share a model: their process group and device, and exchanges outside a step."""

import atexit
import os
import socket
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tsharded import _torch
from tsharded.streams import CpuStreams, CudaStreams, streams_for

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    mesh: DeviceMesh
    device: torch.device
    rank: int
    world: int

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "group"}

    @cached_property
    def group(self) -> dist.ProcessGroup:
        return self.mesh.get_group()

    @property
    def alone(self) -> bool:
        """Whether there is no one to hear from, as in torch's fake process group."""
        return self.world == 1 or dist.get_backend(self.group) == "fake"

    def streams(self) -> CpuStreams | CudaStreams:
        return streams_for(self.device)

    def on_one_node(self) -> bool:
        """Every rank must call this. A fake group is taken to have eight ranks to a node."""
        return self.world <= 8 if self.alone else len(set(self.exchange(socket.gethostname()))) == 1

    def from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's `tensor`, on the device. The argument is left as it is."""
        if self.alone or not tensor.numel():
            return tensor.to(self.device)
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        if self.rank == 0:
            result.copy_(tensor)
        dist.broadcast(_as_bytes(result), group=self.group, group_src=0)
        return result

    def concatenate(self, shard: torch.Tensor, rows: int, chunk: int) -> torch.Tensor:
        """The first `rows` rows of all ranks' shards, each padded to `chunk` rows."""
        whole = shard.new_empty((self.world, chunk, *shard.shape[1:]))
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


def find_ranks(model: nn.Module, mesh: DeviceMesh | None) -> Ranks:
    if isinstance(mesh, Ranks):  # `plan` brings its own.
        return mesh
    if mesh is None:
        gpu = next((p.device for p in model.parameters() if p.is_cuda), None)
        mesh = _whole_world(gpu)
    elif not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}.")
    elif mesh.ndim != 1 or mesh.device_type not in ("cpu", "cuda"):
        raise ValueError(
            f"mesh has {mesh.ndim} dimensions of {mesh.device_type} devices. Pass a mesh with one "
            "dimension, of cuda or cpu devices."
        )
    elif mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh. Pass a mesh that holds it.")
    device = f"cuda:{torch.cuda.current_device()}" if mesh.device_type == "cuda" else "cpu"
    return Ranks(mesh, torch.device(device), mesh.get_local_rank(), mesh.size())


def _whole_world(gpu: torch.device | None) -> DeviceMesh:
    """A mesh of all ranks. `gpu` is the one that the model is on, if any."""
    started = dist.is_initialized()
    if started:
        on_gpu = gpu is not None or "nccl" in dist.get_backend_config()
    else:
        on_gpu = torch.cuda.is_available()
    if on_gpu and not started and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(_local_gpu())
    elif gpu is not None:
        torch.cuda.set_device(gpu)
    elif on_gpu and "LOCAL_RANK" in os.environ and not torch.cuda.is_initialized():
        torch.cuda.set_device(_local_gpu())
    if not started:
        _start_group("nccl" if on_gpu else "gloo")
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, "cuda" if on_gpu else "cpu")


def _local_gpu() -> int:
    # The remainder serves launchers that show each rank only its own GPU.
    return int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()


def _start_group(backend: str) -> None:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    # gloo's threads can abort a process that exits without this. NCCL's shutdown waits for the
    # other ranks, which would turn one rank's failure into a hang.
    if backend == "gloo" or dist.get_world_size() == 1:
        atexit.register(_stop_group)


def _stop_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
