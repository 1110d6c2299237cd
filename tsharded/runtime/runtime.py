"""Carries out the schedule's actions for one sharded model."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _autograd, _dtensor, _tensors
from tsharded.comm.mesh import ShardMesh
from tsharded.config.options import Options
from tsharded.monitor.counters import Meter
from tsharded.monitor.out_of_memory import explain
from tsharded.monitor.profiler import action_range
from tsharded.params.param import ShardedParam
from tsharded.runtime.all_gather import Gather
from tsharded.runtime.all_to_all_buffer import AllToAllBuffer
from tsharded.runtime.formats import GatherLayout
from tsharded.runtime.no_sync import NoSyncGrads
from tsharded.runtime.reduce_scatter import Grads, Plan, Reduction
from tsharded.runtime.schedule import Action, Actions, Schedule, Stream, Verb
from tsharded.runtime.tags import CollectiveTagger
from tsharded.runtime.unit import GatheredWeights, Unit
from tsharded.shards import in_use
from tsharded.shards.origin import origin
from tsharded_kernels.registry import suite

_runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


def live_runtimes() -> list["Runtime"]:
    return list(_runtimes)


class Runtime:
    """Whether a collective is issued depends only on the calls made here, which all ranks share.

    When memory goes may also depend on garbage collection, which they do not.
    """

    _schedule_type, _reduction_type = Schedule, Reduction

    def __init__(
        self,
        units: Sequence[Unit],
        options: Options,
        mesh: ShardMesh,
        before_forward: Sequence[Callable[[str], None]],
    ) -> None:
        """Each of `before_forward` is given the module's path as an outermost forward starts."""
        self.units, self.options, self.mesh = tuple(units), options, mesh
        self.before_forward = tuple(before_forward)
        self.backlog = NoSyncGrads()
        self.tagger = CollectiveTagger(mesh, self.units)
        self.syncing = True  # False inside `no_sync`.
        self.averaging = True  # False inside `no_sync(replicas_only=True)`.
        self.keeping = False  # While set, gathered weights outlive their pass, as in a pipeline.
        self.lent: list[Unit] = []  # Inside `gathered`.
        self.awaited: set[Unit] = set()  # Gathered for a recomputation, and so for its backward.
        self.rerun_nodes = range(0)  # The numbers of the nodes that its first run made.
        # The node that last reran a forward, and the number of the first node made since.
        self.rerun: tuple[int, int] | None = None
        self.innermost: Any = None  # The tracked call whose forward is running.
        self.at_pass_end = ExitStack()
        self.depth = 0  # Of passes, one inside another, as a backward in a forward is.
        self._schedule = self._schedule_type(single_rank=mesh.shard.size == 1)
        self._handlers = _handlers_of(type(self))
        self._streams = mesh.shard.new_streams()
        self._kernels = suite(options.kernels, mesh.device)
        self._events: dict[tuple[Verb | None, int], Any] = {}
        self._routes: dict[int, tuple[Unit, GatherLayout]] = {}
        self._gathers: dict[int, Gather] = {}
        self._reduction: Reduction | None = None
        self._inbox = AllToAllBuffer()
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._recent: dict[Unit, GatheredWeights] = {}
        self.meter = Meter(mesh)
        self._places: dict[str, tuple[Unit, int]] = {}
        self.may_be_stepped_early = False
        _runtimes.add(self)
        in_use.runtimes.add(self)

    def __getstate__(self) -> tuple[Any, ...]:
        if any(unit.user is not None for unit in self.units):
            raise RuntimeError(
                "cannot copy a sharded model while its weights are gathered. Copy it outside "
                "forward, backward and `tsharded.gathered`."
            )
        return self.units, self.options, self.mesh, self.before_forward

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        type(self).__init__(self, *state)

    # Passes

    def start_pass(self, kind: Hashable) -> None:
        if not self.depth:
            self.drop_recent()
            # A pass that finds its weights there prefetches nothing, so it has its own history.
            self._schedule.pass_starts((kind, bool(self._recent)))
        self.depth += 1

    def end_pass(self) -> None:
        self.depth -= 1
        if self.depth == 0:
            self.awaited = set()
            with self.at_pass_end:
                self.drop_recent()
                self._run(self._schedule.pass_ends())

    # Weights

    def weights_for(self, unit: Unit, cargo: GatherLayout, tracked: bool) -> GatheredWeights:
        recent = self._recent.get(unit)
        if recent is not None and recent.tracked == tracked and recent.cargo is cargo:
            return recent
        gather = self._gathers.get(_number(unit, cargo))
        if gather and gather.target and gather.target.tracked == tracked:
            return gather.target
        return unit.weights(cargo, self.mesh.device, tracked)

    def acquire(self, unit: Unit, weights: GatheredWeights, holder: Any) -> None:
        """Have `weights` filled before the unit computes, and keep them so for `holder`."""
        if self._recent and self.options.reshard:
            self.drop_recent(but=unit)
        gathers = holder not in weights.holders and self._recent.get(unit) is not weights
        if gathers and unit in self.awaited and not self.options.reshard:
            # The forward that is being recomputed may still have them. No other holder counts,
            # since it may have been collected as garbage on some ranks only.
            starts = (getattr(other, "first_node", -1) for other in weights.holders)
            gathers = not any(start in self.rerun_nodes for start in starts)
        number = _number(unit, weights.cargo)
        self._routes[number] = unit, weights.cargo
        self._run(self._schedule.unit_starts(number, gathers), weights, (unit, None))
        weights.holders.add(holder)

    def release(self, unit: Unit, weights: GatheredWeights, holder: Any) -> None:
        weights.holders.discard(holder)
        if not weights.holders:
            self._run(self._schedule.unit_ends(unit.index), weights)

    def masters_changed(self, units: Sequence[Unit]) -> None:
        """Within a pass: let go of all that was made from the masters of `units`."""
        self._run(self._schedule.drop_prefetch())
        for unit in units:
            self._let_go(unit)
            unit.cargo.masters_changed()

    def find_master(self, tensor: torch.Tensor) -> tuple[Unit, int] | None:
        """The unit of the parameter that `tensor` is named after, and its index there."""
        if not self._places:
            for unit in self.units:
                self._places |= {param.path: (unit, i) for i, param in enumerate(unit.params)}
        source = origin(tensor)
        return source and self._places.get(source.path)

    def master_will_change(self, unit: Unit) -> None:
        """As `masters_changed`, but another unit's prefetch goes on.

        An optimizer that steps in gradient hooks would otherwise have every unit gathered twice.
        """
        if self.options.offload or unit.index in self._gathers or ~unit.index in self._gathers:
            self._run(self._schedule.drop_prefetch())
        self._let_go(unit)
        unit.cargo.masters_changed()

    def keep_recent(self, unit: Unit, weights: GatheredWeights) -> None:
        """Let later uses in this pass skip their gather; under `reshard`, only the very next."""
        if self._recent.get(unit) is not weights:
            self._let_go(unit)
            self._recent[unit] = weights
            weights.holders.add(self)

    def forget_recent(self, unit: Unit) -> None:
        if not self.keeping:
            self._let_go(unit)

    def _let_go(self, unit: Unit) -> None:
        if (weights := self._recent.pop(unit, None)) is not None:
            self.release(unit, weights, self)

    def drop_recent(self, but: Unit | None = None) -> None:
        for unit in [unit for unit in self._recent if unit is not but]:
            if unit not in self.awaited:
                self.forget_recent(unit)

    # Gradients

    def reduce(self, unit: Unit, grads: Grads) -> None:
        """Add the mean of `grads` over the ranks to `.grad`, by the end of backward."""
        if self.syncing:
            self._start_reduction(unit, grads, backlog=True, accumulate=True)
        else:
            with _autograd.no_autograd():
                self.backlog.keep(unit, grads)

    def reduce_beside_graph(self, unit: Unit, grads: Grads) -> None:
        """As `reduce`, for gradients that no node of the running backward passes to the masters.

        Their hooks would miss these, and a hook that masks rows would let those rows train.
        """
        if not (self.syncing and has_hooks(unit.masters)):
            self.reduce(unit, grads)
        elif shards := self.reduce_now(unit, grads, backlog=True):
            # Given the masters themselves, backward would run with their class's methods off.
            with torch.enable_grad(), _tensors.no_torch_function():
                root = _Deliver.apply(list(shards.values()), *(param.master for param in shards))
            root.backward()

    def reduce_now(self, unit: Unit, grads: Grads, backlog: bool) -> dict[ShardedParam, DTensor]:
        """The mean of `grads` over the ranks. Those that no rank has are left out."""
        reduction = self._start_reduction(unit, grads, backlog, accumulate=False)
        self._run(self._schedule.gradients_needed())
        return reduction.shards

    def unreduced(self) -> list[ShardedParam]:
        """The parameters whose `.grad` is not yet the mean over all ranks."""
        return self.backlog.waiting()

    def finish_gradients(self, succeeded: bool) -> None:
        if succeeded and self.syncing:
            for unit in self.backlog.units():  # Those that this backward did not reach.
                self.reduce_beside_graph(unit, {})
        if not succeeded and self._reduction is not None:
            # The error may be reported first, so `.grad` could have been reset by now.
            self._reduction.accumulate = False
        self._run(self._schedule.gradients_needed())
        self.backlog.remember_grads()

    def _start_reduction(
        self, unit: Unit, grads: Grads, backlog: bool, accumulate: bool
    ) -> Reduction:
        """With `backlog`, what `no_sync` kept back for the unit is added first."""
        totals = self.backlog.take(unit, grads) if backlog else grads
        # Those sums are fp32, which only the packed path carries.
        key = (totals is grads, *totals)
        if (plan := self._plans.get(key)) is None:
            plan = Plan(list(totals), totals is grads, self.mesh, self._kernels, self._inbox)
            self._plans[key] = plan
        reduction = self._reduction_type(totals, plan, accumulate)
        self.meter.reductions[plan] += 1
        self._run(self._schedule.gradients_ready(unit.index), reduction, (unit, plan))
        return reduction

    # Actions

    def _run(
        self, actions: Actions, subject: Any = None, news: tuple[Unit, Plan | None] | None = None
    ) -> None:
        """`subject` is the weights to fill or free, or the reduction to start.

        Actions that start collectives come with `news`, which all ranks must agree on.
        """
        if not actions:
            return
        with _autograd.no_autograd(), self.tagger.waiting:
            try:
                if news is not None:
                    self.tagger.announce(actions, *news)
                profiling = _autograd.profiling()
                for action in actions:
                    if profiling:
                        with action_range(action, self.units):
                            self._handlers[action.verb](self, action, subject)
                    else:
                        self._handlers[action.verb](self, action, subject)
            except BaseException as error:  # Most likely out of memory; the caller may go on.
                explain(error, [self])
                self._abandon()
                raise

    def _shards(self, cargo: GatherLayout) -> list[torch.Tensor]:
        """This rank's masters, on the device."""
        return list(map(_dtensor.shard_in, cargo.masters))

    def _pack(self, action: Action, weights: GatheredWeights) -> None:
        unit, cargo = self._routes[action.unit]
        gather = self._gathers[action.unit] = Gather(unit, cargo, weights, self.mesh, self._kernels)
        gather.pack(self._shards(cargo))
        self.meter.gathers[cargo] += 1
        self._mark_for_collective(action)

    def _mark_for_collective(self, action: Action) -> None:
        """Record the event that the collective's stream will wait for, if there is one."""
        if self.mesh.shard.size > 1:
            self._events[action[:2]] = self._streams.mark()

    def _gather(self, action: Action, _: Any) -> None:
        collective = self._gathers[action.unit].gather
        self._events[action[:2]] = self._streams.launch(action.stream, collective)

    def _unflatten(self, action: Action, weights: GatheredWeights) -> None:
        self._gathers[action.unit].unflatten(weights)

    def _release(self, action: Action, _: Any) -> None:
        self._gathers.pop(action.unit).release()

    def _free(self, action: Action, weights: GatheredWeights) -> None:
        self.units[action.unit].free(weights)

    def _pack_grads(self, action: Action, reduction: Reduction) -> None:
        self._reduction = reduction
        reduction.pack()
        self._mark_for_collective(action)

    def _reduce(self, action: Action, reduction: Reduction) -> None:
        self._events[action[:2]] = self._streams.launch(action.stream, reduction.reduce)

    def _deliver(self, action: Action, following: Reduction | None) -> None:
        assert self._reduction is not None
        self._reduction.deliver()
        self._reduction = None
        if following is None:
            self._inbox.free()

    def _wait(self, action: Action, _: Any) -> None:
        start = self.meter.clock.now() if action.stream is Stream.COMPUTE else None
        self._streams.wait(action.stream, self._events.pop((action.after, action.unit)))
        if start is not None:
            self.meter.clock.add(action.after, start)

    def _abandon(self) -> None:
        """Let all buffers go, once no collective uses them, and start the schedule afresh."""
        events, self._events = self._events, {}
        self._schedule = self._schedule_type(single_rank=self.mesh.shard.size == 1)
        for event in events.values():
            self._streams.wait(Stream.COMPUTE, event)
        for gather in self._gathers.values():
            gather.release()
        self._inbox.free()
        self._gathers, self._reduction = {}, None


class _Deliver(torch.autograd.Function):
    """A scalar whose backward hands the masters their gradients, as any graph would."""

    @staticmethod
    def forward(ctx: Any, shards: list[DTensor], *masters: torch.Tensor) -> torch.Tensor:
        ctx.shards = shards
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        return None, *ctx.shards


def has_hooks(masters: Iterable[torch.Tensor]) -> bool:
    with _tensors.no_torch_function():
        return any(map(_autograd.has_grad_hooks, masters))


def _handlers_of(kind: type[Runtime]) -> dict[Verb, Callable[[Runtime, Action, Any], None]]:
    names = {verb: f"_{verb.name.lower()}" for verb in Verb}
    return {verb: getattr(kind, name) for verb, name in names.items() if hasattr(kind, name)}


def _number(unit: Unit, cargo: GatherLayout) -> int:
    """To the schedule, a unit's other cargo is another unit: neither's prefetch serves both."""
    return unit.index if cargo is unit.cargo else ~unit.index
