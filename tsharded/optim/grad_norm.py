"""The norm of sharded gradients, and clipping by it."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tsharded import desync
from tsharded._compat import _dtensor, _tensors
from tsharded.comm.mesh import MeshAxis
from tsharded.optim.step_checks import check_gradients_complete
from tsharded.params.pipeline_stage import is_follower, pipeline_of
from tsharded.runtime.gradients import dense, placed_grad
from tsharded.shards.origin import origin
from tsharded.weights.tensor import GatheredTensor
from tsharded_kernels.optim.grad_norm import SUM_SQUARES, Squares
from tsharded_kernels.registry import KernelSet, select_kernels

Tensors = list[torch.Tensor]


def kernels_for(param: torch.Tensor) -> KernelSet:
    """Return the kernels that the parameter's model was sharded with."""
    source = origin(param)
    return select_kernels(source.kernels if source else "auto", param.device)


def local_grad(param: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of the gradient, dense and real as kernels take it."""
    return dense(_dtensor.local(placed_grad(param)))


def group_by(params: Tensors, key: Callable[[torch.Tensor], Hashable]) -> list[Tensors]:
    """Divide `params` into lists of equal `key`, for one launch each."""
    groups = defaultdict(list)
    for param in params:
        groups[key(param)].append(param)
    return list(groups.values())


def total_norm(
    batches: Iterable[tuple[Tensors, Sequence[torch.Tensor]]],
    stages: MeshAxis | None,
    squares: list[Squares] | None = None,
) -> torch.Tensor:
    """Compute the 2-norm of the gradients over all ranks, in fp64. Every rank must call this.

    Args:
        batches: Pairs of parameters and their `local_grad`s, each of one dtype and one device.
        stages: The pipeline axis, if the norm spans the stages of a pipeline.
        squares: If given, each launch appends its sums for each block, for `SkippedSteps`.
    """
    # Sums of squares by mesh and placements, which decide the ranks that they are added up over.
    by_split: dict[Any, Tensors] = defaultdict(list)
    for params, grads in batches:
        grads_by_split: dict[Any, Tensors] = defaultdict(list)
        last = None
        for split, grad in zip(map(_dtensor.split_of, params), grads, strict=True):
            if split != last:  # Comparing is quick, and hashing a mesh is not.
                last = split
                members = grads_by_split[split]
            members.append(grad)
        for split, members in grads_by_split.items():
            kernels = kernels_for(params[0])
            by_split[split].append(kernels[SUM_SQUARES](members, members[0].device, squares))
        if stages is not None:
            # A weight that is tied across stages must count once. Its copies are subtracted, and
            # not left out above, so that `squares` shows a copy whose gradient is not finite.
            for param, grad in zip(params, grads, strict=True):
                if is_follower(param):
                    again = kernels_for(param)[SUM_SQUARES]([grad], grad.device, None)
                    by_split[_dtensor.split_of(param)].append(-again)
    sums = []
    for (mesh, placements), parts in by_split.items():
        sums.append(_sum(parts))
        for dim, placement in enumerate(placements):
            # Replicas, such as scalars, count once.
            if not placement.is_replicate() and mesh.size(dim) > 1:
                with desync.watch_collective(mesh, "taking the gradient norm"):
                    dist.all_reduce(sums[-1], group=mesh.get_group(dim))
    if stages is None:
        return _sum(sums).sqrt()
    total = _sum([torch.zeros((), dtype=torch.float64, device=stages.device), *sums])
    if stages.size > 1:
        dist.all_reduce(total, group=stages.group)
    return total.to(sums[0].device if sums else None).sqrt()


def _sum(terms: list[torch.Tensor]) -> torch.Tensor:
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])


def clip_factor(norm: torch.Tensor, max_norm: float) -> torch.Tensor:
    """Compute the factor by which `torch.nn.utils.clip_grad_norm_` would scale the gradients."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def check_max_norm(name: str, value: float) -> None:
    if not value > 0:
        raise ValueError(
            f"{name}={value!r} would erase or reverse the gradients. It must be above 0."
        )


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module | Iterable[nn.Module | torch.Tensor], max_norm: float
) -> torch.Tensor:
    """Scale the gradients down to a 2-norm of at most `max_norm`. Every rank must call this.

    Returns their norm before clipping, as a plain fp32 tensor, without waiting for the device.
    """
    check_max_norm("max_norm", max_norm)
    given = [model] if isinstance(model, torch.Tensor | nn.Module) else model
    each = (part.parameters() if isinstance(part, nn.Module) else [part] for part in given)
    params: list[torch.Tensor] = list(chain.from_iterable(each))
    stages = pipeline_of(params, "tsharded.clip_grad_norm_")
    if any(isinstance(param, GatheredTensor) for param in params):
        raise RuntimeError("the weights are gathered. Clip after the `tsharded.gathered` block.")
    check_gradients_complete(params)
    with _tensors.no_torch_function():
        used = [param for param in params if param.grad is not None]
        if not used and stages is None:
            return torch.zeros((), dtype=torch.float32, device=params[0].device if params else None)
        groups = group_by(used, operator.attrgetter("grad.dtype", "device"))
        batches = [(group, [local_grad(param) for param in group]) for group in groups]
        norm = total_norm(batches, stages).float()
        if used:
            grads = [_dtensor.local(placed_grad(param)) for param in used]
            torch._foreach_mul_(grads, clip_factor(norm, max_norm))
    return norm
