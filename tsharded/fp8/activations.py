"""Quantizes the inputs and output gradients of one model's fp8 layers, by its recipe."""

import weakref
from typing import Any

import torch

from tsharded._compat import _tensors
from tsharded.config.recipes import Recipe
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import Quantized, ScaleGranularity
from tsharded_kernels.registry import KernelSet

Both = tuple[Quantized | None, Quantized | None]  # A matrix and its transpose.

_GRAINS = {
    "tensorwise": ScaleGranularity.TENSOR,
    "rowwise": ScaleGranularity.ROW,
    "blockwise": ScaleGranularity.BLOCK_1x128,
}

_named: dict[str, "Quantizer"] = {}


class Quantizer:
    def __init__(self, recipe: Recipe, kernels: KernelSet) -> None:
        self.recipe, self.kernels = recipe, kernels
        self.scaling = Scaling(torch.float8_e4m3fn, recipe.power_of_two, recipe.amax_floor)
        dtype = torch.float8_e5m2 if recipe.e5m2_gradients else torch.float8_e4m3fn
        self._grad_scaling = self.scaling._replace(dtype=dtype)
        self.grain = _GRAINS[recipe.name]
        # The last input, its version, its result and who has had it. It goes when the input does.
        self._last: list[Any] = []
        self.name = f"{recipe} with {kernels.quantize.__name__}"
        _named.setdefault(self.name, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Quantizer, (self.recipe, self.kernels)

    @staticmethod
    def named(name: str) -> "Quantizer":
        """An equal one. A compiled graph can hold a name, but no object."""
        return _named[name]

    def forward_starts(self, path: str) -> None:
        """An input may have been refilled by means that move no version counter."""
        self._last.clear()

    def input(self, x: torch.Tensor, layer: str, transposed: bool) -> Both:
        """Layers that are given the same tensor in a row, as q, k and v are, share the result."""
        last = self._last
        if last and last[0]() is x and last[1] == _tensors.version(x):
            both, layers = last[2:]
            # A layer is given a tensor twice only if that has changed, perhaps through `.data`.
            if layer not in layers and (both[1] is not None or not transposed):
                layers.add(layer)
                return both
        last.clear()
        both = self.unshared_input(x, transposed)
        if not x.is_inference():  # Those have no version counter.
            last += (weakref.ref(x, lambda _: last.clear()), _tensors.version(x), both, {layer})
        return both

    def unshared_input(self, x: torch.Tensor, transposed: bool) -> Both:
        return self.kernels.quantize(_as_matrix(x), self.grain, self.scaling, True, transposed)

    def gradient(self, grad: torch.Tensor, weight: Quantized | None, transposed: bool) -> Both:
        """The plain layout is for a product with `weight`, and is left out without one.

        Rowwise scales of a weight lie along backward's contraction, where a matmul cannot apply
        them. With W = diag(s) Q, dY W = (dY diag(s)) Q, so they are folded into the gradient.
        """
        fold = (
            weight.scales
            if weight is not None and weight.grain is ScaleGranularity.COLUMN
            else None
        )
        layouts = (weight is not None, transposed)
        return self.kernels.quantize(
            _as_matrix(grad), self.grain, self._grad_scaling, *layouts, fold
        )


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.bfloat16).contiguous().view(-1, tensor.shape[-1])
