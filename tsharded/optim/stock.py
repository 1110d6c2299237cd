"""What other optimizers must be told before a step: they know neither corrections nor codes."""

import warnings
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tsharded import _torch
from tsharded.checkpoint.lone_shards import guard_optimizer
from tsharded.master import Master
from tsharded.optim.adamw import AdamW
from tsharded.optim.state import holds_codes, name_of

_WARNED = "_tsharded_warned"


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
    if _WARNED in vars(optimizer):
        return
    with _torch.no_torch_function():
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if type(param) is Master and param.dtype is torch.bfloat16 and param.grad is not None:
                vars(optimizer)[_WARNED] = True
                warnings.warn(
                    f"{name_of(param)} has a bf16 master, so {type(optimizer).__name__} may lose "
                    "every update that is below 0.2 to 0.4% of its weight. Use tsharded.AdamW, "
                    "which keeps a correction, or fp32 masters.",
                    stacklevel=3,
                )
                return
