"""A gathered weight: the tensor that a module holds during a call, and the tensors made from it.

Operators see a weight as a plain tensor, so a forward pays nothing for it. But a write to it must
reach the master too (see Note [Exact rows] in shards/exact.py). So its class overrides just the
methods that write, or that lead to a write: views, `.data`, and arithmetic outside autograd.

    GatheredTensor  the weight itself
    Alias           a view of it, and the base class of GatheredTensor and Watched
    Watched         its `.data`, or a result computed from it, which sees every function
    ReadOnly        the `.data` of a quantized weight, which refuses writes
    Freed           any of those that lie in the weight's memory, while that is freed
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from tsharded._compat import _dtensor, _dynamo, _tensors
from tsharded.precision.function_mode import read_attribute
from tsharded.shards import in_use
from tsharded.shards.encoded import EncodedShard, Encoding
from tsharded.shards.exact import EXACT, ExactRows, derive, exact_of, outlived, replay
from tsharded.shards.operation import Operation, Recomputation, kind_of
from tsharded.shards.origin import path_of, reshaping_error
from tsharded.shards.tensor import ShardedTensor
from tsharded.weights.storage import freed_message
from tsharded.weights.write_back import ExactWeight, WriteLog

_VIEWS = (
    *("__getitem__", "detach", "t", "transpose", "permute", "view", "view_as", "reshape"),
    *("flatten", "unflatten", "squeeze", "unsqueeze", "narrow", "select", "diagonal"),
    *("chunk", "split", "unbind"),
)
# How code computes a weight's next value from the weight.
_ARITHMETIC = (
    *("__add__", "__sub__", "__mul__", "__rmul__", "__truediv__"),
    *("add", "sub", "mul", "div", "lerp", "clamp", "clone"),
)
_CONVERSIONS = ("to", "float", "double", "type_as", "cpu", "cuda", "contiguous")

# These read no values, so they need no all-gather.
DESCRIPTIONS = {
    *("dtype", "device", "shape", "ndim", "size", "dim", "numel", "element_size"),
    *("requires_grad", "is_floating_point", "is_cuda", "is_meta", "__hash__"),
}
_ALLOWED_WHILE_FREED = DESCRIPTIONS | {
    *("layout", "stride", "untyped_storage", "grad_fn", "is_leaf", "_version", "_base"),
    *("is_inference", "is_complex", "is_sparse", "storage_offset"),
}


class Alias(torch.Tensor):
    """A tensor on the memory of a gathered weight."""

    __torch_function__: Any = _dynamo.NoTorchFunction(read_attribute)
    _exact: ExactRows | None = None

    @property
    def data(self) -> torch.Tensor:
        if self._exact is None:
            # Its format takes no writes. This shares the version counter, so one is noticed.
            return _guarded(self.detach(), self)
        data = super().data
        if not is_compiling() and _intercepts(self):
            _track_view(data, self, Watched)
            exact = self._exact
            if isinstance(exact, ExactWeight) and exact.usable:
                # A kernel may write through it, and no version counter would show that.
                exact.log.exposed.add(exact.index)
        return data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if isinstance(self._exact, ExactWeight) and value.shape != self.shape:
            raise reshaping_error(self._exact.param.path)
        with torch.no_grad():
            self.data.copy_(value)

    @property
    def T(self) -> torch.Tensor:  # type: ignore[override]
        return self.permute(tuple(reversed(range(self.ndim))))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        with _tensors.no_torch_function():
            return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _tensors.no_torch_function():
            plain = self.detach()
            return torch.Tensor.__reduce_ex__(plain, protocol)


setattr(Alias, _tensors.PARAMETER_MARK, _tensors.ParameterForModes())


class GatheredTensor(Alias):
    """A whole weight, which its module holds in place of the master during a call."""

    _master: torch.Tensor

    @property
    def grad(self) -> Any:
        """The master's gradient, so that `zero_grad` and clipping are not lost on a temporary."""
        # The compiler would take it for this tensor's gradient, and refuse its shape and dtype.
        return None if _dynamo.is_inspecting() else self._master.grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self._master.grad = value

    @_dynamo.skip_all
    def __radd__(self, other: Any) -> torch.Tensor:  # type: ignore[override]
        """Compute `x + weight`, and give the weight a gradient tensor of its own.

        The backward of an addition may give both operands the same tensor. The weight's gradient
        then waits for the unit's post-backward, and a custom backward may change that of `x` in
        place meanwhile.
        """
        if not isinstance(other, torch.Tensor):
            return torch.Tensor.__radd__(self, other)
        result = torch.add(other, self)
        if is_compiling() or result.numel() != self.numel():
            return result
        if self.requires_grad and other.requires_grad and result.grad_fn is not None:
            result.grad_fn.register_hook(_copy_second)
        return result


