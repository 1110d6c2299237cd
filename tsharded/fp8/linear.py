"""A linear layer whose three matmuls are in fp8."""

from typing import Any

import torch
from torch import nn

from tsharded._compat import _autograd, _dynamo, _tensors
from tsharded.fp8 import ops
from tsharded.fp8.activations import Quantizer
from tsharded.fp8.gemm import gradients, matmul, restored, unpadded
from tsharded.fp8.weight import Fp8Weight, layouts_of
from tsharded.precision.casts import cast
from tsharded.precision.function_mode import under_autocast
from tsharded_kernels.fp8.scaled_tensor import Quantized


class Fp8Forward:
    """Takes the place of one layer's `forward`. The layer keeps its class."""

    def __init__(self, layer: nn.Module, quantizer: Quantizer) -> None:
        self._layer, self._quantizer = layer, quantizer

    @property
    def __wrapped__(self) -> Any:
        return type(self._layer).forward.__get__(self._layer)

    @_dynamo.skip_all
    def __call__(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        layer: Any = self._layer
        weight = layer.weight
        (x,) = (*args, *kwargs.values())
        if not isinstance(weight, Fp8Weight):  # Inside `gathered`.
            return type(layer).forward(layer, cast(x, torch.bfloat16))
        return linear(x, weight, layer.bias, self._quantizer)


@_dynamo.skip_all
def linear(
    x: torch.Tensor, weight: Fp8Weight, bias: torch.Tensor | None, quantizer: Quantizer
) -> torch.Tensor:
    width = weight.shape[0 if weight.inputs_first else 1]
    if (
        x.is_nested
        or x.shape[-1:] != (width,)
        or not x.is_floating_point()
        or x.device != weight.device
    ):
        raise RuntimeError(
            f"the layer of '{_path_of(weight)}' takes dense floats of shape [..., {width}] "
            f"on {weight.device}, but got {x.dtype} of shape {list(x.shape)} on {x.device}."
        )
    saves = torch.is_grad_enabled() and weight.requires_grad
    if torch.compiler.is_dynamo_compiling():
        output = ops.linear(x, weight, bias, quantizer.name, saves)
    else:
        if _autograd.running_backward() is not None:
            layouts_of(weight).weight.recomputed = True
        # A second-order gradient must get from the saved bytes back to `x`, without keeping `x`.
        ghost = _StandIn.apply(x, None) if saves and x.requires_grad else None
        output = _Linear.apply(x, weight, bias, quantizer, saves, [ghost])
    if under_autocast(x.device):
        return output.to(torch.get_autocast_dtype(x.device.type))
    return output


@torch.compiler.disable(reason="the input does not fit the fp8 layer")
def _path_of(weight: Fp8Weight) -> str:
    return layouts_of(weight).path


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: Fp8Weight,
        bias: torch.Tensor | None,
        quantizer: Quantizer,
        saves: bool,
        ghost: list[torch.Tensor | None],
    ) -> torch.Tensor:
        layouts = layouts_of(weight)
        # Not `save_for_backward`, whose hooks would copy a whole weight that backward refills.
        ctx.weight, ctx.version = weight, _tensors.version(weight)
        ctx.quantizer, ctx.shape, (ctx.ghost,) = quantizer, x.shape, ghost
        inputs_first = layouts.weight.inputs_first
        shape = (*x.shape[:-1], weight.shape[1 if inputs_first else 0])
        if not x.numel():
            return x.new_empty(shape, dtype=torch.bfloat16)
        with _autograd.unseen_by_checkpoints():
            right = layouts.get(inputs_first, quantizer.kernels)
            left, transposed = quantizer.input(x, layouts.path, saves)
            layouts.weight.samples.take("input", x, left, None)
        if saves and transposed is not None:
            ctx.grain = transposed.grain
            ctx.save_for_backward(transposed.data, transposed.scales)
        assert left is not None
        bias = None if bias is None else bias.to(torch.bfloat16)
        return unpadded(matmul(left, right, bias, quantizer.recipe.fast_accumulation), shape)

    @staticmethod
    @_dynamo.skip_all
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        weight, quantizer = ctx.weight, ctx.quantizer
        layouts = layouts_of(weight)
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        if for_x and _tensors.version(weight) != ctx.version:
            raise RuntimeError(
                f"'{layouts.path}' is needed for a gradient, but has been modified by an inplace "
                "operation since the forward. Run backward before the optimizer's step."
            )
        grad = grad.contiguous().view(-1, grad.shape[-1])
        grad_x = grad_weight = None
        if not len(grad):
            grad_x = grad.new_zeros(ctx.shape) if for_x else None
            grad_weight = grad.new_zeros(weight.shape) if for_weight else None
        elif torch.is_grad_enabled():
            grad_x, grad_weight = _differentiable_backward(ctx, grad)
        elif for_x or for_weight:
            # Unpacking may rerun a checkpoint, so it comes before the gradient's copies exist.
            x = _saved_input(ctx) if for_weight else None
            grad_x, grad_weight = gradients(
                grad, x, layouts, quantizer, ctx.shape if for_x else None
            )
        return grad_x, grad_weight, grad.sum(0) if for_bias else None, None, None, None


def _saved_input(ctx: Any) -> Quantized:
    data, scales = ctx.saved_tensors
    return restored(data, scales, ctx.grain)


def _differentiable_backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, Any]:
    """For `create_graph`: the two products in bf16, from the operands that forward used."""
    layouts = layouts_of(ctx.weight)
    inputs_first = layouts.weight.inputs_first
    grad_x = grad_weight = None
    if ctx.needs_input_grad[0]:
        weight = _StandIn.apply(ctx.weight, [layouts.dequantize()])
        grad_x = (grad @ (weight.t() if inputs_first else weight)).view(ctx.shape)
    if ctx.needs_input_grad[1]:
        x = _saved_input(ctx).dequantize().t()[: len(grad)].bfloat16()
        if ctx.ghost is not None:
            x = _StandIn.apply(ctx.ghost, [x.reshape(ctx.shape)]).view(x.shape)
        grad_weight = x.t() @ grad if inputs_first else grad.t() @ x
    return grad_x, grad_weight


class _StandIn(torch.autograd.Function):
    """A tensor whose gradient goes to `source`. Without `values`, it takes no memory."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, values: list[torch.Tensor] | None) -> torch.Tensor:
        if values is None:
            return source.new_empty_strided(source.shape, [0] * source.ndim)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, None
