"""Knows which optimizers step which sharded models."""

from functools import cache
from typing import Any
from weakref import WeakSet

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from tsharded.runtime.runtime import Runtime, live_runtimes

_optimizers: WeakSet[Optimizer] = WeakSet()


def note_optimizer(optimizer: Optimizer, *_: Any) -> None:
    _optimizers.add(optimizer)


@cache
def note_optimizers_as_they_step() -> None:
    register_optimizer_step_pre_hook(note_optimizer)


def optimizers_of(runtime: Runtime) -> list[Optimizer]:
    return [optimizer for optimizer in _optimizers if _steps(optimizer, runtime)]


def runtimes_of(optimizer: Optimizer) -> list[Runtime]:
    return [runtime for runtime in live_runtimes() if _steps(optimizer, runtime)]


def _steps(optimizer: Optimizer, runtime: Runtime) -> bool:
    params = (param for group in optimizer.param_groups for param in group["params"])
    masters = (master for unit in runtime.units for master in unit.masters)
    return not set(map(id, masters)).isdisjoint(map(id, params))