def _copy_second(grads: Any, _: Any) -> Any:
    return grads[0], None if grads[1] is None else grads[1].clone()


class Watched(Alias):
    """A weight's `.data`, or what is computed from weights outside autograd.

    Code makes these in order to edit weights, and seldom in a forward. So this class can afford to
    see every function, including those that are no methods, such as `torch._foreach_lerp_`.
    """

    @classmethod
    @_dynamo.skip_all
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with _tensors.no_torch_function():
            if is_compiling() or _tensors.in_dispatch_handler():
                return func(*args, **kwargs or {})
            return run(Operation(func, args, kwargs or {}), watched=True)


class ReadOnly(torch.Tensor):
    """The `.data` of a weight whose master is encoded, and so can take no write.

    A write would be noticed as the call ends. But by then, PEFT's `merge_and_unload` has thrown
    away the adapters that it has added to `.data`.
    """

    encoding: Encoding

    __deepcopy__ = Alias.__deepcopy__
    __reduce_ex__ = Alias.__reduce_ex__

    @classmethod
    @_dynamo.skip_all
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with _tensors.no_torch_function():
            operation = Operation(func, args, kwargs or {})
            if isinstance(operation.written, ReadOnly):
                raise operation.written.encoding.write_error()
            return _run_as_usual(operation)


def _guarded(data: torch.Tensor, weight: Alias) -> torch.Tensor:
    """Make the `data` of `weight` read-only if its master is encoded, unless torch itself asks."""
    if is_compiling() or _tensors.in_dispatch_handler():
        return data
    master = vars(weight).get("_master")
    shard = None if master is None else _dtensor.shard_in(master)
    if isinstance(shard, EncodedShard):
        data.__class__ = ReadOnly
        vars(data)["encoding"] = shard.encoding
    return data


