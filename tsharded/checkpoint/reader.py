"""A checkpoint on disk: checks its files, and reads its items without running any code."""

import errno
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from tsharded.checkpoint.chunks import ChunkReader
from tsharded.checkpoint.errors import damaged, parsing
from tsharded.checkpoint.index import Box, Chunk, Item
from tsharded.checkpoint.json_codec import decode, replace
from tsharded.checkpoint.manifest import (
    MANIFEST,
    METADATA,
    OWN_FILE,
    Manifest,
    file_name,
    read_manifest,
    size_of,
)
from tsharded.checkpoint.safe_metadata import read_items


class Reader:
    """Making one checks the small files. The data files are left to `verify`.

    Attributes:
        manifest: None if `dcp.save` wrote the checkpoint, and not tsharded.
        state: The contents of `state.json`. It is empty if there is no manifest.
        state_file: The file to blame if the state is not valid.
        items: What `.metadata` lists, by key.
    """

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            code = errno.ENOTDIR if folder.exists() else errno.ENOENT
            raise OSError(code, "there is no checkpoint folder at this path", str(folder))
        self.folder = folder
        self.manifest: Manifest | None = None
        self.state: dict[str, Any] = {}
        self.state_file = folder / METADATA
        metadata = folder / METADATA
        looks_like_dcp = metadata.exists() or any(folder.glob("__*.distcp"))
        if (folder / MANIFEST).exists() or not looks_like_dcp:
            self.manifest = read_manifest(folder)
            self.state_file = folder / file_name(self.manifest.save_id, "state.json")
            self.manifest.verify(folder, METADATA)
            self.manifest.verify(folder, self.state_file.name)
            with parsing(self.state_file):
                self.state = dict(json.loads(self.state_file.read_bytes()))
            metadata = self.manifest.locate(folder, METADATA)
        size_of(metadata)  # It raises if the file is missing.
        self.items = read_items(metadata)

        self._data = ChunkReader(folder)
        self._chunks_by_file: dict[str, dict[Chunk, Item]] = defaultdict(dict)
        for item in self.items.values():
            for chunk in item.chunks:
                self._chunks_by_file[chunk.file][chunk] = item
        self._check_manifest_lists_data_files()

    def _check_manifest_lists_data_files(self) -> None:
        names = set(self._chunks_by_file)
        if self.manifest is None:
            if any(OWN_FILE.fullmatch(name) for name in names):
                raise damaged(self.folder / MANIFEST, "is missing")
            return
        unlisted = names - set(self.manifest.files)
        if unlisted:
            raise damaged(self.folder / MANIFEST, f"does not list {min(unlisted)}")

    def close(self) -> None:
        self._data.close()

    def verify(self, rank: int, world_size: int) -> None:
        """Check this rank's share of the data files, so that reading them later cannot fail."""
        names = set(self._chunks_by_file if self.manifest is None else self.manifest.files)
        data_files = sorted(names - {METADATA, self.state_file.name})
        for name in data_files[rank::world_size]:
            if self.manifest is not None:
                self.manifest.verify(self.folder, name)
            for chunk, item in self._chunks_by_file[name].items():
                if self.manifest is None:
                    self._data.check_crcs(chunk)
                if item.dtype is not None:
                    self._data.check_tensor(item, chunk)

    def section(self, name: str) -> Any:
        """Return a part of `state`, with an `Item` in the place of each tensor."""

        def item_of(reference: list[str]) -> Item:
            key, kind = reference
            return self.items[key]._replace(kind=kind)

        with parsing(self.state_file):
            return decode(self.state[name], item_of)

    def check_covers(self, item: Item, box: Box) -> None:
        """Raise unless all of the part `box` of a tensor is there to be read."""
        parts = item.parts_in(box)
        if sum(part.numel for _, part in parts) != box.numel:
            raise damaged(self.folder / METADATA, f"lacks a part of '{item.key}'")
        # The rank that verified a file may be on another machine, whose copy could be longer.
        for chunk, _ in parts:
            self._data.check_length(chunk)

    def read_into(self, target: torch.Tensor, item: Item, box: Box) -> torch.Tensor:
        """Fill `target` with the part `box` of a tensor, with one chunk in memory at a time."""
        for chunk, part in item.parts_in(box):
            source = self._data.read(item, chunk)
            _part_of(target, box, part).copy_(_part_of(source, chunk.box, part))
            del source
        return target

    def read(self, item: Item, box: Box | None = None) -> Any:
        """Return an item's value on the CPU, or the part `box` of it."""
        if item.dtype is None:
            return self._data.read(item, item.chunks[0])
        box = box or Box.whole(item.shape)
        self.check_covers(item, box)
        return self.read_into(torch.empty(box.sizes, dtype=item.dtype, device="cpu"), item, box)

    def read_all(self, value: Any) -> Any:
        """Return nested containers with each `Item` replaced by its value."""
        return replace(value, Item, self.read)


def _part_of(tensor: torch.Tensor, box: Box, part: Box) -> torch.Tensor:
    """The view of `part` in a tensor that holds `box`."""
    return tensor if part == box else tensor[part.within(box)]
