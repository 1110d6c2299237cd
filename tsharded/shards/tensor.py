"""The DTensors that users are given: masters, their gradients, and what is computed from them.

Note [Writes to shards]
DTensor makes a "view" across shards, such as `grad[:80]`, by gathering a copy, and a write to that
copy is lost. It also refuses a plain operand, such as a mask. So these classes see every function.
They remember how each such copy was made, and apply a write to the rows that this rank owns. A
plain operand is taken to be the same on every rank.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor, _tensors
from tsharded._compat.callers import callers
from tsharded.shards import in_use, lone_shards
from tsharded.shards.encoded import EncodedShard, distributed_bytes
from tsharded.shards.exact import EXACT, finer_than, whole_of
from tsharded.shards.operation import Operation, Recomputation
from tsharded.shards.origin import (
    ORIGIN,
    UNREDUCED,
    Origin,
    mixing_error,
    origin,
    path_of,
    reshaping_error,
    unreduced_error,
    unreduced_sum_of,
    unsupported_error,
)
from tsharded.shards.row_writes import (
    is_native,
    replicated,
    split_like,
    write_natively,
    write_to_shards,
)

_COPIED_VIEW = "_tsharded_copy"  # The attribute of a "view" that DTensor made by copying.

# Words from DTensor's errors for an operator that it cannot run on these shards.
_UNSUPPORTED = ("sharding strategy", "Sharding propagation failed")

# Training loops ask these of every parameter in every step, so they take a short cut.
_ATTRIBUTES = {
    getattr(getattr(torch.Tensor, name), access)
    for name in ("requires_grad", "dtype", "device", "shape")
    for access in ("__get__", "__set__")
} | {torch.is_complex, torch.Tensor.is_complex, torch.Tensor.numel}
_GET_GRAD = torch.Tensor.grad.__get__  # type: ignore[union-attr]
_SET_GRAD = torch.Tensor.grad.__set__  # type: ignore[union-attr]


class _CopiedView(NamedTuple):
    """Remembers how a "view" was taken of `source`, so that a write to it can reach `source`."""

    source: "ShardedTensor"
    view: Callable[[torch.Tensor], torch.Tensor]  # Takes the same view of the whole of `source`.


class ShardedTensor(DTensor):
    """A DTensor that loses no write, and can name its parameter. See Note [Writes to shards]."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        _register(cls)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with _tensors.no_torch_function():
            if func in _ATTRIBUTES:
                return func(*args, **kwargs or {})
            if func == _GET_GRAD:
                grad = func(*args)
                if grad is None or isinstance(grad, Gradient):
                    return grad
                return _adopt_grad(args[0], grad)
            if func == _SET_GRAD:
                return _set_grad(*args)
            operation = Operation(func, args, kwargs or {})
            for each in types:
                if issubclass(each, ShardedTensor):
                    each.before(operation)
            try:
                return _run(operation)
            except RuntimeError as error:
                source = _first_sharded(operation.tensors())
                if source is None or not any(words in str(error) for words in _UNSUPPORTED):
                    raise
                raise unsupported_error(source, operation) from error

    @classmethod
    def before(cls, operation: Operation) -> None:
        """Called before each operation in which a tensor of this class takes part."""

    def class_of(self, result: DTensor, operation: Operation) -> "type[ShardedTensor] | None":
        """Choose the class of a `result` computed from this tensor. None leaves it a DTensor."""
        # Optimizers make their state with `zeros_like(param, memory_format=...)`. It stays plain,
        # or else each operator of each step would pay for `__torch_function__`.
        is_state = "memory_format" in operation.kwargs and operation.kind.name.endswith("_like")
        is_number = not result.ndim and result.is_floating_point()  # Such as a norm.
        return None if is_state or is_number or operation.kind.foreach else type(self)

    @property
    def data(self) -> torch.Tensor:
        with _tensors.no_torch_function():
            return _inherit_marks(super().data, self, type(self), is_view=True)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # On a plain DTensor, this assignment changes nothing and says nothing.
        is_gathered = finer_than(value) is not None  # Then its master's values are what is copied.
        if value.shape != self.shape or (value.dtype != self.dtype and not is_gathered):
            raise reshaping_error(path_of(self))
        with torch.no_grad():
            self.data.copy_(value)

    def full_tensor(self, **options: Any) -> torch.Tensor:
        shard = _dtensor.shard_in(self)
        if isinstance(shard, EncodedShard):
            return shard.encoding.decode(whole_of(distributed_bytes(self)), shard.dtype)
        return super().full_tensor(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        duplicate = _dtensor.distribute_like(_dtensor.local(self).clone(), self)
        return _inherit_marks(duplicate, self, type(self), is_view=False)

    @classmethod
    def __tensor_unflatten__(cls, *args: Any, **kwargs: Any) -> DTensor:  # type: ignore[override]
        """Make the fake tensor that Dynamo traces with. It compiles only if that has our class.

        torchao's optimizers always compile their update, which works on whole shards, so they get
        our class. Any other graph might write to some of the rows and lose that write, so it gets a
        plain DTensor, and Dynamo refuses it.
        """
        tensor = DTensor.__tensor_unflatten__(*args, **kwargs)
        if any(module.startswith("torchao.optim.") for module, _ in callers()):
            tensor.__class__ = cls
            vars(tensor)[ORIGIN] = Origin("a traced parameter", "torch")
        return tensor

    def storage(self) -> Any:
        # safetensors calls this before it writes, and would fail with an unclear error on pointers.
        raise RuntimeError(
            f"'{path_of(self)}' is sharded, so it has no storage that safetensors could write. "
            f"{lone_shards.INSTEAD}"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        if lone_shards.is_split(self):
            what = f"'{path_of(self)}'"
            if type(self) is ShardedTensor:  # Such as a clone of the best weights so far.
                what = f"a tensor made from {what}"
            lone_shards.refuse_pickling(what)
        # A saved state dict holds plain DTensors, and so opens without this package.
        return _dtensor.distribute_like(_dtensor.local(self), self).__reduce_ex__(protocol)


def _register(cls: type[ShardedTensor]) -> None:
    _tensors.allow_foreach(cls)
    # `dcp.async_save` copies what `__slots__` names. With our own empty one, it would skip the
    # shard and write uninitialised memory. Set after the class is made, this changes no layout.
    cls.__slots__ = DTensor.__slots__  # type: ignore[assignment]


_register(ShardedTensor)


class Gradient(ShardedTensor):
    """A master's gradient, or a tensor computed from it. It can be combined with plain tensors."""

    __slots__ = ()

    # Stock optimizers read these of every gradient, which is too often for `__torch_function__`.
    is_sparse = False
    dtype = property(lambda self: _dtensor.shard_in(self).dtype)  # type: ignore[assignment]
    device = property(lambda self: _dtensor.shard_in(self).device)  # type: ignore[assignment]


def as_gradient(grad: torch.Tensor, master: torch.Tensor, cls: type[Gradient] = Gradient) -> Any:
    """Turn a plain DTensor into the `Gradient` of `master`, in place.

    The runtime makes plain DTensors, which are quicker. They get this class when a user can see
    them.
    """
    grad.__class__ = cls
    vars(grad)[ORIGIN] = origin(master)
    return grad


def _adopt_grad(master: DTensor, grad: torch.Tensor) -> Gradient:
    if not isinstance(grad, DTensor):  # A hook has returned a plain tensor.
        master.grad = grad = split_like(master, grad)
    return as_gradient(grad, master)


def _set_grad(master: DTensor, grad: torch.Tensor | None) -> None:
    if grad is not None:
        if master.grad is not None and grad is not master.grad and unreduced_sum_of(master.grad):
            raise unreduced_error(master)
        if not isinstance(grad, DTensor) and grad.shape == master.shape:
            grad = split_like(master, grad)
    master.grad = grad


def _run(operation: Operation) -> Any:
    written = operation.written
    if isinstance(written, torch.Tensor):
        return _write(operation, written)
    if written is not None and operation.kind.in_place:
        return _write_all(operation, written)
    return _read(operation)


# Reads


def _read(operation: Operation) -> Any:
    """Run an operation that writes to none of its arguments."""
    if operation.kind.name == "__getitem__" and _picks_elements(*operation.args):
        # The first half of `grad[mask] *= 2`, for which DTensor has no rule.
        source = operation.args[0]
        picked = replicated(operation.map(whole_of).run(), source)
        return _inherit_marks(picked, source, type(source), is_view=False)
    try:
        result = operation.run()
    except RuntimeError as error:
        if not _is_mixing(error):
            raise
        sources = [tensor for tensor in operation.tensors() if isinstance(tensor, ShardedTensor)]
        for source in sources:
            if not isinstance(source, Gradient):
                raise mixing_error(source) from error
        operation = operation.map(lambda tensor: replicated(tensor, sources[0]))
        result = operation.run()
    # An optimizer's temporaries stay plain, which saves a visit to each.
    if operation.kind.foreach and not torch.is_grad_enabled():
        return result
    parts = result if type(result) in (tuple, list) else (result,)
    for index, part in enumerate(parts):
        if type(part) is DTensor:
            _classify_result(part, operation, index if parts is result else None)
    return result


def _picks_elements(tensor: torch.Tensor, index: Any) -> bool:
    """Whether `tensor[index]` is a copy even for a plain tensor, and needs no gradient."""
    if not isinstance(tensor, ShardedTensor) or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, list) or getattr(part, "ndim", 0) for part in parts)