class Freed(torch.Tensor):
    """The class of an `Alias` while its memory is freed, so that a read raises and does not crash.

    It is needed until torch 2.14 at the latest, where the storage itself can raise.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with _tensors.no_torch_function():
            if name_of(func) in _ALLOWED_WHILE_FREED:
                return func(*args, **kwargs or {})
            tensors = Operation(func, args, kwargs or {}).tensors()
            culprit = next((tensor for tensor in tensors if type(tensor) is cls), None)
        raise RuntimeError(freed_message("?" if culprit is None else _path_of(culprit)))


def _path_of(alias: torch.Tensor) -> str:
    exact = vars(alias)[EXACT]
    return path_of(alias) if exact is None else exact.param.path


def name_of(func: Any) -> str:
    """Return the name of a function, or of the attribute that it reads."""
    return getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")


def as_gathered(
    tensor: torch.Tensor, master: torch.Tensor, exact: ExactRows | None
) -> GatheredTensor:
    """Make a weight on the memory of `tensor`, with the attributes that were set on `master`."""
    alias = tensor.detach()
    if type(alias) is torch.Tensor:
        alias.__class__ = GatheredTensor
    vars(alias).update(vars(master), _master=master, _exact=exact)
    return alias  # type: ignore[return-value]


def mark_freed(log: WriteLog) -> None:
    """Make the weights of `log` and their views raise when they are read."""
    alive = []
    for reference in log.aliases:
        alias = reference()
        # A format's own subclass, such as an fp8 weight, has no storage that could be read.
        if alias is not None and type(alias) in (Alias, GatheredTensor, Watched, Freed):
            alias.__class__ = Freed
            alive.append(reference)
    log.aliases = alive


def mark_restored(log: WriteLog) -> None:
    """Undo `mark_freed`, once the weights have memory again."""
    for reference in log.aliases:
        alias = reference()
        if alias is not None:
            alias.__class__ = GatheredTensor if "_master" in vars(alias) else Alias


def stop_watching(log: WriteLog) -> None:
    """As a call ends, take the class `Watched` from the tensors that were made in it.

    They may become parameters of another model, such as a moving average, and should be plain
    there.
    """
    watched = log.watched
    log.watched = []
    for reference in watched:
        tensor = reference()
        if type(tensor) is Watched:
            if isinstance(tensor._exact, ExactWeight):
                tensor.__class__ = Alias  # type: ignore[assignment]
            else:
                outlived[tensor] = vars(tensor).pop(EXACT)
                tensor.__class__ = torch.Tensor  # type: ignore[assignment]
                del vars(tensor)["_log"]


# Returns what autograd has accumulated in a gathered weight itself. Its `.grad` is the master's.
own_grad: Callable[[GatheredTensor], torch.Tensor | None] = torch.Tensor.grad.__get__  # type: ignore[union-attr]


def run(operation: Operation, watched: bool) -> Any:
    """Run an operation that involves gathered weights. `__torch_function__` must be turned off.

    `watched` says that a `Watched` tensor takes part. If none does, the operation may be part of
    any forward, so fewer of its results get exact rows.
    """
    written = operation.written
    kind = operation.kind
    if isinstance(written, torch.Tensor):
        return _write(operation, written)
    if kind.foreach and kind.in_place:
        for target, single in operation.one_by_one():
            _write(single, target)
        return written
    result = _run_as_usual(operation)
    source = operation.args[0] if operation.args else None
    computes = kind.pointwise or kind.name in _CONVERSIONS or kind.name == "__getitem__"
    for part in result if type(result) in (tuple, list) else (result,):
        if type(part) is not torch.Tensor:
            continue
        if isinstance(source, Alias) and _lies_in(part, source):
            _track_view(part, source, Watched if type(source) is Watched else Alias)
        elif computes and part is result and not part.requires_grad and part.is_floating_point():
            _track_result(part, operation, watched or not in_use.running())
    return result


def _lies_in(tensor: torch.Tensor, alias: Alias) -> bool:
    """Whether `tensor` lies in the weight of `alias`, and not in a stacked neighbour."""
    if _tensors.storage_id(tensor) != _tensors.storage_id(alias):
        return False
    return alias._exact is None or alias._exact.contains(tensor)


def _run_as_usual(operation: Operation) -> Any:
    """Run `operation`, through the `__torch_function__` of a sharded operand if it has one."""
    for tensor in operation.tensors():
        if isinstance(tensor, ShardedTensor):
            return tensor.__torch_function__(operation.func, (type(tensor),), *operation[1:])
    return operation.run()


def _write(operation: Operation, target: torch.Tensor) -> Any:
    exact = exact_of(target)
    if exact is None:
        return _run_as_usual(operation)
    if isinstance(exact, ExactWeight):
        if not exact.usable:
            raise RuntimeError(
                f"this copy of '{exact.param.path}' is no longer gathered, so a write to it would "
                "be lost. Write inside the `with tsharded.gathered(module):` block, or read the "
                "weight from its module again."
            )
        if operation.kind.name in ("set", "resize", "resize_as", "as_strided"):
            raise reshaping_error(exact.param.path)
        if Recomputation.active:
            return target  # The block's first run has made this write.
    return replay(operation, target, exact)


def _log_of(alias: Any) -> WriteLog:
    return vars(alias).get("_log") or alias._exact.log


def _track_view(view: torch.Tensor, source: Alias, cls: type[Alias]) -> None:
    """Give a `view` of `source` the class `cls`, so that a write through it is replayed."""
    exact = source._exact
    if exact is None or view.dtype != source.dtype or view.layout is not torch.strided:
        return
    log = _log_of(source)
    view.__class__ = cls
    vars(view).update(_exact=exact, _log=log)
    if isinstance(exact, ExactWeight):
        log.note_aliases([view])
    if cls is Watched:
        log.watched.append(weakref.ref(view))


def _track_result(result: torch.Tensor, operation: Operation, for_an_edit: bool) -> None:
    """Give exact rows to a `result` that was computed from weights, as it may be written to one.

    Unless it is likely `for_an_edit`, only a pointwise result of the weight's own shape gets them.
    """
    kind = operation.kind
    if not for_an_edit and not kind.pointwise:
        return
    aliases = [t for t in operation.tensors() if isinstance(t, Alias) and t._exact is not None]
    if not aliases:
        return
    log = _log_of(aliases[0])
    if not log.users:
        return
    # A conversion to any other format is a rounding that the code asks for.
    shown = (aliases[0].dtype, *log.dtypes, torch.float32, torch.float64)
    if kind.name in _CONVERSIONS and result.dtype not in shown:
        return
    exact = derive(operation, result, any_shape=for_an_edit)
    if exact is not None:
        result.__class__ = Watched
        vars(result).update(_exact=exact, _log=log)
        log.watched.append(weakref.ref(result))


def _intercepts(alias: Alias) -> bool:
    """Whether a method of `alias` should do more than torch's own.

    It should not for a weight that takes no writes, such as an fp8 one, nor in the work of tsharded
    and of torch itself.
    """
    enabled = _tensors.torch_function_enabled() and not _tensors.in_dispatch_handler()
    return enabled and alias._exact is not None


def __rmul__(weight: torch.Tensor, other: Any) -> torch.Tensor:
    """Compute `x * weight` with the factors in that order.

    Python sends it here because the weight's class is a subclass that overrides this method.
    torch's own would swap the factors, which on a CPU rounds an fp32 scalar to the dtype of `x`.
    """
    if isinstance(other, torch.Tensor):
        return torch.mul(other, weight)
    return torch.Tensor.__rmul__(weight, other)


def _intercept(name: str, wanted: Callable[..., bool]) -> None:
    """Override the method `name` of `Alias`, so that the calls that are `wanted` go to `run`."""
    func = __rmul__ if name == "__rmul__" else getattr(torch.Tensor, name)

    @_dynamo.skip_all
    def method(self: Alias, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not (wanted(self, args) and _intercepts(self)):
            return func(self, *args, **kwargs)
        with _tensors.no_torch_function():
            return run(Operation(func, (self, *args), kwargs), type(self) is Watched)

    method.__name__ = name
    setattr(Alias, name, method)


def _intercept_view(name: str) -> None:
    """As `_intercept`, with a short cut: many forwards take views of their weights."""
    func = getattr(torch.Tensor, name)

    @_dynamo.skip_all
    def method(self: Alias, *args: Any, **kwargs: Any) -> Any:
        result = func(self, *args, **kwargs)
        if is_compiling() or type(self) is Watched or not _intercepts(self):
            return result
        for part in result if type(result) is tuple else (result,):
            if type(part) is not torch.Tensor:
                continue
            if _tensors.storage_id(part) == _tensors.storage_id(self):
                _track_view(part, self, Alias)
            elif name == "__getitem__" and not part.requires_grad and not in_use.running():
                with _tensors.no_torch_function():  # As in `weight[mask] += 0.001`.
                    _track_result(part, Operation(func, (self, *args), kwargs), for_an_edit=True)
        return result

    method.__name__ = name
    setattr(Alias, name, method)


def _may_become_a_weight(alias: Alias, operands: Any) -> bool:
    """Whether a result is outside autograd, and is not an activation."""
    if alias.requires_grad and torch.is_grad_enabled():
        return False
    return all(not isinstance(each, torch.Tensor) or each.ndim <= alias.ndim for each in operands)


def _converts_for_an_edit(alias: Alias, operands: Any) -> bool:
    """Whether a conversion is outside autograd and outside any forward, as in `gathered`."""
    return not (alias.requires_grad and torch.is_grad_enabled()) and not in_use.running()


for _name in dir(torch.Tensor):
    if _name.endswith("_") and kind_of(_name).in_place:
        _intercept(_name, lambda *_: True)
for _name in _ARITHMETIC:
    _intercept(_name, _may_become_a_weight)
for _name in _CONVERSIONS:
    _intercept(_name, _converts_for_an_edit)
for _name in _VIEWS:
    _intercept_view(_name)

_set_intercepted = Alias.set_


@_dynamo.skip_all
def _set(self: Alias, *args: Any, **kwargs: Any) -> Any:
    """`weight.set_(weight)` is no write, even to a weight that takes none.

    `register_parametrization` does it, and peft calls that in a forward.
    """
    return self if len(args) == 1 and args[0] is self else _set_intercepted(self, *args, **kwargs)


Alias.set_ = _set  # type: ignore[method-assign, assignment]
