"""What takes the place of a module's method, in a form that torch.compile can see through."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from tsharded._compat import _dynamo, _modules
from tsharded.hooks.compile import note_tracing, watched
from tsharded.hooks.frames import in_own_frame, past_decorators
from tsharded.precision.casts import is_torch_layer

if TYPE_CHECKING:
    from tsharded.hooks.module import ModuleState


class MethodWrapper:
    """An instance attribute that hides a module's method. Unlike a closure, it can be copied."""

    def __init__(self, entry: "ModuleState", name: str, hidden: Callable[..., Any] | None) -> None:
        self._entry, self.__name__, self.hides = entry, name, hidden

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Also gives `inspect.signature` the method's own signature."""
        module = self._entry.module
        return self.hides or getattr(type(module), self.__name__).__get__(module)

    @_dynamo.skip
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._trace(args, kwargs)
        entry, name = self._entry, self.__name__
        if _dynamo.watcher() is not None:
            # Dynamo must not compile the runtime, so it looks away until the user's code runs.
            watcher = _dynamo.watch_with(None)
            try:
                return self._run_watched(args, kwargs, watcher)
            finally:
                _dynamo.watch_with(watcher)
        if name == _modules.CALL_METHOD:
            return entry.call(self, args, kwargs)
        if name == "forward" and entry.running == _modules.CALL_METHOD:
            return self.__wrapped__(*args, **kwargs)
        return entry.run(name, self.__wrapped__, args, kwargs)

    __code__ = __call__.__code__  # `module.compile()` takes only what has one.

    def _run_watched(self, args: Any, kwargs: Any, watcher: Any) -> Any:
        """A call under a compiled function that Dynamo did not trace."""
        entry, name, own = self._entry, self.__name__, self.__wrapped__
        entry.compiles.found = True
        if name == "forward":
            module = entry.module
            # A lone layer would gain nothing, so it is compiled only if it was asked for.
            wanted = _modules.own_children(module) or entry.wrapped or _dynamo.compiled_call(module)
            if wanted:
                own = self._for_dynamo(own)
            if entry.running == _modules.CALL_METHOD:
                return watched(watcher, own, args, kwargs)
        return entry.run(name, own, args, kwargs, watcher)

    def _for_dynamo(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """`forward`, so that Dynamo starts at a frame of this class. See Note [Dynamo's limit]."""
        module = self._entry.module
        can_start_there = not (self.hides or is_torch_layer(module))
        if can_start_there and self._entry.has_units_inside:
            # The graph breaks at those units, so any frame above `forward` would be traced in vain.
            return past_decorators(forward)
        return in_own_frame(type(module), forward)

    def _trace(self, args: Any, kwargs: Any) -> Any:
        """All that this reads becomes a guard, so it must be the same for equal blocks."""
        entry = self._entry
        if not entry.is_ready():
            return _outside_graph(self, args, kwargs)
        note_tracing()
        if self.hides is not None:
            return entry.trace(self.hides, args, kwargs)
        module = entry.module
        method = getattr(type(module), self.__name__)
        return entry.trace(lambda *args, **kwargs: method(module, *args, **kwargs), args, kwargs)

    def as_bound_method(self) -> Callable[..., Any]:
        """The form for a `forward` in a module's dict.

        Of anything else there Dynamo guards the identity, so no two blocks would share a graph.
        """
        shown = inspect.unwrap(self, stop=inspect.ismethod)
        return MethodType(_caller(shown.__func__), self) if inspect.ismethod(shown) else self


def stand_before(wrapper: nn.Module, entry: "ModuleState | None") -> None:
    """Gather outside torch.compile's `wrapper`. Within it, a graph may have begun already."""
    hidden = vars(wrapper)["forward"]
    if entry is not None and not isinstance(hidden, MethodWrapper):
        entry.wrapped = True
        vars(wrapper)["forward"] = MethodWrapper(entry, _dynamo.COMPILED_CALL, hidden)


@cache
def _caller(shown: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(shown, updated=())
    @_dynamo.skip
    def forward(method: MethodWrapper, /, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    return forward


@torch.compiler.disable(recursive=False, reason="tsharded gathers a unit's weights between graphs")
@_dynamo.skip
def _outside_graph(method: MethodWrapper, args: Any, kwargs: Any) -> Any:
    return method(*args, **kwargs)