def _classify_result(result: DTensor, operation: Operation, index: int | None) -> None:
    """Give `result` its class and marks, and remember a view that DTensor made by copying.

    `index` is its position in the tuple or list that `operation` returned, or None.
    """
    source = _first_sharded(operation.args)
    if source is None:
        return
    # DTensor accepts a plain scalar that requires grad, as in `master * temperature`, and would
    # fail only in backward.
    if result.grad_fn is not None and operation.func is not torch.autograd.grad:  # noqa: SIM102
        if any(type(arg) is torch.Tensor and arg.requires_grad for arg in operation.args):
            raise mixing_error(source)
    is_view = _tensors.view_base(result) is not None or operation.kind.name == "detach"
    if not is_view or source is not operation.args[0]:
        cls = source.class_of(result, operation)
        if cls is not None:
            _inherit_marks(result, source, cls, is_view=False)
        elif result.ndim:
            lone_shards.guard_tensor(result, f"a tensor made from '{path_of(source)}'")
        return
    _inherit_marks(result, source, type(source), is_view=True)
    copied = vars(source).get(_COPIED_VIEW)
    if copied is None and _same_memory(result, source):
        return  # It is a real view, so a write to it needs no help.
    root, earlier = copied or (source, lambda whole: whole)
    func, (_, *args), kwargs = operation

    def view(whole: torch.Tensor) -> torch.Tensor:
        found = func(earlier(whole), *args, **kwargs)
        return found if index is None else found[index]

    vars(result)[_COPIED_VIEW] = _CopiedView(root, view)


