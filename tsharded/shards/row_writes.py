"""Applies a write to the rows that this rank owns. See Note [Writes to shards] in tensor.py."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard

from tsharded._compat import _autograd, _dtensor
from tsharded.comm.mesh import own_rows
from tsharded.shards.encoded import EncodedShard
from tsharded.shards.exact import finer_than, whole_of, widened
from tsharded.shards.operation import Operation
from tsharded.shards.origin import path_of

# Prefixes of the writes that depend on an element's position in the whole tensor. DTensor refuses
# some of them, and gets others wrong.
_BY_POSITION = (
    "setitem",
    "index_",
    "scatter",
    "masked_scatter",
    "put",
    "tril",
    "triu",
    "fill_diag",
)
# Prefixes of the writes that also read other ranks' rows, such as `cumsum_`.
_ACROSS_ROWS = ("cum", "renorm")


def is_native(operation: Operation) -> bool:
    """Whether DTensor gets this write right, given a target that has its own memory."""
    if operation.kind.name.startswith(_BY_POSITION + _ACROSS_ROWS):
        return False
    plain = (tensor for tensor in operation.tensors() if not isinstance(tensor, DTensor))
    return not any(tensor.ndim or finer_than(tensor) for tensor in plain)


def write_natively(operation: Operation, target: DTensor) -> Any:
    """Let DTensor make a write that `is_native`."""
    return operation.map(lambda t: t if t is target else _redistributed_like(target, t)).run()


def write_to_shards(
    operation: Operation, target: DTensor, root: DTensor, take_view: Callable[[Any], torch.Tensor]
) -> Any:
    """Make a write that DTensor would lose or refuse. Every rank must call this.

    Args:
        target: What the user writes to: `root`, or DTensor's copy of a view of `root`.
        root: The tensor whose shard must change.
        take_view: Takes the view that `target` stands for, of the whole of `root`.
    """
    kind = operation.kind
    by_position = kind.name.startswith(_BY_POSITION)
    if torch.is_grad_enabled() and target.requires_grad:
        raise RuntimeError(
            f"'{path_of(target)}' is sharded, so autograd cannot record this write. Make it under "
            "torch.no_grad(), or compute a new tensor instead."
        )

    shard = _dtensor.local(root)
    if isinstance(shard, EncodedShard):
        raise shard.encoding.write_error()

    def plain(tensor: torch.Tensor, from_all_ranks: bool) -> torch.Tensor:
        """Make an operand whole. A gathered weight gives its master's values."""
        if finer_than(tensor) is not None:
            tensor = widened(tensor, from_all_ranks).to(target.dtype)
        return whole_of(tensor).to(shard.device)  # Offloaded shards are on the host.

    with _autograd.no_autograd():
        simple_placements = all(type(each) in (Shard, Replicate) for each in root.placements)
        if root is target and kind.pointwise and simple_placements:

            def part(tensor: torch.Tensor) -> torch.Tensor:
                """Cut an operand down to this rank's rows, which are all that this write reads."""
                whole = plain(tensor, from_all_ranks=not _has_same_rows(tensor, target))
                return _own_part(whole.expand(target.shape), target) if whole.ndim else whole

            operation.map(lambda t: shard if t is target else part(t)).run()
        else:
            # Write to a whole tensor, and keep this rank's rows of the result.
            if root is target and by_position and simple_placements:
                # No other rank's rows are read, so zeros will do in place of an all-gather.
                whole = shard.new_zeros(root.shape)
                _own_part(whole, root).copy_(shard)
            else:
                whole = whole_of(root)
            view = take_view(whole)
            operation.map(lambda t: view if t is target else plain(t, from_all_ranks=True)).run()
            if kind.random:
                _broadcast_to_replicas(whole, root)
            shard.copy_(_dtensor.local(split_like(root, whole)))
            if root is not target:
                _dtensor.local(target).copy_(_dtensor.local(split_like(target, view)))
        torch.autograd.graph.increment_version(root)
    return None if kind.name == "setitem" else target


def _has_same_rows(operand: torch.Tensor, target: DTensor) -> bool:
    """Whether `operand` is a gathered weight whose master is sharded as `target` is."""
    exact = finer_than(operand)
    by_rows = target.placements[-1] == Shard(0) and operand.shape == target.shape
    return exact is not None and by_rows and exact.is_all(operand)


def _broadcast_to_replicas(whole: torch.Tensor, like: DTensor) -> None:
    """Give all replicas the first one's random values, since ranks may have different seeds."""
    for dim, placement in enumerate(like.placements):
        if placement.is_replicate() and like.device_mesh.size(dim) > 1:
            dist.broadcast(whole, group=like.device_mesh.get_group(dim), group_src=0)


def _own_part(whole: torch.Tensor, like: DTensor) -> torch.Tensor:
    """Return the view of `whole` that matches this rank's shard of `like`."""
    mesh = like.device_mesh
    for dim, placement in enumerate(like.placements):
        if isinstance(placement, Shard):
            own = own_rows(whole.shape[placement.dim], mesh.get_local_rank(dim), mesh.size(dim))
            whole = whole.narrow(placement.dim, own.start, own.stop - own.start)
    return whole


def replicated(tensor: Any, like: DTensor) -> DTensor:
    """Wrap a plain tensor as a DTensor that is replicated over the mesh of `like`."""
    if isinstance(tensor, DTensor):
        return tensor
    mesh = like.device_mesh
    tensor = tensor.to(_dtensor.shard_in(like).device).contiguous()
    if tensor.requires_grad:
        return DTensor.from_local(tensor, mesh, run_check=False)
    return _dtensor.distribute(tensor, mesh, [Replicate()] * mesh.ndim, tensor.shape)


def split_like(like: DTensor, whole: Any) -> DTensor:
    """Shard a plain tensor as `like` is, with no collective. It must be equal on all ranks."""
    return replicated(whole, like).redistribute(placements=like.placements)


def _redistributed_like(target: DTensor, operand: torch.Tensor) -> torch.Tensor:
    """Give `operand` the placements of `target`, if it has the same shape and mesh.

    An update that was computed on whole matrices, as Muon's is, may arrive with any placements.
    DTensor would redistribute it itself, but refuses to if a rank has no rows.
    """
    if not isinstance(operand, DTensor) or _dtensor.same_split(operand, target):
        return operand
    fits = (operand.shape, operand.device_mesh) == (target.shape, target.device_mesh)
    return operand.redistribute(placements=target.placements) if fits else operand
