"""What happens to a module's inputs and outputs when weights are gathered in another format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tsharded import _torch
from tsharded.nested import map_tensors

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def has_statistics(module: nn.Module) -> bool:
    """Running statistics move by amounts that 16 bits cannot hold, so such modules use fp32."""
    return _torch.own_buffers(module).get("running_mean") is not None


def under_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def cast(value: Any, dtype: torch.dtype) -> Any:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        # Formats of one byte are quantized data, which means nothing without its scale.
        wanted = tensor.dtype != dtype and tensor.is_floating_point() and tensor.itemsize > 1
        return tensor.to(dtype) if wanted else tensor

    return map_tensors(convert, value)


@dataclass
class InputCast:
    """Casts the floating inputs of one module to the compute dtype."""

    dtype: torch.dtype
    always: bool  # Otherwise only when the module is called from outside the model.
    _from_outside: bool = False

    def __call__(self, inputs: Any, device: torch.device, outermost: bool) -> Any:
        # A checkpoint's recomputation must do what the original call did.
        if outermost != self._from_outside and _torch.running_backward() is None:
            self._from_outside = outermost
        args, kwargs = inputs
        if not (self.always or self._from_outside):
            return inputs
        if len(args) == 1 and not kwargs and getattr(args[0], "dtype", None) is self.dtype:
            return inputs  # The usual call of a layer.
        return self.convert(inputs, device)

    def convert(self, inputs: Any, device: torch.device) -> Any:
        if self.dtype == torch.float32 and under_autocast(device):
            return inputs  # The formats are autocast's to choose, as they are without sharding.
        return cast(inputs, self.dtype)


def is_torch_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def input_cast(module: nn.Module, dtype: torch.dtype, is_unit: bool) -> InputCast:
    # An fp32 buffer or constant promotes activations, which torch's own layers then refuse.
    is_layer = is_torch_layer(module) and any(
        p.is_floating_point() for p in module.parameters(recurse=False)
    )
    return InputCast(dtype, always=is_layer or (is_unit and dtype != torch.float32))


def call_in_fp32(
    module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any, dtype: torch.dtype
) -> Any:
    """Run a module that has running statistics, and give its result in `dtype`."""
    buffers = _torch.own_buffers(module)
    narrow = {
        name: buffer
        for name, buffer in buffers.items()
        if buffer is not None and buffer.dtype in (torch.bfloat16, torch.float16)
    }
    if not _torch.is_torch_batch_norm(module):  # That one computes in fp32 from any input.
        args, kwargs = cast((args, kwargs), torch.float32)
    for name, buffer in narrow.items():
        buffers[name] = buffer.float()
    try:
        output = method(*args, **kwargs)
    finally:
        for name, buffer in narrow.items():
            buffers[name] = buffer.copy_(buffers[name].detach())
    return output if dtype == torch.float32 else cast(output, dtype)