def _first_sharded(value: object) -> ShardedTensor | None:
    if isinstance(value, list | tuple):
        for item in value:
            found = _first_sharded(item)
            if found is not None:
                return found
    return value if isinstance(value, ShardedTensor) else None


def _inherit_marks(
    result: torch.Tensor, source: ShardedTensor, cls: type, is_view: bool
) -> torch.Tensor:
    """Give `result` the class `cls`, and those attributes of `source` that hold for it too."""
    result.__class__ = cls
    attributes = vars(result)
    attributes.update(vars(source))
    attributes.pop(_tensors.PARAMETER_MARK, None)
    if not is_view:
        attributes.pop(_COPIED_VIEW, None)
        attributes.pop(UNREDUCED, None)
    return result


def _same_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    ours, theirs = (_dtensor.wait_for(_dtensor.shard_in(tensor)) for tensor in (first, second))
    return _tensors.storage_id(ours) == _tensors.storage_id(theirs)


# Writes


def _write_all(operation: Operation, targets: Sequence[torch.Tensor]) -> Any:
    """Run a foreach or fused write: in one call as an optimizer's is, or else target by target."""
    unmarked = all(map({_COPIED_VIEW, UNREDUCED}.isdisjoint, map(vars, targets)))
    if not operation.kind.foreach or (unmarked and not Recomputation.active):
        masters = in_use.masters_with_copies(
            each for each in targets if isinstance(each, ShardedTensor)
        )
        try:
            return in_use.write_to(masters, operation.run)
        except RuntimeError as error:
            if not (operation.kind.foreach and _is_mixing(error)):
                raise
    for target, single in operation.one_by_one():
        _write(single, target)
    return targets


def _write(operation: Operation, target: torch.Tensor) -> Any:
    if not isinstance(target, DTensor):
        return _write_to_plain(operation, target)
    root, take_view = vars(target).get(_COPIED_VIEW) or (target, lambda whole: whole)
    kept = unreduced_sum_of(target)
    if kept is not None:
        # Under `no_sync`, only zeroing the whole gradient is allowed, which discards the kept sum.
        if operation.kind.name != "zero" or target.shape != kept.stand_in.shape:
            raise unreduced_error(target)
        torch.autograd.graph.increment_version(kept.stand_in)  # `.data` has its own counter.
    masters = in_use.masters_with_copies([root]) if isinstance(root, ShardedTensor) else []
    if masters and Recomputation.active:
        return target  # The block's first run has made this write.
    if root is target and is_native(operation):
        return in_use.write_to(masters, lambda: write_natively(operation, target))
    in_use.announce_edit(root)
    return in_use.write_to(masters, lambda: write_to_shards(operation, target, root, take_view))


def _write_to_plain(operation: Operation, target: torch.Tensor) -> Any:
    """Write to a plain tensor from sharded operands, as in `total += param.grad`."""
    for tensor in operation.tensors():
        if isinstance(tensor, ShardedTensor) and not isinstance(tensor, Gradient):
            raise mixing_error(tensor)
    whole = operation.map(whole_of)
    if EXACT not in vars(target):
        return whole.run()
    with _tensors.torch_function():  # A gathered weight replays the write on its master.
        return whole.map(lambda tensor: tensor.data if tensor is target else tensor).run()


def _is_mixing(error: RuntimeError) -> bool:
    """Whether DTensor has refused a plain tensor as an operand."""
    return "mixed torch.Tensor and DTensor" in str(error)
