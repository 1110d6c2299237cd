"""`full_tensors`: streams a sharded model's whole weights, for an inference engine."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from tsharded import desync
from tsharded.checkpoint.pipeline import as_module
from tsharded.checkpoint.state_dict import meet_all_stages
from tsharded.comm.mesh import ShardMesh
from tsharded.hooks.compile import sees_through_wrappers
from tsharded.pretrained.export_tensors import LazyFullTensor, LazyState, check_dtype, whole_model


@sees_through_wrappers
def full_tensors(
    model: nn.Module | Sequence[nn.Module], *, dtype: torch.dtype | None = None, merge: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each name of the state dict with its whole tensor, on the rank's device.

    Each tensor is all-gathered when its turn comes, so every rank must call this and take the same
    number of items. The tensors are the caller's to keep or change. Tied names share one.

    Args:
        model: Or, of a pipeline, a list of this rank's stages.
        dtype: Of floating parameters. By default, each has the dtype that it arrived in.
        merge: Yield a PEFT model's base with the active adapters added in, under the names that it
            has without PEFT. The model is not changed.
    """
    check_dtype(dtype)
    local_stages = as_module(model)
    mesh = meet_all_stages(local_stages, "full_tensors")
    return _gather_each(whole_model(local_stages, mesh, "full_tensors", dtype, merge), mesh)


def _gather_each(tensors: LazyState, mesh: ShardMesh) -> Iterator[tuple[str, torch.Tensor]]:
    names: dict[LazyFullTensor, list[str]] = defaultdict(list)
    for name, lazy in tensors.items():
        names[lazy].append(name)
    for lazy, tied_names in names.items():
        with desync.watch_collective(mesh.device_mesh, "in tsharded.full_tensors"):
            # A copy, since on one rank the all-gather returns the master itself.
            whole = lazy.gather().clone(memory_format=torch.contiguous_format)
        for name in tied_names:
            yield name, whole
        del whole  # Otherwise it would stay in memory while the next is gathered.
