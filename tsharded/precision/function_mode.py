"""Lets tensors of different dtypes meet in a forward, such as fp32 data and a bf16 weight.

Note [Converting at the operator]
Inputs reach the model's code as they were given. An operator whose floats all have one dtype runs
untouched, as in the model's own 16-bit mode. Only one that would refuse a mixture has its operands
converted, by the rules of `operands.py`. `torch.autocast` would not do: it rounds a matmul that
the model wrote in fp32, on CUDA it runs every norm and `pow` in fp32 and bans `BCELoss`, and it
does nothing on the meta device, where `plan` runs.
"""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from tsharded._compat import _autograd, _dynamo, _tensors
from tsharded.precision import operands
from tsharded.precision.operands import RULES, Rule

KEPT = "_tsharded_kept_in_fp32"  # Set on a master that no matmul may round.

_ABOUT_DTYPES = re.compile(r"dtype|scalar ?type|same type|\btype\b.*\b(BFloat16|Half)", re.I)
# An operator that raises an error about dtypes is tried again with converted operands. But these
# run the user's code or change a tensor's state, so a second try would repeat an effect.
_NEVER_REPEATED = ("backward", "grad", "__set__", "apply_")
_VIEWS = ("t", "transpose", "permute", "view", "reshape", "unsqueeze", "squeeze", "__getitem__")


class _Thread(threading.local):
    outer_autocasts = 0  # The `autocast` blocks that were open when the model was entered.


_thread = _Thread()


class MixedDtypeMode(TorchFunctionMode):
    """Converts the operands of operators that refuse mixed dtypes. Each sharded model has one."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype  # The compute dtype.
        self.conversions = 0  # Counts the operators whose operands were converted.
        # Counts those inside activation checkpointing or a custom autograd function. There backward
        # runs Python code again, which needs the same conversions. See `repeat_in_backward`.
        self.conversions_to_repeat = 0
        # The matmuls that the last forward ran under `autocast(enabled=False)`.
        self._unrounded_matmuls: set[tuple[Any, ...]] = set()

    @_dynamo.skip_all
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in RULES:
            floats = operands.floats_in(args, kwargs)
            if operands.are_mixed(floats) and not _edits_a_weight(name, floats[0]):
                return self._convert(RULES[name], name, func, args, kwargs, floats)
        if is_dynamo_compiling():
            result = func(*args, **kwargs)
            return _pass_on_kept_mark(args[0], result) if name in _VIEWS else result
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            # RULES cannot list every operator that wants one dtype. A second try is safe, because
            # operators check their dtypes before they write anything.
            floats = operands.floats_in(args, kwargs)
            refused = operands.are_mixed(floats) and _ABOUT_DTYPES.search(str(error))
            if not refused or name in _NEVER_REPEATED:
                raise
        in_place = name.endswith("_") and not name.endswith("__")
        rule = Rule.WRITE if in_place else Rule.PROMOTE
        return self._convert(rule, name, func, args, kwargs, floats)

    def _convert(
        self,
        rule: Rule,
        name: str,
        func: Callable[..., Any],
        args: Any,
        kwargs: Any,
        floats: list[torch.Tensor],
    ) -> Any:
        if not is_dynamo_compiling():
            self.conversions += 1
            if not torch.is_grad_enabled() or _autograd.has_saved_tensor_hooks():
                self.conversions_to_repeat += 1
        if rule is Rule.NORM:
            if self.dtype == torch.float32 and under_autocast(floats[0].device):
                return func(*args, **kwargs)  # The caller's autocast chooses, as it does unsharded.
            return operands.call_norm(name, func, args, kwargs)
        if rule is Rule.WRITE:
            return operands.call_in(floats[0].dtype, func, args, kwargs)
        if rule is Rule.PROMOTE:
            return operands.call_in(operands.widest(floats), func, args, kwargs)

        device = floats[0].device
        has_kept_weight = any(_is_kept(tensor) for tensor in floats)
        if has_kept_weight or self._autocast_is_disabled_for(name, floats):
            with without_autocast(device):
                return operands.call_in(operands.widest(floats), func, args, kwargs)
        dtype = torch.get_autocast_dtype(device.type) if under_autocast(device) else self.dtype
        if rule is Rule.ATTENTION:
            args, kwargs = operands.with_masks_in(dtype, name, args, kwargs)
        return operands.call_in(dtype, func, args, kwargs)

    def _autocast_is_disabled_for(self, name: str, floats: list[torch.Tensor]) -> bool:
        """Whether the model runs this matmul in a block of `autocast(enabled=False)`."""
        disabled = not under_autocast(floats[0].device) and _in_autocast_block()
        if is_dynamo_compiling():
            return disabled
        # Activation checkpointing opens such a block around all that it recomputes, so in backward
        # every matmul would run in fp32 and differ from its forward. Backward therefore gets the
        # answer that forward gave for the same operator and weights.
        matmul = name, *((t.dtype, t.ndim, id(_master_behind(t))) for t in floats)
        if _autograd.running_backward() is not None:
            return matmul in self._unrounded_matmuls
        if disabled:
            self._unrounded_matmuls.add(matmul)
        else:
            self._unrounded_matmuls.discard(matmul)
        return disabled

    def repeat_in_backward(self, tensors: Sequence[torch.Tensor], first_node: int) -> None:
        """Turn this mode on in backward, for the nodes behind `tensors` from number `first_node`.

        Activation checkpointing may recompute a plain function there. That calls no sharded module,
        so nothing else would turn the mode on, and its operators would refuse their mixed operands.
        """
        pending = [tensor.grad_fn for tensor in tensors]
        seen = set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen and _autograd.node_number(node) >= first_node:
                seen.add(node)
                node.register_prehook(self._enter_for_node)
                pending += (source for source, _ in node.next_functions)

    def _enter_for_node(self, _: Any) -> None:
        # Nothing need leave the mode: autograd restores the thread's state after each node.
        if not is_on():
            _autograd.push_function_mode(self)


def is_on() -> bool:
    """Whether a `MixedDtypeMode` is this thread's innermost function mode."""
    return isinstance(_autograd.innermost_function_mode(), MixedDtypeMode)


