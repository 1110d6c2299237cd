"""All-gathers and reduces for one sharded model, when the hooks ask for it.

The runtime decides nothing itself. `WeightCache` says whether weights need an all-gather, and frees
them. `Schedule` says what to do next. Each unit's transfers say how. This file connects the three,
and puts the work on streams.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _autograd, _dtensor, _tensors
from tsharded.comm.mesh import ShardMesh
from tsharded.comm.streams import COMPUTE, HOST
from tsharded.config.options import Options
from tsharded.params.param import ShardedParam
from tsharded.runtime.gradients import Grads
from tsharded.runtime.no_sync import NoSyncGrads
from tsharded.runtime.schedule import Action, Op, Schedule
from tsharded.runtime.tags import CollectiveTagger
from tsharded.runtime.transfer import Context, GatherJob, GradJob, GradTransfer, Transfer, Work
from tsharded.runtime.unit import Unit
from tsharded.runtime.weight_cache import Hold, WeightCache
from tsharded.shards import in_use
from tsharded_kernels.registry import select_kernels


class Phase(Enum):
    """What the calling thread is doing with a model."""

    IDLE = auto()
    FORWARD = auto()
    BACKWARD = auto()
    RECOMPUTE = auto()  # In a backward, with autograd recording, as when it reruns a forward.


class Observer:
    """Watches a runtime without changing what it does. Those in monitor/ are examples."""

    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime

    def watched_ops(self) -> Sequence[Op]:
        """The kinds of action that `around_action` is called for at present."""
        return ()

    def around_action(self, action: Action) -> AbstractContextManager[object]:
        return nullcontext()

    def around_forward(self, path: str) -> AbstractContextManager[object] | None:
        """For the all-gathers and the forward of a module that is a unit."""
        return None

    def on_launch(self, work: Work) -> None: ...

    def on_error(
        self, error: BaseException, runtimes: Sequence["Runtime"], in_optimizer: bool
    ) -> None:
        """`error` is on its way to the user, from work for `runtimes`. This one is their first."""

    def on_failed_backward(self) -> None:
        """A backward has failed. Autograd shows its error to no callback."""


class Runtime:
    """Every rank must make the same calls here. See Note [Collective order] in schedule.py."""

    def __init__(
        self,
        units: Sequence[Unit],
        options: Options,
        mesh: ShardMesh,
        before_forward: Sequence[Callable[[str], None]],
        observer_types: Sequence[type[Observer]],
    ) -> None:
        """Each of `before_forward` is given the module's path as an outermost forward starts."""
        self.units = tuple(units)
        self.options = options
        self.mesh = mesh  # Of the model as a whole. Its transfers go by each unit's own.
        self.before_forward = tuple(before_forward)
        self.cache = WeightCache(len(units), options.reshard)
        self.tagger = CollectiveTagger(mesh)
        self.no_sync_grads = NoSyncGrads()

        # Others read these, and only the methods below change them.
        self.depth = 0  # How many passes are running, one inside another.
        self.reduces_grads = True  # False inside `no_sync`.
        self.postpones = False  # True inside `no_sync(replicas_only=True)`.
        self.manually_gathered: list[Unit] = []  # Inside `tsharded.gathered`.
        # Until one of those three blocks has been entered, an optimizer's step need not check.
        self.may_be_stepped_early = False
        self.at_pass_end = ExitStack()

        self._schedule = Schedule()
        self._streams = mesh.shard.new_streams()
        kernels = select_kernels(options.kernels, mesh.device)
        self._context = Context(kernels, self.cache, self.tagger)
        self._works: dict[tuple[Transfer, object], Work] = {}  # By transfer and job.
        self._events: dict[Work, object] = {}  # For the launches that compute has not waited for.
        self._host_events: dict[Transfer, object] = {}  # For each one's latest launch.
        self._by_path: dict[str, tuple[Unit, int]] = {}
        self.observers = [observer_type(self) for observer_type in observer_types]
        in_use.owners.add(self)

    def __getstate__(self) -> tuple[Any, ...]:
        if any(unit.user is not None for unit in self.units):
            raise RuntimeError(
                "cannot copy a sharded model while its weights are gathered. Copy it outside "
                "forward, backward and `tsharded.gathered`."
            )
        observer_types = [type(observer) for observer in self.observers]
        return self.units, self.options, self.mesh, self.before_forward, observer_types

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        # `deepcopy` may not have finished the units yet, so `__init__` must not look into them.
        Runtime.__init__(self, *state)

    # Passes

    @property
    def phase(self) -> Phase:
        """This asks autograd each time. A stored flag would be wrong after a nested backward."""
        if _autograd.running_backward() is not None:
            return Phase.RECOMPUTE if torch.is_grad_enabled() else Phase.BACKWARD
        return Phase.FORWARD if self.depth else Phase.IDLE

    def start_pass(self, kind: Hashable) -> None:
        """Start a forward or a backward. Passes of one `kind` are expected to repeat each other."""
        if self.depth == 0:
            # A pass that finds its weights there prefetches nothing, so it has its own history.
            has_weights = self.cache.pass_starts()
            self._schedule.pass_starts((kind, has_weights))
        self.depth += 1

    def end_pass(self) -> None:
        self.depth -= 1
        if self.depth == 0:
            with self.at_pass_end:
                self.cache.pass_ends()
                self._run(self._schedule.pass_ends())

    # Weights

    def unshard(self, unit: Unit, hold: Hold) -> None:
        """Fill the weights of `hold` before the unit computes, and prefetch for the next unit."""
        weights = hold.weights
        self.cache.unit_starts(unit.index)
        gathers = self.cache.needs_all_gather(hold)
        actions = self._schedule.unit_starts(unit, weights.layout, gathers)

        launched = []
        for op, transfer, job in actions:
            assert isinstance(job, GatherJob)
            if job.layout is weights.layout:
                job.weights = weights
            else:  # A prefetch. Its unit will most likely be called as this one is.
                is_for_compute = job.layout is self.units[job.unit].for_calls.compute_layout
                job.expects_refillable = weights.refillable and is_for_compute
            if op is Op.LAUNCH and not transfer.uses_host_memory:
                launched.append(job.layout)
        self._run(actions, lambda: self.tagger.announce_all_gathers(unit.path, launched))
        self.cache.add(hold)

    @contextmanager
    def gathering_manually(self, units: Sequence[Unit]) -> Iterator[None]:
        """Note that the user has these units' weights, which an optimizer's step would miss."""
        outer = self.manually_gathered
        self.manually_gathered = [*outer, *units]
        self.may_be_stepped_early = True
        try:
            yield
        finally:
            self.manually_gathered = outer

    def masters_changed(self, units: Sequence[Unit]) -> None:
        """Forget all that this pass has made from the masters of `units`, and every prefetch."""
        self._run(self._schedule.drop_prefetches())
        for unit in units:
            self._forget_copies(unit)

    def _forget_copies(self, unit: Unit) -> None:
        self.cache.forget(unit.index)
        unit.for_calls.compute_layout.masters_changed()

    # Gradients

    def reduce(self, unit: Unit, grads: Grads) -> None:
        """Add the mean of `grads` over the ranks to `.grad`, by the end of this backward."""
        if self.reduces_grads:
            self._start_reduction(unit, grads, with_no_sync_grads=True, accumulate=True)
        else:
            with _autograd.no_autograd():
                self.no_sync_grads.add(unit, grads)

    def reduce_now(
        self, unit: Unit, grads: Grads, with_no_sync_grads: bool
    ) -> dict[ShardedParam, DTensor]:
        """Return the mean of `grads` over the ranks, without those that no rank has."""
        job = self._start_reduction(unit, grads, with_no_sync_grads, accumulate=False)
        self._run(self._schedule.gradients_needed())
        with _autograd.no_autograd():
            return {p: _dtensor.distribute_like(shard, p.master) for p, shard in job.shards.items()}

    def reduce_outside_graph(self, unit: Unit, grads: Grads) -> None:
        """As `reduce`, for gradients that no node of the running backward passes to the masters.

        The masters' hooks would miss those, and a hook that masks some rows would let them train.
        So if there are hooks, a small backward of its own takes the gradients through them.
        """
        if not (self.reduces_grads and has_hooks(unit.masters)):
            self.reduce(unit, grads)
            return
        shards = self.reduce_now(unit, grads, with_no_sync_grads=True)
        if shards:
            # Given the masters themselves, backward would run with their class's methods off.
            with torch.enable_grad(), _tensors.no_torch_function():
                root = _Deliver.apply(list(shards.values()), *(param.master for param in shards))
            root.backward()

    def finish_gradients(self, succeeded: bool) -> None:
        """End a backward: unless `no_sync` says otherwise, every `.grad` is complete after this."""
        if not succeeded:
            # The user may have seen the error by now, and reset `.grad`. Leave it alone.
            for job in self._schedule.reductions_in_flight():
                job.accumulate = False
        completes = succeeded and self.reduces_grads
        if completes:
            for unit in self.no_sync_grads.units():  # Those that this backward did not reach.
                self.reduce_outside_graph(unit, {})
        self._run(self._schedule.gradients_needed())
        if completes and not self.postpones:
            self._resume_postponed()
        self.no_sync_grads.remember_grads()
        for unit in self.units:
            for transfer in unit.reduce:
                transfer.after_backward(unit.masters)

    @contextmanager
    def no_sync(self, only_postpone: bool) -> Iterator[None]:
        """Keep whole gradients on each rank, or skip only the transfers that can be postponed."""
        before = self.reduces_grads, self.postpones
        if only_postpone:
            self.postpones = True
        else:
            self.reduces_grads = False
        self.may_be_stepped_early = True
        try:
            yield
        finally:
            self.reduces_grads, self.postpones = before

    def unreduced(self) -> list[ShardedParam]:
        """The parameters whose `.grad` is not yet the mean over all ranks."""
        params = self.no_sync_grads.waiting()
        for unit in self.units:
            for transfer in unit.reduce:
                postponed = transfer.postponed.get(unit.index, ())
                params += [param for param in postponed if param.master.grad is not None]
        return params

    def _start_reduction(
        self, unit: Unit, grads: Grads, with_no_sync_grads: bool, accumulate: bool
    ) -> GradJob:
        totals = self.no_sync_grads.take(unit, grads) if with_no_sync_grads else grads
        beside_masters = not unit.reduce[-1].uses_host_memory
        job = GradJob(unit.plain_layout, totals, accumulate, beside_masters)
        job.are_fp32_sums = totals is not grads
        # A postponed transfer runs later on `.grad` itself, so that must be where it can reach.
        actions = self._schedule.gradients_ready(unit, job, self.postpones and job.in_grad)
        self._run(
            actions,
            lambda: self.tagger.announce_reduction(unit.path, job.params, job.are_fp32_sums),
        )
        return job

    def _resume_postponed(self) -> None:
        """Run the postponed transfers of the units that this backward did not reach."""
        for unit in self.units:
            for link, transfer in enumerate(unit.reduce):
                if unit.index in transfer.postponed:
                    job = GradJob(unit.plain_layout, {}, accumulate=True, beside_masters=True)
                    self._run(self._schedule.gradients_ready(unit, job, link=link))
        self._run(self._schedule.gradients_needed())

    # Collectives of activations, which are no business of the schedule's

    def launch_beside(self, stream: str, work: Work) -> object:
        """Launch prepared `work`. Its buffers must be kept until a call of `wait_for`."""
        with self.tagger.waiting:
            event = self._start(stream, work)
        for observer in self.observers:
            observer.on_launch(work)
        return event

    def wait_for(self, event: object) -> None:
        with self.tagger.waiting:
            self._streams.wait(COMPUTE, event)

    # Actions

    def _run(self, actions: Sequence[Action], announce: Callable[[], None] | None = None) -> None:
        """Carry out `actions`, once `announce` has made sure that all ranks mean the same ones."""
        if not actions:
            return
        with _autograd.no_autograd(), self.tagger.waiting:
            try:
                if announce is not None:
                    announce()
                watching: dict[Op, list[Observer]] = {}
                for observer in self.observers:
                    for op in observer.watched_ops():
                        watching.setdefault(op, []).append(observer)
                for action in actions:
                    if action.op in watching:
                        self._perform_observed(action, watching[action.op])
                    else:
                        self._perform(action)
            except BaseException as error:  # Most likely out of memory, and the user may go on.
                report_error(error, [self])
                self._abandon()
                raise

    def _perform_observed(self, action: Action, observers: Sequence[Observer]) -> None:
        first, *others = observers
        with first.around_action(action):
            if others:
                self._perform_observed(action, others)
            else:
                self._perform(action)

    def _perform(self, action: Action) -> None:
        """See Note [Streams] in schedule.py."""
        op, transfer, job = action
        match op:
            case Op.PREPARE:
                work = self._works[transfer, job] = transfer.new_work(job, self._context)
                work.prepare()
            case Op.LAUNCH:
                self._launch(transfer, self._works[transfer, job])
            case Op.WAIT:
                self._streams.wait(COMPUTE, self._events.pop(self._works[transfer, job]))
            case Op.WAIT_ON_HOST:
                self._streams.wait(HOST, self._host_events[transfer])
            case Op.FINISH:
                self._works[transfer, job].finish()
            case Op.RELEASE:
                work = self._works.pop((transfer, job))
                self._events.pop(work, None)  # It is left if the host has waited instead.
                work.release()
            case Op.POSTPONE:
                assert isinstance(transfer, GradTransfer)
                assert isinstance(job, GradJob)
                transfer.postpone(job.unit, job.params)
            case Op.DRAIN:
                transfer.drained()

    def _launch(self, transfer: Transfer, work: Work) -> None:
        self._events[work] = self._start(transfer.name, work)
        if transfer.uses_host_memory:
            self._host_events[transfer] = self._events[work]
        for observer in self.observers:
            observer.on_launch(work)

    def _start(self, stream: str, work: Work) -> object:
        self._streams.wait(stream, self._streams.mark())
        return self._streams.launch(stream, work.launch)

    def _abandon(self) -> None:
        """After an error: let all buffers go once no stream uses them, and start afresh."""
        works = self._works
        events = self._events
        self._works = {}
        self._events = {}
        self._schedule = Schedule()
        for event in self._host_events.values():
            self._streams.wait(HOST, event)
        for event in events.values():
            self._streams.wait(COMPUTE, event)
        for work in works.values():
            work.release()
        for unit in self.units:
            transfers: list[Transfer] = [*unit.gather, *unit.reduce, *unit.for_calls.reduce]
            for transfer in transfers:
                transfer.drained()

    # Writes that go straight to a master. These methods serve `in_use.Owner`.

    @property
    def may_have_copies(self) -> bool:
        return bool(self.depth or self.manually_gathered or self.cache.keeps_gathered)

    def master_at(self, path: str) -> torch.Tensor | None:
        if not self._by_path:
            for unit in self.units:
                self._by_path |= {param.path: (unit, i) for i, param in enumerate(unit.params)}
        if path not in self._by_path:
            return None
        unit, index = self._by_path[path]
        return unit.masters[index]

    def before_write(self, path: str) -> None:
        unit, _ = self._by_path[path]
        self._run(self._schedule.masters_will_change(unit))
        self._forget_copies(unit)

    def after_write(self, path: str) -> None:
        unit, index = self._by_path[path]
        unit.master_changed(index)

    def announce_edit(self, path: str) -> None:
        unit, index = self._by_path[path]
        self.tagger.announce_edit([unit.params[index]])


class _Deliver(torch.autograd.Function):
    """A scalar whose backward hands the masters their gradients, as any graph would."""

    @staticmethod
    def forward(ctx: Any, shards: list[DTensor], *masters: torch.Tensor) -> torch.Tensor:
        ctx.shards = shards
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[DTensor | None, ...]:
        return None, *ctx.shards


def has_hooks(masters: Iterable[torch.Tensor]) -> bool:
    with _tensors.no_torch_function():
        return any(map(_autograd.has_grad_hooks, masters))


def live_runtimes() -> list[Runtime]:
    return [owner for owner in in_use.owners if isinstance(owner, Runtime)]


def report_error(
    error: BaseException, runtimes: Sequence[Runtime], in_optimizer: bool = False
) -> None:
    """Let observers add to an error what they know, such as where the memory has gone."""
    if runtimes:
        for observer in runtimes[0].observers:
            observer.on_error(error, runtimes, in_optimizer)
