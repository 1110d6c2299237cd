"""Refuses a step or a clip that would silently go wrong."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from tsharded._compat import _tensors
from tsharded.optim.state import holds_codes, name_of
from tsharded.params.param import REPLACED
from tsharded.runtime.runtime import live_runtimes
from tsharded.shards.master import MasterTensor

# Words in the names of the options with which other libraries keep small updates of bf16 weights.
_KEEPS_SMALL_UPDATES = ("kahan", "stochastic")


def check_not_replaced(params: Iterable[torch.Tensor]) -> None:
    """Refuse an optimizer that was built before `shard`, and so holds the old parameters."""
    for param in params:
        if type(param) is not MasterTensor and REPLACED in vars(param):
            path = getattr(param, REPLACED)
            raise RuntimeError(
                f"this optimizer holds '{path}' as it was before sharding, which is no longer in "
                "the model. Build the optimizer after tsharded.shard()."
            )


def check_gradients_complete(params: Iterable[torch.Tensor]) -> None:
    """Refuse to step or clip `params` inside `gathered`, or while `no_sync` holds gradients."""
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


def check_other_optimizer(optimizer: Optimizer) -> None:
    """Refuse what only `tsharded.AdamW` can handle: its 8-bit state, and bf16 masters."""
    name = type(optimizer).__name__
    if any(isinstance(state, dict) and holds_codes(state) for state in optimizer.state.values()):
        raise RuntimeError(
            f"this {name} was given the 8-bit state of tsharded.AdamW. Load "
            "that into a tsharded.AdamW(state='fp32'), whose state dict torch's AdamW can use."
        )
    with _tensors.no_torch_function():
        for group in optimizer.param_groups:
            in_bf16 = [param for param in group["params"] if _is_stepped_bf16_master(param)]
            if in_bf16 and not _keeps_small_updates(vars(optimizer) | group):
                raise RuntimeError(
                    f"{name_of(in_bf16[0])} has a bf16 master, so {name} "
                    "would lose every update that is below 0.2 to 0.4% of its weight. Use "
                    "tsharded.AdamW, which keeps a correction, or fp32 masters."
                )


def _is_stepped_bf16_master(param: torch.Tensor) -> bool:
    return type(param) is MasterTensor and param.dtype is torch.bfloat16 and param.grad is not None


def _keeps_small_updates(options: dict[str, Any]) -> bool:
    turned_on = (name for name, value in options.items() if value is True)
    return any(word in name for name in turned_on for word in _KEEPS_SMALL_UPDATES)
