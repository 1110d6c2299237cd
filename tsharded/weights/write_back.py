"""Keeps a unit's masters in step with its gathered weights, while its modules hold those."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tsharded._compat import _autograd, _dtensor, _tensors
from tsharded.params.param import ShardedParam
from tsharded.runtime.formats import GatheredStorage
from tsharded.shards.exact import Exact, gather_rows


class WriteLog:
    """What has happened to the weights of one `WriteBack`."""

    def __init__(self, dtypes: set[torch.dtype], marks_freed: bool) -> None:
        self.dtypes = dtypes  # Those that the weights are gathered in.
        self.marks_freed = marks_freed  # Whether `aliases` must be told that their memory is gone.
        self.users = 0  # The calls that have the weights installed.
        self.versions: list[int] = []  # Any other version comes of a write that was not replayed.
        self.exposed: set[int] = set()  # Weights that may be written to with no new version.
        self.written: set[int] = set()  # Since they were last filled.
        # Tensors on the weights' memory, and those computed from them that carry exact rows.
        self.aliases: list[weakref.ref[torch.Tensor]] = []
        self.watched: list[weakref.ref[torch.Tensor]] = []


class ExactWeight(Exact):
    """A gathered weight, whose exact rows are its master."""

    def __init__(self, memory: GatheredStorage, index: int, ledger: WriteLog) -> None:
        self.param: ShardedParam = memory.param
        self.memory = memory.data
        self.rows = self.param.rows
        self.seen = None
        self.index = index
        self.ledger = ledger
        self._tensor = memory.tensor

    @property
    def values(self) -> torch.Tensor:
        return _dtensor.local(self.param.master)

    @property
    def finer(self) -> bool:  # type: ignore[override]
        kept, shown = _dtensor.shard_in(self.param.master).dtype, self.memory.dtype
        return kept != shown and torch.promote_types(kept, shown) != shown

    @property
    def usable(self) -> bool:  # type: ignore[override]
        return self.ledger.users > 0  # Afterwards, an optimizer may have moved the master.

    def whole(self, from_all_ranks: bool = False) -> torch.Tensor:
        if not from_all_ranks:
            return super().whole()
        whole = gather_rows(self.param.master, self.memory.shape)
        return whole.to(self.memory.device, copy=True)

    def write(self, operation: Callable[[], Any]) -> Any:
        before = _tensors.version(self._tensor)
        result = operation()
        self.ledger.versions[self.index] += _tensors.version(self._tensor) - before
        self.ledger.written.add(self.index)
        return result


class WriteBack:
    """Goes with one set of a unit's gathered weights. See Note [Exact rows] in shards/exact.py."""

    def __init__(self, memories: Sequence[GatheredStorage], is_freed: bool) -> None:
        dtypes = {memory.param.dtype for memory in memories}
        self.ledger = WriteLog(dtypes, is_freed and not _tensors.GUARDS_FREED_STORAGE)
        self._memories = memories
        self._tensors = [memory.tensor for memory in memories]
        self.exacts = [
            ExactWeight(memory, index, self.ledger) if memory.editable else None
            for index, memory in enumerate(memories)
        ]
        self.note_versions()

    def note_versions(self) -> None:
        self.ledger.versions = list(map(_tensors.version, self._tensors))

    def refilled(self) -> None:
        if self.ledger.written:
            self.ledger.written = set()
            for exact in filter(None, self.exacts):
                exact.seen = None

    def edited(self) -> list[ShardedParam]:
        return [self._memories[index].param for index in sorted(self.ledger.written)]

    def master_changed(self, index: int) -> None:
        """Show a write that was made to the master itself. Every rank must call this."""
        exact = self.exacts[index]
        if exact is None:
            raise self._memories[index].refusal()
        exact.memory.copy_(exact.whole(from_all_ranks=True))
        exact.seen = None

    def note_write(self, index: int) -> None:
        """For one that moved no version counter of the weight itself."""
        self.ledger.versions[index] -= 1

    def has_unseen_write(self, index: int) -> bool:
        """Whether only its values show that a weight was written to. This waits for the device.

        A write through `.data` is such a one in compiled code, and under tensor parallelism.
        """
        exact, ledger = self.exacts[index], self.ledger
        if exact is None or index in ledger.written or index in ledger.exposed:
            return False
        if not _tensors.has_values(exact.memory):
            return False
        with _autograd.no_autograd():
            shown = exact.memory[exact.rows]
            gathered = exact.values.to(shown.device, shown.dtype)
            return bool(((shown != gathered) & (gathered == gathered)).any())  # NaN is no write.

    def refuse_unseen_writes(self) -> None:
        """After the first run of code that could make them. Later runs must not wait."""
        for index, memory in enumerate(self._memories):
            if self.has_unseen_write(index):
                raise memory.refusal()

    def settle(self) -> None:
        """As a call ends: keep the writes that could not be replayed, or refuse them."""
        ledger = self.ledger
        versions = list(map(_tensors.version, self._tensors))
        if versions == ledger.versions and not ledger.exposed:
            return
        pairs = enumerate(zip(versions, ledger.versions, strict=True))
        changed = {index for index, (now, then) in pairs if now != then}
        exposed, ledger.exposed, ledger.versions = ledger.exposed, set(), versions
        refused = []
        with _autograd.no_autograd():
            for index in sorted(changed | exposed):
                exact = self.exacts[index]
                if exact is None or (index in changed and exact.finer):
                    refused.append(self._memories[index])
                else:
                    ledger.written.add(index)
                    # Under offload, this copy's wait also covers the master's upload.
                    exact.store(exact.current())
        if refused:
            raise refused[0].refusal()
