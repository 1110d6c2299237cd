"""Refuses a step or a clip that would go wrong in silence."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tsharded import desync
from tsharded._compat import _dynamo, _tensors
from tsharded.hooks.compile import refuse_compiled_step
from tsharded.optim import tp_check
from tsharded.params.param import REPLACED
from tsharded.runtime.runtime import live_runtimes
from tsharded.shards.master import MasterTensor


@cache
def guard_optimizers() -> None:
    register_optimizer_step_pre_hook(refuse_compiled_step)
    register_optimizer_step_pre_hook(_before_step)


@_dynamo.skip_all  # Another model's optimizer may be compiled.
def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for param in params:
        if type(param) is not MasterTensor and (path := vars(param).get(REPLACED)) is not None:
            raise RuntimeError(
                f"this optimizer holds '{path}' as it was before sharding, which is no longer in "
                "the model. Build the optimizer after tsharded.shard()."
            )
    check_gradients_complete(params)
    with _tensors.no_torch_function():
        desync.before_step(param for param in params if type(param) is MasterTensor)
        tp_check.before_step(params)
        # Neither kernels nor foreach operators on DTensors tell autograd of their writes.
        stepped = [
            param for param in params if type(param) is MasterTensor and param.grad is not None
        ]
        torch.autograd.graph.increment_version(stepped)


def check_gradients_complete(params: Iterable[torch.Tensor]) -> None:
    runtimes = [runtime for runtime in live_runtimes() if runtime.may_be_stepped_early]
    if not runtimes:
        return
    held = {id(param) for param in params}
    for runtime in runtimes:
        for param in (param for unit in runtime.manually_gathered for param in unit.params):
            if id(param.master) in held:
                raise RuntimeError(
                    f"'{param.path}' is gathered, and its gathered copy would miss this step. Step "
                    "and clip after the `with tsharded.gathered(...)` block."
                )
        for param in runtime.unreduced():
            if id(param.master) in held:
                raise RuntimeError(
                    f"the gradient of '{param.path}' has not been reduced. Run the last backward "
                    "of a step outside `tsharded.no_sync`."
                )
