"""The manifest: the one file that says which save a folder holds, and what its files contain."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tsharded.checkpoint.errors import damaged, parsing
from tsharded.desync import report_progress

FORMAT = 1
_BLOCK_BYTES = 1 << 20  # Of a file, read at a time.

MANIFEST = "tsharded-manifest.json"
METADATA = ".metadata"

# Each save's files have names of their own, so that it never writes over the one before.
OWN_FILE = re.compile(r"tsharded-([0-9a-f]{16})-(?:\w+\.distcp|state\.json|metadata|manifest)")


def file_name(save_id: str, part: str) -> str:
    return f"tsharded-{save_id}-{part}"


class Digest(NamedTuple):
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    save_id: str
    files: dict[str, Digest]

    def dump(self) -> bytes:
        files = {name: digest._asdict() for name, digest in self.files.items()}
        body = {"format": FORMAT, "id": self.save_id, "files": files}
        return json.dumps(body | {"sha256": _checksum(body)}, indent=1).encode()

    def locate(self, folder: Path, name: str) -> Path:
        """Return the path of a listed file.

        The metadata gets its final name just after the manifest does. If a kill came in between,
        it still has its draft's name.
        """
        draft = folder / file_name(self.save_id, "metadata")
        return draft if name == METADATA and draft.exists() else folder / name

    def verify(self, folder: Path, name: str) -> None:
        """Raise unless the file has the size and the checksum that it was saved with."""
        file = self.locate(folder, name)
        size = size_of(file)
        if size != self.files[name].size:
            raise damaged(file, f"has {size} bytes, but was saved with {self.files[name].size}")
        checksum = hashlib.sha256()
        with file.open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                checksum.update(block)
                report_progress()
        if checksum.hexdigest() != self.files[name].sha256:
            raise damaged(file, "does not have the checksum that it was saved with")


def size_of(file: Path) -> int:
    """Return a file's size, or raise `DamagedCheckpoint` if it is no regular file."""
    if not file.is_file():  # Reading a pipe or a device might never end.
        raise damaged(file, "is missing")
    return file.stat().st_size


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST
    size_of(file)  # It raises if the file is missing.
    with parsing(file):
        body = json.loads(file.read_bytes())
        if body["format"] <= FORMAT:
            return _parse(body)
    raise ValueError(
        f"{file} has format {body['format']}, and this version of tsharded knows formats up to "
        f"{FORMAT}. Upgrade tsharded."
    )


def _parse(body: dict[str, Any]) -> Manifest:
    if body.pop("sha256") != _checksum(body):
        raise ValueError("its own checksum is wrong")
    files = {name: Digest(each["size"], each["sha256"]) for name, each in body["files"].items()}
    for name in files:
        if name != METADATA and not OWN_FILE.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a checkpoint's file")
    if not {METADATA, file_name(body["id"], "state.json")} <= set(files):
        raise ValueError("it lists too few files")
    return Manifest(body["id"], files)


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
