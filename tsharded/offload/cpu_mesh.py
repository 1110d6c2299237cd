"""What lets torch's own tools work on DTensors in host memory, beside a GPU."""

import atexit
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tsharded.comm.mesh import ShardMesh
from tsharded.shards.operation import Operation
from tsharded.shards.tensor import Gradient, as_gradient

# By the shard axis's group, and then by the names of all axes' groups.
_meshes: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[str, ...], DeviceMesh]] = (
    WeakKeyDictionary()
)


def on_host(mesh: ShardMesh) -> ShardMesh:
    """Return the same ranks as a mesh of CPUs, for offloaded masters. Every rank must call this.

    NCCL cannot reduce the norm of a tensor on the host, and DTensor would move that tensor to a
    GPU mesh's device without a word.
    """
    if mesh.device.type == "meta":  # In `plan`, that device stands for the host too.
        return replace(mesh)
    device_mesh = mesh.device_mesh
    if device_mesh.device_type != "cpu":
        known = _meshes.setdefault(mesh.shard.group, {})
        key = tuple(axis.group.group_name for axis in mesh.axes)
        if key not in known:
            known[key] = _cpu_mesh(device_mesh)
        device_mesh = known[key]
    shard = replace(mesh.shard, device_mesh=device_mesh, device=torch.device("cpu"))
    return replace(mesh, shard=shard)


def _cpu_mesh(device_mesh: DeviceMesh) -> DeviceMesh:
    groups = [_cpu_group(device_mesh, dim) for dim in range(device_mesh.ndim)]
    if device_mesh.ndim == 1:
        return DeviceMesh.from_group(groups[0], "cpu")
    names = device_mesh.mesh_dim_names or ("replica", "shard")
    return DeviceMesh.from_group(groups, "cpu", device_mesh.mesh, mesh_dim_names=names)


def _cpu_group(device_mesh: DeviceMesh, dim: int) -> dist.ProcessGroup:
    """Return this rank's group along `dim`, or a new one if that cannot send CPU tensors."""
    group = device_mesh.get_group(dim)
    if "cpu:" in dist.get_backend_config(group):
        return group
    if device_mesh.size() != dist.get_world_size():
        raise ValueError(  # A new group needs every rank of the job, or later ones may hang.
            "offload=True on some of the ranks needs a group that can send CPU tensors. Start "
            "the job with torch.distributed.init_process_group('cpu:gloo,cuda:nccl')."
        )
    lines = device_mesh.mesh.movedim(dim, -1).reshape(-1, device_mesh.size(dim))
    own, _ = dist.new_subgroups_by_enumeration(lines.tolist(), backend="gloo")
    assert isinstance(own, dist.ProcessGroup)
    atexit.register(_stop, own)  # gloo's threads can abort a process that exits under them.
    return own


def _stop(group: dist.ProcessGroup) -> None:
    with suppress(ValueError):  # It went with the default group.
        dist.destroy_process_group(group)


class _HostGrad(Gradient):
    """A gradient in host memory.

    GradScaler and fused optimizers send the loss scale from the GPU to a gradient's device, and do
    not wait for it. That is safe only if the gradient is on a GPU too, so this class waits.
    """

    __slots__ = ()

    @classmethod
    def before(cls, operation: Operation) -> None:
        if operation.kind.name.startswith(("_amp_", "_fused_")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()


def guard_grad(master: torch.Tensor) -> None:
    if type(master.grad) in (DTensor, Gradient):
        as_gradient(master.grad, master, _HostGrad)  # type: ignore[arg-type]
