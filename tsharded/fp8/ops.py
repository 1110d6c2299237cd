"""An fp8 layer as three operators, for torch.compile, which calls them without looking inside.

They run the kernels that an eager layer runs. A weight arrives as its handle, so a graph saves none
of its bytes, and backward finds the ones that were gathered for it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tsharded._compat import _autograd, _dynamo
from tsharded.fp8.activations import Quantizer
from tsharded.fp8.gemm import gradients, matmul, restored, unpadded
from tsharded.fp8.weight import Fp8Weight, Fp8WeightData
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE, ScaleGranularity


def linear(x: Tensor, weight: Fp8Weight, bias: Tensor | None, name: str, saves: bool) -> Tensor:
    """`name` is the quantizer's."""
    inputs, outputs = weight.shape if weight.inputs_first else weight.shape[::-1]
    x, bias = x.to(torch.bfloat16), None if bias is None else bias.to(torch.bfloat16)
    if x.numel() == 0:
        return _multiply(x, weight, bias, [], outputs, name)
    # The compiler merges equal operators, so q, k and v still share this one.
    quantized = _quantize(x.detach().reshape(-1, inputs).contiguous(), name, saves)
    return _multiply(x, weight, bias, quantized, outputs, name)


@_dynamo.operator_named("fp8_quantize")
def _quantize(x: Tensor, name: str, transposed: bool) -> list[Tensor]:
    """The bytes and the scales of a matrix, and then those of its transpose."""
    both = Quantizer.named(name).unshared_input(x, transposed)
    return [tensor for each in both if each is not None for tensor in (each.data, each.scales)]


@_quantize.register_fake
def _(x: Tensor, name: str, transposed: bool) -> list[Tensor]:
    quantizer, (tokens, width), result = Quantizer.named(name), x.shape, []
    padded = (tokens + MULTIPLE - 1) // MULTIPLE * MULTIPLE
    for rows, columns in [(padded, width), (width, padded)][: 1 + transposed]:
        grid = quantizer.grain.grid(rows, columns)
        strides = (1, rows) if quantizer.grain is ScaleGranularity.BLOCK_1x128 else (1, 1)
        result.append(x.new_empty((rows, columns), dtype=quantizer.scaling.dtype))
        result.append(x.new_empty_strided(grid, strides, dtype=torch.float32))
    return result


@_dynamo.operator_named("fp8_linear")
def _multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, quantized: list[Tensor], outputs: int, name: str
) -> Tensor:
    """`x` is there for its shape and its gradient."""
    layouts, quantizer = Fp8WeightData.behind(weight), Quantizer.named(name)
    shape = (*x.shape[:-1], outputs)
    if not quantized:
        return x.new_empty(shape)
    if _autograd.running_backward() is not None:
        layouts.weight.recomputed = True
    left = restored(quantized[0], quantized[1], quantizer.grain)
    layouts.weight.samples.take("input", x, left, None)
    right = layouts.get(layouts.weight.inputs_first, quantizer.kernels)
    return unpadded(matmul(left, right, bias, quantizer.recipe.fast_accumulation), shape)


@_multiply.register_fake
def _(x: Tensor, weight: Tensor, bias: Any, quantized: Any, outputs: int, name: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


@_dynamo.operator_named("fp8_linear_backward")
def _gradients(
    grad: Tensor, weight: Tensor, saved: list[Tensor], shape: Sequence[int], for_x: bool, name: str
) -> list[Tensor]:
    """That of the input if `for_x`, and then that of the weight if the input was `saved`."""
    layouts, quantizer = Fp8WeightData.behind(weight), Quantizer.named(name)
    x = restored(saved[0], saved[1], quantizer.grain) if saved else None
    of_x = (*grad.shape[:-1], shape[0] * shape[1] // grad.shape[-1]) if for_x else None
    return [each for each in gradients(grad, x, layouts, quantizer, of_x) if each is not None]


@_gradients.register_fake
def _(grad: Tensor, weight: Any, saved: Any, shape: Any, for_x: bool, name: str) -> list[Tensor]:
    of_x = (*grad.shape[:-1], shape[0] * shape[1] // grad.shape[-1])
    return [grad.new_empty(size) for size, wanted in [(of_x, for_x), (shape, saved)] if wanted]


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, weight, _, quantized, _, ctx.name = inputs
    ctx.shape, ctx.count = x.shape, len(quantized)
    ctx.save_for_backward(weight, *quantized[2:])


def _backward(ctx: Any, grad: Tensor) -> Any:
    (weight, *saved), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad[:3]
    grads = []
    if not ctx.count:  # No tokens.
        grads = [grad.new_zeros(ctx.shape)] * for_x + [grad.new_zeros(weight.shape)]
    elif for_x or for_weight:
        grads = _gradients(grad.contiguous(), weight, saved, weight.shape, for_x, ctx.name)
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None
    grad_x, grad_weight = grads[0] if for_x else None, grads[-1] if for_weight else None
    return grad_x, grad_weight, grad_bias, [None] * ctx.count, None, None


_multiply.register_autograd(_backward, setup_context=_save)
