"""An fp8 layer as three operators, for torch.compile, which calls them without looking inside.

They run `linear_math`, as an eager layer does. An operator takes only tensors and plain values. So
the quantizer arrives as its name, and a quantized matrix as its bytes and its scales. A weight
arrives as its handle, so a graph saves none of its bytes, and backward finds the ones that were
all-gathered for it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tsharded._compat import _dynamo
from tsharded.fp8 import linear_math
from tsharded.fp8.activations import ActivationQuantizer
from tsharded.fp8.weight import Fp8Weight, Fp8WeightData
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE, ScaleGranularity


def linear(
    x: Tensor, weight: Fp8Weight, bias: Tensor | None, quantizer_name: str, saves_input: bool
) -> Tensor:
    """What the compiler traces for an fp8 layer."""
    in_features, out_features = weight.shape if weight.inputs_first else weight.shape[::-1]
    x = x.to(torch.bfloat16)
    if bias is not None:
        bias = bias.to(torch.bfloat16)
    if x.numel() == 0:
        return _linear(x, weight, bias, [], out_features, quantizer_name)
    # The compiler merges equal operators, so q, k and v still share one quantized input.
    matrix = x.detach().reshape(-1, in_features).contiguous()
    quantized = _quantize(matrix, quantizer_name, saves_input)
    return _linear(x, weight, bias, quantized, out_features, quantizer_name)


@_dynamo.operator_named("fp8_quantize")
def _quantize(x: Tensor, quantizer_name: str, transposed: bool) -> list[Tensor]:
    """Return the bytes and the scales of a matrix, and then those of its transpose if asked."""
    tensors = []
    for layout in ActivationQuantizer.named(quantizer_name).quantize_input(x, transposed):
        if layout is not None:
            tensors += [layout.data, layout.scales]
    return tensors


@_quantize.register_fake
def _(x: Tensor, quantizer_name: str, transposed: bool) -> list[Tensor]:
    quantizer = ActivationQuantizer.named(quantizer_name)
    granularity = quantizer.granularity

    def empty(rows: int, columns: int) -> list[Tensor]:
        data = x.new_empty((rows, columns), dtype=quantizer.scaling.dtype)
        strides = (1, rows) if granularity is ScaleGranularity.BLOCK_1x128 else (1, 1)
        scales = x.new_empty_strided(granularity.grid(rows, columns), strides, dtype=torch.float32)
        return [data, scales]

    tokens, features = x.shape
    padded = (tokens + MULTIPLE - 1) // MULTIPLE * MULTIPLE
    tensors = empty(padded, features)
    if transposed:
        tensors += empty(features, padded)
    return tensors


@_dynamo.operator_named("fp8_linear")
def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    quantized: list[Tensor],
    out_features: int,
    quantizer_name: str,
) -> Tensor:
    """Multiply `quantized`, which is `_quantize` of `x`. `x` is there to get the gradient."""
    quantizer = ActivationQuantizer.named(quantizer_name)
    plain = quantizer.from_tensors(*quantized[:2]) if quantized else None
    return linear_math.forward(x, plain, Fp8WeightData.from_handle(weight), bias, quantizer)


@_linear.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    quantized: list[Tensor],
    out_features: int,
    quantizer_name: str,
) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


@_dynamo.operator_named("fp8_linear_backward")
def _matmul_gradients(
    grad: Tensor,
    weight: Tensor,
    saved: list[Tensor],
    input_shape: Sequence[int] | None,
    weight_shape: Sequence[int],
    quantizer_name: str,
) -> list[Tensor]:
    """Return the input's gradient if given its shape, and then the weight's if given `saved`."""
    quantizer = ActivationQuantizer.named(quantizer_name)
    x_transposed = quantizer.from_tensors(*saved) if saved else None
    data = Fp8WeightData.from_handle(weight)
    gradients = linear_math.matmul_gradients(grad, x_transposed, data, quantizer, input_shape)
    return [gradient for gradient in gradients if gradient is not None]


@_matmul_gradients.register_fake
def _(
    grad: Tensor,
    weight: Tensor,
    saved: list[Tensor],
    input_shape: Sequence[int] | None,
    weight_shape: Sequence[int],
    quantizer_name: str,
) -> list[Tensor]:
    gradients = []
    if input_shape is not None:
        gradients.append(grad.new_empty(input_shape))
    if saved:
        gradients.append(grad.new_empty(weight_shape))
    return gradients


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, quantized, _, quantizer_name = inputs
    ctx.quantizer_name = quantizer_name
    ctx.input_shape = x.shape
    ctx.quantized_count = len(quantized)
    ctx.save_for_backward(weight, *quantized[2:])  # Only the input's transposed layout.


def _backward(ctx: Any, grad_output: Tensor) -> tuple[object, ...]:
    weight, *saved = ctx.saved_tensors
    needs_x, needs_weight = ctx.needs_input_grad[:2]

    def run_matmuls(grad: Tensor) -> linear_math.MatmulGradients:
        input_shape = ctx.input_shape if needs_x else None
        found = _matmul_gradients(
            grad, weight, saved, input_shape, weight.shape, ctx.quantizer_name
        )
        return found[0] if needs_x else None, found[-1] if needs_weight else None

    gradients = linear_math.backward(
        grad_output, ctx.needs_input_grad[:3], ctx.input_shape, weight.shape, run_matmuls
    )
    return *gradients, [None] * ctx.quantized_count, None, None


_linear.register_autograd(_backward, setup_context=_save_for_backward)
