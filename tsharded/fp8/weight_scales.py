"""The weights' scales, taken once for each outermost forward and reused by its backward."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from tsharded._compat import _autograd, _dtensor
from tsharded.comm.mesh import ShardMesh, own_rows, rows_per_rank
from tsharded.fp8.sampling import Samples
from tsharded.params.param import ShardedParam
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import SIDE, ScaleGranularity
from tsharded_kernels.fp8.weight_shard import WeightShard
from tsharded_kernels.registry import KernelSet


class WeightScaleSpec:
    """A weight, and where its scales are. They are those of the whole weight on any ranks."""

    def __init__(
        self, param: ShardedParam, grain: ScaleGranularity, inputs_first: bool, mesh: ShardMesh
    ) -> None:
        self.param, self.grain = param, grain
        self.inputs_first = inputs_first  # Whether its rows are the layer's inputs, as in GPT-2.
        self.recomputed = False  # Whether a checkpoint ran its layer again in the last backward.
        self.samples = Samples()
        rows, columns = param.shape
        own = own_rows(rows, mesh.shard.rank, mesh.shard.size)
        self.grid = grain.grid(rows, columns)
        # A rank needs no other's amax if no scale spans two shards.
        aligned = rows_per_rank(rows, mesh.shard.size) % SIDE == 0
        self.local = grain is ScaleGranularity.ROW or (grain is ScaleGranularity.BLOCK and aligned)
        self._skip = own.start % SIDE if grain is ScaleGranularity.BLOCK else 0
        self._touched = slice(None)  # The rows of the held scales that this rank's shard needs.
        if self.local:
            self.held = grain.grid(own.stop - own.start, columns)
            self.sent_shape: tuple[int, ...] = self.grid
            self._sent = slice(None)
        else:
            # Every rank has all of these, so each sends an even share.
            self.held, self.sent_shape = self.grid, (math.prod(self.grid),)
            self._sent = own_rows(self.sent_shape[0], mesh.shard.rank, mesh.shard.size)
            if grain is ScaleGranularity.BLOCK:
                self._touched = slice(own.start // SIDE, -(-own.stop // SIDE))

    def view(self, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """In the held scales and their inverses: those to quantize with, and those to send."""
        scales, inverses = memory
        return scales.view(self.held)[self._touched], inverses[self._sent]

    def take_layouts(self, in_backward: bool) -> list[bool]:
        """For each layout that the coming pass will need, whether it is the master's transpose."""
        if not in_backward:
            return [self.inputs_first]
        both, self.recomputed = self.recomputed, False
        return [False, True] if both else [not self.inputs_first]

    def piece(self, shard: torch.Tensor, scales: torch.Tensor) -> WeightShard:
        return WeightShard(shard, self.grain, self._skip, scales)


class _Batch:
    """Weights whose scales are taken together, and the memory for them."""

    def __init__(self, weights: Sequence[WeightScaleSpec], device: torch.device) -> None:
        weights = sorted(weights, key=lambda weight: weight.local)
        sizes = [math.prod(weight.held) for weight in weights]
        memory = torch.empty((2, sum(sizes)), dtype=torch.float32, device=device)
        self.scales, self.inverses = memory
        shared = sum(size for size, w in zip(sizes, weights, strict=True) if not w.local)
        # Magnitudes keep their order as integers, and then a NaN wins on every backend.
        self.shared = self.scales[:shared].view(torch.int32)
        parts = zip(weights, memory.split(sizes, dim=1), strict=True)
        self.views = {weight: weight.view(part) for weight, part in parts}


class Scales:
    def __init__(
        self, weights: Sequence[WeightScaleSpec], scaling: Scaling, mesh: ShardMesh
    ) -> None:
        self._weights, self._scaling, self._mesh = tuple(weights), scaling, mesh
        self._batches: dict[tuple[WeightScaleSpec, ...], _Batch] = {}
        self._current: dict[WeightScaleSpec, tuple[torch.Tensor, torch.Tensor]] = {}
        self._fresh: set[WeightScaleSpec] = set()
        self._prefix = ""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_batches": {}, "_current": {}, "_fresh": set()}

    def forward_starts(self, path: str) -> None:
        """The masters may have changed in any way since the last forward."""
        self._fresh, self._prefix = set(), f"{path}." if path else ""

    def expire(self, weights: Iterable[WeightScaleSpec]) -> None:
        self._fresh.difference_update(weights)

    def of(
        self, shards: dict[WeightScaleSpec, torch.Tensor], kernels: KernelSet
    ) -> tuple[list[WeightShard], list[torch.Tensor]]:
        """What to quantize, and this rank's share of the dequantizing scales.

        The first call in a forward takes the scales of all weights below that forward's module.
        Offloaded ones wait for their own call, which brings their `shards` to the device.
        """
        # Backward takes none: only some ranks may have started a forward in the meantime.
        usable = self._fresh if _autograd.running_backward() is None else self._current
        if any(weight not in usable for weight in shards):
            below = (w for w in self._weights if w.param.path.startswith(self._prefix))
            wanted = dict.fromkeys([*(w for w in below if not w.param.offloaded), *shards])
            self._take(tuple(weight for weight in wanted if weight not in usable), shards, kernels)
        pieces = [w.piece(shard, self._current[w][0]) for w, shard in shards.items()]
        return pieces, [self._current[weight][1] for weight in shards]

    def _take(
        self,
        weights: tuple[WeightScaleSpec, ...],
        shards: dict[WeightScaleSpec, torch.Tensor],
        kernels: KernelSet,
    ) -> None:
        device = self._mesh.device
        if weights not in self._batches:
            self._batches[weights] = _Batch(weights, device)
        batch = self._batches[weights]
        pieces = [
            weight.piece(shards.get(weight, _dtensor.local(weight.param.master)), scales)
            for weight, (scales, _) in batch.views.items()
        ]
        for weight, piece in zip(batch.views, pieces, strict=True):
            if piece.shard.device != device:
                weight.param.check_ready()
        batch.scales.zero_()
        kernels.shard_amax(pieces, device)
        if batch.shared.numel() and self._mesh.shard.size > 1:
            dist.all_reduce(batch.shared, dist.ReduceOp.MAX, self._mesh.shard.group)
        tensor = self._mesh.tensor
        if tensor is not None and tensor.size > 1 and weights[0].grain is ScaleGranularity.TENSOR:
            # Finer scales stay those of this rank's part, which a product of parts can use.
            dist.all_reduce(batch.shared, dist.ReduceOp.MAX, tensor.group)
        kernels.scales(batch.scales, batch.inverses, self._scaling)
        self._current.update(batch.views)
        self._fresh.update(weights)
