"""What a sharded model does differently once some of it is under torch.compile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from tsharded._compat import _dynamo, _modules
from tsharded.hooks.autograd import UnitCall
from tsharded.interop.accelerate_prepare import expect_prepare
from tsharded.interop.kv_cache import has_cache

P = ParamSpec("P")
T = TypeVar("T")

# Dynamo's watcher at the nearest call of a sharded module that is still running.
_outer_watcher: ContextVar[Any] = ContextVar("outer_watcher", default=None)


class CompileState:
    """Finds out whether a model is compiled. Users compile before `shard` as well as after."""

    # Whether Dynamo has traced a module of any sharded model. It cannot be kept for each model:
    # models of one class share their graphs, so a second model runs traced layers without ever
    # being traced itself.
    has_traced = False

    def __init__(self, model: nn.Module) -> None:
        self.found = False  # Whether any of the model is compiled.
        self._model = model
        self._modules: list[nn.Module] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"found": False, "_modules": []}

    def look(self, changed: bool) -> list[nn.Module]:
        """Update `found` before an outermost forward, and return torch.compile's wrappers.

        The wrappers are looked for only in the first call, and when the modules have `changed`.
        """
        if _dynamo.compiles_autograd():
            raise RuntimeError(
                "compiled autograd cannot run the hooks that gather a sharded model's weights in "
                "backward. Turn it off: torch.compile compiles each block's backward without it."
            )
        expect_prepare(self._model)  # A later `Accelerator` may ask to compile it.
        wrappers = []
        if changed or not self._modules:
            self._modules = list(self._model.modules())
            wrappers = [m for m in self._modules if _dynamo.inside_wrapper(m) is not m]
        self.found = self.found or bool(wrappers) or any(map(_dynamo.compiled_call, self._modules))
        return wrappers


@torch.compiler.assume_constant_result
def note_tracing() -> None:
    """Set `has_traced`. Dynamo really runs this while it traces, and puts nothing in the graph."""
    CompileState.has_traced = True


@contextmanager
def _unwrapped(model: nn.Module) -> Iterator[Any]:
    """Take torch.compile's wrappers out of the model for the block, and yield the bare model.

    They would put `_orig_mod` into every parameter's path, and hide the classes of the blocks.
    """
    model = _dynamo.inside_wrapper(model)
    places = [
        (children, name, child)
        for children in map(_modules.own_children, model.modules())
        for name, child in children.items()
        if _dynamo.inside_wrapper(child) is not child
    ]
    try:
        for children, name, wrapper in places:
            children[name] = _dynamo.inside_wrapper(wrapper)
        yield model
    finally:
        for children, name, wrapper in places:
            children[name] = wrapper


def sees_through_wrappers(function: Callable[P, T]) -> Callable[P, T]:
    """Give `function` its model, and any `units`, without torch.compile's wrappers."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        candidates = (*args, kwargs.get("model"))
        given = next((value for value in candidates if isinstance(value, nn.Module)), None)
        if given is None:
            return function(*args, **kwargs)
        with _unwrapped(given) as model:
            named: Any = {name: _dynamo.inside_wrapper(value) for name, value in kwargs.items()}
            if isinstance(named.get("units"), list | tuple | set | Iterator):
                named["units"] = list(map(_dynamo.inside_wrapper, named["units"]))
            result: Any = function(*map(_dynamo.inside_wrapper, args), **named)  # type: ignore[call-arg]
        return given if result is model else result  # type: ignore[return-value]

    return call


def call(
    method: Callable[..., Any], watcher: Any, recomputes: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Run a module's `method` in a model that is at least partly compiled.

    Args:
        watcher: Dynamo's watcher, which the runtime has turned off while it gathered, or None.
        recomputes: Whether the module may use activation checkpointing.
    """
    if has_cache(args, kwargs):
        # Dynamo would guard each block's place in the cache, and so compile every block apart.
        _dynamo.excuse_eager_call()
        with torch.compiler.set_stance("force_eager"):
            return method(*args, **kwargs)
    with _dynamo.side_effects_only_in_forward() if recomputes else nullcontext():
        return call_with_watcher(watcher, method, args, kwargs)


@_dynamo.skip
def call_with_watcher(watcher: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run the user's `method` with Dynamo's `watcher` turned on again."""
    if watcher is _dynamo.COMPILES_NO_MORE:
        # A frame in between has reached its limit, which must not leave the blocks below it eager.
        # See Note [Dynamo's limit].
        watcher = _outer_watcher.get() or watcher
    if watcher and _dynamo.records_cuda_graphs(watcher):
        raise RuntimeError(
            "CUDA graphs hold the addresses of weights, and a sharded model's change at every "
            'gather. Compile in the default mode, or with mode="max-autotune-no-cudagraphs".'
        )
    token = _outer_watcher.set(watcher)
    before = _dynamo.watch_with(watcher)
    try:
        return method(*args, **kwargs)
    finally:
        _dynamo.watch_with(before)
        _outer_watcher.reset(token)


def register_pre_backward_inside(
    call: UnitCall, module: nn.Module, outputs: list[torch.Tensor]
) -> None:
    """Hook every autograd node of `call`, so that its unit is gathered wherever backward enters.

    Backward may enter through a layer's output that the user has kept, such as an auxiliary loss.
    An eager layer hooks its own output for that, but a traced one cannot.
    """
    attributes = [value for below in module.modules() for value in vars(below).values()]
    kept = [value for value in attributes if isinstance(value, torch.Tensor)]
    call.register_pre_backward_everywhere([*outputs, *kept])
