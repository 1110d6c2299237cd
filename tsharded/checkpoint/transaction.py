"""Replaces or removes the checkpoint in a folder, so that a kill at any moment does no harm.

The folder itself is never renamed or emptied: it may be a mount point, or hold the user's files.
"""

import errno
import fcntl
import hashlib
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tsharded.checkpoint import async_save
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
    """A file that is being written, and its checksum so far."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._hash, self.size = stream, hashlib.sha256(), 0

    def write(self, data: bytes | memoryview) -> None:
        self._stream.write(data)
        self._hash.update(data)
        self.size += len(data)

    def finish(self) -> Digest:
        self._stream.flush()
        os.fsync(self._stream.fileno())
        return Digest(self.size, self._hash.hexdigest())


def write_file(file: Path, data: bytes) -> Digest:
    with file.open("xb") as stream:
        output = Output(stream)
        output.write(data)
        return output.finish()


class Transaction:
    """One save, as the first rank sees it. Until `commit`, the folder holds what it held."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.save_id = folder, secrets.token_hex(8)
        self._held = ExitStack()

    def begin(self) -> str:
        new = [each for each in (self.folder, *self.folder.parents) if not each.exists()]
        if not new and not self.folder.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, "it is a file, and a checkpoint is a folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._held.enter_context(_locked(self.folder))
        if new:
            self._held.callback(_remove_if_empty, self.folder)
        for each in new:
            sync(each.parent)
        if _holds_foreign_metadata(self.folder):
            raise FileExistsError(
                errno.EEXIST, f"it holds a {METADATA} that tsharded did not write. Use another path"
            )
        self._tidy()  # First, since what a killed save left may be what fills the disk.
        self._held.callback(self._tidy_quietly)
        return self.save_id

    def commit(self, files: dict[str, Digest], state: bytes, metadata: bytes) -> None:
        name = file_name(self.save_id, "state.json")
        files = files | {
            name: write_file(self.folder / name, state),
            METADATA: write_file(self.folder / file_name(self.save_id, "metadata"), metadata),
        }
        draft = self.folder / file_name(self.save_id, "manifest")
        write_file(draft, Manifest(self.save_id, files).dump())
        sync(self.folder)
        draft.replace(self.folder / MANIFEST)  # This is the moment of the switch.
        self._tidy()

    def close(self) -> None:
        """Unless the save was committed, this takes its files away."""
        self._held.close()

    def _tidy(self) -> None:
        """Finish the switch to the save that the manifest names, and delete all others."""
        current = None
        if (self.folder / MANIFEST).exists():
            try:
                current = read_manifest(self.folder).save_id
            except DamagedCheckpoint:  # Someone may yet want to rescue the files that it named.
                _delete(self.folder, lambda save_id: save_id == self.save_id)
                return
            sync(self.folder)
            with suppress(FileNotFoundError):
                (self.folder / file_name(current, "metadata")).replace(self.folder / METADATA)
                sync(self.folder)
        elif (self.folder / METADATA).exists():  # Likewise: only its manifest is lost.
            _delete(self.folder, lambda save_id: save_id == self.save_id)
            return
        _delete(self.folder, lambda save_id: save_id != current)

    def _tidy_quietly(self) -> None:
        with suppress(OSError):  # It would hide the cause. The next save tries again.
            self._tidy()


def remove(path: str | os.PathLike[str]) -> None:
    """Delete the checkpoint in `path`, whole or not, and the folder if nothing else is in it.

    One process calls this. If it is killed, what remains loads as damaged.
    """
    folder = Path(path).resolve()
    async_save.wait_for(folder)
    if not folder.exists():
        return
    with _locked(folder):
        foreign = _holds_foreign_metadata(folder)
        (folder / MANIFEST).unlink(missing_ok=True)
        if not foreign:
            (folder / METADATA).unlink(missing_ok=True)
        sync(folder)
        _delete(folder, lambda _: True)
    if not Path(path).is_symlink() and folder != Path.cwd():
        _remove_if_empty(folder)


def _holds_foreign_metadata(folder: Path) -> bool:
    file = folder / METADATA
    if not file.is_file():
        return file.exists()
    if OWN_FILE.search(file.read_bytes().decode("latin-1")):
        return False
    # Beside a manifest it is ours and damaged, unless `dcp.save` has written here since.
    return not (folder / MANIFEST).exists() or any(folder.glob("__*.distcp"))


def _delete(folder: Path, unwanted: Callable[[str], bool]) -> None:
    for file in list(folder.iterdir()):
        if (match := OWN_FILE.fullmatch(file.name)) and unwanted(match[1]):
            file.unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(folder: Path) -> None:
    with _opened(folder) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some cannot sync a folder.
                raise


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two jobs in one folder would take each other's files for leftovers."""
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = "another process is saving there. Give each job a folder of its own"
            raise OSError(errno.EBUSY, message, str(folder)) from None
        except OSError:
            pass  # Network file systems may have no locks on folders.
        try:
            yield
        finally:
            with suppress(OSError):  # A child that was forked meanwhile would keep the lock.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
