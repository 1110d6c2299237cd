"""Buffers, which stay whole on every rank."""

import torch
from torch import nn

from tsharded._compat import _modules, _tensors
from tsharded.comm.mesh import ShardMesh


def share_buffers(model: nn.Module, mesh: ShardMesh) -> None:
    """Give every rank the first rank's buffers, on its device."""
    moved = {}
    for buffer in model.buffers():
        if buffer.is_meta:
            continue
        shared = mesh.broadcast(buffer) if _tensors.is_plain(buffer) else buffer.to(mesh.device)
        if shared is not buffer and buffer.device == mesh.device and buffer.is_contiguous():
            buffer.copy_(shared)  # In place, since the model may hold other references to it.
        else:
            moved[buffer] = shared
    replace_buffers(model, moved)


def replace_buffers(model: nn.Module, new: dict[torch.Tensor, torch.Tensor]) -> None:
    """Swap buffers wherever they are held, so that shared ones stay shared."""
    for module in model.modules():
        buffers = _modules.own_buffers(module)
        buffers.update({name: new[old] for name, old in buffers.items() if old in new})
