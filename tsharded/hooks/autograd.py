"""One call of a unit: its forward, and each backward that passes through it.

Forward installs gathered weights that hang off one autograd node, whose inputs are the masters.
Backward *opens* the call when it reaches anything that the call computed, which brings the
weights back. It *closes* the call at that node, which frees them and reduces their gradients.
"""

import itertools
import math
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from tsharded._compat import _autograd, _dtensor, _dynamo, _tensors
from tsharded.hooks import backward, sharing, threads
from tsharded.pytree import find_tensors, map_tensors
from tsharded.runtime.formats import GatherLayout
from tsharded.runtime.no_sync import add
from tsharded.runtime.reduce_scatter import Grads
from tsharded.runtime.runtime import Runtime, has_hooks
from tsharded.runtime.unit import Unit
from tsharded.shards.tensor import as_gradient
from tsharded.weights.tensor import GatheredTensor, as_gathered, own_grad, stop_watching

_clock = itertools.count()


class UnitCall:
    """The graph owns this object, so it must not refer to the graph once forward has ended."""

    def __init__(self, runtime: Runtime, unit: Unit, cargo: GatherLayout, tracked: bool) -> None:
        """Gather `unit` and install its weights. Only a `tracked` call frees and refills them."""
        self.runtime, self.unit, self.cargo = runtime, unit, cargo
        self.start: float = next(_clock)
        self.end: float = math.inf
        self.first_node = _autograd.sequence_number()
        self._hook: _autograd.NodeHook | None = None  # During forward, once anything is watched.
        self._leaves: list[GatheredTensor] | None = None  # While the call is open.

        if runtime.rerun is not None and _autograd.running_backward() is None:
            runtime.rerun = None
        threads.hold_for(self, runtime.mesh.device)
        unit.check_held()
        self.trainable = unit.trainable()
        self._weights = runtime.weights_for(unit, cargo, tracked)
        runtime.acquire(unit, self._weights, self)

        self.loan = self._weights.loan
        self._installed = self._aliases()
        if self.loan.ledger.marks_freed:
            self.loan.ledger.aliases += map(weakref.ref, self._installed)
        self._anchor: torch.Tensor | None = None
        if self.trainable and not torch.is_inference_mode_enabled():
            # Also under `no_grad`: the forward may turn gradients back on.
            with torch.enable_grad():
                masters = self.trainable.values()
                self._anchor = _Gather.apply(self, self._of_trainable(self._installed), *masters)[0]
        unit.install(self, self._installed)
        self.loan.ledger.users += 1
        self._first_use = _autograd.sequence_number()
        self._outer: UnitCall | None = runtime.innermost
        self._watched = False  # Once forward has ended, whether backward can open the call.
        if tracked:
            runtime.innermost = self

    @classmethod
    def of_module(cls, runtime: Runtime, unit: Unit) -> "UnitCall":
        """The call that a module's forward starts."""
        node = _autograd.running_node_number() if unit.untracked or unit.retired_at else None
        if node is not None:
            # A reentrant checkpoint makes new nodes, which may start reruns in their turn.
            if runtime.rerun is None or node < runtime.rerun[1]:
                runtime.rerun = node, _autograd.sequence_number()
            for nodes, cargo in reversed(unit.untracked):
                if node in nodes or runtime.rerun[0] in nodes:
                    # A checkpoint reruns a forward that had its weights from `gathered`. It needs
                    # them in the same format, and no hook would refill them if they were freed.
                    return cls(runtime, unit, cargo, tracked=False)
            if runtime.rerun[0] < unit.retired_at:  # That graph's hooks refill other weights.
                return cls(runtime, unit, unit.cargo, tracked=False)
        return cls(runtime, unit, unit.cargo, tracked=torch.is_grad_enabled())

    # Forward

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        """Have backward open this call before it goes back from any of `tensors`."""
        if not self._weights.tracked or self.end < math.inf:
            return
        for tensor in tensors:
            # Changing a view in place drops the view's node, but never that of its base.
            base = _tensors.view_base(tensor)
            for node in (tensor.grad_fn,) if base is None else (tensor.grad_fn, base.grad_fn):
                if node is not None and _autograd.node_number(node) >= self.first_node:
                    self._hook = self._hook or _autograd.NodeHook(self._open)
                    self._hook.add_to(node)

    def watch_all(self, tensors: Sequence[torch.Tensor]) -> None:
        """`watch` every node of this call that `tensors` come from."""
        if self._weights.tracked:
            for node in self._nodes(tensors):
                self._hook = self._hook or _autograd.NodeHook(self._open)
                self._hook.add_to(node)

    def secure(self, output: Any) -> Any:
        """`output`, made safe to use after the weights have gone."""
        if not self._weights.tracked:
            return self.tie_lent(output)
        if type(output) is torch.Tensor and not self._is_weight(output):
            return self._tie(output, [output])
        output = map_tensors(lambda t: t.clone() if self._is_weight(t) else t, output)
        tensors = find_tensors(output)
        if any(map(self._is_weight, tensors)):  # In an object that cannot be rebuilt.
            self._weights.pinned = True
        return self._tie(output, tensors)

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        if _tensors.is_plain(tensor):
            return _tensors.storage_id(tensor) in self._weights.storages
        part = _dtensor.local(tensor) if isinstance(tensor, DTensor) else None
        return isinstance(tensor, GatheredTensor) if part is None else self._is_weight(part)

    def tie_lent(self, output: Any) -> Any:
        """What `secure` leaves to do for a module that was called inside `gathered`."""
        if self._weights.tracked or not torch.is_grad_enabled():
            return output
        return self._tie(output, find_tensors(output))

    def _tie(self, output: Any, tensors: Sequence[torch.Tensor]) -> Any:
        anchor = self._anchor
        if anchor is not None and not self._reaches(tensors, anchor.grad_fn):
            # Other ranks may have used a weight, and then this one must join their reduction.
            output = map_tensors(lambda t: _Tie.apply(t, anchor) if t.requires_grad else t, output)
        return output

    def finish(self) -> None:
        """End the forward, whether or not it succeeded."""
        installed, self._watched = self._installed, self._hook is not None
        if self._weights.tracked:
            self.runtime.innermost = self._outer
        self.end, self._installed, self._anchor, self._hook = next(_clock), [], None, None
        if not self._weights.tracked and (
            nodes := range(self._first_use, _autograd.sequence_number())
        ):
            self.unit.untracked.append((nodes, self.cargo))
        try:
            self.unit.check_held()
            self.unit.settle(installed, self.loan, in_forward=self.runtime.depth > 0)
        finally:
            self._uninstall(installed)
            self._let_go()

    def _uninstall(self, tensors: list[GatheredTensor]) -> None:
        self.unit.uninstall(tensors)
        ledger = self.loan.ledger
        ledger.users -= 1
        if ledger.watched and not ledger.users:
            stop_watching(ledger)

    def _let_go(self) -> None:
        runtime, unit = self.runtime, self.unit
        # The root's weights are the first that backward needs, and so are a recomputed unit's.
        keep = not runtime.options.reshard or not unit.path
        if runtime.depth and (keep or runtime.keeping or _autograd.running_backward() is not None):
            runtime.keep_recent(unit, self._weights)
        if not (keep and self._watched):
            runtime.release(unit, self._weights, self)

    def _reaches(self, tensors: Sequence[torch.Tensor], goal: Any) -> bool:
        for node in self._nodes(tensors):
            for source, _ in node.next_functions:
                if source is goal:
                    return True
        return False

    def _nodes(self, tensors: Sequence[torch.Tensor]) -> Iterator[Any]:
        pending, seen = [tensor.grad_fn for tensor in tensors], set()
        for node in pending:  # Breadth first, as it grows.
            if (
                node is not None
                and node not in seen
                and _autograd.node_number(node) >= self.first_node
            ):
                seen.add(node)
                yield node
                for source, _ in node.next_functions:
                    pending.append(source)

    # Backward

    @_dynamo.skip_all  # A compiled function may call `backward`.
    def _open(self, _: Any) -> None:
        if self._leaves is not None:
            return
        if self._outer is not None and self._outer._watched:
            # It is first anyway, unless it returned this call's output as it was. That can
            # differ between ranks, and the order of their gathers must not.
            self._outer._open(None)
        task = backward.current(self.runtime)
        task.close_calls_after(self.end)
        self.runtime.acquire(self.unit, self._weights, self)
        if torch.is_grad_enabled():
            # With `create_graph`, backward builds nodes that read the weights unannounced.
            self._weights.pinned = True
        # A checkpoint may rerun part of the forward now. A reentrant one leaves gradients here.
        self._leaves = self._take_leaves()
        for leaf, param in zip(self._leaves, self.unit.params, strict=True):
            leaf.requires_grad = param in self.trainable
        self.unit.install(self, self._leaves)
        self.loan.ledger.users += 1
        task.open_calls.append(self)

    def close(self) -> list[torch.Tensor | None]:
        """Free the weights, and return the gradients that reentrant checkpoints computed."""
        threads.release(self)
        leaves, self._leaves = self._leaves, None
        if leaves is None:
            return [None] * len(self.trainable)
        try:
            self.loan.settle()
        finally:
            self._uninstall(leaves)
        if self.end < math.inf:  # Otherwise this backward was started by the call's own forward.
            self.runtime.forget_recent(self.unit)
            self.runtime.release(self.unit, self._weights, self)
            if self._weights.pinned and not torch.is_grad_enabled():
                self.unit.retire(self._weights)
        grads = list(map(own_grad, self._of_trainable(leaves)))
        if all(grad is None for grad in grads) and not self._weights.pinned:
            self._weights.leaves = leaves, self._attributes
        return grads

    def close_unreached(self) -> None:
        """Close a call whose node does not run: it is frozen, or nobody wants its gradients."""
        grads = self.close()
        if any(grad is not None for grad in grads):
            whole = dict(zip(self.trainable, grads, strict=True))
            self.runtime.reduce_beside_graph(self.unit, whole)

    def reduce(self, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Close the call, and return what autograd should pass on to the masters."""
        runtime, unit = self.runtime, self.unit
        task = backward.current(runtime)
        task.close_calls_after(self.start)
        task.forget(self)
        whole: Grads = dict(zip(self.trainable, grads, strict=True))
        for param, grad in zip(self.trainable, self.close(), strict=True):
            if grad is not None:
                whole[param] = add(whole[param], grad, param)

        fills_grads = _autograd.backward_fills_all_grads()
        if torch.is_grad_enabled():
            return list(_Reduce.apply(self, *whole.values()))
        if fills_grads and not (runtime.syncing and has_hooks(self.trainable.values())):
            # The usual case. Nobody sees `.grad` before backward ends, so the reduction overlaps.
            runtime.reduce(unit, whole)
            return [None] * len(whole)
        shards = runtime.reduce_now(unit, whole, backlog=fills_grads)
        return [
            as_gradient(shards[param], master) if param in shards else None
            for param, master in self.trainable.items()
        ]

    def _take_leaves(self) -> list[GatheredTensor]:
        """The last backward's, unless an attribute of a master has been set since."""
        (leaves, then), self._weights.leaves = self._weights.leaves or ([], []), None
        now = self._attributes = [v for master in self.unit.masters for v in vars(master).values()]
        same = leaves and len(then) == len(now) and all(map(operator.is_, then, now))
        if same:
            return leaves
        leaves = self._aliases()
        for leaf in leaves:
            if leaf.is_floating_point():  # Several reentrant checkpoints may add to its gradient.
                leaf.grad_dtype = torch.float32
        return leaves

    def _aliases(self) -> list[GatheredTensor]:
        return list(map(as_gathered, self._weights.tensors, self.unit.masters, self.loan.exacts))

    def _of_trainable(self, tensors: list[GatheredTensor]) -> list[GatheredTensor]:
        if len(self.trainable) == len(tensors):
            return tensors
        return [t for t, p in zip(tensors, self.unit.params, strict=True) if p in self.trainable]


class _Gather(torch.autograd.Function):
    """From masters to gathered weights.

    It is the call's first node, so backward runs it after all the call's other nodes.
    """

    @staticmethod
    def forward(
        ctx: Any, call: UnitCall, weights: list[GatheredTensor], *masters: torch.Tensor
    ) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        if call.unit.much_tied:
            # Autograd adds two terms in fp32 and rounds once, but would round again for a third.
            tied = call.unit.much_tied
            dtypes = [torch.float32 if p in tied else p.dtype for p in call.trainable]
            _autograd.sum_gradients_in(ctx, dtypes)
        return tuple(weights)

    @staticmethod
    @_dynamo.skip_all
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        call = ctx.call
        if call.unit.sends_directly:
            grads = sharing.unshared(grads, [param.direct for param in call.trainable])
        return None, None, *call.reduce(grads)


class _Reduce(torch.autograd.Function):
    """A reduction that can be differentiated, for second-order gradients of the parameters."""

    @staticmethod
    def forward(ctx: Any, call: UnitCall, *grads: torch.Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.device = call.runtime.mesh.device  # Offloaded shards are elsewhere.
        whole = dict(zip(call.trainable, grads, strict=True))
        shards = call.runtime.reduce_now(call.unit, whole, backlog=False)
        return tuple(
            as_gradient(shards[param], master) if param in shards else None
            for param, master in call.trainable.items()
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *shards: Any) -> Any:
        # No division by the number of ranks: the reduction that follows takes the mean.
        wholes = [None if shard is None else shard.full_tensor().to(ctx.device) for shard in shards]
        needed = ctx.needs_input_grad[1:]
        return None, *(whole if need else None for whole, need in zip(wholes, needed, strict=True))


class _Tie(torch.autograd.Function):
    """Makes backward go from `tensor` to the node of `weight`, with no gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, None
