"""Private API of autograd, autocast and function modes."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)

from tsharded._compat._tensors import no_torch_function

# Modes of `__torch_function__`, and autocast

no_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction
push_function_mode: Callable[[Any], None] = torch._C._push_on_torch_function_stack
pop_function_mode: Callable[[], Any] = torch._C._pop_torch_function_stack


def innermost_function_mode() -> Any:
    """Return the function mode that sees this thread's operators first, or None."""
    count = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(count - 1) if count else None


def open_autocasts() -> int:
    """Count the `autocast` blocks that this thread is in, enabled or not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


# Autograd

backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def in_forward_mode() -> bool:
    """Whether a `forward_ad.dual_level` is open, so that any tensor may carry a tangent."""
    return forward_ad._current_level >= 0


# Whether a gradient stands for several, as in `autograd.grad(..., is_grads_batched=True)`.
is_batched: Callable[[torch.Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor


def has_saved_tensor_hooks() -> bool:
    """Whether saved-tensor hooks are on, as in non-reentrant activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


# Each thread numbers the autograd nodes that it makes. Of the nodes that are ready, backward runs
# the one with the highest number. `sequence_number` returns the number that the next node will get.
sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr
node_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")


class NodeHook:
    """Calls `callback` before each node that it is added to. `register_prehook` is slower."""

    def __init__(self, callback: Callable[[Any], None]) -> None:
        # torch takes a dict of hooks only as the attribute of a tensor.
        self._holder: Any = _EMPTY.detach()
        self._holder._backward_hooks = {0: callback}

    def add_to(self, node: Any) -> None:
        node._register_hook_dict(self._holder)


_EMPTY = torch.empty(0, device="cpu")


def profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def running_backward() -> int | None:
    """Return the id of the innermost `backward` or `grad` call that this thread runs, or None."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def running_node_number() -> int | None:
    """Return the number of the node that backward is running on this thread, or None."""
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def backward_fills_all_grads() -> bool:
    """Whether the running backward fills every `.grad`.

    `autograd.grad` and `backward(inputs=...)` do not.
    """
    return torch.autograd._is_checkpoint_valid()


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward succeeds. If backward fails, it is never called."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_selective_checkpoint() -> bool:
    """Whether selective activation checkpointing sees the operators that run now."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    return type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"


def unseen_by_checkpoints() -> AbstractContextManager[Any]:
    """Hide the operators inside the block from selective activation checkpointing.

    That expects a forward and its recomputation to run the same operators. An all-gather that only
    one of the two needs would break the match.
    """
    return _pop_mode_temporarily() if in_selective_checkpoint() else nullcontext()


class no_autograd:
    """A block that autograd does not record, and whose tensors can be used after `inference_mode`.

    It also turns off `__torch_function__` of tensor subclasses. The runtime enters it several times
    for each unit, and a stack of torch's own context managers takes four times as long.
    """

    def __enter__(self) -> None:
        self._contexts: list[Any] = [no_torch_function()]
        if torch.is_inference_mode_enabled():
            self._contexts.append(torch.inference_mode(False))
        if torch._C._len_torch_dispatch_stack():
            self._contexts.append(unseen_by_checkpoints())
        for context in self._contexts:
            context.__enter__()
        self._grad_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch._C._set_grad_enabled(self._grad_enabled)
        for context in reversed(self._contexts):
            context.__exit__(None, None, None)


def sum_gradients_in(ctx: Any, dtypes: Sequence[torch.dtype]) -> None:
    """Set the dtypes in which autograd sums the gradients of a Function's outputs."""
    if hasattr(ctx, "set_output_grad_dtype"):  # Until torch 2.14 at the latest: 2.11 cannot.
        ctx.set_output_grad_dtype(*dtypes)


def references(tensor: torch.Tensor) -> int:
    """Count the references to `tensor` in C++. Its Python object counts as one."""
    return tensor._use_count()  # type: ignore[attr-defined]


def tensors_on_storage(tensor: torch.Tensor) -> int:
    """Count the tensors that share the storage of `tensor`, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` holds a reference too.


no_dispatch_modes: Callable[[], Any] = _disable_current_modes


def has_grad_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def grad_hooks(tensor: torch.Tensor) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yield the gradient hooks of a leaf, each with the name of the method that registered it."""
    for hook in (tensor._backward_hooks or {}).values():
        yield "register_hook", hook
    for hook in (tensor._post_accumulate_grad_hooks or {}).values():
        yield "register_post_accumulate_grad_hook", hook
