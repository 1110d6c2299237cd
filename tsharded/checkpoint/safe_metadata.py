"""Reads torch.distributed.checkpoint's `.metadata`, a pickle, without running any of it.

Every class that the file may name is replaced by an inert record. That also lets one version of
torch read what a later one wrote.
"""

import io
import operator
import pickle
from pathlib import Path, PurePath
from typing import Any

import torch

from tsharded.checkpoint.errors import damaged, parsing
from tsharded.checkpoint.index import Box, Chunk, Item
from tsharded.checkpoint.json_codec import DTYPES

_PATHS = {"Path", "PosixPath", "PurePosixPath", "WindowsPath"}
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"},
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,
}


class _Record:
    """Stands for an object of any allowed class, and keeps its arguments or its pickled state."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.state = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, ()):
            return _Record
        if f"{module}.{name}" in DTYPES:
            return DTYPES[f"{module}.{name}"]
        raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")


def read_items(file: Path) -> dict[str, Item]:
    """Return the items that a `.metadata` file lists, by key."""
    with parsing(file):
        metadata = _Unpickler(io.BytesIO(file.read_bytes())).load().state
        places = {}  # Where each chunk lies, by its item's key and its offsets in the tensor.
        for index, place in metadata["storage_data"].items():
            offset = index.state.get("offset")
            offsets = () if offset is None else _size(offset)
            places[index.state["fqn"], offsets] = place.state
        paths = metadata.get("planner_data") or {}
        items = {
            key: _item(key, tuple(paths.get(key, [key])), description.state, places)
            for key, description in metadata["state_dict_metadata"].items()
        }
        names = map(PurePath, {chunk.file for item in items.values() for chunk in item.chunks})
        for name in names:
            if name.is_absolute() or ".." in name.parts:
                raise damaged(file, f"points to {name}, which is outside its folder")
    if any(place.get("transform_descriptors") for place in places.values()):
        raise ValueError(
            f"{file.parent} was written with a stream extension, such as compression. Read it "
            "with torch.distributed.checkpoint.load, and save it again without one."
        )
    return items


def _item(key: str, path: tuple[Any, ...], description: Any, places: dict[Any, Any]) -> Item:
    def chunk(box: Box) -> Chunk:
        place = places[key, box.offsets]
        start, length = _counts([place["offset"], place["length"]])
        return Chunk(box, place["relative_path"], start, length)

    if not description:  # DCP says nothing about a value that is no tensor.
        return Item(path, None, (), (chunk(Box.whole(())),))
    dtype = description["properties"].state[0]
    shape = _size(description["size"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"'{key}' has no dtype")
    boxes = {_box(record) for record in description["chunks"]}
    chunks = tuple(chunk(box) for box in sorted(boxes) if box.numel)
    for box, _, _, length in chunks:
        if box.overlap(Box.whole(shape)) != box or length < box.numel * dtype.itemsize:
            raise ValueError(f"'{key}' has a chunk of an impossible size")
    return Item(path, dtype, shape, chunks)


def _box(record: _Record) -> Box:
    return Box(_size(record.state["offsets"]), _size(record.state["sizes"]))


def _size(record: _Record) -> tuple[int, ...]:
    return _counts(record.state[0])


def _counts(values: Any) -> tuple[int, ...]:
    counts = tuple(map(operator.index, values))
    if any(count < 0 for count in counts):
        raise ValueError("a size is negative")
    return counts
