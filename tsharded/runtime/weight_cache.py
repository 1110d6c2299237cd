"""Owns gathered weights: it alone decides when they have memory, and when that is freed.

Note [The life of gathered weights]
A unit's weights have memory for as long as something has a `Hold` on them.

                  an all-gather starts              backward may read them
        FREED ------------------------> HELD --------------------------------> UNMANAGED
          ^                               |         where no hook runs first
          +-------------------------------+
              the last hold is released

UNMANAGED weights are ordinary tensors, whose memory goes with the last reference to them. Only
*refillable* weights are ever FREED: those of a forward that autograd records, whose pre-backward
hook will fill them again. All others are UNMANAGED from the start.

A CALL holds its weights while it computes. A COLLECTIVE holds them while it writes into them. A
REUSE hold outlasts a forward, so that the next call need not all-gather. Together they give:

    Weights of                  Go                               Because
    a block                     after its forward, and again     memory is the point of sharding
                                after its backward
    the root                    after its backward               backward needs them first
    any unit, `reshard=False`   after its backward               that saves an all-gather
    a recomputed block          after its backward               that follows the recomputation
    a pipeline's stage          after the last microbatch        one all-gather serves them all
    a wrong prefetch            when the guess proves wrong      nothing else holds them
    a dropped output            with its graph, if not before    the graph owns the CALL hold
    a `no_grad` or manual call  with the call (UNMANAGED)        no hook could refill them
    a `create_graph` backward   with its graph (UNMANAGED)       its new nodes have no hooks

A *manual* call is `tsharded.gathered`, or a model's reading of a weight without calling its layer.

Note [Garbage collection must not decide a collective]
A CALL hold belongs to its call, and the call belongs to the autograd graph. If the user drops an
output and never runs backward, the hold goes whenever Python collects that graph, which differs
between ranks. So "is there a hold?" may decide when memory is freed, but never whether to
all-gather: one rank would skip a collective that the others wait in. `needs_all_gather` therefore
goes only by holds that every rank is sure to have.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

from tsharded._compat import _autograd, _tensors
from tsharded.runtime.formats import GatherLayout, Slot, Slots
from tsharded.weights.tensor import GatheredTensor, mark_freed, mark_restored
from tsharded.weights.write_back import WriteBack

_REMEMBERED_CALLS = 64  # More `gathered` blocks than any forward leaves waiting for a backward.


class GatheredWeights:
    """A unit's whole weights, which are filled and freed together."""

    def __init__(self, layout: GatherLayout, refillable: bool) -> None:
        self.layout = layout
        self.refillable = refillable
        with _autograd.no_autograd():
            self.storages = layout.allocate()
        self.tensors = [storage.tensor for storage in self.storages]
        self.storage_ids = {_tensors.storage_id(tensor) for tensor in self.tensors}
        self.write_back = WriteBack(self.storages, refillable)

        # Views of these weights' own memory, which the all-gather makes once: for each payload
        # that it can write in place, and for all of them together if it can write all.
        self.in_place_slots: dict[int, Slot] = {}
        self.all_slots: Slots | None = None
        # Tensors on this memory that a backward is done with, and the masters' attributes then.
        self.spare_aliases: tuple[list[GatheredTensor], list[object]] | None = None

        # Only this file changes the rest.
        self.holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        self.unmanaged = not refillable
        self._freed = False
        self._master_versions: list[int] = []  # At the last fill. Empty until the first.

    @property
    def is_unused(self) -> bool:
        """Whether nothing may be reading them, so that a collective can write into them."""
        has_unknown_readers = self.unmanaged and bool(self._master_versions)
        return not self.holds and not has_unknown_readers

    def note_fill(self) -> None:
        """Call this just before the weights get the masters' present values."""
        self.write_back.refilled()
        versions = list(map(_tensors.version, self.layout.masters))
        if versions == self._master_versions:
            return
        # An optimizer has stepped between a forward and its backward, which would now compute with
        # the new values. Unsharded, autograd refuses that, and a new version makes it do so here.
        changes = zip(self.storages, self._master_versions, versions, strict=False)
        stale = [tensor for each, old, new in changes if old != new for tensor in each.saved]
        torch.autograd.graph.increment_version(stale)
        self._master_versions = versions
        self.write_back.note_versions()

    def _restore(self) -> None:
        if not self._freed:
            return
        self._freed = False
        try:
            for storage in self.storages:
                storage.restore()
        except BaseException:  # Out of memory. Either all of them have memory, or none has.
            self._free()
            raise
        mark_restored(self.write_back.log)

    def _free(self) -> None:
        if self.unmanaged or self._freed:
            return
        self._freed = True
        mark_freed(self.write_back.log)
        for storage in self.storages:
            storage.free()


