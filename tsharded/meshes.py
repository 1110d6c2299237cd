"""From the `mesh` that `shard` is given, or from none, to the ranks that share the model."""

import dataclasses
import os
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tsharded import _torch, nccl, tensor_parallel
from tsharded.agreement import prepare_exit
from tsharded.ranks import Ranks, along
from tsharded.restarts import fresh_part


def find_ranks(model: nn.Module, mesh: DeviceMesh | None) -> Ranks:
    if isinstance(mesh, Ranks):  # `plan` brings its own.
        return mesh
    split_over = tensor_parallel.mesh_of(model)
    if mesh is None and split_over is not None:
        mesh = _beside(split_over)
    elif mesh is None:
        mesh = _whole_world(next((p.device for p in model.parameters() if p.is_cuda), None))
    _check(mesh)
    on_gpu = mesh.device_type == "cuda"
    device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
    prepare_exit(device)
    if mesh.ndim == 1 and split_over is None:
        return along(mesh, device)

    *outer, ranks = (
        along(DeviceMesh.from_group(group, device.type), device) for group in mesh.get_all_groups()
    )
    replicas = outer[0] if outer else None
    if split_over is None:
        return dataclasses.replace(ranks, mesh=mesh, replicas=replicas)
    ranks = dataclasses.replace(ranks, replicas=replicas, tensor=along(split_over, device))
    return dataclasses.replace(ranks, mesh=_with_tensor_dimension(ranks))


def _check(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}.")
    if mesh.ndim > 2 or mesh.device_type not in ("cpu", "cuda"):
        raise ValueError(
            f"mesh has {mesh.ndim} dimensions of {mesh.device_type} devices. Pass a mesh of cuda "
            "or cpu devices with one dimension to shard over, or with two, of which the first "
            "replicates. Leave out those of tensor and pipeline parallelism."
        )
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh. Pass a mesh that holds it.")


def _beside(split_over: DeviceMesh) -> DeviceMesh:
    """The other dimension of the mesh that tensor parallelism's was taken from."""
    root = _torch.root_mesh(split_over)
    names = [n for n in root.mesh_dim_names or () if n not in (split_over.mesh_dim_names or ())]
    if len(names) != 1:
        raise ValueError(
            "this model is already sharded, or split for tensor parallelism. In the second case, "
            'pass the dimensions to shard over, as in mesh=mesh["dp"]; one of size 1 will do.'
        )
    return root[names[0]]


def _with_tensor_dimension(ranks: Ranks) -> DeviceMesh:
    """DTensor splits by a mesh's dimensions in order, and tensor parallelism has split first.

    With its dimension before the one that shards, plain `Shard(0)` describes rows that both split.
    """
    crowd = ranks.crowd
    members = crowd.members()
    peers = [set(dist.get_process_group_ranks(axis.group)) for axis in crowd.axes]
    crossing = len(set().union(*peers)) == sum(map(len, peers)) - len(peers) + 1
    if not crossing or len(set(crowd.exchange(hash(tuple(members))))) > 1:
        raise ValueError(
            "the model is already sharded over ranks of `mesh`. For tensor parallelism, take both "
            'from one init_device_mesh: parallelize_module(model, mesh["tp"], ...), and then '
            'tsharded.shard(model, mesh=mesh["dp"]).'
        )
    return DeviceMesh.from_group(
        [axis.group for axis in crowd.axes],
        ranks.device.type,
        torch.tensor(members, device="cpu").view([axis.world for axis in crowd.axes]),
        mesh_dim_names=("replica", "tensor", "shard")[-len(crowd.axes) :],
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
        store = fresh_part(store, rank, world)
        start(store=store, rank=rank, world_size=world)
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        start()
    else:
        start(store=dist.HashStore(), rank=0, world_size=1)
    prepare_exit(torch.device("cpu"), owns_group=True)
