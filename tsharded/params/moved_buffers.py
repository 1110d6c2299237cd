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


class _BufferSpec(NamedTuple):
    """Describes a buffer on the first rank.

    The other ranks cannot go by their own: a quantization observer or a codebook may resize its
    buffers as it trains.
    """

    holder: int  # The module's index in `MovedBuffers._holders`.
    name: str
    shape: torch.Size
    dtype: torch.dtype


class MovedBuffers:
    """Tracks the modules whose persistent buffers may have come to differ between the ranks.

    It acts only in calls that gather weights, since all ranks make those. One rank alone may call a
    module that has no parameters, or any module inside `gathered`, and a broadcast there would
    hang.
    """

    def __init__(self, model: nn.Module, mesh: ShardMesh) -> None:
        self._model = model
        self._mesh = mesh
        self._holders = [
            module for module in model.modules() if _modules.saved_buffer_names(module)
        ]
        # For each holder, whether it may have trained since its buffers were last broadcast.
        self._diverged = [False] * len(self._holders)

    @property
    def needed(self) -> bool:
        return bool(self._holders) and not self._mesh.is_trivial

    def __call__(self, path: str) -> None:
        """Before an outermost forward of `path`, broadcast from the modules that left training."""
        training = list(map(_is_training, self._holders))
        if training != self._diverged and _will_gather(self._model.get_submodule(path)):
            diverged = [index for index, flag in enumerate(self._diverged) if flag]
            self._broadcast([index for index in diverged if not training[index]])
            self._diverged = training

    def before_gathered(self, module: nn.Module) -> None:
        """Broadcast the buffers below `module`, before a `gathered` block.

        Inside the block, any rank may evaluate or train `module` without the others.
        """
        if _will_gather(module):
            below = set(module.modules())
            indices = [index for index, holder in enumerate(self._holders) if holder in below]
            self._broadcast([index for index in indices if self._diverged[index]])
            for index in indices:
                self._diverged[index] = True

    def _broadcast(self, indices: list[int]) -> None:
        if not indices:
            return
        mesh = self._mesh
        # If only some ranks have called `eval()`, this barrier gives an error. Without it, their
        # broadcasts would be paired with the other ranks' all-gathers.
        desync.barrier(self._mesh.device_mesh, _DOING)
        with _autograd.no_autograd(), desync.watch_collective(self._mesh.device_mesh, _DOING):
            specs = list(self._specs(indices)) if mesh.rank == 0 else []
            for index, name, shape, dtype in mesh.all_gather_object(specs)[0]:
                holder = self._holders[index]
                if mesh.rank == 0:
                    mesh.broadcast(_modules.own_buffers(holder)[name])
                else:
                    blank = torch.empty(shape, dtype=dtype, device=self._mesh.device)
                    _overwrite(holder, name, mesh.broadcast(blank))

    def _specs(self, indices: list[int]) -> Iterable[_BufferSpec]:
        for index in indices:
            holder = self._holders[index]
            for name in _modules.saved_buffer_names(holder):
                buffer = _modules.own_buffers(holder)[name]
                if buffer is not None and _tensors.is_plain(buffer) and not buffer.is_meta:
                    yield _BufferSpec(index, name, buffer.shape, buffer.dtype)


def _will_gather(module: nn.Module) -> bool:
    return any(isinstance(param, MasterTensor) for param in module.parameters())


def _overwrite(holder: nn.Module, name: str, first: torch.Tensor) -> None:
    """Give the buffer `name` the first rank's value, in place if possible."""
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
        own.copy_(first)  # In place, since the model may hold other references to it.
