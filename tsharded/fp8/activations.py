"""Quantizes the inputs and output gradients of one model's fp8 layers, by its recipe."""

import weakref
from typing import NamedTuple

import torch

from tsharded._compat import _tensors
from tsharded.config.recipes import Recipe
from tsharded_kernels.fp8.emit import Fp8Request
from tsharded_kernels.fp8.quantize import QUANTIZE
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import Quantized, ScaleGranularity
from tsharded_kernels.registry import KernelSet

# A [tokens, features] matrix in its plain and its transposed layout. Each has scales of its own,
# its tokens are padded with zeros to a multiple of 16, and it is None if it was not asked for.
QuantizedPair = tuple[Quantized | None, Quantized | None]

_by_name: dict[str, "ActivationQuantizer"] = {}


class _SharedInput(NamedTuple):
    """The input that was quantized last, for the next layer that is given the same tensor."""

    tensor: weakref.ref[torch.Tensor]
    version: int
    quantized: QuantizedPair
    layers: set[str]  # The paths of the weights that it has been multiplied with.


class ActivationQuantizer:
    """Holds a model's recipe and kernels, and quantizes all but its weights with them."""

    def __init__(self, recipe: Recipe, kernels: KernelSet) -> None:
        self.recipe = recipe
        self.kernels = kernels
        self.granularity = ScaleGranularity(recipe.activation_granularity)
        self.scaling = Scaling(torch.float8_e4m3fn, recipe.power_of_two, recipe.amax_floor)
        grad_dtype = torch.float8_e5m2 if recipe.e5m2_gradients else torch.float8_e4m3fn
        self.grad_scaling = self.scaling._replace(dtype=grad_dtype)
        self._shared: _SharedInput | None = None
        self.name = f"{recipe} with {kernels.name}"
        _by_name.setdefault(self.name, self)

    def __reduce__(self) -> tuple[object, ...]:
        return ActivationQuantizer, (self.recipe, self.kernels)

    @staticmethod
    def named(name: str) -> "ActivationQuantizer":
        """Return a quantizer with this `name`. A compiled graph holds strings, but no objects."""
        return _by_name[name]

    def forward_starts(self, path: str) -> None:
        """Forget the shared input, which may have been refilled without a change of version."""
        self._forget_input()

    def quantize_input(self, x: torch.Tensor, transposed: bool) -> QuantizedPair:
        """Return the plain layout of `x`, and the transposed one if that is asked for."""
        request = Fp8Request(self.granularity, self.scaling, True, transposed)
        return self.kernels[QUANTIZE](_as_matrix(x), request)[:2]

    def quantize_shared_input(self, x: torch.Tensor, layer: str, transposed: bool) -> QuantizedPair:
        """As `quantize_input`, but layers that get one tensor in a row, like q, k and v, share it.

        The result is kept until another input comes, or until `x` is freed.
        """
        if self._shared is not None and _can_reuse(self._shared, x, layer, transposed):
            self._shared.layers.add(layer)
            return self._shared.quantized
        self._forget_input()  # First, so that its memory can serve the new input.
        quantized = self.quantize_input(x, transposed)
        if not x.is_inference():  # An inference tensor has no version counter.
            tensor = weakref.ref(x, self._forget_input)
            self._shared = _SharedInput(tensor, _tensors.version(x), quantized, {layer})
        return quantized

    def quantize_gradient(
        self, grad: torch.Tensor, weight: Quantized | None, transposed: bool
    ) -> QuantizedPair:
        """Quantize an output's gradient: plain if given the `weight` that it will multiply.

        Rowwise scales of a weight lie along backward's contraction, where a matmul cannot apply
        them. With W = diag(s) Q, dY W = (dY diag(s)) Q, so they are folded into the gradient.
        """
        plain = weight is not None
        fold = None if weight is None else scales_to_fold(weight)
        request = Fp8Request(self.granularity, self.grad_scaling, plain, transposed, fold)
        return self.kernels[QUANTIZE](_as_matrix(grad), request)[:2]

    def from_tensors(self, data: torch.Tensor, scales: torch.Tensor) -> Quantized:
        """Put a quantized input together again from its two tensors, as autograd saved them.

        A saved-tensor hook such as `save_on_cpu` may return other strides than it was given, and
        cuBLAS reads block scales only in column-major order.
        """
        if scales.stride() != (1, len(scales)) and scales.shape[1] > 1:
            scales = scales.t().contiguous().t()
        return Quantized(data.contiguous(), scales, self.granularity)

    def _forget_input(self, _dead: object = None) -> None:
        self._shared = None


def scales_to_fold(weight: Quantized) -> torch.Tensor | None:
    """Return the scales of backward's `weight` that `quantize_gradient` must fold in, if any."""
    return weight.scales if weight.granularity is ScaleGranularity.COLUMN else None


def _can_reuse(shared: _SharedInput, x: torch.Tensor, layer: str, transposed: bool) -> bool:
    if shared.tensor() is not x or shared.version != _tensors.version(x):
        return False
    # A model gives one layer the same tensor twice only if its values have changed. A write through
    # `.data` does that and leaves the version as it was.
    if layer in shared.layers:
        return False
    _, transposed_layout = shared.quantized
    return transposed_layout is not None or not transposed


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.bfloat16).contiguous().view(-1, tensor.shape[-1])
