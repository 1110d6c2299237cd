"""Counts the memory that a sharded model holds on this rank, by kind."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from tsharded import _torch
from tsharded.fp8.weight import Fp8Memory
from tsharded.nested import find_tensors
from tsharded.unit import Weights

if TYPE_CHECKING:
    from tsharded.runtime import Runtime

_runtimes: WeakSet["Runtime"] = WeakSet()
_optimizers: WeakSet[Optimizer] = WeakSet()


def note_runtime(runtime: "Runtime") -> None:
    _runtimes.add(runtime)
    _note_optimizers_as_they_step()


def note_optimizer(optimizer: Optimizer, *_: Any) -> None:
    _optimizers.add(optimizer)


@cache
def _note_optimizers_as_they_step() -> None:
    register_optimizer_step_pre_hook(note_optimizer)


def optimizers_of(runtime: "Runtime") -> list[Optimizer]:
    return [optimizer for optimizer in _optimizers if _steps(optimizer, runtime)]


def runtimes_of(optimizer: Optimizer) -> list["Runtime"]:
    return [runtime for runtime in _runtimes if _steps(optimizer, runtime)]


def _steps(optimizer: Optimizer, runtime: "Runtime") -> bool:
    params = (param for group in optimizer.param_groups for param in group["params"])
    return not set(map(id, _masters(runtime))).isdisjoint(map(id, params))


def held_by(runtime: "Runtime", buffers: Iterable[torch.Tensor] = ()) -> dict[str, int]:
    """Its buffers are the given ones, and all else that it has on the device."""
    masters, device = _masters(runtime), runtime.ranks.device
    with _torch.no_torch_function():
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
        for tensor in map(_torch.local, tensors):
            if _torch.is_plain(tensor) and (storage := _torch.storage_id(tensor)) not in seen:
                seen.add(storage)
                totals[kind] += tensor.untyped_storage().nbytes()
    return totals


def _masters(runtime: "Runtime") -> list[torch.Tensor]:
    return [master for unit in runtime.units for master in unit.masters]


def _gathered(runtime: "Runtime") -> list[torch.Tensor]:
    cargoes = {cargo for unit in runtime.units for cargo in (unit.cargo, unit.exact)}
    tensors: list[torch.Tensor] = []
    for weights in list(Weights.alive):
        for memory in weights.memories if weights.cargo in cargoes else ():
            in_fp8 = isinstance(memory, Fp8Memory)
            tensors += memory.layouts.data.values() if in_fp8 else [memory.tensor]  # type: ignore[attr-defined]
    return tensors
