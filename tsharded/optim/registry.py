"""Knows which optimizers step which sharded models."""

from weakref import WeakSet

import torch
from torch.optim import Optimizer

from tsharded.runtime.runtime import Runtime, live_runtimes

_optimizers: WeakSet[Optimizer] = WeakSet()


def note_optimizer(optimizer: Optimizer) -> None:
    _optimizers.add(optimizer)


def params_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def optimizers_of(runtime: Runtime) -> list[Optimizer]:
    return [optimizer for optimizer in _optimizers if _steps(optimizer, runtime)]


def runtimes_of(optimizer: Optimizer) -> list[Runtime]:
    return [runtime for runtime in live_runtimes() if _steps(optimizer, runtime)]


def _steps(optimizer: Optimizer, runtime: Runtime) -> bool:
    """Whether `optimizer` holds any master of `runtime`."""
    masters = {id(master) for unit in runtime.units for master in unit.masters}
    return any(id(param) in masters for param in params_of(optimizer))
