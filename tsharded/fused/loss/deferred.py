"""Logits that are computed only if the model needs more of them than their cross-entropy.

Note [Deferred logits]
Models differ in what they do between the head and the loss, and nothing but their code says what.
So that code runs, and its head returns a `DeferredLogits`, which has a shape and no values. That
follows scalings, a tanh, casts to fp32, and reshaping or slicing of the tokens. If the result goes
into `F.cross_entropy`, the fused loss runs. Any other operation first calls the head and replays
those steps, so from there on the model has the very tensors that it would have had.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsharded._compat import _modules, _tensors
from tsharded.fused.loss.head import REDUCTIONS, fused_loss
from tsharded.precision.function_mode import under_autocast
from tsharded.pytree import map_tensors
from tsharded.weights.tensor import DESCRIPTIONS, name_of
from tsharded_kernels.fused.cross_entropy import LogitTransform

_PRODUCTS = ("mul", "__mul__", "__rmul__")
_QUOTIENTS = ("div", "__truediv__")
_RESHAPES = ("view", "reshape", "flatten")


@dataclass(frozen=True)
class _Formula:
    """Logits of `dtype`, whose values are `transform(head(hidden))`."""

    hidden: Tensor
    transform: LogitTransform
    dtype: torch.dtype


class DeferredCall:
    """One call of a head that has been put off, and the tensors that stand for its results."""

    def __init__(self, head: nn.Linear, call: Callable[[Tensor], Tensor], hidden: Tensor) -> None:
        """`hidden` has the dtype of the logits, and `call(hidden)` would compute them."""
        self.head = head
        self.records_gradients = torch.is_grad_enabled()
        self.has_fused_loss = False
        self.is_computed = False
        self._call = call
        self._hidden: Tensor | None = hidden  # Until the model's forward ends.
        self._version = _version(hidden)
        device_type = "cpu" if hidden.is_meta else hidden.device.type
        self._autocast = torch.autocast(device_type, enabled=under_autocast(hidden.device))
        self._tensors: list[weakref.ref[DeferredLogits]] = []  # Oldest first.

    def logits(self) -> "DeferredLogits":
        hidden = self.check_input()
        formula = _Formula(hidden, LogitTransform(), hidden.dtype)
        call = self._call
        return self.add(formula, lambda: call(hidden))

    def add(self, formula: _Formula, compute: Callable[[], Tensor]) -> "DeferredLogits":
        """Make a tensor for `formula`. `compute` may use the real values of older ones."""
        shape = (*formula.hidden.shape[:-1], self.head.out_features)
        with _tensors.no_torch_function():
            tensor: DeferredLogits = _tensors.make_wrapper(
                DeferredLogits, shape, formula.dtype, formula.hidden.device
            )
            vars(tensor).update(call=self, _formula=formula, _compute=compute, _real=None)
            masters = dict.values(_modules.own_parameters(self.head))
            sources = [formula.hidden, *(master for master in masters if master is not None)]
            if self.records_gradients and any(source.requires_grad for source in sources):
                tensor.requires_grad_().register_hook(_refuse_gradient)
        self._tensors.append(weakref.ref(tensor))
        return tensor

    def compute(self) -> None:
        """Give every tensor its real values, before anything can write to one of them."""
        if self.is_computed:
            return
        self.check_input()
        with torch.set_grad_enabled(self.records_gradients), self._autocast:
            # A later tensor keeps an earlier one alive only until it has been computed itself.
            for reference in self._tensors:
                tensor = reference()
                if tensor is not None:
                    vars(tensor).update(_real=tensor._compute(), _compute=None, _formula=None)
        self.is_computed = True

    def check_input(self) -> Tensor:
        """Return the head's input, or raise if the logits can no longer be computed from it."""
        if self._hidden is None:
            _refuse("kept its logits, and used them after its forward")
        if _version(self._hidden) != self._version:
            _refuse("changed the head's input in place before it used the logits")
        return self._hidden

    def close(self) -> None:
        """End the forward. Computing logits later would be an all-gather on only some ranks."""
        self._hidden = None


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else _tensors.version(tensor)


def _refuse(deed: str) -> NoReturn:
    raise RuntimeError(
        f"the model {deed}, which a loss without logits cannot follow. Pass fuse_loss=False to "
        "tsharded.shard, or in the trainer's shard_options."
    )


