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

# These libraries' models are written to run with 16-bit weights and no autocast.
_LIBRARIES = ("transformers.", "diffusers.", "peft.")


def has_statistics(module: nn.Module) -> bool:
    """Whether `module` has running statistics, as BatchNorm does.

    Such a module runs in fp32, because the statistics move by amounts that 16 bits cannot hold.
    """
    return _modules.own_buffers(module).get("running_mean") is not None


def is_torch_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def cast(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda tensor: converted(tensor, dtype), value)


class Casts:
    """Decides, for each call of one module, whether it runs under `MixedDtypeMode`.

    The mode costs a few microseconds of host time for each operator, so it is off where it would
    have nothing to convert. That changes no result. A module of a known library is *probed*: it
    runs under the mode once in training and once in evaluation, and if nothing was converted, it
    runs without the mode from then on.
    """

    def __init__(
        self,
        module: nn.Module,
        mode: MixedDtypeMode,
        device: torch.device,
        gathered_in: set[torch.dtype],
    ) -> None:
        """`gathered_in` has the dtypes of the gathered weights that `module` computes with."""
        self._module = module
        self._mode = mode
        self._device = device
        self._other_dtypes = tuple(dtype for dtype in FLOATS if dtype != mode.dtype)
        in_16_bits = mode.dtype != torch.float32
        held = gathered_in | {buffer.dtype for buffer in module.buffers()}
        mixed_inside = not held.isdisjoint(self._other_dtypes)
        # A user's own module may make an fp32 tensor in any step, and count on autocast to convert
        # it. A probe of its first step would miss that.
        self._always_converts = mixed_inside or (in_16_bits and not _runs_without_autocast(module))
        self._to_probe = {True, False} if in_16_bits else set()  # Values of `module.training`.

        weights = list(module.parameters(recurse=False))
        self._is_kept_layer = _is_kept_layer(module)
        # RNNs and Transformer Engine's layers compare the dtypes of their input and weights before
        # any operator runs, where the mode cannot help. So their inputs are converted up front.
        checks_input = isinstance(module, nn.RNNBase) or bool(te_class_names(module) and weights)
        kept = any(hasattr(weight, KEPT) for weight in weights)
        self._input_dtype: torch.dtype | None = None
        if checks_input:
            self._input_dtype = torch.float32 if kept else mode.dtype
        # Whether a call needs nothing from this class, as long as its input has the compute dtype.
        self.is_plain = not (checks_input or self._is_kept_layer)

    def meets_other_dtype(self, args: Any) -> bool:
        """Whether the first argument is a float of another dtype than the compute dtype.

        This is the quick test for a layer within a block, to which a hook may have given fp32 data.
        """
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
        """Call `method`, under the mode if it may need it.

        Args:
            inherited: Whether the calling module runs under the mode, or None to decide anew.
            outermost: Whether no other module of this model is running.
            compiled: Whether any of the model is under torch.compile.
        """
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
        given_other_dtype = self._is_given_other_dtype(args, kwargs, outermost)
        training = self._module.training
        # Dynamo guards on the mode, so a probed module would be compiled again after its probe.
        probing = inherited is None and training in self._to_probe and not compiled
        converts = self._always_converts if inherited is None else inherited
        if not (given_other_dtype or probing or converts):
            return self._call(method, args, kwargs)

        conversions = mode.conversions
        to_repeat = mode.conversions_to_repeat
        first_node = _autograd.sequence_number()
        with mode:
            output = self._call(method, args, kwargs)
        if probing and mode.conversions == conversions:
            self._to_probe.discard(training)
        elif probing and not given_other_dtype:
            self._always_converts = True
        if mode.conversions_to_repeat != to_repeat and not inherited:
            # Reset the count, so that the modules above do not hook the same nodes again.
            mode.conversions_to_repeat = to_repeat
            if torch.is_grad_enabled():
                mode.repeat_in_backward(find_tensors((output, args, kwargs)), first_node)
            else:
                # Reentrant checkpointing runs its forward without autograd, and makes its node only
                # afterwards. So the module above has to hook that node.
                mode.conversions_to_repeat += 1
        return output

    def _is_given_other_dtype(self, args: Any, kwargs: Any, outermost: bool) -> bool:
        if outermost and self._mode.dtype == torch.float32:
            tensors = find_tensors((args, kwargs))  # In fp32, nothing else turns the mode on.
        else:
            # Look only one level deep, since a key-value cache holds the tensors of every block.
            tensors = floats_in(args, kwargs)
            for value in (*args, *kwargs.values()):
                if type(value) is dict:
                    tensors += floats_in((), value)
        return any(tensor.dtype in self._other_dtypes for tensor in tensors)

    def trace(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Do the part of `run` that belongs in a compiled graph."""
        if self.meets_other_dtype(args) and not function_mode.is_on():
            with self._mode:
                return self._call(method, args, kwargs)
        return self._call(method, args, kwargs)

    def _call(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        dtype = self._input_dtype
        left_to_autocast = dtype == torch.float32 and function_mode.under_autocast(self._device)
        if dtype is not None and not left_to_autocast:
            args, kwargs = cast((args, kwargs), dtype)
        if self._is_kept_layer:
            with function_mode.without_autocast(self._device):
                return method(*args, **kwargs)
        return method(*args, **kwargs)


def _runs_without_autocast(module: nn.Module) -> bool:
    """Whether all of `module` comes from libraries whose models need no autocast in 16 bits."""

    def is_known(below: nn.Module) -> bool:
        return type(below).__module__.startswith(_LIBRARIES) or is_torch_layer(below)

    # torch's own containers do not count. `nn.TransformerEncoder` takes another code path under any
    # function mode, so its results would change once the probe was over.
    is_container = is_torch_layer(module) and bool(_modules.own_children(module))
    return not is_container and all(map(is_known, module.modules()))


def _is_kept_layer(module: nn.Module) -> bool:
    """Whether `module` is a single layer whose weights are all kept in fp32.

    It runs without autocast, so that a weight that it computes, as under `weight_norm`, is not
    rounded either.
    """
    weights = list(module.parameters())
    is_layer = _modules.own_children(module).keys() <= {"parametrizations"}
    return is_layer and bool(weights) and all(hasattr(weight, KEPT) for weight in weights)


def call_in_fp32(
    module: nn.Module, dtype: torch.dtype, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run a module that has running statistics. A 16-bit input gives a result in `dtype`."""
    buffers = _modules.own_buffers(module)
    buffers_in_16_bits = {
        name: buffer
        for name, buffer in buffers.items()
        if buffer is not None and buffer.dtype in (torch.bfloat16, torch.float16)
    }
    inputs = floats_in(args, kwargs)
    returns_16_bits = dtype != torch.float32 and bool(inputs) and inputs[0].itemsize == 2
    if not _modules.is_torch_batch_norm(module):  # torch's computes in fp32 from any input.
        args = tuple([_widened(value) for value in args])
        kwargs = {name: _widened(value) for name, value in kwargs.items()}
    for name, buffer in buffers_in_16_bits.items():
        buffers[name] = buffer.float()
    try:
        output = method(*args, **kwargs)
    finally:
        for name, buffer in buffers_in_16_bits.items():
            buffers[name] = buffer.copy_(buffers[name].detach())
    return cast(output, dtype) if returns_16_bits else output


def _widened(value: Any) -> Any:
    return converted(value, torch.float32) if isinstance(value, torch.Tensor) else value
