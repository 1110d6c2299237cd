"""Gives every rank the first rank's buffers when training gives way to evaluation.

Each rank's BatchNorm follows its own batches, and a checkpoint holds the first rank's statistics.
Without this, a metric would mix as many models as there are ranks. DDP broadcasts its buffers in
every forward. Here a run of training steps has no such collective.
"""

import operator
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from tsharded import desync
from tsharded._compat import _autograd, _modules, _tensors
from tsharded.comm.mesh import ShardMesh
from tsharded.shards.master import MasterTensor

_is_training = operator.attrgetter("training")
_DOING = "taking the first rank's buffers for an evaluation"


class _Layout(NamedTuple):
    """Of a buffer on the first rank. An observer or a codebook may resize its own as it trains."""

    holder: int
    name: str
    shape: torch.Size
    dtype: torch.dtype


class MovedBuffers:
    """Knows which modules' saved buffers training may have moved apart on the ranks.

    It learns only from calls that gather weights, since all ranks make those. One rank may call a
    module that has no parameters, or any module inside `gathered`, and then nobody else would come
    to the broadcast.
    """

    def __init__(self, model: nn.Module, mesh: ShardMesh) -> None:
        self._model = model
        self._mesh = mesh
        self._holders = [
            module for module in model.modules() if _modules.saved_buffer_names(module)
        ]
        self._moved = [False] * len(self._holders)

    @property
    def needed(self) -> bool:
        return bool(self._holders) and not self._mesh.is_trivial

    def __call__(self, path: str) -> None:
        """Before an outermost forward of the module at `path`."""
        training = list(map(_is_training, self._holders))
        if training != self._moved and _will_gather(self._model.get_submodule(path)):
            self._share([i for i, moved in enumerate(self._moved) if moved and not training[i]])
            self._moved = training

    def before_gathered(self, module: nn.Module) -> None:
        """Inside `gathered`, any rank may evaluate or train `module` without the others."""
        if _will_gather(module):
            below = set(module.modules())
            indices = [index for index, holder in enumerate(self._holders) if holder in below]
            self._share([index for index in indices if self._moved[index]])
            for index in indices:
                self._moved[index] = True

    def _share(self, indices: list[int]) -> None:
        if not indices:
            return
        mesh = self._mesh
        # A meeting: ranks whose modes differ get an error, where they would pair other collectives.
        desync.barrier(self._mesh.device_mesh, _DOING)
        with _autograd.no_autograd(), desync.watch_collective(self._mesh.device_mesh, _DOING):
            layouts = list(self._layouts(indices)) if mesh.rank == 0 else []
            for index, name, shape, dtype in mesh.all_gather_object(layouts)[0]:
                holder = self._holders[index]
                if mesh.rank == 0:
                    mesh.broadcast(_modules.own_buffers(holder)[name])
                else:
                    blank = torch.empty(shape, dtype=dtype, device=self._mesh.device)
                    _take(holder, name, mesh.broadcast(blank))

    def _layouts(self, indices: list[int]) -> Iterable[_Layout]:
        for index in indices:
            holder = self._holders[index]
            for name in _modules.saved_buffer_names(holder):
                buffer = _modules.own_buffers(holder)[name]
                if buffer is not None and _tensors.is_plain(buffer) and not buffer.is_meta:
                    yield _Layout(index, name, buffer.shape, buffer.dtype)


def _will_gather(module: nn.Module) -> bool:
    return any(isinstance(param, MasterTensor) for param in module.parameters())


def _take(holder: nn.Module, name: str, first: torch.Tensor) -> None:
    buffers = _modules.own_buffers(holder)
    own = buffers.get(name)
    if own is None or own.shape != first.shape or own.dtype != first.dtype:
        buffers[name] = first
        return
    first = first.to(own.device)
    if torch.equal(own, first):
        return
    if own.is_inference() or not own.is_contiguous():
        buffers[name] = first
    elif name in ("running_mean", "running_var"):
        # A training forward may be waiting for its backward. BatchNorm has saved these two for it,
        # and would refuse to run if their versions moved, although it does not read them.
        own.data.copy_(first)
    else:
        own.copy_(first)  # The model may hold other references to it.
