"""The one hook that runs before the step of every optimizer in the process.

It is global because users build their own optimizers, after `shard`, and torch offers no earlier
way to see one. An optimizer that holds nothing of a sharded model passes through it unchanged.
"""

from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from tsharded import desync
from tsharded._compat import _dynamo, _tensors
from tsharded.optim import step_checks, tp_check
from tsharded.optim.adamw import AdamW
from tsharded.optim.registry import note_optimizer, params_of
from tsharded.shards.lone_shards import guard_optimizer
from tsharded.shards.master import MasterTensor


@cache
def watch_optimizers() -> None:
    """Register the hook, once for the process."""
    register_optimizer_step_pre_hook(_before_step)


@_dynamo.skip  # Not `skip_all`, which would hide from this frame that Dynamo is watching.
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        _dynamo.break_graph()  # Dynamo then stops tracing, and this function really runs.
    _prepare_step(optimizer, is_compiled=bool(_dynamo.watcher()))


@_dynamo.skip_all  # An unsharded model's optimizer may be compiled, and this must not be.
def _prepare_step(optimizer: Optimizer, is_compiled: bool) -> None:
    """Check the step and prepare for it. The numbered comments give the reasons for the order."""
    params = params_of(optimizer)
    masters = [param for param in params if type(param) is MasterTensor]

    # 1. Mistakes in the training script. Every rank finds these alike, and needs no other for it.
    if is_compiled and masters:
        raise RuntimeError(
            "torch.compile cannot compile an optimizer's step for a sharded model. Call "
            "optimizer.step() outside the compiled function. tsharded.AdamW is fused already."
        )
    step_checks.check_not_replaced(params)
    step_checks.check_gradients_complete(params)

    with _tensors.no_torch_function():
        # 2. Tell the other ranks that this one steps. That must come before any collective of the
        # step, so that a rank which skips the step causes an error and not a hang.
        desync.before_step(masters)

        # 3. The step's first collectives, which run once for a tensor-parallel model.
        tp_check.before_step(params)

        # 4. Neither our kernels nor foreach operators on DTensors tell autograd of their writes.
        # Without a new version, a backward after the step would silently use the new weights.
        stepped = [master for master in masters if master.grad is not None]
        torch.autograd.graph.increment_version(stepped)

    # 5. The optimizer and its state. These checks come after the collectives because they can fail
    # on some ranks only, as when all ranks have loaded rank 0's state.
    note_optimizer(optimizer)
    guard_optimizer(optimizer)
    if not isinstance(optimizer, AdamW):
        step_checks.check_other_optimizer(optimizer)
