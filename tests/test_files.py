"""Locks and atomic writes. Two descriptors of a file exclude each other, as two processes do."""

import errno
import fcntl
import os
from unittest import mock

import pytest

from tsharded import files


def test_shared_locks_admit_each_other_but_no_exclusive_one(tmp_path):
    path = tmp_path / "lock"
    with path.open("ab") as first, path.open("ab") as second, path.open("ab") as third:
        files.lock(first.fileno())
        with pytest.raises(files.Locked):
            files.lock(second.fileno(), shared=True)
        files.lock(first.fileno(), shared=True)
        files.lock(second.fileno(), shared=True)
        first.close()
        with pytest.raises(files.Locked):
            files.lock(third.fileno(), patience=0.01)
        second.close()
        files.lock(third.fileno())


def test_a_lock_file_that_its_holder_deleted_cannot_be_locked(tmp_path):
    path = tmp_path / "lock"
    with files.lock_file(path):
        with pytest.raises(files.Locked), files.lock_file(path):
            pass
        late = path.open("rb")
    assert not path.exists()
    with late, pytest.raises(files.Locked):
        files.lock(late.fileno())


def test_work_goes_on_where_there_are_no_locks(tmp_path):
    no_locks = mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOLCK, "No locks"))
    with no_locks, files.folder_lock(tmp_path), files.lock_file(tmp_path / "lock"):
        files.atomic_write(tmp_path / "file", b"new", draft=tmp_path / "draft")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    full = mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left"))
    with full, pytest.raises(OSError, match="No space left"):
        files.atomic_write(tmp_path / "file", b"new", draft=tmp_path / "draft")
    assert (tmp_path / "file").read_bytes() == b"old"
