"""One call of a unit: what happens before and after its forward, and its backward.

    pre_forward     All-gather the weights, and put them in the modules.
    post_forward    Put the masters back, and let the weights be freed.
    pre_backward    All-gather again, into the same storages, which autograd has saved.
    post_backward   Let the weights be freed, and reduce their gradients.

hooks/module.py calls the first two. `pre_backward` is a hook on the nodes that the forward's
results came from. `post_backward` is the backward of `_FromMasters`, the one autograd node that
leads from the masters to the gathered weights. With that node in the graph, `autograd.grad`,
`retain_graph` and second-order gradients work as they do for any tensor.
"""

import itertools
import math
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch.autograd.function import once_differentiable
from torch.autograd.graph import Node
from torch.distributed.tensor import DTensor

from tsharded._compat import _autograd, _dtensor, _dynamo, _tensors
from tsharded.hooks import sharing, threads
from tsharded.params.param import ShardedParam
from tsharded.pytree import find_tensors, map_tensors
from tsharded.runtime.gradients import Grads, widened
from tsharded.runtime.runtime import Runtime, has_hooks
from tsharded.runtime.unit import Output, Unit, UnitUser
from tsharded.shards.tensor import as_gradient
from tsharded.weights.tensor import GatheredTensor, as_gathered, own_grad, stop_watching
from tsharded.weights.write_back import WriteBack

# Orders the starts and ends of all forwards. Backward meets them in the opposite order.
_clock = itertools.count()

# For each model, the innermost call that is in its forward and has refillable weights.
_innermost: dict[Runtime, "UnitCall | None"] = {}


