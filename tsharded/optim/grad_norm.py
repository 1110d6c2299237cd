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
    """The kernels that the parameter's model was sharded with."""
    source = origin(param)
    return select_kernels(source.kernels if source else "auto", param.device)


def local_grad(param: torch.Tensor) -> torch.Tensor:
    """This rank's part of the gradient, as kernels take it."""
    return dense(_dtensor.local(placed_grad(param)))


def alike(params: Tensors, kind: Callable[[torch.Tensor], Hashable]) -> list[Tensors]:
    """`params` in lists of one kind, for one launch each."""
    by_kind = defaultdict(list)
    for param in params:
        by_kind[kind(param)].append(param)
    return list(by_kind.values())


def total_norm(
    batches: Iterable[tuple[Tensors, Sequence[torch.Tensor]]],
    stages: MeshAxis | None,
    trail: list[Squares] | None = None,
) -> torch.Tensor:
    """The 2-norm over all ranks and pipeline `stages`, in fp64.

    A batch is parameters, and their `local_grad`s, which have one dtype and one device.
    """
    by_split: dict[Any, Tensors] = defaultdict(list)
    for params, grads in batches:
        runs: dict[Any, Tensors] = defaultdict(list)
        last = None
        for split, grad in zip(map(_dtensor.split_of, params), grads, strict=True):
            if split != last:  # Comparing is quick, and hashing a mesh is not.
                last, members = split, runs[split]
            members.append(grad)
        for split, members in runs.items():
            kernels = kernels_for(params[0])
            by_split[split].append(kernels[SUM_SQUARES](members, members[0].device, trail))
        if stages is not None:
            # A weight that is tied across stages counts once. `trail` still has all its copies.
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
    """What `torch.nn.utils.clip_grad_norm_` multiplies gradients by."""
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
        batches = alike(used, operator.attrgetter("grad.dtype", "device"))
        norm = total_norm([(b, list(map(local_grad, b))) for b in batches], stages).float()
        if used:
            grads = [_dtensor.local(placed_grad(param)) for param in used]
            torch._foreach_mul_(grads, clip_factor(norm, max_norm))
    return norm
