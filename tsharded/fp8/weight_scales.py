"""The weights' scales, computed once for each outermost forward and reused by its backward.

A weight gets the scales that it would have unsharded, so its fp8 bytes do not depend on the number
of ranks. Where one scale covers rows of several shards, the ranks all-reduce its amax. A *scale*
multiplies values before they are rounded to fp8, and its *inverse* is all-gathered with the bytes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from tsharded._compat import _autograd, _dtensor
from tsharded.comm.mesh import ShardMesh, own_rows, rows_per_rank
from tsharded.fp8.activations import ActivationQuantizer
from tsharded.fp8.sampling import Samples
from tsharded.params.param import ShardedParam
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import SIDE, ScaleGranularity
from tsharded_kernels.fp8.scales import SCALES
from tsharded_kernels.fp8.shard_amax import SHARD_AMAX
from tsharded_kernels.fp8.weight_shard import WeightShard
from tsharded_kernels.registry import KernelSet


class _ShardScales(NamedTuple):
    """One rank's views of one weight's scales."""

    scales: torch.Tensor  # Those that its shard is quantized with.
    inverses: torch.Tensor  # Its part of the all-gather.


class WeightScaleSpec:
    """One fp8 weight: which of its scales this rank computes, uses and sends."""

    def __init__(
        self,
        param: ShardedParam,
        quantizer: ActivationQuantizer,
        inputs_first: bool,
        mesh: ShardMesh,
    ) -> None:
        rows, columns = math.prod(param.shape[:-1]), param.shape[-1]
        recipe = quantizer.recipe
        self.param = param
        self.quantizer = quantizer  # That of its layer.
        # The weight whose scale it has. Stacked weights share a tensorwise one, the first's.
        self.scale_owner = self
        self.inputs_first = inputs_first  # Whether its rows are the layer's inputs, as in GPT-2.
        self.out_features = columns if inputs_first else rows
        # A recipe speaks of [outputs, inputs], so GPT-2's rowwise scales belong to columns.
        by_outputs = ScaleGranularity(recipe.weight_granularity)
        by_inputs = ScaleGranularity(recipe.weight_granularity[::-1])
        self.granularity = by_inputs if inputs_first else by_outputs
        self.transposed_granularity = by_outputs if inputs_first else by_inputs
        # Of the whole weight.
        self.scales_shape: tuple[int, ...] = self.granularity.grid(rows, columns)
        self.recomputed = False  # Whether activation checkpointing has run its layer in backward.
        self.used_in_stack = False  # Whether its last forward multiplied by its whole stack.
        self.samples = Samples()

        rank, size = mesh.shard.rank, mesh.shard.size
        own = own_rows(rows, rank, size)
        in_blocks = self.granularity is ScaleGranularity.BLOCK
        if in_blocks:
            self.spans_shards = rows_per_rank(rows, size) % SIDE != 0
        else:
            self.spans_shards = self.granularity is not ScaleGranularity.ROW
        # Rows of the shard's first block that belong to earlier ranks.
        self._skipped_rows = own.start % SIDE if in_blocks else 0
        self._used_rows = slice(None)  # Of the scales that this rank computes.
        self.sent_shape: tuple[int, ...]  # The shape in which the inverses are all-gathered.
        if self.spans_shards:
            # After the all-reduce every rank has all scales, so each sends an even share.
            self.computed_shape = self.scales_shape
            self.sent_shape = (math.prod(self.scales_shape),)
            self._sent = own_rows(self.sent_shape[0], rank, size)
            if in_blocks:
                self._used_rows = slice(own.start // SIDE, math.ceil(own.stop / SIDE))
        else:
            self.computed_shape = self.granularity.grid(own.stop - own.start, columns)
            self.sent_shape = self.scales_shape
            self._sent = slice(None)

    def shard_scales(self, scales: torch.Tensor, inverses: torch.Tensor) -> _ShardScales:
        """Pick this rank's views out of the flat scales and inverses that it computes."""
        return _ShardScales(scales.view(self.computed_shape)[self._used_rows], inverses[self._sent])

    def weight_shard(self, shard: torch.Tensor, scales: torch.Tensor) -> WeightShard:
        """Describe this rank's shard to the kernels."""
        return WeightShard(shard, self.granularity, self._skipped_rows, scales)

    def note_forward(self, in_stack: bool) -> None:
        """Remember how a forward has used the weight, to guess what all-gathers should fill."""
        self.used_in_stack = in_stack
        if _autograd.running_backward() is not None:
            self.recomputed = True

    def layouts_to_gather(self, in_backward: bool) -> list[bool]:
        """Return the layouts that an all-gather should fill, as True for the master's transpose.

        If the last backward recomputed the layer, this one probably will, and then needs forward's
        layout as well. That guess is used up here. A wrong one costs only a separate transpose.
        """
        if not in_backward:
            return [self.inputs_first]
        if self.recomputed:
            self.recomputed = False
            return [False, True]
        return [not self.inputs_first]


class ExpertScaleSpec(WeightScaleSpec):
    """The weights of experts, as [experts, rows, columns], with a scale for each row.

    A shard is whole experts, so no scale spans two. Where the rows are the inputs, as in GPT-OSS,
    the scales lie along forward's contraction and not backward's, and are folded in there.
    """

    def __init__(
        self,
        param: ShardedParam,
        quantizer: ActivationQuantizer,
        inputs_first: bool,
        mesh: ShardMesh,
    ) -> None:
        super().__init__(param, quantizer, inputs_first, mesh)
        experts, rows, columns = param.shape
        own = own_rows(experts, mesh.shard.rank, mesh.shard.size)
        self.out_features = columns if inputs_first else rows
        self.granularity = ScaleGranularity.ROW
        self.transposed_granularity = ScaleGranularity.COLUMN
        self.spans_shards = False
        self.scales_shape = self.sent_shape = (experts, rows, 1)
        self.computed_shape = ((own.stop - own.start) * rows, 1)
        self._sent = slice(None)

    def weight_shard(self, shard: torch.Tensor, scales: torch.Tensor) -> WeightShard:
        return super().weight_shard(shard.flatten(0, 1), scales)


