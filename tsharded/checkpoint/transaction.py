"""Replaces the checkpoint in a folder, so that a kill at any moment does no harm.

Each save writes files with names of its own beside the old ones, and renaming its manifest into
place is the switch. The folder itself is never renamed or emptied: it may be a mount point, or hold
the user's files.
"""

import errno
import hashlib
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from tsharded import files
from tsharded.checkpoint.errors import DamagedCheckpoint
from tsharded.checkpoint.manifest import (
    MANIFEST,
    METADATA,
    OWN_FILE,
    Digest,
    Manifest,
    file_name,
    read_manifest,
)
from tsharded.hosts.group import HostGroup


def agreed_folder(hosts: HostGroup, path: str | os.PathLike[str]) -> Path:
    """Return the one folder that all ranks mean by `path`, safe from a later `chdir`."""

    def resolve() -> Path:
        if isinstance(path, str) and (not path or "://" in path):
            raise ValueError(f"the path {path!r} is not a folder on a mounted file system.")
        return Path(path).resolve()

    def explain(first: Path, rank: int, other: Path) -> ValueError:
        return ValueError(
            f"rank 0 was given the path {first}, but rank {rank} was given {other}. "
            "A checkpoint is one folder: pass the same path on every rank."
        )

    return hosts.assert_same(resolve, explain)


class Output:
    """Writes to a file, and keeps the size and the checksum of what it has written."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._hash = hashlib.sha256()
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        self._stream.write(data)
        self._hash.update(data)
        self.size += len(data)

    def digest(self) -> Digest:
        return Digest(self.size, self._hash.hexdigest())


def write_file(file: Path, data: bytes) -> Digest:
    with files.synced_file(file) as stream:
        output = Output(stream)
        output.write(data)
    return output.digest()


class Transaction:
    """Rank 0's part in one save. Until `commit`, the folder holds the checkpoint that it held."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.save_id = secrets.token_hex(8)
        self._cleanup = ExitStack()

    def begin(self) -> str:
        """Create and lock the folder, and return the id that names this save's files."""
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, "it is a file, and a checkpoint is a folder")
        is_new = files.make_folder(self.folder)
        try:
            # Two jobs in one folder would take each other's files for leftovers, and delete them.
            self._cleanup.enter_context(files.folder_lock(self.folder))
        except files.Locked:
            message = "another process is saving there. Give each job a folder of its own"
            raise OSError(errno.EBUSY, message, str(self.folder)) from None
        if is_new:
            self._cleanup.callback(_remove_if_empty, self.folder)
        if _holds_foreign_metadata(self.folder):
            raise FileExistsError(
                errno.EEXIST, f"it holds a {METADATA} that tsharded did not write. Use another path"
            )
        self._tidy()  # Before any writing, since what a killed save left may be filling the disk.
        self._cleanup.callback(self._tidy_quietly)
        return self.save_id

    def commit(self, data_files: dict[str, Digest], state: bytes, metadata: bytes) -> None:
        """Write the small files, and switch the folder over to this save."""
        state_file = self._own_file("state.json")
        digests = data_files | {
            state_file.name: write_file(state_file, state),
            METADATA: write_file(self._own_file("metadata"), metadata),
        }
        files.sync_folder(self.folder)  # A power cut must not keep the manifest without its files.
        manifest = Manifest(self.save_id, digests).dump()
        files.atomic_write(self.folder / MANIFEST, manifest, draft=self._own_file("manifest"))
        self._tidy()

    def close(self) -> None:
        """Unlock the folder. If the save was not committed, delete its files first."""
        self._cleanup.close()

    def _own_file(self, part: str) -> Path:
        return self.folder / file_name(self.save_id, part)

    def _tidy(self) -> None:
        """Finish the switch to the save that the manifest names, and delete all other saves."""
        if not (self.folder / MANIFEST).exists() and not (self.folder / METADATA).exists():
            _delete_saves(self.folder, lambda _: True)  # None was ever committed.
            return
        try:
            current = read_manifest(self.folder).save_id
        except DamagedCheckpoint:
            # The manifest is damaged or lost. Someone may want to rescue the files that it named.
            _delete_saves(self.folder, lambda save_id: save_id == self.save_id)
            return
        # If a save was killed just after its switch, that may not be on disk yet.
        files.sync_folder(self.folder)
        with suppress(FileNotFoundError):
            files.rename(self.folder / file_name(current, "metadata"), self.folder / METADATA)
        _delete_saves(self.folder, lambda save_id: save_id != current)

    def _tidy_quietly(self) -> None:
        with suppress(OSError):  # It would hide why the save failed. The next save tries again.
            self._tidy()


def _holds_foreign_metadata(folder: Path) -> bool:
    """Whether something other than tsharded, such as `dcp.save`, has written `.metadata` here."""
    file = folder / METADATA
    if not file.is_file():
        return file.exists()
    if OWN_FILE.search(file.read_bytes().decode("latin-1")):
        return False
    # Beside a manifest it is ours and damaged, unless `dcp.save` has written here since.
    return not (folder / MANIFEST).exists() or any(folder.glob("__*.distcp"))


def _delete_saves(folder: Path, is_unwanted: Callable[[str], bool]) -> None:
    """Delete the files of each save whose id `is_unwanted`."""
    for file in list(folder.iterdir()):
        match = OWN_FILE.fullmatch(file.name)
        if match and is_unwanted(match[1]):
            file.unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
