"""What lets torch's own tools work on DTensors in host memory, beside a GPU."""

import atexit
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tsharded.comm.mesh import ShardMesh
from tsharded.shards.operation import Operation
from tsharded.shards.tensor import Gradient, as_gradient

_meshes: WeakKeyDictionary[dist.ProcessGroup, DeviceMesh] = WeakKeyDictionary()


def on_host(mesh: ShardMesh) -> ShardMesh:
    """The same ranks, with a mesh of CPUs. Every rank must call this.

    NCCL cannot reduce the norm of a tensor on the host, and DTensor would move that tensor to a
    GPU mesh's device without a word.
    """
    if mesh.device.type == "meta":  # In `plan`, that device stands for the host too.
        return replace(mesh)
    device_mesh = mesh.device_mesh
    if device_mesh.ndim > 1:
        raise ValueError(
            "offload=True needs a mesh of one dimension, with no replicas and no tensor "
            "parallelism. Shard over all of those ranks instead, which saves more memory."
        )
    if device_mesh.device_type != "cpu":
        if mesh.shard.group not in _meshes:
            _meshes[mesh.shard.group] = DeviceMesh.from_group(_cpu_group(mesh.shard.group), "cpu")
        device_mesh = _meshes[mesh.shard.group]
    return ShardMesh(replace(mesh.shard, device_mesh=device_mesh, device=torch.device("cpu")))


def _cpu_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    if "cpu:" in dist.get_backend_config(group):
        return group
    if dist.get_process_group_ranks(group) != list(range(dist.get_world_size())):
        raise ValueError(  # A new group needs every rank of the job, or later ones may hang.
            "offload=True on some of the ranks needs a group that can send CPU tensors. Start "
            "the job with torch.distributed.init_process_group('cpu:gloo,cuda:nccl')."
        )
    own: Any = dist.new_group(backend="gloo")
    atexit.register(_stop, own)  # gloo's threads can abort a process that exits under them.
    return own


def _stop(group: dist.ProcessGroup) -> None:
    with suppress(ValueError):  # It went with the default group.
        dist.destroy_process_group(group)


class _HostGrad(Gradient):
    """GradScaler and fused optimizers send the loss scale from the GPU to a gradient's device, and
    do not wait for it. That is safe only if the gradient is on a GPU too."""

    __slots__ = ()

    @classmethod
    def before(cls, operation: Operation) -> None:
        if operation.kind.name.startswith(("_amp_", "_fused_")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()


def guard_grad(master: torch.Tensor) -> None:
    if type(master.grad) in (DTensor, Gradient):
        as_gradient(master.grad, master, _HostGrad)  # type: ignore[arg-type]
