"""Carries writes from a unit's gathered weights to its masters, and the other way.

A write through a weight's own methods is repeated on the master as it happens: see Note [ExactRows
rows] in shards/exact.py. This file deals with the rest. As a call ends, it looks for writes that
went round those methods, and keeps each or refuses it.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tsharded._compat import _autograd, _dtensor, _tensors
from tsharded.params.param import ShardedParam
from tsharded.shards.exact import ExactRows, gather_rows
from tsharded.weights.storage import DenseStorage, GatheredStorage


class WriteLog:
    """What has happened to one set of gathered weights. Each of their tensors can reach it."""

    def __init__(self, dtypes: set[torch.dtype], marks_freed: bool) -> None:
        self.dtypes = dtypes  # Those that the weights are gathered in.
        self.users = 0  # How many calls have the weights installed.
        self.versions: list[int] = []  # Any other version comes of a write that was not repeated.
        self.exposed: set[int] = set()  # Weights whose `.data` was taken, which has no version.
        self.written: set[int] = set()  # Since the weights were last filled.
        # The tensors on the weights' memory, if they must be told when that is freed.
        self.aliases: list[weakref.ref[torch.Tensor]] = []
        self._marks_freed = marks_freed
        # The tensors that were computed from the weights, and carry exact rows of their own.
        self.watched: list[weakref.ref[torch.Tensor]] = []

    def note_aliases(self, tensors: Iterable[torch.Tensor]) -> None:
        if self._marks_freed:
            self.aliases += map(weakref.ref, tensors)


class ExactWeight(ExactRows):
    """A gathered weight, whose exact rows are its master."""

    def __init__(self, storage: DenseStorage, index: int, log: WriteLog) -> None:
        self.param: ShardedParam = storage.param
        self.memory = storage.data
        self.rows = self.param.rows
        self.seen = None
        self.index = index
        self.log = log
        self._tensor = storage.tensor

    @property
    def values(self) -> torch.Tensor:
        return _dtensor.local(self.param.master)

    @property
    def finer(self) -> bool:  # type: ignore[override]
        kept = _dtensor.shard_in(self.param.master).dtype
        shown = self.memory.dtype
        return kept != shown and torch.promote_types(kept, shown) != shown

    @property
    def usable(self) -> bool:  # type: ignore[override]
        return self.log.users > 0  # Afterwards, an optimizer may have changed the master.

    def whole(self, from_all_ranks: bool = False) -> torch.Tensor:
        if not from_all_ranks:
            return super().whole()
        whole = gather_rows(self.param.master, self.memory.shape)
        return whole.to(self.memory.device, copy=True)

    def write(self, operation: Callable[[], Any]) -> Any:
        before = _tensors.version(self._tensor)
        result = operation()
        self.log.versions[self.index] += _tensors.version(self._tensor) - before
        self.log.written.add(self.index)
        return result


class WriteBack:
    """Goes with one set of a unit's gathered weights."""

    def __init__(self, storages: Sequence[GatheredStorage], will_be_freed: bool) -> None:
        dtypes = {storage.param.dtype for storage in storages}
        self.log = WriteLog(dtypes, will_be_freed and not _tensors.GUARDS_FREED_STORAGE)
        self._storages = storages
        self._tensors = [storage.tensor for storage in storages]
        # None for a weight whose format takes no writes.
        self.exacts = [
            ExactWeight(storage, index, self.log)
            if isinstance(storage, DenseStorage) and storage.editable
            else None
            for index, storage in enumerate(storages)
        ]
        self.note_versions()

    def note_versions(self) -> None:
        self.log.versions = list(map(_tensors.version, self._tensors))

    def refilled(self) -> None:
        """An all-gather is replacing the weights' values, so earlier writes are no longer news."""
        if self.log.written:
            self.log.written = set()
            for exact in filter(None, self.exacts):
                exact.seen = None

    def edited(self) -> list[ShardedParam]:
        return [self._storages[index].param for index in sorted(self.log.written)]

    def master_changed(self, index: int) -> None:
        """Copy a write that was made to the master itself. Every rank must call this."""
        exact = self.exacts[index]
        if exact is None:
            raise self._storages[index].write_error()
        exact.memory.copy_(exact.whole(from_all_ranks=True))
        exact.seen = None

    def note_write(self, index: int) -> None:
        """Have `settle` find a write that moved no version counter of the weight itself."""
        self.log.versions[index] -= 1

    def has_unseen_write(self, index: int) -> bool:
        """Whether only its values show that a weight was written to. This waits for the device.

        A write through `.data` is such a one in compiled code, and under tensor parallelism.
        """
        exact = self.exacts[index]
        if exact is None or index in self.log.written or index in self.log.exposed:
            return False
        if not _tensors.has_values(exact.memory):
            return False
        with _autograd.no_autograd():
            shown = exact.memory[exact.rows]
            gathered = exact.values.to(shown.device, shown.dtype)
            return bool(((shown != gathered) & (gathered == gathered)).any())  # NaN is no write.

    def refuse_unseen_writes(self) -> None:
        """Call this after the first run of code that could make them. Later runs must not wait."""
        for index, storage in enumerate(self._storages):
            if self.has_unseen_write(index):
                raise storage.write_error()

    def settle(self) -> None:
        """Copy to the masters the writes that were not repeated there, or else refuse them.

        Copying a bf16 weight would round its fp32 master, so such a write is refused.
        """
        log = self.log
        versions = list(map(_tensors.version, self._tensors))
        if versions == log.versions and not log.exposed:
            return
        pairs = enumerate(zip(versions, log.versions, strict=True))
        changed = {index for index, (now, then) in pairs if now != then}
        suspects = sorted(changed | log.exposed)
        log.exposed = set()
        log.versions = versions
        refused = []
        with _autograd.no_autograd():
            for index in suspects:
                exact = self.exacts[index]
                if exact is None or (index in changed and exact.finer):
                    refused.append(self._storages[index])
                else:
                    log.written.add(index)
                    # Under offload, this copy's wait also covers the master's upload.
                    exact.store(exact.current())
        if refused:
            raise refused[0].write_error()