class Reason(Enum):
    """Why weights are HELD. See Note [The life of gathered weights]."""

    CALL = auto()
    COLLECTIVE = auto()
    REUSE = auto()


class Hold:
    """Keeps `weights` from being freed, from `WeightCache.add` until `release`.

    The weights refer to it only weakly, so it also ends if its owner is collected as garbage.
    """

    def __init__(self, weights: GatheredWeights, reason: Reason) -> None:
        self.weights = weights
        self.reason = reason
        # Autograd numbers its nodes as it makes them. Those of a call start at this number.
        self.first_node = _autograd.sequence_number()


@dataclass
class _UnitState:
    # The weights that all refillable calls share. So any number of forwards hold one copy, and a
    # recomputed forward saves the same storages that the original's backward refills.
    shared: weakref.ref[GatheredWeights] | None = None
    # The same weights, but only while they are FREED. This keeps their objects for the next step.
    # While they have memory, only calls keep them alive, so that they go with a discarded graph.
    spare: GatheredWeights | None = None
    # Autograd nodes below this number may have saved weights that are no longer the shared ones.
    shared_since: int = 0
    # The nodes that recent calls without refillable weights made, and the layout that each had.
    unhooked_calls: deque[tuple[range, GatherLayout]] = field(
        default_factory=lambda: deque(maxlen=_REMEMBERED_CALLS)
    )


@dataclass(frozen=True)
class _Rerun:
    """Activation checkpointing is running a forward again, from inside a node's backward."""

    started_by: int  # The number of that node, which the original forward made.
    first_node: int  # The number of the first node that the rerun makes.


