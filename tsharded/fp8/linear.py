"""The forward that an fp8 layer is given, and its autograd function in eager mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tsharded._compat import _autograd, _dynamo, _tensors
from tsharded.fp8 import linear_math, ops
from tsharded.fp8.activations import ActivationQuantizer
from tsharded.fp8.linear_math import MatmulGradients
from tsharded.fp8.weight import Fp8Weight, fp8_data_of
from tsharded.precision.casts import cast
from tsharded.precision.function_mode import under_autocast


class Fp8Forward:
    """Takes the place of one layer's `forward`. The layer keeps its class."""

    def __init__(self, layer: nn.Module, quantizer: ActivationQuantizer) -> None:
        self._layer = layer
        self.quantizer = quantizer

    @property
    def __wrapped__(self) -> Callable[..., Tensor]:
        """The layer's own forward, whose signature `inspect` then reports."""
        return type(self._layer).forward.__get__(self._layer)

    @_dynamo.skip_all
    def __call__(self, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
        layer: Any = self._layer
        weight = layer.weight
        (x,) = (*args, *kwargs.values())  # nn.Linear calls it `input`, and GPT-2's Conv1D `x`.
        if not isinstance(weight, Fp8Weight):  # Inside `tsharded.gathered`, it is in bf16.
            return type(layer).forward(layer, cast(x, torch.bfloat16))
        return linear(x, weight, layer.bias, self.quantizer)


@_dynamo.skip_all
def linear(
    x: Tensor, weight: Fp8Weight, bias: Tensor | None, quantizer: ActivationQuantizer
) -> Tensor:
    """`F.linear` in fp8, in eager mode or under torch.compile."""
    in_features = weight.shape[0 if weight.inputs_first else 1]
    if (
        x.is_nested
        or x.shape[-1:] != (in_features,)
        or not x.is_floating_point()
        or x.device != weight.device
    ):
        raise RuntimeError(
            f"the layer of '{_path_of(weight)}' takes dense floats of shape [..., {in_features}] "
            f"on {weight.device}, but got {x.dtype} of shape {list(x.shape)} on {x.device}."
        )
    saves_input = torch.is_grad_enabled() and weight.requires_grad
    if torch.compiler.is_dynamo_compiling():
        output = ops.linear(x, weight, bias, quantizer.name, saves_input)
    else:
        # A second-order gradient must get from the saved fp8 bytes back to `x`. Keeping `x` for
        # that would cost its memory, so the graph keeps a proxy that has none.
        input_proxy = _Proxy.apply(x, None) if saves_input and x.requires_grad else None
        # Inside a list, the proxy is no input to autograd, and a plain backward never visits it.
        output = _Linear.apply(x, weight, bias, quantizer, saves_input, [input_proxy])
    if under_autocast(x.device):
        return output.to(torch.get_autocast_dtype(x.device.type))
    return output


@torch.compiler.disable(reason="the input does not fit the fp8 layer")
def _path_of(weight: Fp8Weight) -> str:
    return fp8_data_of(weight).path


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Fp8Weight,
        bias: Tensor | None,
        quantizer: ActivationQuantizer,
        saves_input: bool,
        input_proxy: list[Tensor | None],
    ) -> Tensor:
        # The weight does not go through `save_for_backward`: a hook such as `save_on_cpu` would
        # copy all of it, though backward all-gathers it anyway. So its version is checked by hand.
        ctx.weight = weight
        ctx.weight_version = _tensors.version(weight)
        ctx.quantizer = quantizer
        ctx.input_shape = x.shape
        (ctx.input_proxy,) = input_proxy

        data = fp8_data_of(weight)
        plain = None
        if x.numel():
            # A recomputation may not find the shared input that the original forward found.
            with _autograd.unseen_by_checkpoints():
                plain, transposed = quantizer.quantize_shared_input(x, data.path, saves_input)
            if saves_input and transposed is not None:
                ctx.save_for_backward(transposed.data, transposed.scales)
        return linear_math.forward(x, plain, data, bias, quantizer)

    @staticmethod
    @_dynamo.skip_all
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.weight
        if ctx.needs_input_grad[0]:
            check_unchanged(weight, ctx.weight_version)
        matmuls = _differentiable_matmuls if torch.is_grad_enabled() else _fp8_matmuls
        gradients = linear_math.backward(
            grad, ctx.needs_input_grad[:3], ctx.input_shape, weight.shape, partial(matmuls, ctx)
        )
        return *gradients, None, None, None


def check_unchanged(weight: Fp8Weight, version: int) -> None:
    """Do what autograd does for a saved tensor. `version` is the one that forward saw."""
    if _tensors.version(weight) != version:
        raise RuntimeError(
            f"'{fp8_data_of(weight).path}' is needed for a gradient, but has been modified by "
            "an inplace operation since the forward. Run backward before the optimizer's step."
        )


def _fp8_matmuls(ctx: Any, grad: Tensor) -> MatmulGradients:
    needs_x, needs_weight = ctx.needs_input_grad[:2]
    # Reading `saved_tensors` may recompute a checkpointed block. Doing that before the gradient is
    # quantized keeps the gradient's two fp8 copies out of that peak of memory.
    x_transposed = ctx.quantizer.from_tensors(*ctx.saved_tensors) if needs_weight else None
    input_shape = ctx.input_shape if needs_x else None
    data = fp8_data_of(ctx.weight)
    return linear_math.matmul_gradients(grad, x_transposed, data, ctx.quantizer, input_shape)


def _differentiable_matmuls(ctx: Any, grad: Tensor) -> MatmulGradients:
    """Run backward's matmuls in bf16, for `create_graph`, on the operands that forward used."""
    needs_x, needs_weight = ctx.needs_input_grad[:2]
    inputs_first = ctx.weight.inputs_first
    grad_x = grad_weight = None
    if needs_x:
        weight = dequantized(ctx.weight)
        grad_x = (grad @ (weight.t() if inputs_first else weight)).view(ctx.input_shape)
    if needs_weight:
        x_transposed = ctx.quantizer.from_tensors(*ctx.saved_tensors)
        x = x_transposed.dequantize().t()[: len(grad)].bfloat16()
        if ctx.input_proxy is not None:
            x = _Proxy.apply(ctx.input_proxy, [x.reshape(ctx.input_shape)]).view(x.shape)
        grad_weight = x.t() @ grad if inputs_first else grad.t() @ x
    return grad_x, grad_weight


def dequantized(weight: Fp8Weight) -> Tensor:
    """Return the values of `weight` in bf16, as a tensor that passes its gradient on to it."""
    return _Proxy.apply(weight, [fp8_data_of(weight).dequantize()])


class _Proxy(torch.autograd.Function):
    """A tensor that has other values than `source`, but passes its gradient on to `source`.

    `values` is one tensor, in a list to hide it from autograd. With None, the result has the shape
    of `source`, no meaningful values, and one element of memory.
    """

    @staticmethod
    def forward(ctx: Any, source: Tensor, values: list[Tensor] | None) -> Tensor:
        if values is None:
            return source.new_empty_strided(source.shape, [0] * source.ndim)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
