"""A checkpoint on disk: checks its files, and reads its items without running any code."""

import dataclasses
import errno
import io
import json
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from tsharded.checkpoint import _dcp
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
from tsharded.desync import report_progress


class Reader:
    """Opening checks the small files. The data files are left to `verify`.

    Attributes:
        manifest: None if `dcp.save` wrote the checkpoint, and not tsharded.
        state: The JSON of the values, or nothing if there is no manifest.
    """

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            code = errno.ENOTDIR if folder.exists() else errno.ENOENT
            raise OSError(code, "there is no checkpoint folder at this path", str(folder))
        self.folder, self.state_file = folder, folder / METADATA
        self.manifest: Manifest | None = None
        self.state: dict[str, Any] = {}
        metadata = folder / METADATA
        if (folder / MANIFEST).exists() or not (
            metadata.exists() or any(folder.glob("__*.distcp"))
        ):
            self.manifest = manifest = read_manifest(folder)
            self.state_file = folder / file_name(manifest.save_id, "state.json")
            manifest.verify(folder, METADATA)
            manifest.verify(folder, self.state_file.name)
            with parsing(self.state_file):
                self.state = dict(json.loads(self.state_file.read_bytes()))
            metadata = manifest.locate(folder, METADATA)
        size_of(metadata)
        self.items = read_items(metadata)

        self._chunks: dict[str, dict[Chunk, Item]] = defaultdict(dict)
        for item in self.items.values():
            for chunk in item.chunks:
                self._chunks[chunk.file][chunk] = item
        if self.manifest is None:
            if any(map(OWN_FILE.fullmatch, self._chunks)):
                raise damaged(folder / MANIFEST, "is missing")
        elif unlisted := set(self._chunks) - set(self.manifest.files):
            raise damaged(folder / MANIFEST, f"does not list {min(unlisted)}")

    def verify(self, rank: int, world: int) -> None:
        """Check this rank's share of the data files, so that reading them later cannot fail."""
        names = set(self._chunks).union(self.manifest.files if self.manifest else ())
        for name in sorted(names - {METADATA, self.state_file.name})[rank::world]:
            if self.manifest is not None:
                self.manifest.verify(self.folder, name)
            for chunk, item in self._chunks[name].items():
                if self.manifest is None:
                    self._check_crcs(chunk)
                if item.dtype is not None:
                    self._load(item, chunk, "meta")

    def section(self, name: str) -> Any:
        """A part of `state`, with an `Item` for each tensor."""
        with parsing(self.state_file):
            return decode(
                self.state[name], lambda ref: dataclasses.replace(self.items[ref[0]], kind=ref[1])
            )

    def check_covers(self, item: Item, box: Box) -> None:
        parts = list(item.parts_in(box))
        if sum(part.numel for _, part in parts) != box.numel:
            raise damaged(self.folder / METADATA, f"lacks a part of '{item.key}'")
        for chunk, _ in parts:  # Another rank has verified it, perhaps on another machine.
            self._check_length(chunk)

    def read_into(self, target: torch.Tensor, item: Item, box: Box) -> torch.Tensor:
        """Fill `target` with the part `box` of a tensor, one chunk in memory at a time."""
        for chunk, part in item.parts_in(box):
            target[part.within(box)].copy_(self._load(item, chunk)[part.within(chunk.box)])
        return target

    def read(self, item: Item, box: Box | None = None) -> Any:
        """An item's value on the CPU, or the part `box` of it."""
        if item.dtype is None:
            return self._load(item, item.chunks[0])
        box = box or Box.whole(item.shape)
        self.check_covers(item, box)
        return self.read_into(torch.empty(box.sizes, dtype=item.dtype, device="cpu"), item, box)

    def read_all(self, value: Any) -> Any:
        return replace(value, Item, self.read)

    def _check_length(self, chunk: Chunk) -> None:
        if size_of(self.folder / chunk.file) < chunk.start + chunk.length:
            raise damaged(self.folder / chunk.file, "is cut short")

    @contextmanager
    def _opened(self, chunk: Chunk) -> Iterator[IO[bytes]]:
        self._check_length(chunk)
        with parsing(file := self.folder / chunk.file), file.open("rb") as stream:
            yield _dcp.view(stream, chunk)
        report_progress()

    def _check_crcs(self, chunk: Chunk) -> None:
        """With no manifest there are still the CRCs that `torch.save` writes and never reads."""
        with (
            self._opened(chunk) as data,
            zipfile.ZipFile(io.BytesIO(data.read(chunk.length))) as archive,
        ):
            has_crcs = any(member.CRC for member in archive.infolist())  # They can be turned off.
            if has_crcs and archive.testzip() is not None:
                raise ValueError("a chunk does not have the checksum that it was saved with")

    def _load(self, item: Item, chunk: Chunk, device: str = "cpu") -> Any:
        file = self.folder / chunk.file
        with self._opened(chunk) as data:
            try:
                value = torch.load(data, map_location=device, weights_only=True)
            except pickle.UnpicklingError:  # torch's message advises turning the check off.
                raise damaged(file, f"holds '{item.key}' as a pickle that could run code") from None
            if item.dtype is None:
                return value
            expected = (chunk.box.sizes, item.dtype, torch.strided)
            if (value.shape, value.dtype, value.layout) != expected:
                raise ValueError(f"'{item.key}' is not the tensor that the metadata describes")
            return value.detach()
