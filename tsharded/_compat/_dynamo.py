"""Every use of torch.compile's private API.

Dynamo meets our code in two ways. It *traces* what a frame that it compiles calls. And while a
compiled function runs, it is *watching*: it offers to compile each frame that really starts.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch._C._dynamo import eval_frame as _frames
from torch._dynamo import compiled_autograd
from torch._dynamo.eval_frame import OptimizedModule
from torch._guards import CompileContext

F = TypeVar("F", bound=Callable[..., Any])

COMPILED_CALL = "_compiled_call_impl"  # What `module.compile()` sets, and `module(...)` prefers.

compiled_call: Callable[[nn.Module], Any] = operator.attrgetter(COMPILED_CALL)
break_graph: Callable[[], None] = torch._dynamo.graph_break

# What Dynamo is watching with, or None. `watch_with` sets it, and returns the one before.
watcher: Callable[[], Any] = _frames.get_eval_frame_callback
watch_with: Callable[[Any], Any] = _frames.set_eval_frame
COMPILES_NO_MORE = False  # The watcher that only runs what has been compiled before.


def graphs_compiled() -> int:
    """A number that changes whenever Dynamo has compiled a graph."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def inside_wrapper(module: Any) -> Any:
    """What `torch.compile(module)` was given. Anything else is returned as it is."""
    while isinstance(module, OptimizedModule):
        module = module._orig_mod
    return module


def compile_like(module: nn.Module, wrapper: Any) -> None:
    """`module.compile()`, with the options of a `wrapper` that torch.compile has made.

    Nothing happens if that is no such wrapper, or if `module` is compiled already.
    """
    is_compiled = isinstance(module, OptimizedModule) or compiled_call(module)
    if isinstance(wrapper, OptimizedModule) and not is_compiled:
        setattr(module, COMPILED_CALL, wrapper.dynamo_ctx(module._call_impl))


def skip(function: F) -> F:
    """Dynamo compiles what `function` calls, but no frame of its own. It may still trace it."""
    return _skip(function, _frames._FrameAction.DEFAULT)


def skip_all(function: F) -> F:
    """As `skip`, and nothing that it calls is compiled. Neither costs anything at run time."""
    return _skip(function, _frames._FrameAction.SKIP)


def _skip(function: F, below: Any) -> F:
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, below)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def operator_named(name: str) -> Callable[..., Any]:
    """Makes an operator that the compiler calls as it is, and that no CUDA graph records."""
    tags = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)
    return torch.library.custom_op(f"tsharded::{name}", mutates_args=(), tags=tags)


class NoTorchFunction(classmethod):  # type: ignore[type-arg]
    """The `__torch_function__` of a tensor subclass that operators take for a plain tensor.

    Under any function mode, Dynamo reads such a tensor's attributes, as in `weight.T`, through
    its `__torch_function__`, and cannot trace torch's marker for having none. It finds this class
    method by a static look-up, and traces `stand_in`. All else goes by `__get__`, to the marker.
    """

    def __init__(self, stand_in: Callable[..., Any]) -> None:
        super().__init__(stand_in)

    @skip_all
    def __get__(self, *_: Any) -> Any:
        return torch._C._disabled_torch_function_impl


def is_inspecting() -> bool:
    """Whether the compiler is at work, so that it is the one that reads a real tensor."""
    return CompileContext.try_get() is not None


def excuse_eager_call() -> None:
    """Newer versions raise if a function with `fullgraph=True` runs no compiled frame."""
    count = getattr(_frames, "set_fullgraph_compiled_frame_count", None)
    if count is not None and count(-1) >= 0:
        count(1)


@contextmanager
def side_effects_only_in_forward() -> Iterator[None]:
    """By default, Dynamo does not trace a checkpoint that sets an attribute anywhere."""
    config: Any = torch._dynamo.config
    before = config.skip_fwd_side_effects_in_bwd_under_checkpoint
    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    try:
        yield
    finally:
        config.skip_fwd_side_effects_in_bwd_under_checkpoint = before


def records_cuda_graphs(watcher: Any) -> bool:
    backend = watcher
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    name, options = getattr(backend, "compiler_name", None), getattr(backend, "config", None)
    return name == "cudagraphs" or bool(
        isinstance(options, dict) and options.get("triton.cudagraphs")
    )


def compiles_autograd() -> bool:
    return bool(
        torch._dynamo.config.compiled_autograd or compiled_autograd.compiled_autograd_enabled
    )
