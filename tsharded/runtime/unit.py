"""A unit: parameters that are gathered and freed together, and the memory that they fill."""

import operator
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _autograd, _dtensor, _modules, _tensors
from tsharded.params.param import ShardedParam
from tsharded.runtime.formats import GatherLayout, Landings
from tsharded.runtime.identity import IdentitySnapshot
from tsharded.weights.tensor import mark_freed, mark_restored
from tsharded.weights.write_back import WriteBack

Tensors = Sequence[torch.Tensor]

_requires_grad = operator.attrgetter("requires_grad")
_REMEMBERED_CALLS = 64  # More `gathered` blocks than any forward leaves waiting for a backward.


class GatheredWeights:
    """A unit's gathered tensors, which are filled and freed together."""

    alive: ClassVar[weakref.WeakSet["GatheredWeights"]] = weakref.WeakSet()  # For counting memory.

    def __init__(self, cargo: GatherLayout, device: torch.device, tracked: bool) -> None:
        self.cargo = cargo
        self._versions: list[int] = []
        self._freed = False
        with _autograd.no_autograd():
            self.memories = cargo.allocate(device)
        self.tensors = [memory.tensor for memory in self.memories]
        self.loan = WriteBack(self.memories, is_freed=tracked)
        self.storages = {_tensors.storage_id(tensor) for tensor in self.tensors}
        # Pinned weights may be read at times that no hook announces. They are never freed, and
        # go when the last reference to them does.
        self.pinned = not tracked
        self.tracked = tracked
        self.landings: Landings | None = None  # If a gather can fill all of them in place.
        # Aliases that an earlier backward is done with, and the masters' attributes that they have.
        self.leaves: tuple[list[Any], list[Any]] | None = None
        self.holders: weakref.WeakSet[Any] = weakref.WeakSet()
        self.alive.add(self)

    @property
    def idle(self) -> bool:
        """Whether nothing reads them, so that a collective may write into them."""
        return not self.holders and not (self.pinned and self._versions)

    def restore(self) -> None:
        if self._freed:
            self._freed = False
            try:
                for memory in self.memories:
                    memory.restore()
            except BaseException:  # Out of memory: all or none must have it.
                self.free()
                raise
            mark_restored(self.loan.ledger)

    def prepare(self) -> None:
        """Before they are filled."""
        self.restore()
        self.loan.refilled()
        versions = list(map(_tensors.version, self.cargo.masters))
        if versions != self._versions:
            changes = zip(self.memories, self._versions, versions, strict=False)
            stale = [t for memory, then, now in changes if then != now for t in memory.saved]
            # A graph that saved the old values now refuses to run, as it would unsharded.
            torch.autograd.graph.increment_version(stale)
            self._versions = versions
            self.loan.note_versions()

    def free(self) -> None:
        if self.pinned or self._freed:
            return
        self._freed = True
        mark_freed(self.loan.ledger)
        for memory in self.memories:
            memory.free()


