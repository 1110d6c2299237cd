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
from torch.distributed.tensor import Placement
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from tsharded.checkpoint.index import Box, Chunk, Item


def leaves(state: dict[str, Any]) -> list[tuple[tuple[str | int, ...], Any]]:
    """The items that `dcp.save` would make of `state`, each with its path."""
    flat, paths = flatten_state_dict(state)
    return [(paths[key], value) for key, value in flat.items()]


def view(file: Any, chunk: Chunk) -> IO[bytes]:
    """A part of `file` as a stream, from which `torch.load` reads only what it needs."""
    return _create_file_view(file, chunk.start, chunk.length)  # type: ignore[return-value]


def own_box(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> Box:
    sizes, offsets = compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)
    return Box(tuple(offsets), tuple(sizes))


def dump_metadata(items: Iterable[Item]) -> bytes:
    """The contents of a `.metadata` file."""
    result = metadata.Metadata({}, {}, {}, metadata.StorageMeta(), CURRENT_DCP_VERSION)
    for item in items:
        key = item.key
        result.planner_data[key] = item.path
        result.state_dict_metadata[key] = _describe(item)
        for box, *place in item.chunks:
            index = metadata.MetadataIndex(key, None if item.dtype is None else box.offsets)
            result.storage_data[index] = _StorageInfo(*place)  # type: ignore[arg-type]
    return pickle.dumps(result, protocol=4)


def _describe(item: Item) -> Any:
    if item.dtype is None:
        return metadata.BytesStorageMetadata()
    chunks = [metadata.ChunkStorageMetadata(*map(torch.Size, chunk.box)) for chunk in item.chunks]
    properties = metadata.TensorProperties(item.dtype)
    return metadata.TensorStorageMetadata(properties, torch.Size(item.shape), chunks)