class WeightCache:
    """The gathered weights of one model. It never runs a collective itself."""

    def __init__(self, units: int, reshard: bool) -> None:
        self._reshard = reshard
        self._units = [_UnitState() for _ in range(units)]
        self._alive: weakref.WeakSet[GatheredWeights] = weakref.WeakSet()
        self._reuse_holds: dict[int, Hold] = {}  # By unit.
        self._collective_holds: dict[GatherLayout, Hold] = {}
        self._in_pass = False
        self._keeps_gathered = False
        self._recomputing_units: frozenset[int] = frozenset()
        self._original_nodes = range(0)  # Those of the forward that is being recomputed.
        self._rerun: _Rerun | None = None

    # A call: `hold_for_call`, then `unit_starts`, `needs_all_gather` and `add` before each of its
    # forward and backward, and `after_forward` or `after_backward` after each.

    def hold_for_call(self, layout: GatherLayout, manual: bool) -> Hold:
        """Choose the weights of a new call. A `manual` call, unlike a module's, gets no hooks."""
        if self._rerun is not None and _autograd.running_backward() is None:
            self._rerun = None
        refillable = torch.is_grad_enabled() and not manual
        original = None if manual else self._layout_of_unhooked_original(layout)
        if original is not None:
            layout = original
            refillable = False

        # This pass may have kept the right weights, or a prefetch may be filling them.
        for hold in (self._reuse_holds.get(layout.unit), self._collective_holds.get(layout)):
            if hold and hold.weights.layout is layout and hold.weights.refillable == refillable:
                return Hold(hold.weights, Reason.CALL)
        return Hold(self._weights_to_fill(layout, refillable), Reason.CALL)

    def unit_starts(self, unit: int) -> None:
        """Under `reshard`, weights are reused only by the very next call, so free the others."""
        if self._reshard and self._reuse_holds:
            self.end_reuse(but=unit)

    def needs_all_gather(self, hold: Hold) -> bool:
        """See Note [Garbage collection must not decide a collective]."""
        weights = hold.weights
        unit = weights.layout.unit
        if hold in weights.holds:  # The call has held them from its forward to its backward.
            return False
        if unit in self._reuse_holds and self._reuse_holds[unit].weights is weights:
            return False
        if unit in self._recomputing_units and not self._reshard:
            # The original forward's call is alive on every rank, since its backward is running.
            calls = (other for other in weights.holds if other.reason is Reason.CALL)
            return not any(call.first_node in self._original_nodes for call in calls)
        return True

    def add(self, hold: Hold) -> None:
        hold.weights.holds.add(hold)

    def after_forward(self, hold: Hold, own_nodes: range, expects_backward: bool) -> None:
        """Free the weights of a call whose forward has ended, unless they are needed soon."""
        weights = hold.weights
        layout = weights.layout
        if own_nodes and not weights.refillable:
            self._units[layout.unit].unhooked_calls.append((own_nodes, layout))

        # `reshard=False` trades memory for the all-gathers of backward. The root's weights are the
        # first that backward needs, so freeing them would save nothing.
        stays = not self._reshard or not layout.path
        # A forward inside a backward is a recomputation, whose own backward comes next.
        is_recomputed = _autograd.running_backward() is not None
        if self._in_pass and (stays or is_recomputed or self._keeps_gathered):
            self._reuse(weights)
        if not (stays and expects_backward):
            self.release(hold)

    def after_backward(self, hold: Hold) -> None:
        """Free the weights of a call that backward is done with, unless another call holds them."""
        weights = hold.weights
        unit = weights.layout.unit
        if not self._keeps_gathered:
            self.forget(unit)
        self.release(hold)

        state = self._units[unit]
        is_shared = state.shared is not None and state.shared() is weights
        if is_shared and weights.unmanaged and not torch.is_grad_enabled():
            # Later steps would inherit UNMANAGED weights, so give them new ones. A
            # backward with `create_graph` is not the last, and its graph still shares these.
            state.shared = None
            state.shared_since = _autograd.sequence_number()

    def stop_managing(self, weights: GatheredWeights) -> None:
        """Keep the memory for as long as `weights` exist, since no hook will precede some reads."""
        weights.unmanaged = True

    def release(self, hold: Hold) -> None:
        """End `hold`, and free the weights if it was the last."""
        weights = hold.weights
        weights.holds.discard(hold)
        if not weights.holds and not weights.unmanaged:
            weights._free()
            self._units[weights.layout.unit].spare = weights

    # An all-gather

    def hold_for_collective(
        self, layout: GatherLayout, needed: GatheredWeights | None, refillable: bool
    ) -> Hold | None:
        """Hold weights for a direct all-gather to write into. Returns None if they are in use.

        A prefetch has no `needed` weights yet, and gets those that the next call should choose.
        """
        weights = needed or self._weights_to_fill(layout, refillable)
        # A single rank writes on the compute stream, in order with whatever reads the weights.
        if not weights.is_unused and layout.mesh.shard.size > 1:
            return None
        hold = Hold(weights, Reason.COLLECTIVE)
        self._collective_holds[layout] = hold
        self.add(hold)
        return hold

    def after_collective(self, hold: Hold, was_needed: bool) -> None:
        """If the weights were needed, their call is about to hold them. Otherwise they can go."""
        del self._collective_holds[hold.weights.layout]
        if was_needed:
            hold.weights.holds.discard(hold)
        else:
            self.release(hold)

    def allocate(self, weights: GatheredWeights) -> None:
        """Give FREED weights their memory again, for an all-gather to fill."""
        state = self._units[weights.layout.unit]
        if state.spare is weights:
            state.spare = None
        weights._restore()

    # Reuse within a pass

    def pass_starts(self) -> bool:
        """Returns whether some weights are still there from an earlier pass, as in a pipeline."""
        self.end_reuse()
        self._in_pass = True
        return bool(self._reuse_holds)

    def pass_ends(self) -> None:
        """End reuse, since an optimizer may step next. Only `keep_gathered` rules that out."""
        self._in_pass = False
        self._recomputing_units = frozenset()
        self.end_reuse()

    def end_reuse(self, but: int | None = None) -> None:
        """Release all REUSE holds, apart from those that a mode keeps."""
        if self._keeps_gathered:
            return
        for unit in list(self._reuse_holds):
            if unit != but and unit not in self._recomputing_units:
                self.forget(unit)

    def forget(self, unit: int) -> None:
        """Have the unit's next call all-gather, whatever the mode. Its masters may have changed."""
        hold = self._reuse_holds.pop(unit, None)
        if hold is not None:
            self.release(hold)

    @contextmanager
    def keep_gathered(self) -> Iterator[None]:
        """Reuse weights from pass to pass, so that a pipeline all-gathers once for a whole step.

        They stay after the block too. pipelining/stage.py enters it for each microbatch, and calls
        `end_reuse` after the last one's backward.
        """
        self._keeps_gathered = True
        try:
            yield
        finally:
            self._keeps_gathered = False

    @property
    def keeps_gathered(self) -> bool:
        return self._keeps_gathered

    def recomputing(self, units: Iterable[int], original_nodes: range) -> None:
        """Say which units activation checkpointing (hooks/recompute.py) is about to run again.

        Their backward comes next, so each stays gathered while the others of its block run.
        """
        self._recomputing_units = frozenset(units)
        self._original_nodes = original_nodes

    def memory(self) -> list[torch.Tensor]:
        """The tensors of all gathered weights that exist, for `stats` to count."""
        storages = [storage for weights in self._alive for storage in weights.storages]
        return [tensor for storage in storages for tensor in storage.memory()]

    def _reuse(self, weights: GatheredWeights) -> None:
        unit = weights.layout.unit
        if unit not in self._reuse_holds or self._reuse_holds[unit].weights is not weights:
            self.forget(unit)
            self._reuse_holds[unit] = Hold(weights, Reason.REUSE)
            self.add(self._reuse_holds[unit])

    def _weights_to_fill(self, layout: GatherLayout, refillable: bool) -> GatheredWeights:
        state = self._units[layout.unit]
        shared = state.shared() if refillable and state.shared else None
        if shared is not None and shared.layout is layout:
            return shared
        weights = GatheredWeights(layout, refillable)
        self._alive.add(weights)
        if refillable:
            state.shared = weakref.ref(weights)
        return weights

    def _layout_of_unhooked_original(self, layout: GatherLayout) -> GatherLayout | None:
        """If this call reruns a forward whose hooks will not refill the shared weights, its layout.

        Activation checkpointing hands what the rerun saves to the original forward's graph. That
        graph has no hooks if it was made inside `tsharded.gathered`, and its hooks refill other
        weights if the shared ones have been replaced since. Either way, backward would read freed
        memory. So the rerun needs UNMANAGED weights, in the original's formats.
        """
        state = self._units[layout.unit]
        if not (state.unhooked_calls or state.shared_since):
            return None
        node = _autograd.running_node_number()
        if node is None:
            return None
        # A reentrant checkpoint makes new nodes, which may start reruns of their own. Those belong
        # to the same original forward.
        if self._rerun is None or node < self._rerun.first_node:
            self._rerun = _Rerun(node, _autograd.sequence_number())
        for nodes, original in reversed(state.unhooked_calls):
            if node in nodes or self._rerun.started_by in nodes:
                return original
        return layout if self._rerun.started_by < state.shared_since else None
