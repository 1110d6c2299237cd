"""Every use of the private API of torch.distributed.checkpoint, and of DTensor's geometry."""

import pickle
from collections.abc import Iterable, Sequence
from typing import IO, Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.utils import _create_file_view
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from tsharded.checkpoint.index import Box, Chunk, Item
from tsharded.comm.mesh import own_rows


def leaves(state: dict[str, Any]) -> list[tuple[tuple[str | int, ...], Any]]:
    """The items that `dcp.save` would make of `state`, each with its path."""
    flat, paths = flatten_state_dict(state)
    return [(paths[key], value) for key, value in flat.items()]


def view(file: Any, chunk: Chunk) -> IO[bytes]:
    """A part of `file` as a stream, from which `torch.load` reads only what it needs."""
    return _create_file_view(file, chunk.start, chunk.length)  # type: ignore[return-value]


def own_box(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> Box:
    """This rank's part of a DTensor with that shape and those placements."""
    coordinate = mesh.get_coordinate()
    if coordinate is None or any(type(each) not in (Shard, Replicate) for each in placements):
        # torch's function knows every placement, but is too slow to call for every tensor.
        own_shape, starts = compute_local_shape_and_global_offset(
            torch.Size(shape), mesh, placements
        )
        return Box(tuple(starts), tuple(own_shape))
    offsets = [0] * len(shape)
    sizes = list(shape)
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, Shard):
            own = own_rows(sizes[placement.dim], coordinate[mesh_dim], mesh.size(mesh_dim))
            offsets[placement.dim] += own.start
            sizes[placement.dim] = own.stop - own.start
    return Box(tuple(offsets), tuple(sizes))


def box_of(tensor: torch.Tensor) -> Box:
    """This rank's part of a DTensor, or all of any other tensor."""
    if isinstance(tensor, DTensor):
        return own_box(tensor.shape, tensor.device_mesh, tensor.placements)
    return Box.whole(tensor.shape)


def dump_metadata(items: Iterable[Item]) -> bytes:
    """The contents of a `.metadata` file."""
    result = metadata.Metadata({}, {}, {}, metadata.StorageMeta(), CURRENT_DCP_VERSION)
    for item in items:
        key = item.key
        result.planner_data[key] = item.path
        result.state_dict_metadata[key] = _describe(item)
        for chunk in item.chunks:
            index = metadata.MetadataIndex(key, None if item.dtype is None else chunk.box.offsets)
            result.storage_data[index] = _StorageInfo(chunk.file, chunk.start, chunk.length)
    return pickle.dumps(result, protocol=4)


def _describe(item: Item) -> metadata.STORAGE_TYPES:
    if item.dtype is None:
        return metadata.BytesStorageMetadata()
    chunks = [
        metadata.ChunkStorageMetadata(torch.Size(chunk.box.offsets), torch.Size(chunk.box.sizes))
        for chunk in item.chunks
    ]
    properties = metadata.TensorProperties(item.dtype)
    return metadata.TensorStorageMetadata(properties, torch.Size(item.shape), chunks)
