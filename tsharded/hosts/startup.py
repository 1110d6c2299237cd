"""From the `mesh` that `shard` is given, or from none, to the ranks that share the model."""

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
    model: nn.Module, device_mesh: DeviceMesh | None, split_over: DeviceMesh | None = None
) -> ShardMesh:
    """`split_over` is the mesh of the model's tensor parallelism, if it has any."""
    if isinstance(device_mesh, ShardMesh):  # `plan` brings its own.
        return device_mesh
    if device_mesh is None and split_over is not None:
        device_mesh = _beside(split_over)
    elif device_mesh is None:
        device_mesh = _whole_world(next((p.device for p in model.parameters() if p.is_cuda), None))
    _check(device_mesh)
    on_gpu = device_mesh.device_type == "cuda"
    device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
    prepare_exit(device)
    if device_mesh.ndim == 1 and split_over is None:
        return ShardMesh(MeshAxis.of(device_mesh, device))

    axes = [
        MeshAxis.of(DeviceMesh.from_group(group, device.type), device)
        for group in device_mesh.get_all_groups()
    ]
    mesh = ShardMesh(
        axes[-1],
        replicate=axes[0] if len(axes) == 2 else None,
        tensor=None if split_over is None else MeshAxis.of(split_over, device),
    )
    if split_over is not None:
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


def _beside(split_over: DeviceMesh) -> DeviceMesh:
    """The other dimension of the mesh that tensor parallelism's was taken from."""
    root = _dtensor.root_mesh(split_over)
    names = [n for n in root.mesh_dim_names or () if n not in (split_over.mesh_dim_names or ())]
    if len(names) != 1:
        raise ValueError(
            "this model is already sharded, or split for tensor parallelism. In the second case, "
            'pass the dimensions to shard over, as in mesh=mesh["dp"]; one of size 1 will do.'
        )
    return root[names[0]]


def _with_tensor_dimension(mesh: ShardMesh) -> DeviceMesh:
    """DTensor splits by a mesh's dimensions in order, and tensor parallelism has split first.

    With its dimension before the one that shards, plain `Shard(0)` describes rows that both split.
    """
    members = mesh.members()
    peers = [set(dist.get_process_group_ranks(axis.group)) for axis in mesh.axes]
    crossing = len(set().union(*peers)) == sum(map(len, peers)) - len(peers) + 1
    if not crossing or len(set(mesh.all_gather_object(hash(tuple(members))))) > 1:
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
    # Unless it is told, torch 2.16 binds NCCL to the GPU of the local rank, or else of the rank.
    told = backend == "nccl" and "LOCAL_RANK" not in os.environ
    gpu = torch.device("cuda", torch.cuda.current_device()) if told else None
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
