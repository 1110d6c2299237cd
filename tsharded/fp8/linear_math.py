"""The forward and backward of an fp8 linear layer, which eager and compiled layers share.

With the input X as [tokens, inputs], and the weight W as [outputs, inputs]:

    output            Y  = X W^T + bias    from X plain, and W
    input's gradient  dX = dY W            from dY plain, and W transposed
    weight's gradient dW = dY^T X          from dY transposed, and X transposed

An fp8 matmul needs both operands contiguous along its contraction, hence the layouts. So forward
quantizes X both ways and saves only the transposed bytes, and backward quantizes dY both ways.

The three matmuls come first. They take only quantized operands, whoever has quantized them. The
functions after them are for a layer that is given floats.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tsharded._compat import _autograd
from tsharded.config.recipes import Recipe
from tsharded.fp8.activations import ActivationQuantizer
from tsharded.fp8.gemm import matmul
from tsharded.fp8.weight import Fp8WeightData
from tsharded_kernels.fp8.scaled_tensor import Quantized

# The gradients of the input and of the weight. One that is not needed is None.
MatmulGradients = tuple[Tensor | None, Tensor | None]


def output(
    recipe: Recipe, x: Quantized, weight: Quantized, bias: Tensor | None, shape: Sequence[int]
) -> Tensor:
    """Return Y in `shape`. `weight` comes from `Fp8WeightData.for_forward`."""
    if bias is not None:
        bias = bias.to(torch.bfloat16)
    return _unpadded(matmul(recipe.gemm, x, weight, bias, recipe.fast_accumulation), shape)


def input_gradient(
    recipe: Recipe, grad: Quantized, weight: Quantized, shape: Sequence[int]
) -> Tensor:
    """Return dX in `shape`. `weight` comes from `Fp8WeightData.for_backward`.

    If the weight has rowwise scales, `grad` must have had them folded in: see `quantize_gradient`.
    """
    return _unpadded(matmul(recipe.gemm, grad, weight), shape)


def weight_gradient(
    recipe: Recipe, grad_transposed: Quantized, x_transposed: Quantized, inputs_first: bool
) -> Tensor:
    """Return dW, or its transpose for a weight that is stored with its inputs first."""
    if inputs_first:
        return matmul(recipe.gemm, x_transposed, grad_transposed)
    return matmul(recipe.gemm, grad_transposed, x_transposed)


def forward(
    x: Tensor,
    quantized: Quantized | None,
    weight: Fp8WeightData,
    bias: Tensor | None,
    quantizer: ActivationQuantizer,
) -> Tensor:
    """Return Y. `quantized` is the plain layout of `x`, or None if `x` has no tokens."""
    spec = weight.spec
    spec.note_forward(in_stack=False)
    shape = (*x.shape[:-1], spec.out_features)
    if quantized is None:
        return x.new_empty(shape, dtype=torch.bfloat16)
    # A recomputation takes no sample, and may find the weight in another layout than forward did.
    with _autograd.unseen_by_checkpoints():
        spec.samples.take("input", x, quantized, None)
        operand = weight.for_forward(quantizer.kernels)
    return output(quantizer.recipe, quantized, operand, bias, shape)


def matmul_gradients(
    grad: Tensor,
    x_transposed: Quantized | None,
    weight: Fp8WeightData,
    quantizer: ActivationQuantizer,
    input_shape: Sequence[int] | None,
) -> MatmulGradients:
    """Quantize dY, and return dX if given an `input_shape`, and dW if given `x_transposed`."""
    spec = weight.spec
    operand = None if input_shape is None else weight.for_backward(quantizer.kernels)
    plain, transposed = quantizer.quantize_gradient(grad, operand, x_transposed is not None)
    spec.samples.take("gradient", grad, plain, transposed)

    grad_x = grad_weight = None
    if input_shape is not None:
        assert plain is not None
        assert operand is not None
        grad_x = input_gradient(quantizer.recipe, plain, operand, input_shape)
    if x_transposed is not None:
        assert transposed is not None
        grad_weight = weight_gradient(quantizer.recipe, transposed, x_transposed, spec.inputs_first)
    return grad_x, grad_weight


def backward(
    grad_output: Tensor,
    needed: Sequence[bool],
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    run_matmuls: Callable[[Tensor], MatmulGradients],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return the gradients of the input, the weight and the bias, each if it is `needed`.

    `run_matmuls` takes dY as a matrix, and leads to `matmul_gradients`. The compiler traces this
    function, so that it can fuse the bias's sum, and there `run_matmuls` is an opaque operator.
    """
    needs_x, needs_weight, needs_bias = needed
    grad = grad_output.contiguous().view(-1, grad_output.shape[-1])
    grad_x = grad_weight = None
    if grad.shape[0] == 0:  # An expert may get no tokens, and the kernels need at least one.
        grad_x = grad.new_zeros(input_shape) if needs_x else None
        grad_weight = grad.new_zeros(weight_shape) if needs_weight else None
    elif needs_x or needs_weight:
        grad_x, grad_weight = run_matmuls(grad)
    return grad_x, grad_weight, grad.sum(0) if needs_bias else None


def _unpadded(product: Tensor, shape: Sequence[int]) -> Tensor:
    """Drop the rows that padded the tokens."""
    # Autograd forbids in-place changes to a view that a custom function returned, so an in-place
    # ReLU after this layer would raise. `detach` hides that this is a view.
    return product[: math.prod(shape[:-1])].view(shape).detach()
