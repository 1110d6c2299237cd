"""What a module's call converts, so that its data can meet weights of another dtype.

See Note [Converting at the operator] in `function_mode.py`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from tsharded._compat import _autograd, _modules
from tsharded._compat.foreign import te_class_names
from tsharded.precision import function_mode
from tsharded.precision.function_mode import KEPT, MixedDtypeMode
from tsharded.precision.operands import FLOATS, converted, floats_in
from tsharded.pytree import find_tensors, map_tensors

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Their models are written to run with 16-bit weights and no autocast.
_LIBRARIES = ("transformers.", "diffusers.", "peft.")


def has_statistics(module: nn.Module) -> bool:
    """Running statistics move by amounts that 16 bits cannot hold, so such modules use fp32."""
    return _modules.own_buffers(module).get("running_mean") is not None


def is_torch_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def cast(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda tensor: converted(tensor, dtype), value)


class Casts:
    """Decides, for each call of one module, whether it runs under `MixedDtypeMode`.

    The mode costs the host a few microseconds for each operator, so it is off where it would have
    nothing to do. That changes no result.
    """

    def __init__(
        self,
        module: nn.Module,
        mode: MixedDtypeMode,
        device: torch.device,
        gathered_in: set[torch.dtype],
    ) -> None:
        """`gathered_in`: the dtypes of the weights in the units that `module` needs."""
        self._module = module
        self._mode = mode
        self._device = device
        self._other_dtypes = tuple(dtype for dtype in FLOATS if dtype != mode.dtype)
        narrow = mode.dtype != torch.float32
        held = gathered_in | {buffer.dtype for buffer in module.buffers()}
        mixed_inside = not held.isdisjoint(self._other_dtypes)
        # Other code may make an fp32 tensor in any step, and count on autocast to convert it.
        self._always = mixed_inside or (narrow and not _is_from_library(module))
        # A library's module is watched in its first call for training and for evaluation.
        self._watched = {True, False} if narrow else set()

        weights = list(module.parameters(recurse=False))
        self._is_kept_layer = _is_kept_layer(module)
        # These compare the dtypes of input and weights themselves, before any operator runs.
        checks_input = isinstance(module, nn.RNNBase) or bool(te_class_names(module) and weights)
        kept = any(hasattr(weight, KEPT) for weight in weights)
        self._input_dtype = (torch.float32 if kept else mode.dtype) if checks_input else None
        self.is_plain = not (checks_input or self._is_kept_layer)

    def meets_other_dtype(self, args: Any) -> bool:
        """The quick test for a layer within a block. A hook may have given it an fp32 input."""
        return len(args) > 0 and getattr(args[0], "dtype", None) in self._other_dtypes

    def run(
        self,
        inherited: bool | None,
        outermost: bool,
        compiled: bool,
        method: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Call `method`. `inherited` is whether the caller converts, or None to decide anew."""
        with function_mode.entering_model() if outermost else nullcontext():
            return self._run(inherited, outermost, compiled, method, args, kwargs)

    def _run(
        self,
        inherited: bool | None,
        outermost: bool,
        compiled: bool,
        method: Callable[..., Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        mode = self._mode
        given = self._is_given_other_dtype(args, kwargs, outermost)
        training = self._module.training
        # A compiled module would be compiled a second time once it was no longer watched.
        watched = inherited is None and training in self._watched and not compiled
        if not (given or watched or (self._always if inherited is None else inherited)):
            return self._call(method, args, kwargs)

        conversions = mode.conversions
        to_repeat = mode.conversions_to_repeat
        first_node = _autograd.sequence_number()
        with mode:
            output = self._call(method, args, kwargs)
        if watched and mode.conversions == conversions:
            self._watched.discard(training)
        elif watched and not given:
            self._always = True
        if mode.conversions_to_repeat != to_repeat and not inherited:
            mode.conversions_to_repeat = to_repeat  # The callers need not see to them again.
            if torch.is_grad_enabled():
                mode.repeat_in_backward(find_tensors((output, args, kwargs)), first_node)
            else:
                mode.conversions_to_repeat += 1  # A reentrant checkpoint's node is yet to come.
        return output

    def _is_given_other_dtype(self, args: Any, kwargs: Any, outermost: bool) -> bool:
        if outermost and self._mode.dtype == torch.float32:
            tensors = find_tensors((args, kwargs))  # In fp32, nothing else turns the mode on.
        else:
            # No deeper, since a cache holds the tensors of every block.
            tensors = floats_in(args, kwargs)
            for value in (*args, *kwargs.values()):
                if type(value) is dict:
                    tensors += floats_in((), value)
        return any(tensor.dtype in self._other_dtypes for tensor in tensors)

    def trace(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """What is left of `run` in a graph."""
        if self.meets_other_dtype(args) and not function_mode.is_on():
            with self._mode:
                return self._call(method, args, kwargs)
        return self._call(method, args, kwargs)

    def _call(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        dtype = self._input_dtype
        if dtype is not None and not (
            dtype == torch.float32 and function_mode.under_autocast(self._device)
        ):
            args, kwargs = cast((args, kwargs), dtype)
        if self._is_kept_layer:
            with function_mode.without_autocast(self._device):
                return method(*args, **kwargs)
        return method(*args, **kwargs)


def _is_from_library(module: nn.Module) -> bool:
    def is_known(below: nn.Module) -> bool:
        return type(below).__module__.startswith(_LIBRARIES) or is_torch_layer(below)

    # torch's own transformer takes another path under any mode, so it must have one always.
    is_container = is_torch_layer(module) and bool(_modules.own_children(module))
    return not is_container and all(map(is_known, module.modules()))


def _is_kept_layer(module: nn.Module) -> bool:
    """Whether all that `module` computes with is kept in fp32, and so what it derives from that."""
    weights = list(module.parameters())
    is_layer = _modules.own_children(module).keys() <= {"parametrizations"}
    return is_layer and bool(weights) and all(hasattr(weight, KEPT) for weight in weights)


def call_in_fp32(
    module: nn.Module, dtype: torch.dtype, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run a module that has running statistics. A 16-bit input gives a result in `dtype`."""
    buffers = _modules.own_buffers(module)
    narrow = {
        name: buffer
        for name, buffer in buffers.items()
        if buffer is not None and buffer.dtype in (torch.bfloat16, torch.float16)
    }
    inputs = floats_in(args, kwargs)
    narrows = dtype != torch.float32 and bool(inputs) and inputs[0].itemsize == 2
    if not _modules.is_torch_batch_norm(module):  # That one computes in fp32 from any input.
        args = tuple([_widened(value) for value in args])
        kwargs = {name: _widened(value) for name, value in kwargs.items()}
    for name, buffer in narrow.items():
        buffers[name] = buffer.float()
    try:
        output = method(*args, **kwargs)
    finally:
        for name, buffer in narrow.items():
            buffers[name] = buffer.copy_(buffers[name].detach())
    return cast(output, dtype) if narrows else output


def _widened(value: Any) -> Any:
    return converted(value, torch.float32) if isinstance(value, torch.Tensor) else value
