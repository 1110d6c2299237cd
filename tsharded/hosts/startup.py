"""Turns the `mesh` argument of `shard` into a `ShardMesh`, and starts a process group if needed."""

import os
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tsharded._compat import _dtensor
from tsharded.comm import nccl
from tsharded.comm.mesh import MeshAxis, ShardMesh
from tsharded.comm.rendezvous import attempt_store
from tsharded.desync import prepare_exit


def find_mesh(
    model: nn.Module, device_mesh: DeviceMesh | None, tp_mesh: DeviceMesh | None = None
) -> ShardMesh:
    """Return the ranks that share `model`, by default all of the job.

    `tp_mesh` is the mesh of the model's tensor parallelism, if it has any.
    """
    if isinstance(device_mesh, ShardMesh):  # `plan` brings its own.
        return device_mesh
    if device_mesh is None and tp_mesh is not None:
        device_mesh = _mesh_beside(model, tp_mesh)
    elif device_mesh is None:
        device_mesh = _world_mesh(next((p.device for p in model.parameters() if p.is_cuda), None))
    _check(device_mesh)
    on_gpu = device_mesh.device_type == "cuda"
    device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
    prepare_exit(device)
    if device_mesh.ndim == 1 and tp_mesh is None:
        return ShardMesh(MeshAxis.of(device_mesh, device))

    axes = [
        MeshAxis.of(DeviceMesh.from_group(group, device.type), device)
        for group in device_mesh.get_all_groups()
    ]
    mesh = ShardMesh(
        axes[-1],
        replicate=axes[0] if len(axes) == 2 else None,
        tensor=None if tp_mesh is None else MeshAxis.of(tp_mesh, device),
    )
    if tp_mesh is not None:
        device_mesh = _with_tensor_dimension(mesh)
    return replace(mesh, shard=replace(mesh.shard, device_mesh=device_mesh))


def _check(device_mesh: DeviceMesh) -> None:
    if not isinstance(device_mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(device_mesh).__name__}.")
    if device_mesh.ndim > 2 or device_mesh.device_type not in ("cpu", "cuda"):
        raise ValueError(
            f"mesh has {device_mesh.ndim} dimensions of {device_mesh.device_type} devices. Pass a "
            "mesh of cuda or cpu devices with one dimension to shard over, or with two, of which "
            "the first replicates. Leave out those of tensor and pipeline parallelism."
        )
    if device_mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh. Pass a mesh that holds it.")


def _mesh_beside(model: nn.Module, tp_mesh: DeviceMesh) -> DeviceMesh:
    """Return the other dimension of the 2-D mesh that `tp_mesh` was taken from."""
    root = _dtensor.root_mesh(model, tp_mesh) or tp_mesh
    names = [n for n in root.mesh_dim_names or () if n not in (tp_mesh.mesh_dim_names or ())]
    if len(names) != 1:
        raise ValueError(
            "this model is already sharded, or split for tensor parallelism. In the second case, "
            'pass the dimensions to shard over, as in mesh=mesh["dp"]; one of size 1 will do.'
        )
    return root[names[0]]


def _with_tensor_dimension(mesh: ShardMesh) -> DeviceMesh:
    """Return the masters' device mesh, with tensor parallelism's dimension before the sharding one.

    DTensor splits by a mesh's dimensions in order, and tensor parallelism has split first. In this
    order, plain `Shard(0)` placements describe rows that both have split.
    """
    members = mesh.members()
    peers = [set(dist.get_process_group_ranks(axis.group)) for axis in mesh.axes]
    # The axes of a true grid have no rank in common but this one.
    axes_cross = len(set().union(*peers)) == 1 + sum(len(ranks) - 1 for ranks in peers)
    if not axes_cross or len(set(mesh.all_gather_object(hash(tuple(members))))) > 1:
        raise ValueError(
            "the model is already sharded over ranks of `mesh`. For tensor parallelism, take both "
            'from one init_device_mesh: parallelize_module(model, mesh["tp"], ...), and then '
            'tsharded.shard(model, mesh=mesh["dp"]).'
        )
    return DeviceMesh.from_group(
        [axis.group for axis in mesh.axes],
        mesh.device.type,
        torch.tensor(members, device="cpu").view([axis.size for axis in mesh.axes]),
        mesh_dim_names=("replica", "tensor", "shard")[-len(mesh.axes) :],
    )


def _world_mesh(gpu: torch.device | None) -> DeviceMesh:
    """Return a mesh of all ranks, and select this rank's GPU. `gpu` is the model's, if any."""
    started = dist.is_initialized()
    if started:
        on_gpu = gpu is not None or "nccl" in dist.get_backend_config()
    else:
        on_gpu = torch.cuda.is_available()
    if on_gpu and not started and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(_local_gpu())
    elif gpu is not None:
        torch.cuda.set_device(gpu)
    elif on_gpu and started and (bound := dist.group.WORLD.bound_device_id):  # type: ignore[union-attr]
        torch.cuda.set_device(bound)  # The group takes no other GPU's tensors.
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
    if backend == "nccl":
        nccl.limit_peer_channels()
    # Without `device_id`, torch 2.16 binds NCCL to the GPU whose index is the local rank. If there
    # is no local rank it takes the rank, which need not be the GPU that this process uses.
    name_gpu = backend == "nccl" and "LOCAL_RANK" not in os.environ
    gpu = torch.device("cuda", torch.cuda.current_device()) if name_gpu else None
    options = None
    if backend == "nccl" and os.environ.get("WORLD_SIZE", "1") == "1":
        # One rank never uses a communicator. torch creates one at once if it is told the GPU, and
        # from 2.16 on unless it is told not to.
        gpu = gpu if gpu is not None and gpu.index else None
        options = dist.ProcessGroupNCCL.Options()
        if hasattr(options, "lazy_init"):
            options.lazy_init = True
    start = partial(dist.init_process_group, backend, device_id=gpu, pg_options=options)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store, rank, world = next(dist.rendezvous("env://"))
        store = attempt_store(store, rank, world)
        start(store=store, rank=rank, world_size=world)
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        start()
    else:
        start(store=dist.HashStore(), rank=0, world_size=1)
    prepare_exit(torch.device("cpu"), owns_group=True)
