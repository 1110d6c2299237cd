"""An fp8 linear layer whose weight is split for tensor parallelism.

Each rank multiplies its own parts, so an activation's scale is that of this rank's part.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tsharded._compat import _dtensor, _dynamo
from tsharded.fp8.activations import ActivationQuantizer
from tsharded.fp8.linear import Fp8Forward, linear
from tsharded.fp8.weight import Fp8Weight
from tsharded.params.tensor_parallel import TPSpec


class TensorParallelForward(Fp8Forward):
    """Takes and returns the DTensors that `ColwiseParallel` and `RowwiseParallel` expect."""

    def __init__(self, layer: nn.Module, quantizer: ActivationQuantizer, split: TPSpec) -> None:
        super().__init__(layer, quantizer)
        self._split = split

    @_dynamo.skip_all
    def __call__(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        layer: Any = self._layer
        weight = layer.weight
        (x,) = (*args, *kwargs.values())
        if not isinstance(weight, Fp8Weight):  # Inside `tsharded.gathered`, it is in bf16.
            return super().__call__(x)
        if self._split.dim == 0:
            return self._split_by_outputs(x, weight, layer.bias)
        return self._split_by_inputs(x, weight, layer.bias)

    def _split_by_outputs(self, x: DTensor, weight: Fp8Weight, bias: DTensor | None) -> DTensor:
        """Each rank computes some of the outputs, and one term of the input's gradient."""
        local_x = _local_part(x, Replicate(), grad_placement=Partial())
        local_bias = None if bias is None else bias.to_local()
        output = linear(local_x, weight, local_bias, self.quantizer)
        return DTensor.from_local(output, self._split.mesh, [Shard(x.ndim - 1)], run_check=False)

    def _split_by_inputs(self, x: DTensor, weight: Fp8Weight, bias: DTensor | None) -> DTensor:
        """Each rank reads some of the inputs, and computes one term of the output."""
        mesh = self._split.mesh
        by_features = Shard(x.ndim - 1)
        local_x = _local_part(x, by_features, grad_placement=by_features)
        output = linear(local_x, weight, None, self.quantizer)
        if bias is not None:  # The sum of all ranks' terms must hold the bias once.
            output = output + bias.to_local(grad_placements=[Partial()]) / mesh.size()
        return DTensor.from_local(output, mesh, [Partial()], run_check=False)


def _local_part(x: DTensor, placement: Placement, grad_placement: Placement) -> torch.Tensor:
    if x.placements != (placement,):
        x = x.redistribute(placements=[placement])
    return _dtensor.wait_for(x.to_local(grad_placements=[grad_placement]))
