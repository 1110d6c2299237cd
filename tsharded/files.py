"""Writes that survive a kill or a power cut, and locks that keep a second process out of a folder.

A rename is atomic, so a file that is written under a draft's name and then renamed is never seen
half written. That is enough for a kill. A power cut also loses whatever is not yet on disk, in any
order. So a file is synced before it is renamed, and its folder afterwards, since a file's name is
part of its folder's data.
"""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_SECONDS_BETWEEN_TRIES = 0.05


def atomic_write(path: Path, data: bytes, draft: Path) -> None:
    """Replace the file `path` in one step, by way of `draft` on the same file system."""
    with synced_file(draft) as file:
        file.write(data)
    rename(draft, path)


@contextmanager
def synced_file(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing. Its contents are on disk when the block has ended."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def rename(source: Path, target: Path) -> None:
    """Rename a file or a folder, over `target` if that exists, and put the new name on disk."""
    source.replace(target)
    sync_folder(target.parent)


def make_folder(folder: Path) -> bool:
    """Create `folder` and its parents, and put their names on disk. Return whether it is new."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync_folder(each.parent)
    return bool(missing)


def sync_file(path: Path) -> None:
    """Put on disk the contents of a file that other code has written."""
    with _opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Put on disk the names that were added to `folder` or removed from it."""
    try:
        with _opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder. Nor can a user who may not list it.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


class Locked(OSError):
    """Another process holds the lock."""


def lock(descriptor: int, *, shared: bool = False, patience: float = 0.0) -> None:
    """Lock an open file or folder until it is closed, as it is when its process dies.

    A second call on the same descriptor changes between an exclusive and a shared lock.

    Raises:
        Locked: Another process still holds it after `patience` seconds.
        OSError: Any other one means that this file system has no locks.
    """
    is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            break
        except OSError as error:
            # SMB reports a held lock on a file as EACCES.
            is_held = error.errno == errno.EAGAIN or (is_file and error.errno == errno.EACCES)
            if not is_held:
                raise
        if time.monotonic() >= deadline:
            raise Locked
        time.sleep(_SECONDS_BETWEEN_TRIES)
    # The last holder may have deleted the file since we opened it. A third process could then lock
    # a new file of that name, and this lock would not keep it out.
    if is_file and os.fstat(descriptor).st_nlink == 0:
        raise Locked


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Hold an exclusive lock on `folder` itself, or raise `Locked`."""
    with _opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor, _held(descriptor):
        yield


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on a file that exists only meanwhile, or raise `Locked`.

    NFS shows other machines a lock on a file, which it does not do for a folder.
    """
    with _opened(path, os.O_RDWR | os.O_CREAT) as descriptor, _held(descriptor):
        try:
            yield
        finally:
            with suppress(OSError):  # A file that stays does no harm: the next holder reuses it.
                path.unlink()


@contextmanager
def _held(descriptor: int) -> Iterator[None]:
    """Hold an exclusive lock. On a file system that has no locks, go on without one."""
    try:
        lock(descriptor)
    except Locked:
        raise
    except OSError:
        pass
    try:
        yield
    finally:
        # Closing is not enough. A child that was forked meanwhile, such as a data loader's worker,
        # has a copy of the descriptor, which would keep the lock.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
