"""Gives memory to buffers on the meta device, before a state dict is loaded."""

import torch
from torch import nn

from tsharded.materialize.initializer import buffer_values
from tsharded.params.buffers import replace_buffers


def compute_buffers(model: nn.Module, device: torch.device) -> None:
    """Compute the meta buffers that no state dict holds, such as rotary frequencies, or raise."""
    empty = [buffer for buffer in model.buffers() if buffer.is_meta]
    if empty:
        saved = set(map(id, model.state_dict(keep_vars=True).values()))
        empty = [buffer for buffer in empty if id(buffer) not in saved]
    if empty:
        replace_buffers(model, buffer_values(model, empty, device, seed=0))


def allocate_buffers(model: nn.Module, device: torch.device) -> None:
    """Give each meta buffer uninitialised memory, which `load_state_dict` can then fill."""
    empty = [buffer for buffer in model.buffers() if buffer.is_meta]
    if empty:
        replace_buffers(model, {old: torch.empty_like(old, device=device) for old in empty})