def under_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> torch.autocast:
    """Open a block in which neither autocast nor `MixedDtypeMode` rounds a matmul's operands."""
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


@contextmanager
def entering_model() -> Iterator[None]:
    """Count the `autocast` blocks around the model, to tell them from those inside it.

    Inside the model, `autocast(enabled=False)` asks for fp32 matmuls. The
    `autocast(enabled=use_amp)` of a training loop does not.
    """
    before = _thread.outer_autocasts
    _thread.outer_autocasts = _autograd.open_autocasts()
    try:
        yield
    finally:
        _thread.outer_autocasts = before


@torch.compiler.assume_constant_result
def _in_autocast_block() -> bool:
    """Whether the model's own code has opened an `autocast` block, enabled or not.

    Dynamo really opens the blocks that it traces, so the answer is right at compile time too.
    """
    return _autograd.open_autocasts() > _thread.outer_autocasts


def read_attribute(_: type, getter: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Read an attribute of a gathered weight, such as `.T`. Dynamo traces this under the mode."""
    with _autograd.no_function_modes():
        return _pass_on_kept_mark(args[0], getter(*args))


def _pass_on_kept_mark(tensor: torch.Tensor, view: Any) -> Any:
    """Mark `view` as kept in fp32 if `tensor` is, and return it.

    Eager code finds the mark on a view's base, but Dynamo cannot go from a view to its base.
    """
    if isinstance(view, torch.Tensor) and view.dtype == torch.float32 and hasattr(tensor, KEPT):
        setattr(view, KEPT, True)
    return view


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that `tensor` is a view of, as `weight.t()` is of `weight`, or itself."""
    base = None if is_dynamo_compiling() else _tensors.view_base(tensor)
    return tensor if base is None else base


def _is_kept(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, KEPT) or hasattr(_base_of(tensor), KEPT)


def _edits_a_weight(name: str, target: torch.Tensor) -> bool:
    """Whether an operator writes to a gathered weight.

    Such a write is replayed on the fp32 master, which must get the operands unrounded.
    """
    if RULES[name] is not Rule.WRITE or is_dynamo_compiling():
        return False
    return getattr(target, "_exact", None) is not None


def _master_behind(tensor: torch.Tensor) -> torch.Tensor | None:
    return getattr(_base_of(tensor), "_master", None)
