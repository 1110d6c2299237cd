"""DTensor's private API: builds and opens DTensors without the host time of their dispatch."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch._prims_common import make_contiguous_strides_for
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta


def distribute(
    shard: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """Wrap `shard` as this rank's part of a DTensor of `shape`.

    `DTensor.from_local` would move an offloaded shard to the mesh's GPU.
    """
    meta = TensorMeta(torch.Size(shape), make_contiguous_strides_for(tuple(shape)), shard.dtype)
    return DTensor(shard, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def split_of(tensor: torch.Tensor) -> tuple[Any, tuple[Placement, ...]]:
    """Return a DTensor's mesh and placements, or `(None, ())` for a plain tensor."""
    spec = getattr(tensor, "_spec", None)
    return (None, ()) if spec is None else (spec.mesh, spec.placements)


def root_mesh(model: nn.Module, tp_mesh: DeviceMesh) -> DeviceMesh | None:
    """Return the mesh that the user sliced `tp_mesh` from for `parallelize_module`, or None.

    A parameter's own mesh cannot tell. DTensor's caches swap it for the first equal mesh that the
    process has used, and equal meshes can have different roots. But the hooks that
    `parallelize_module` puts on each layer have the user's own mesh object in their closures.
    """
    roots = {
        value._get_root_mesh()
        for module in model.modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        for value in _closure_values(hook)
        if isinstance(value, DeviceMesh) and value == tp_mesh
    }
    return roots.pop() if len(roots) == 1 else None


def _closure_values(function: object) -> Iterator[object]:
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # Its variable has not been assigned.
            yield cell.cell_contents


def wait_for(tensor: torch.Tensor) -> torch.Tensor:
    """Wait for the result of one of DTensor's collectives, and return it as a plain tensor."""
    if not isinstance(tensor, AsyncCollectiveTensor):
        return tensor
    return _Wait.apply(tensor) if tensor.requires_grad else tensor.wait()


class _Wait(torch.autograd.Function):
    """`wait` returns the tensor inside the wrapper, but the autograd history is the wrapper's."""

    @staticmethod
    def forward(ctx: Any, tensor: AsyncCollectiveTensor) -> torch.Tensor:
        return tensor.wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def same_split(first: Any, second: Any) -> bool:
    """Whether `first` is a plain tensor, or has the placements of the DTensor `second`."""
    spec = getattr(first, "_spec", None)
    return spec is None or spec is second._spec or spec.placements == second.placements


def distribute_like(shard: torch.Tensor, other: DTensor) -> DTensor:
    """Wrap `shard` with the mesh, placements and shape of `other`, whose dtype it must have."""
    # `__init__` is there for tracing only, and takes longer than the rest.
    return DTensor.__new__(DTensor, shard, other._spec, requires_grad=False)


# As `local`, but quicker: it takes only a DTensor, and does not detach.
shard_in: Callable[[torch.Tensor], torch.Tensor] = operator.attrgetter("_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, or all of a plain tensor, outside autograd."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.detach() if tensor.requires_grad else tensor
