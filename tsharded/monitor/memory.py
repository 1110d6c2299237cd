"""Counts the memory that a sharded model holds on this rank, by kind."""

from collections.abc import Iterable

import torch

from tsharded._compat import _tensors
from tsharded.optim.registry import optimizers_of
from tsharded.pytree import find_tensors
from tsharded.runtime.runtime import Runtime
from tsharded.shards.encoded import stored_in


def held_by(runtime: Runtime, buffers: Iterable[torch.Tensor] = ()) -> dict[str, int]:
    """Return bytes by kind. "buffers" are the given ones, and the runtime's other device memory."""
    masters = [master for unit in runtime.units for master in unit.masters]
    with _tensors.no_torch_function():
        grads = [master.grad for master in masters if master.grad is not None]
        states = [each.state.get(master) for each in optimizers_of(runtime) for master in masters]
        # This walks the attributes of all that the runtime refers to, so it finds the buffers of
        # any transfer, unless they are in an object that is callable or has `__slots__`.
        others = [*find_tensors(runtime), *buffers]
        return count(
            shards=masters,
            gradients=grads + runtime.no_sync_grads.memory(),
            optimizer=find_tensors(states),
            gathered=runtime.cache.memory(),
            buffers=[tensor for tensor in others if tensor.device == runtime.mesh.device],
        )


def count(**kinds: Iterable[torch.Tensor]) -> dict[str, int]:
    """Return bytes of storage by kind. One that several kinds share counts for the first."""
    seen: set[int] = set()
    totals = dict.fromkeys(kinds, 0)
    for kind, tensors in kinds.items():
        for tensor in map(stored_in, tensors):
            if _tensors.is_plain(tensor) and _tensors.storage_id(tensor) not in seen:
                seen.add(_tensors.storage_id(tensor))
                totals[kind] += tensor.untyped_storage().nbytes()
    return totals
