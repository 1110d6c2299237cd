"""Every use of torch.compile's private API.

Dynamo meets our code in two ways. It *traces* the functions that are called by a frame that it is
compiling. And for as long as a compiled function runs, Dynamo is *watching*: a callback of its own,
the *watcher*, is offered each Python frame that really starts, and may compile it.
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

# `watcher` returns this thread's watcher, or None. `watch_with` sets it, and returns the old one.
watcher: Callable[[], Any] = _frames.get_eval_frame_callback
watch_with: Callable[[Any], Any] = _frames.set_eval_frame
COMPILES_NO_MORE = False  # The watcher that only runs what has been compiled before.


def graphs_compiled() -> int:
    """Count the graphs that Dynamo has compiled in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def inside_wrapper(module: Any) -> Any:
    """Return the module inside a wrapper from `torch.compile`, or else `module` itself."""
    while isinstance(module, OptimizedModule):
        module = module._orig_mod
    return module


def compile_like(module: nn.Module, wrapper: Any) -> None:
    """Compile `module` in place, with the options of a `wrapper` from `torch.compile`.

    Nothing happens if `wrapper` is no such wrapper, or if `module` is compiled already.
    """
    is_compiled = isinstance(module, OptimizedModule) or compiled_call(module)
    if isinstance(wrapper, OptimizedModule) and not is_compiled:
        setattr(module, COMPILED_CALL, wrapper.dynamo_ctx(module._call_impl))


def skip(function: F) -> F:
    """Keep Dynamo from compiling the frame of `function`.

    It still compiles the frames that `function` calls, and still traces `function` when a frame
    that it compiles calls it.
    """
    return _skip(function, _frames._FrameAction.DEFAULT)


def skip_all(function: F) -> F:
    """As `skip`, and no frame below `function` is compiled. Neither costs time in a call."""
    return _skip(function, _frames._FrameAction.SKIP)


def _skip(function: F, below: Any) -> F:
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, below)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def operator_named(name: str) -> Callable[..., Any]:
    """Return a decorator for an operator that the compiler calls as it is, outside CUDA graphs."""
    tags = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)
    return torch.library.custom_op(f"tsharded::{name}", mutates_args=(), tags=tags)


class NoTorchFunction(classmethod):  # type: ignore[type-arg]
    """The `__torch_function__` of a tensor subclass that operators should take for a plain tensor.

    torch has a marker for that, which Dynamo cannot trace. It tries to when it reads an attribute,
    as in `weight.T`, under any function mode. Dynamo finds this class method by a static look-up,
    and so traces `traced`. All other code goes through `__get__`, and gets the marker.
    """

    def __init__(self, traced: Callable[..., Any]) -> None:
        super().__init__(traced)

    @skip_all
    def __get__(self, *_: Any) -> Any:
        return torch._C._disabled_torch_function_impl


def is_inspecting() -> bool:
    """Whether the compiler is at work, so that a read of a real tensor is the compiler's own."""
    return CompileContext.try_get() is not None


def excuse_eager_call() -> None:
    """Let a function that was compiled with `fullgraph=True` run eagerly for this call.

    torch 2.14 raises if such a function runs no compiled frame, so this counts one.
    """
    count = getattr(_frames, "set_fullgraph_compiled_frame_count", None)
    # Until torch 2.14 at the latest, `count` may be None: 2.11 has no such check.
    if count is not None and count(-1) >= 0:
        count(1)


@contextmanager
def side_effects_only_in_forward() -> Iterator[None]:
    """Let Dynamo trace a checkpointed function that sets attributes, which by default it refuses.

    The recomputation in backward then does not set them again.
    """
    config: Any = torch._dynamo.config
    before = config.skip_fwd_side_effects_in_bwd_under_checkpoint
    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    try:
        yield
    finally:
        config.skip_fwd_side_effects_in_bwd_under_checkpoint = before


def records_cuda_graphs(watcher: Any) -> bool:
    """Whether the backend that `watcher` compiles with uses CUDA graphs."""
    backend = watcher
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    if getattr(backend, "compiler_name", None) == "cudagraphs":
        return True
    options = getattr(backend, "config", None)
    return isinstance(options, dict) and bool(options.get("triton.cudagraphs"))


def compiles_autograd() -> bool:
    return bool(
        torch._dynamo.config.compiled_autograd or compiled_autograd.compiled_autograd_enabled
    )
