"""`fuse_loss=True`: runs a language model's own forward with a head that defers its logits.

See Note [Deferred logits] in deferred.py.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsharded._compat import _dynamo, _modules
from tsharded.fused.loss.deferred import DeferredCall, DeferredLogits
from tsharded.fused.loss.head import logits_dtype
from tsharded.hooks.module import Interceptor, ModuleState, state_of
from tsharded.hooks.policy import Method
from tsharded.interop._transformers import has_own_loss_function
from tsharded.pytree import copy_with, items_of


def check_has_head(model: nn.Module) -> None:
    """Refuse a model that has no head for `fuse_loss`."""
    if not _language_models(model):
        raise ValueError(
            f"fuse_loss=True needs a language model of transformers, and this "
            f"{type(model).__name__} has no head that `get_output_embeddings` returns. Leave the "
            "option out, and call tsharded.linear_cross_entropy(hidden, head, labels) for the loss."
        )


def apply(model: nn.Module) -> None:
    """Fuse the loss of each language model in `model`, whose modules have their states."""
    for language_model in _language_models(model):
        _state(language_model).intercept(_WhenGivenLabels(language_model))


@contextmanager
def fusing(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Within the block, have `model` act as if it had been sharded with `fuse_loss=enabled`."""
    with ExitStack() as stack:
        for language_model in _language_models(model):
            interceptor = _WhenGivenLabels(language_model) if enabled else None
            stack.enter_context(_intercepting(language_model, interceptor))
        yield


def has_hooks_on_logits(model: nn.Module) -> bool:
    """Whether a hook, which may be on this rank alone, has `model` compute real logits."""
    for language_model in _language_models(model):
        head = _head_of(language_model)
        assert head is not None
        above = _modules_above(language_model, head)
        if _modules.has_hooks(head) or any(map(_modules.hooks_see_output, above)):
            return True
    return False


def call_for_loss(model: nn.Module, loss_of: Callable[[Any], Tensor], **inputs: object) -> Tensor:
    """Return `loss_of(model(**inputs))`, which is fused if it is a cross-entropy of the logits.

    `loss_of` runs inside the model's call, so a tied head is not gathered a second time.
    """
    if _head_of(model) is None:
        return loss_of(model(**inputs))
    head = _DeferringHead(model)

    def with_loss(forward: Method, /, *args: Any, **kwargs: Any) -> Tensor:
        with head.installed():
            return loss_of(forward(*args, **kwargs))

    with _intercepting(model, with_loss):
        loss: Tensor = model(**inputs)
    return loss


@contextmanager
def _intercepting(model: nn.Module, interceptor: Interceptor | None) -> Iterator[None]:
    state = _state(model)
    before = state.interceptor
    state.intercept(interceptor)
    try:
        yield
    finally:
        state.intercept(before)


def _state(model: nn.Module) -> ModuleState:
    state = state_of(model)
    assert state is not None
    return state


def _head_of(module: nn.Module) -> nn.Module | None:
    """Return the head of a model of transformers, or of a `PeftModel` around one."""
    get_head = getattr(module, "get_output_embeddings", None)
    head = get_head() if callable(get_head) else None
    return head if isinstance(head, nn.Module) else None


def _language_models(module: nn.Module) -> list[nn.Module]:
    """List the outermost modules that have a head."""
    module = _dynamo.inside_wrapper(module)
    if _head_of(module) is not None:
        return [module]
    return [found for child in module.children() for found in _language_models(child)]


def _modules_above(module: nn.Module, head: nn.Module) -> list[nn.Module]:
    """List the modules from `module` down that hold `head`."""
    for child in module.children():
        if child is head:
            return [module]
        below = _modules_above(child, head)
        if below:
            return [module, *below]
    return []


class _DeferringHead:
    """Stands in front of a head's call, and of its all-gather, during one forward of the model."""

    def __init__(self, model: nn.Module) -> None:
        head = _head_of(model)
        assert head is not None
        self._head = head
        self._above = _modules_above(model, head)

    @contextmanager
    def installed(self) -> Iterator[None]:
        head = self._head
        call_head = vars(head).get(_modules.CALL_METHOD)
        # A hook may keep the logits for later. A replacement for torch's loss, as Liger makes, is a
        # custom autograd function. Deferred logits can follow neither.
        is_watched = any(map(_modules.hooks_see_output, self._above))
        is_replaced = F.cross_entropy.__module__ != F.__name__
        if call_head is None or not isinstance(head, nn.Linear) or is_watched or is_replaced:
            yield
            return
        calls: list[DeferredCall] = []

        @_dynamo.skip
        def defer(*args: Any, **kwargs: Any) -> Any:
            is_compiled = torch.compiler.is_dynamo_compiling() or _dynamo.watcher() is not None
            if is_compiled or kwargs or len(args) != 1:
                return call_head(*args, **kwargs)
            (hidden,) = args
            dtype = logits_dtype(head, hidden)
            if dtype is None:
                return call_head(hidden)
            calls.append(DeferredCall(head, call_head, hidden.to(dtype)))
            return calls[-1].logits()

        vars(head)[_modules.CALL_METHOD] = defer
        try:
            yield
        finally:
            vars(head)[_modules.CALL_METHOD] = call_head
            for call in calls:
                call.close()


class _WhenGivenLabels:
    """The `Interceptor` of a model whose loss is fused. Unlike a closure, it can be copied."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._head = _DeferringHead(model)
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        self._labels_position = names.index("labels") if "labels" in names else None

    def __call__(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        labels = kwargs.get("labels")
        if self._labels_position is not None and self._labels_position < len(args):
            labels = args[self._labels_position]
        # The user's own `loss_function` is given real logits, whatever it may do with them.
        if labels is None or has_own_loss_function(self._model):
            return forward(*args, **kwargs)
        with self._head.installed():
            return _without_deferred(forward(*args, **kwargs))


def _without_deferred(value: Any) -> Any:
    """Replace deferred logits by None if only the fused loss used them, and else by real ones."""
    if isinstance(value, DeferredLogits):
        is_needed = value.call.is_computed or not value.call.has_fused_loss
        return value.computed() if is_needed else None
    items, put = items_of(value)
    changes = []
    for key, old in items:
        new = _without_deferred(old)
        if new is not old:
            changes.append((key, new))
    return copy_with(value, changes, put) if changes else value