class _ScaleBuffer:
    """The memory for the scales of several weights, so that one launch computes them all."""

    def __init__(self, weights: Sequence[WeightScaleSpec], device: torch.device) -> None:
        owners = dict.fromkeys(weight.scale_owner for weight in weights)
        spanning = [weight for weight in owners if weight.spans_shards]
        ordered = spanning + [weight for weight in owners if not weight.spans_shards]
        sizes = [math.prod(weight.computed_shape) for weight in ordered]
        memory = torch.empty((2, sum(sizes)), dtype=torch.float32, device=device)
        self.scales, self.inverses = memory  # `scales` holds the amaxes until they are converted.
        # The amaxes to all-reduce. Magnitudes keep their order as integers, and that way a NaN wins
        # the maximum on every backend.
        self.spanning_amaxes = self.scales[: sum(sizes[: len(spanning)])].view(torch.int32)
        parts = dict(zip(ordered, memory.split(sizes, dim=1), strict=True))
        self.views = {weight: weight.shard_scales(*parts[weight.scale_owner]) for weight in weights}


class WeightScales:
    """The scales of all fp8 weights of one model."""

    def __init__(
        self, weights: Sequence[WeightScaleSpec], scaling: Scaling, mesh: ShardMesh
    ) -> None:
        self._weights = tuple(weights)
        self._scaling = scaling
        self._mesh = mesh
        # Kept from step to step, since the kernels' tables hold their addresses.
        self._buffers: dict[tuple[WeightScaleSpec, ...], _ScaleBuffer] = {}
        self._latest: dict[WeightScaleSpec, _ShardScales] = {}
        self._up_to_date: set[WeightScaleSpec] = set()  # Those computed in this forward.
        self._forward_prefix = ""  # What the paths below this forward's module start with.

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_buffers": {}, "_latest": {}, "_up_to_date": set()}

    def forward_starts(self, path: str) -> None:
        """Invalidate all scales: the masters may have changed in any way since the last forward."""
        self._up_to_date = set()
        self._forward_prefix = f"{path}." if path else ""

    def invalidate(self, weights: Iterable[WeightScaleSpec]) -> None:
        """Invalidate the scales of weights whose masters were edited within a forward."""
        self._up_to_date.difference_update(weights)

    def for_shards(
        self, shards: dict[WeightScaleSpec, torch.Tensor], kernels: KernelSet
    ) -> tuple[list[WeightShard], list[torch.Tensor]]:
        """Return each shard with the scales to quantize it, and the inverses to all-gather.

        The first call in a forward computes the scales of all weights below that forward's module,
        with one all-reduce. An offloaded weight waits for its own call, which has its shard on the
        device.
        """
        # Backward uses the scales that there are. One rank alone may have run a forward since,
        # inside `tsharded.gathered`, and would hang in an all-reduce that the others do not start.
        usable = self._up_to_date if _autograd.running_backward() is None else self._latest
        if any(weight not in usable for weight in shards):
            wanted = dict.fromkeys([*self._on_device_in_this_forward(), *shards])
            missing = tuple(weight for weight in wanted if weight not in usable)
            self._compute(missing, shards, kernels)
        scaled = [
            weight.weight_shard(shard, self._latest[weight].scales)
            for weight, shard in shards.items()
        ]
        return scaled, [self._latest[weight].inverses for weight in shards]

    def _on_device_in_this_forward(self) -> list[WeightScaleSpec]:
        # Weights that share a scale go by one path, since it must be computed from all of them.
        return [
            weight
            for weight in self._weights
            if weight.scale_owner.param.path.startswith(self._forward_prefix)
            and not weight.param.offloaded
        ]

    def _compute(
        self,
        weights: tuple[WeightScaleSpec, ...],
        shards: dict[WeightScaleSpec, torch.Tensor],
        kernels: KernelSet,
    ) -> None:
        """Compute the scales of `weights` from their `shards`, or else from their masters."""
        device = self._mesh.device
        if weights not in self._buffers:
            self._buffers[weights] = _ScaleBuffer(weights, device)
        buffer = self._buffers[weights]
        weight_shards = []
        for weight, view in buffer.views.items():
            shard = shards.get(weight, _dtensor.local(weight.param.master))
            if shard.device != device:
                weight.param.check_ready()  # It raises for a master that has no values yet.
            weight_shards.append(weight.weight_shard(shard, view.scales))

        buffer.scales.zero_()
        kernels[SHARD_AMAX](weight_shards, device)
        if buffer.spanning_amaxes.numel() and self._mesh.shard.size > 1:
            dist.all_reduce(buffer.spanning_amaxes, dist.ReduceOp.MAX, self._mesh.shard.group)
        # Under tensor parallelism, one scale for a tensor is that of the whole weight. Finer scales
        # stay those of this rank's part, since each rank multiplies only its own part.
        tensor_axis = self._mesh.tensor
        per_tensor = weights[0].granularity is ScaleGranularity.TENSOR
        if per_tensor and tensor_axis is not None and tensor_axis.size > 1:
            dist.all_reduce(buffer.spanning_amaxes, dist.ReduceOp.MAX, tensor_axis.group)
        kernels[SCALES](buffer.scales, buffer.inverses, self._scaling)
        self._latest.update(buffer.views)
        self._up_to_date.update(weights)