class UnitCall(UnitUser):
    """The autograd graph owns this object, and with it the call's hold on the weights.

    So it must not refer to that graph once its forward has ended. The cycle would keep the weights
    of a discarded output in memory.
    """

    write_back: WriteBack

    def __init__(self, runtime: Runtime, unit: Unit, manual: bool = False) -> None:
        """A `manual` call lends plain weights to the user's own code, which no hook can follow."""
        self.runtime = runtime
        self.unit = unit
        self._manual = manual
        self.in_forward = True
        self._awaits_backward = False  # Its forward has ended, and left hooks in a graph.
        self.start: float = next(_clock)
        self._end = math.inf
        self._hook: _autograd.NodeHook | None = None  # It calls `pre_backward`.
        self._outer: UnitCall | None = None
        self._backward_weights: list[GatheredTensor] | None = None  # Only within a backward.

    # Forward

    def pre_forward(self) -> None:
        runtime = self.runtime
        unit = self.unit
        threads.hold_for(self, unit.mesh.device)
        unit.check_installed()
        self.trainable = unit.trainable()

        layout = unit.plain_layout if self._manual else unit.compute_layout
        self._hold = runtime.cache.hold_for_call(layout, self._manual)
        self._weights = self._hold.weights
        self.layout = self._weights.layout
        if self.layout.mesh is not unit.mesh:  # It reruns a forward that had all experts.
            unit = self.unit = unit.whole
            self.trainable = unit.trainable()
        self.write_back = self._weights.write_back
        runtime.unshard(unit, self._hold)

        self._forward_weights = self._new_aliases()
        self.write_back.log.note_aliases(self._forward_weights)
        self._anchor: torch.Tensor | None = None  # Any one output of the call's `_FromMasters`.
        if self.trainable and not torch.is_inference_mode_enabled():
            with torch.enable_grad():  # Also under `no_grad`: the forward may turn it back on.
                weights = self._of_trainable(self._forward_weights)
                self._anchor = _FromMasters.apply(self, weights, *self.trainable.values())[0]
        self._install(self._forward_weights)
        self._first_use = _autograd.sequence_number()
        if self._weights.refillable:
            self._outer = _innermost.get(runtime)
            _innermost[runtime] = self

    def protect_outputs(self, output: Output) -> Output:
        """Return the forward's `output`, made safe to use after the weights have been freed."""
        if not self._weights.refillable:
            return self.force_reduction_if_manual(output)
        if isinstance(output, torch.Tensor) and not self._is_weight(output):
            return cast(Output, self._force_reduction(output, [output]))
        # A module may return a weight or a view of one, as a table of positions does.
        output = map_tensors(lambda t: t.clone() if self._is_weight(t) else t, output)
        tensors = find_tensors(output)
        if any(map(self._is_weight, tensors)):  # It is in an object that cannot be rebuilt.
            self.runtime.cache.stop_managing(self._weights)
        return self._force_reduction(output, tensors)

    def force_reduction_if_manual(self, output: Output) -> Output:
        """Do `_force_reduction` for a module that was called inside `tsharded.gathered`."""
        if self._weights.refillable or not torch.is_grad_enabled():
            return output
        return self._force_reduction(output, find_tensors(output))

    def register_pre_backward(self, tensors: Iterable[torch.Tensor]) -> None:
        """Have `pre_backward` run before backward goes on from any of `tensors`."""
        if not (self._weights.refillable and self.in_forward):
            return
        for tensor in tensors:
            self._add_hook(tensor.grad_fn)
            # Changing a view in place drops the view's node, hook and all, but never its base's.
            base = _tensors.view_base(tensor)
            if base is not None:
                self._add_hook(base.grad_fn)

    def register_pre_backward_everywhere(self, tensors: Sequence[torch.Tensor]) -> None:
        """As `register_pre_backward`, for every node of this call that `tensors` come from."""
        if self._weights.refillable:
            for node in self._own_nodes(tensors):
                self._add_hook(node)

    def post_forward(self) -> None:
        """End the forward, whether or not it has succeeded."""
        runtime = self.runtime
        weights = self._forward_weights
        own_nodes = range(self._first_use, _autograd.sequence_number())
        self.in_forward = False
        self._awaits_backward = self._hook is not None
        self._end = next(_clock)
        self._forward_weights = []  # These three refer to the graph.
        self._anchor = None
        self._hook = None
        if self._weights.refillable:
            _innermost[runtime] = self._outer
            if self._outer is None:
                del _innermost[runtime]
        try:
            self.unit.check_installed()
            self.unit.write_back(weights, in_pass=runtime.depth > 0)
        finally:
            self._uninstall(weights)
            runtime.cache.after_forward(self._hold, own_nodes, self._awaits_backward)

    def _force_reduction(self, output: Output, tensors: Sequence[torch.Tensor]) -> Output:
        """Make backward reach `post_backward`, even if this rank's `output` used no weight.

        Another rank's may have, as when its tokens chose an expert. That rank will start a
        reduce-scatter, and would wait for this one for ever.
        """
        anchor = self._anchor
        if anchor is None:
            return output
        goal = anchor.grad_fn
        for node in self._own_nodes(tensors):
            for source, _ in node.next_functions:
                if source is goal:
                    return output
        return map_tensors(lambda t: _Link.apply(t, anchor) if t.requires_grad else t, output)

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        if _tensors.is_plain(tensor):
            return _tensors.storage_id(tensor) in self._weights.storage_ids
        if isinstance(tensor, DTensor):
            return self._is_weight(_dtensor.local(tensor))
        return isinstance(tensor, GatheredTensor)

    def _add_hook(self, node: Node | None) -> None:
        """Hook `node` if this call has made it. Autograd numbers nodes as it makes them."""
        if node is not None and _autograd.node_number(node) >= self._hold.first_node:
            if self._hook is None:
                self._hook = _autograd.NodeHook(self.pre_backward)
            self._hook.add_to(node)

    def _own_nodes(self, tensors: Sequence[torch.Tensor]) -> Iterator[Node]:
        """The nodes of this call that `tensors` come from, nearest first."""
        pending = [tensor.grad_fn for tensor in tensors]
        first = self._hold.first_node
        seen = set()
        for node in pending:  # The list grows meanwhile.
            if node is not None and node not in seen and _autograd.node_number(node) >= first:
                seen.add(node)
                yield node
                for source, _ in node.next_functions:
                    pending.append(source)

    # Backward

    @_dynamo.skip_all  # A compiled function may call `backward`.
    def pre_backward(self, _grads: object = None) -> None:
        """Bring the weights back. Only the first of the call's hooks to run does anything."""
        if self._backward_weights is not None:
            return
        if self._outer is not None and self._outer._awaits_backward:
            # Autograd usually gets to the enclosing unit first. But if that unit's module returned
            # our output as it was, both hooks are on one node, and ours runs first. This can depend
            # on a rank's data, and all ranks must all-gather in the same order.
            self._outer.pre_backward()
        backward = current_backward(self.runtime)
        backward.end_calls_after(self._end)
        self.runtime.unshard(self.unit, self._hold)
        if torch.is_grad_enabled():
            # With `create_graph`, this backward makes new nodes that read the weights. They have
            # no hooks, so nothing would refill the weights for the backward through them.
            self.runtime.cache.stop_managing(self._weights)

        # Activation checkpointing may now rerun a part of the forward, so the modules need weights
        # again. A reentrant checkpoint runs a backward of its own, whose gradients end up in these.
        weights = self._aliases_for_backward()
        for weight, param in zip(weights, self.unit.params, strict=True):
            weight.requires_grad = param in self.trainable
        self._backward_weights = weights
        self._install(weights)
        backward.open_calls.append(self)

    def pre_backward_without_hook(self) -> None:
        """Do `pre_backward` for a node that reads the weights in only some backwards."""
        if self._weights.refillable:
            self.pre_backward()

    def post_backward(self, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Reduce the weights' `grads`. Returns what autograd should pass on to the masters."""
        runtime = self.runtime
        backward = current_backward(runtime)
        backward.end_calls_after(self.start)
        backward.forget(self)
        whole: Grads = dict(zip(self.trainable, grads, strict=True))
        for param, more in self.end_backward().items():
            grad = whole[param]
            if more is not None:
                # A new tensor, since autograd may have other uses for either term.
                whole[param] = more if grad is None else widened(grad, param) + more

        if torch.is_grad_enabled():  # `create_graph`
            return list(_DifferentiableReduce.apply(self, *whole.values()))
        fills_grads = _autograd.backward_fills_all_grads()
        if fills_grads and not (runtime.reduces_grads and has_hooks(self.trainable.values())):
            # The usual case. Nobody sees `.grad` before backward ends, so the reduce-scatter can
            # run beside the next unit's backward, and autograd is given nothing.
            runtime.reduce(self.unit, whole)
            return [None] * len(whole)
        # A hook on a master, or the caller of `autograd.grad`, needs the result from autograd.
        return self.as_gradients(runtime.reduce_now(self.unit, whole, fills_grads))

    def post_backward_unreached(self) -> None:
        """Stand in for `post_backward` when autograd will not run it.

        Either the unit is frozen, or this backward was not asked for its gradients.
        """
        grads = self.end_backward()
        if any(grad is not None for grad in grads.values()):
            self.runtime.reduce_outside_graph(self.unit, grads)

    def end_backward(self) -> Grads:
        """Undo `pre_backward`, and return the gradients that reentrant checkpoints have left."""
        threads.release(self)
        weights = self._backward_weights
        if weights is None:
            return {}
        self._backward_weights = None
        try:
            self.write_back.settle()
        finally:
            self._uninstall(weights)
        if not self.in_forward:  # Otherwise the forward itself called backward, and goes on.
            self.runtime.cache.after_backward(self._hold)
        grads = list(map(own_grad, self._of_trainable(weights)))
        if any(grad is not None for grad in grads):
            return dict(zip(self.trainable, grads, strict=True))
        if not self._weights.unmanaged:  # Then no graph still refers to these aliases.
            self._weights.spare_aliases = weights, self._master_attributes
        return {}

    def _aliases_for_backward(self) -> list[GatheredTensor]:
        """Take an earlier backward's aliases if they will do, to save host time."""
        spare = self._weights.spare_aliases
        self._weights.spare_aliases = None
        # An alias has copies of the attributes that the user has set on its master.
        now = [value for master in self.unit.masters for value in vars(master).values()]
        self._master_attributes = now
        if spare is not None:
            aliases, then = spare
            if len(then) == len(now) and all(map(operator.is_, then, now)):
                return aliases
        aliases = self._new_aliases()
        for alias in aliases:
            if alias.is_floating_point():
                alias.grad_dtype = torch.float32  # Several checkpoints may add to one gradient.
        return aliases

    def as_gradients(self, shards: dict[ShardedParam, DTensor]) -> list[torch.Tensor | None]:
        """One for each trainable master, in the order of the inputs of `_FromMasters`."""
        return [
            as_gradient(shards[param], master) if param in shards else None
            for param, master in self.trainable.items()
        ]

    # Both

    def _new_aliases(self) -> list[GatheredTensor]:
        """New tensors on the weights' memory. Calls share that memory, but not a `grad_fn`."""
        tensors = self._weights.tensors
        return list(map(as_gathered, tensors, self.unit.masters, self.write_back.exacts))

    def _of_trainable(self, weights: list[GatheredTensor]) -> list[GatheredTensor]:
        if len(self.trainable) == len(weights):
            return weights
        pairs = zip(weights, self.unit.params, strict=True)
        return [weight for weight, param in pairs if param in self.trainable]

    def _install(self, weights: list[GatheredTensor]) -> None:
        self.unit.install(self, weights)
        self.write_back.log.users += 1

    def _uninstall(self, weights: list[GatheredTensor]) -> None:
        self.unit.uninstall(weights)
        log = self.write_back.log
        log.users -= 1
        if log.watched and not log.users:
            stop_watching(log)


class _FromMasters(torch.autograd.Function):
    """Tells autograd that the gathered weights come from the masters. It computes nothing.

    It is the call's first node, so backward runs it after all the call's other nodes.
    """

    @staticmethod
    def forward(
        ctx: Any, call: UnitCall, weights: list[GatheredTensor], *masters: torch.Tensor
    ) -> tuple[GatheredTensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        tied = call.unit.much_tied
        if tied:
            # Autograd adds two terms in fp32 and rounds once, but would round again for a third.
            dtypes = [torch.float32 if param in tied else param.dtype for param in call.trainable]
            _autograd.sum_gradients_in(ctx, dtypes)
        return tuple(weights)

    @staticmethod
    @_dynamo.skip_all
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call: UnitCall = ctx.call
        if call.unit.sends_directly:
            grads = sharing.unshared(grads, [param.direct for param in call.trainable])
        return None, None, *call.post_backward(grads)


class _DifferentiableReduce(torch.autograd.Function):
    """A reduction for second-order gradients of the parameters. Its backward is an all-gather."""

    @staticmethod
    def forward(
        ctx: Any, call: UnitCall, *grads: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        ctx.device = call.unit.mesh.device  # The shards may be elsewhere, in host memory.
        ctx.params = list(call.trainable)
        whole = dict(zip(call.trainable, grads, strict=True))
        shards = call.runtime.reduce_now(call.unit, whole, with_no_sync_grads=False)
        return tuple(call.as_gradients(shards))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *shards: DTensor | None) -> tuple[torch.Tensor | None, ...]:
        # Nothing is divided by the number of ranks, since the reduction that follows takes a mean.
        wholes = [
            None if shard is None else param.gathered_part(shard.full_tensor().to(ctx.device))
            for param, shard in zip(ctx.params, shards, strict=True)
        ]
        needed = ctx.needs_input_grad[1:]
        return None, *(whole if need else None for whole, need in zip(wholes, needed, strict=True))


class _Link(torch.autograd.Function):
    """Makes backward go from `tensor` to the node of `weight` too, with no gradient for that."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


# By model and by autograd's number for the run. A reentrant checkpoint starts one backward inside
# another, so a model can have several. The outermost comes first.
_backwards: dict[tuple[Runtime, int], "BackwardPass"] = {}


class BackwardPass:
    """One run of autograd's engine, from the first hook of a model that it meets to its end."""

    def __init__(self, runtime: Runtime, number: int) -> None:
        self._runtime = runtime
        self._key = (runtime, number)
        self._is_outermost = all(other is not runtime for other, _ in _backwards)
        self.open_calls: list[UnitCall] = []  # Between their `pre_backward` and `post_backward`.
        if self._is_outermost:
            runtime.no_sync_grads.forget_zeroed()
        runtime.start_pass("backward")
        _backwards[self._key] = self

        @_dynamo.skip_all
        def succeeded() -> None:
            try:
                self.end_calls_after(-math.inf)
            except BaseException:
                self.end(succeeded=False)
                raise
            self.end(succeeded=True)

        _autograd.after_backward(succeeded)
        # The engine has no callback for a failure, but it then drops this one without calling it.
        weakref.finalize(succeeded, self._callback_dropped).atexit = False

    def end_calls_after(self, time: float) -> None:
        """Backward has got back to `time`, so it is done with the calls that started later.

        This frees a frozen block's weights as soon as backward reaches the block before it.
        """
        later = [call for call in self.open_calls if call.start > time]
        for call in sorted(later, key=lambda call: -call.start):
            self.forget(call)
            call.post_backward_unreached()

    def forget(self, call: UnitCall) -> None:
        if call in self.open_calls:
            self.open_calls.remove(call)

    def end(self, succeeded: bool) -> None:
        """Give the modules their masters back, and wait for the last gradients."""
        if _backwards.pop(self._key, None) is None:
            return
        try:
            while self.open_calls:
                self.open_calls.pop().end_backward()
            if self._is_outermost:
                self._runtime.finish_gradients(succeeded)
        finally:
            self._runtime.end_pass()

    @_dynamo.skip_all
    def _callback_dropped(self) -> None:
        try:
            if self._key in _backwards:
                for observer in self._runtime.observers:
                    observer.on_failed_backward()
        finally:
            self.end(succeeded=False)
            threads.after_backward()  # Unlike a callback, this runs outside the engine.


def current_backward(runtime: Runtime) -> BackwardPass:
    """Return the backward that is running on this thread, and start its pass if that is new."""
    number = cast(int, _autograd.running_backward())
    return _backwards.get((runtime, number)) or BackwardPass(runtime, number)


def end_failed_backward(runtime: Runtime) -> None:
    """End a backward that failed, if a traceback still keeps the engine's callback alive."""
    if _backwards and _autograd.running_backward() is None:
        for (owner, _), backward in reversed(list(_backwards.items())):
            if owner is runtime:
                backward.end(succeeded=False)
