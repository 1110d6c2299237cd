"""For each fp8 layer, its scales and the share of values at either end of the format's range."""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tsharded.fp8.format import Fp8Format
from tsharded.fp8.sampling import tally
from tsharded.fp8.weight_scales import ExpertScaleSpec
from tsharded.runtime.runtime import Runtime
from tsharded_kernels.fp8.rounding import encode_twin
from tsharded_kernels.fp8.weight_shard import WeightShard
from tsharded_kernels.registry import select_kernels

_SAMPLED = ("input", "gradient")
_KINDS = ("weight", *_SAMPLED)


def fp8_layers(runtime: Runtime) -> dict[str, dict[str, Any]]:
    """Return the figures over all ranks, which must all call this, and ask for new samples."""
    groups = [
        (group.format, group.params)
        for unit in runtime.units
        for group in unit.for_calls.compute_layout.groups
        if isinstance(group.format, Fp8Format)
    ]
    if not groups:
        return {}
    device = runtime.mesh.device
    nothing = torch.tensor([0, 0, 0, -math.inf, -math.inf], dtype=torch.float64, device=device)
    paths = []
    tallies = []
    for format, params in groups:
        format.masters_changed(params)  # An optimizer may have stepped since the last forward.
    for format, params in groups:
        shards = format.scaled_shards(
            params, device, select_kernels(runtime.options.kernels, device)
        )
        for weight, scaled in shards.items():
            path = weight.param.path
            # A module of experts has two weights, so they go by their own names.
            paths.append(path if isinstance(weight, ExpertScaleSpec) else path.rpartition(".")[0])
            tallies.append(_of_weight(scaled) if len(scaled.shard) else nothing)
            tallies += [weight.samples.taken.pop(kind, nothing) for kind in _SAMPLED]
            weight.samples.wanted.update(_SAMPLED)
    counts, extremes = (part.contiguous() for part in torch.stack(tallies).split(3, dim=1))
    for axis in runtime.mesh.axes:
        if not axis.is_trivial:
            dist.all_reduce(counts, group=axis.group)
            dist.all_reduce(extremes, dist.ReduceOp.MAX, axis.group)
    rows = iter(torch.cat([counts, extremes], dim=1).tolist())
    return {path: {kind: _figures(*next(rows)) for kind in _KINDS} for path in paths}


def _of_weight(scaled: WeightShard) -> torch.Tensor:
    values = F.pad(scaled.shard.float(), (0, 0, scaled.skip, 0))  # Zeros count for nothing.
    codes = encode_twin(
        values * scaled.granularity.spread(scaled.grid, *values.shape), torch.float8_e4m3fn
    )
    return tally(values, codes, scaled.grid)


def _figures(
    live: float, lost: float, topped: float, largest: float, negated_smallest: float
) -> dict[str, float | None] | None:
    if largest == -math.inf:
        return None
    scales = {"scale_min": -negated_smallest, "scale_max": largest}
    finite = {name: scale if math.isfinite(scale) else None for name, scale in scales.items()}
    return finite | {"underflow": lost / max(live, 1), "saturated": topped / max(live, 1)}