class Unit:
    def __init__(self, index: int, path: str, params: Sequence[ShardedParam], world: int) -> None:
        self.index = index
        self.path = path  # Empty for the root.
        self.params = tuple(params)
        self.exact = GatherLayout(params, world)  # For `gathered`.
        self.cargo = self.exact  # For the unit's own calls, which may make do with less.
        self.masters = self.exact.masters
        self.sends_directly = world > 1 and any(param.direct for param in params)
        self.much_tied = {p for p in params if len(p.places) > 2 and p.dtype.is_floating_point}
        self.user: Any = None  # Whoever's tensors the modules hold now; None for the masters.
        places = [(*place, index) for index, param in enumerate(params) for place in param.places]
        self._places = _modules.ParamBindings(places)
        self._splits = {index: param.split for index, param in enumerate(params) if param.split}
        self._has_run = False
        # Each user, its tensors, and those as the modules see them.
        self._installed: list[tuple[Any, Tensors, Tensors]] = [(None, self.masters, self.masters)]
        self._put()
        self._flags: list[bool] = []  # With `_shards`, what `_trainable` was found from.
        self._shards = IdentitySnapshot()
        self._trainable: dict[ShardedParam, torch.Tensor] = {}
        self._shared: weakref.ref[GatheredWeights] | None = None
        self._spare: GatheredWeights | None = None
        # The autograd nodes that were made during its latest untracked calls, by their numbers.
        # They are not dropped with their graphs, since ranks collect garbage at different times.
        self.untracked: deque[tuple[range, GatherLayout]] = deque(maxlen=_REMEMBERED_CALLS)
        self.retired_at = 0  # Nodes before this one may have weights that new calls do not share.

    def __getstate__(self) -> dict[str, Any]:
        fresh: deque[Any] = deque(maxlen=_REMEMBERED_CALLS)
        return vars(self) | {"_shared": None, "_spare": None, "untracked": fresh, "retired_at": 0}

    def weights(self, cargo: GatherLayout, device: torch.device, tracked: bool) -> GatheredWeights:
        """Memory to gather into.

        All calls that autograd tracks share theirs. Then any number of forwards hold one copy,
        and a recomputed forward saves the storages that the original's backward refills.
        """
        if not tracked:
            return GatheredWeights(cargo, device, tracked=False)
        weights = self._shared() if self._shared else None
        if weights is None:
            weights = GatheredWeights(cargo, device, tracked=True)
            self._shared = weakref.ref(weights)
        return weights

    def take(self, weights: GatheredWeights) -> None:
        """`weights` are about to have memory, which must go if their graph does."""
        if self._spare is weights:
            self._spare = None

    def free(self, weights: GatheredWeights) -> None:
        """Without their memory, they are worth keeping for the next step."""
        weights.free()
        if not weights.pinned:
            self._spare = weights

    def retire(self, weights: GatheredWeights) -> None:
        """Keep later calls from sharing `weights`."""
        if self._shared and self._shared() is weights:
            self._shared, self.retired_at = None, _autograd.sequence_number()

    def install(self, user: Any, tensors: Sequence[torch.Tensor]) -> None:
        shown = list(tensors) if self._splits else tensors
        for index, split in self._splits.items():
            if _tensors.is_plain(tensors[index]):  # An fp8 layer sees to the split itself.
                with torch.inference_mode(False), torch.enable_grad():  # For a version counter.
                    shown[index] = split.wrap(tensors[index])  # type: ignore[index]
        self._installed.append((user, tensors, shown))
        self._put()

    def uninstall(self, tensors: Sequence[torch.Tensor]) -> None:
        self._installed = [entry for entry in self._installed if entry[1] is not tensors]
        self._put()

    def show_splits_as(self, cls: type[DTensor]) -> None:
        """Set the class of the installed weights that tensor parallelism has split."""
        user, tensors, shown = self._installed[-1]
        for index in self._splits if user is not None else ():
            if shown[index] is not tensors[index]:
                shown[index].__class__ = cls

    def settle(self, tensors: Sequence[Any], loan: WriteBack, in_forward: bool) -> None:
        """As a call or a `gathered` block ends: keep or refuse the writes to its `tensors`."""
        for index in self._splits:
            # A write to a DTensor moves no version counter of the tensor inside it.
            shown = next(entry[2][index] for entry in self._installed if entry[1] is tensors)
            if shown is not tensors[index] and (
                _tensors.version(shown) or (not in_forward and loan.has_unseen_write(index))
            ):
                loan.note_write(index)
        loan.settle()
        if self._splits and in_forward and not self._has_run:
            self._has_run = True
            loan.refuse_unseen_writes()

    def master_changed(self, index: int) -> None:
        """The gathered weights that are in use must show a write that was made to a master."""
        loans = (getattr(user, "loan", None) for user, _, _ in self._installed)
        with _autograd.no_autograd():
            for loan in dict.fromkeys(filter(None, loans)):
                loan.master_changed(index)

    def trainable(self) -> dict[ShardedParam, torch.Tensor]:
        """The masters that want a gradient, once all are checked to be ready for a gather."""
        with _tensors.no_torch_function():
            flags = list(map(_requires_grad, self.masters))
            shards = list(map(_dtensor.shard_in, self.masters))
            if flags != self._flags or not self._shards.are(shards):
                for param in self.params:
                    param.check_ready()
                self._trainable = {p: p.master for p in self.params if p.master.requires_grad}
                self._flags, self._shards = (
                    flags,
                    IdentitySnapshot(list(map(_dtensor.shard_in, self.masters))),
                )
        return self._trainable

    def check_held(self) -> None:
        """The modules must hold what they were last given."""
        if (index := self._places.first_not_held(self._installed[-1][2])) is not None:
            raise RuntimeError(
                f"'{self.params[index].path}' was replaced or removed after tsharded.shard(). "
                "Change the model before sharding it, and load weights in place: with "
                "tsharded.load_full_state_dict, or load_state_dict without assign=True."
            )

    def _put(self) -> None:
        self.user, _, tensors = self._installed[-1]
        self._places.put(tensors)
