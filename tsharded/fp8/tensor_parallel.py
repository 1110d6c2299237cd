"""An fp8 linear layer whose weight is split for tensor parallelism.

Each rank multiplies its own parts, so an activation's scale is that of this rank's part.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tsharded._compat import _dtensor, _dynamo
from tsharded.fp8.activations import Quantizer
from tsharded.fp8.linear import Fp8Forward, linear
from tsharded.fp8.weight import Fp8Weight
from tsharded.params.tensor_parallel import TPSpec


class ParallelForward(Fp8Forward):
    def __init__(self, layer: nn.Module, quantizer: Quantizer, split: TPSpec) -> None:
        super().__init__(layer, quantizer)
        self._split = split

    @_dynamo.skip_all
    def __call__(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        layer: Any = self._layer
        weight, bias, mesh = layer.weight, layer.bias, self._split.mesh
        (x,) = (*args, *kwargs.values())
        if not isinstance(weight, Fp8Weight):  # Inside `gathered`.
            return super().__call__(x)
        features = Shard(x.ndim - 1)
        if self._split.dim == 0:  # Each rank has some outputs, and a share of the input's gradient.
            part = self._part(x, Replicate(), Partial())
            output = linear(
                part, weight, None if bias is None else bias.to_local(), self._quantizer
            )
            return DTensor.from_local(output, mesh, [features], run_check=False)
        output = linear(self._part(x, features, features), weight, None, self._quantizer)
        if bias is not None:  # Once, in the sum over the ranks.
            output = output + bias.to_local(grad_placements=[Partial()]) / mesh.size()
        return DTensor.from_local(output, mesh, [Partial()], run_check=False)

    def _part(self, x: DTensor, placement: Placement, of_gradient: Placement) -> torch.Tensor:
        if x.placements != (placement,):
            x = x.redistribute(placements=[placement])
        return _dtensor.awaited(x.to_local(grad_placements=[of_gradient]))