def _refuse_gradient(_: Tensor) -> NoReturn:
    """`Function.apply` links its inputs to the graph without asking `__torch_function__`."""
    _refuse("gave its logits to a custom autograd function")


class DeferredLogits(Tensor):
    """See Note [Deferred logits]."""

    call: DeferredCall
    _formula: _Formula
    _compute: Callable[[], Tensor]
    _real: Tensor | None

    def computed(self) -> Tensor:
        """Return the real tensor."""
        if self._real is None:
            self.call.compute()
        assert self._real is not None
        return self._real

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        logits = args[0] if args else None
        if isinstance(logits, DeferredLogits) and not logits.call.is_computed:
            if name_of(func) in DESCRIPTIONS:
                with _tensors.no_torch_function():
                    return func(*args, **kwargs)
            if torch.is_grad_enabled() == logits.call.records_gradients:
                result = logits._follow(func, args[1:], kwargs)
                if result is not None:
                    return result
        args, kwargs = map_tensors(_real, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> NoReturn:  # type: ignore[override]
        _refuse("gave its logits to code that turns `__torch_function__` off")

    def _follow(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Tensor | None:
        """Return `func(self, *args, **kwargs)` if that needs no values, and otherwise None."""
        if func is F.cross_entropy:
            return self._cross_entropy(*args, **kwargs)
        if any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            return None
        formula = self._next_formula(func, args, kwargs)
        if formula is None:
            return None
        return self.call.add(formula, lambda: func(self.computed(), *args, **kwargs))

    def _next_formula(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> _Formula | None:
        name = name_of(func)
        formula = self._formula
        hidden = formula.hidden
        transform = formula.transform
        if name in _PRODUCTS + _QUOTIENTS and len(args) == 1 and not kwargs:
            (number,) = args
            if type(number) in (int, float) and number != 0 and math.isfinite(number):
                factor = number if name in _PRODUCTS else 1 / number
                return replace(formula, transform=transform.times(factor))
        elif name == "tanh" and transform.cap is None:
            return replace(formula, transform=LogitTransform(transform.scale, 1.0))
        elif name == "contiguous":
            return formula
        elif name in ("float", "to"):
            result = func(hidden.new_empty(0, dtype=formula.dtype), *args, **kwargs)
            if result.device == hidden.device and result.dtype in (formula.dtype, torch.float32):
                return replace(formula, dtype=result.dtype)
        elif name in _RESHAPES:
            one_element = hidden.new_empty((), dtype=formula.dtype)
            result = func(one_element.expand(self.shape), *args, **kwargs)
            if result.shape[-1:] == self.shape[-1:] and result.dtype == formula.dtype:
                return replace(formula, hidden=hidden.reshape(*result.shape[:-1], hidden.shape[-1]))
        elif name == "__getitem__":
            slices = _token_slices(args[0], self.ndim)
            if slices is not None:
                return replace(formula, hidden=hidden[slices])
        return None

    def _cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: Any = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """Take the arguments of `F.cross_entropy`. Return None for what the fused loss lacks."""
        has_options = any(value is not None for value in (weight, size_average, reduce))
        if has_options or label_smoothing or reduction not in REDUCTIONS:
            return None
        if self.ndim != 2 or target.shape != self.shape[:1] or target.dtype != torch.int64:
            return None
        call = self.call
        formula = self._formula
        call.check_input()
        loss = fused_loss(
            formula.hidden, call.head, target, formula.transform, ignore_index, reduction
        )
        call.has_fused_loss = True
        return loss if under_autocast(self.device) else loss.to(formula.dtype)


def _real(tensor: Tensor) -> Tensor:
    return tensor.computed() if isinstance(tensor, DeferredLogits) else tensor


def _token_slices(index: object, dimensions: int) -> tuple[slice, ...] | None:
    """Return the slices of all dimensions but the last, if `index` is no more than those."""
    parts: list[Any] = list(index) if type(index) is tuple else [index]
    if not all(part is ... or type(part) is slice for part in parts):
        return None
    if ... not in parts:
        parts.append(...)
    at = parts.index(...)
    parts[at : at + 1] = [slice(None)] * (dimensions + 1 - len(parts))
    if len(parts) != dimensions or ... in parts or parts[-1] != slice(None):
        return None
    return tuple(parts[:-1])
