"""What other optimizers must be told before a step: they know neither corrections nor codes."""

from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tsharded._compat import _tensors
from tsharded.optim.adamw import AdamW
from tsharded.optim.state import holds_codes, name_of
from tsharded.shards.lone_shards import guard_optimizer
from tsharded.shards.master import MasterTensor

# How other libraries name the settings with which they keep small updates of bf16 weights.
_KEEPS_SMALL_UPDATES = ("kahan", "stochastic")


@cache
def watch_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    guard_optimizer(optimizer)
    if isinstance(optimizer, AdamW):
        return
    states = optimizer.state.values()
    if any(isinstance(state, dict) and holds_codes(state) for state in states):
        raise RuntimeError(
            f"this {type(optimizer).__name__} was given the 8-bit state of tsharded.AdamW. Load "
            "that into a tsharded.AdamW(state='fp32'), whose state dict torch's AdamW can use."
        )
    with _tensors.no_torch_function():
        for group in optimizer.param_groups:
            for param in group["params"]:
                if type(param) is MasterTensor and param.dtype is torch.bfloat16:
                    if _keeps_small_updates(vars(optimizer) | group):
                        break
                    if param.grad is not None:
                        raise RuntimeError(
                            f"{name_of(param)} has a bf16 master, so {type(optimizer).__name__} "
                            "would lose every update that is below 0.2 to 0.4% of its weight. Use "
                            "tsharded.AdamW, which keeps a correction, or fp32 masters."
                        )


def _keeps_small_updates(settings: dict[str, Any]) -> bool:
    on = (name for name, value in settings.items() if value is True)
    return any(word in name for name in on for word in _KEEPS_SMALL_UPDATES)
