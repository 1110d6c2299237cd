"""Counts the memory that a sharded model holds on this rank, by kind."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from tsharded._compat import _dtensor, _tensors
from tsharded.fp8.weight import Fp8Storage
from tsharded.pytree import find_tensors
from tsharded.runtime.unit import GatheredWeights

if TYPE_CHECKING:
    from tsharded.runtime.runtime import Runtime


def held_by(runtime: "Runtime", buffers: Iterable[torch.Tensor] = ()) -> dict[str, int]:
    """Its buffers are the given ones, and all else that it has on the device."""
    from tsharded.optim.registry import optimizers_of

    masters, device = _masters(runtime), runtime.mesh.device
    with _tensors.no_torch_function():
        grads = [master.grad for master in masters if master.grad is not None]
        states = [each.state.get(master) for each in optimizers_of(runtime) for master in masters]
        return count(
            shards=masters,
            gradients=grads + find_tensors(runtime.backlog),
            optimizer=find_tensors(states),
            gathered=_gathered(runtime),
            buffers=[each for each in (*find_tensors(runtime), *buffers) if each.device == device],
        )


def count(**kinds: Iterable[torch.Tensor]) -> dict[str, int]:
    """Bytes of storage. One that tensors of several kinds share counts for the first."""
    seen: set[int] = set()
    totals = dict.fromkeys(kinds, 0)
    for kind, tensors in kinds.items():
        for tensor in map(_dtensor.local, tensors):
            if _tensors.is_plain(tensor) and (storage := _tensors.storage_id(tensor)) not in seen:
                seen.add(storage)
                totals[kind] += tensor.untyped_storage().nbytes()
    return totals


def _masters(runtime: "Runtime") -> list[torch.Tensor]:
    return [master for unit in runtime.units for master in unit.masters]


def _gathered(runtime: "Runtime") -> list[torch.Tensor]:
    cargoes = {cargo for unit in runtime.units for cargo in (unit.cargo, unit.exact)}
    tensors: list[torch.Tensor] = []
    for weights in list(GatheredWeights.alive):
        for memory in weights.memories if weights.cargo in cargoes else ():
            in_fp8 = isinstance(memory, Fp8Storage)
            tensors += memory.layouts.data.values() if in_fp8 else [memory.tensor]  # type: ignore[attr-defined]
    return tensors
