"""Buffers, which stay whole on every rank."""

import torch
from torch import nn

from tsharded import _torch
from tsharded.ranks import Ranks


def share_buffers(model: nn.Module, ranks: Ranks) -> None:
    """Give every rank the first rank's buffers, on its device."""
    moved = {}
    for buffer in model.buffers():
        if buffer.is_meta:
            continue
        first = (
            ranks.crowd.from_first(buffer) if _torch.is_plain(buffer) else buffer.to(ranks.device)
        )
        if first is not buffer and buffer.device == ranks.device and buffer.is_contiguous():
            buffer.copy_(first)  # The model may hold other references to it.
        else:
            moved[buffer] = first
    replace_buffers(model, moved)


def replace_buffers(model: nn.Module, new: dict[torch.Tensor, torch.Tensor]) -> None:
    """Swap buffers wherever they are held, so that shared ones stay shared."""
    for module in model.modules():
        buffers = _torch.own_buffers(module)
        buffers.update({name: new[old] for name, old in buffers.items() if old in new})
