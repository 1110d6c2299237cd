"""`recompute=True`: activation checkpointing of each block.

A block keeps only its inputs, and runs its forward again in backward. That second run happens
inside the block's backward, so it uses the weights that were gathered for that.
"""

import copy
import warnings
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tsharded._compat import _autograd, _dynamo, _modules, _tensors
from tsharded._compat.foreign import te_class_names
from tsharded.hooks.module import state_of
from tsharded.interop.kv_cache import is_cache, makes_cache, tensors_in_arguments, without_cache
from tsharded.params.partition import Partition
from tsharded.pytree import copy_with, items_of
from tsharded.shards.operation import Recomputation

# Buffers up to this size are copied before each forward, so that the second run reads the same
# values. Larger buffers are masks and tables, which would cost too much to copy.
_COPIED_ELEMENTS = 1 << 16


def check(partition: Partition) -> None:
    """Refuse blocks that cannot be recomputed."""
    for block in partition.blocks:
        if any(map(te_class_names, block.modules())):
            raise ValueError(
                f"'{partition.paths[block]}' holds Transformer Engine modules, whose fp8 state "
                "recompute=True would not restore. Call the block through te.checkpoint instead."
            )


def apply(model: nn.Module, partition: Partition) -> None:
    """Wrap each block's `forward`.

    This must come before the modules get their `ModuleState`, whose wrapper gathers the weights and
    so has to be the outer one.
    """
    if not partition.blocks:
        warnings.warn(
            "recompute=True found no blocks in this model, and so saves nothing. Name them with "
            "`units`.",
            stacklevel=4,
        )
    for block in partition.blocks:
        vars(block)["forward"] = RecomputedForward(block, partition.paths[block])
    for module in model.modules():
        if makes_cache(module):
            module.register_forward_pre_hook(without_cache, with_kwargs=True)


class RecomputedForward:
    """Replaces a block's `forward`, and runs it under non-reentrant activation checkpointing."""

    def __init__(self, block: nn.Module, path: str) -> None:
        self._block = block
        self._path = path
        self.hidden = vars(block).get("forward")  # An earlier replacement of `forward`, if any.

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.hidden or type(self._block).forward.__get__(self._block)

    @_dynamo.skip
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        block = self._block
        forward = self.hidden or partial(type(block).forward, block)
        checkpoints_itself = block.training and getattr(block, "gradient_checkpointing", 0) is True
        if checkpoints_itself or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            # The compiler puts the second run into the backward graph. If it cannot, the graph
            # break brings the call back here, untraced.
            return checkpoint(lambda: forward(*args, **kwargs), use_reentrant=False)
        return self._checkpoint(args, kwargs)

    @_dynamo.skip_all  # Both runs must save the same tensors, and the second is never compiled.
    def _checkpoint(self, args: Any, kwargs: Any) -> Any:
        # The autograd graph will own `run` and its closure. The block may add its results to a list
        # or cache that it is given, and then the graph would own itself and never be freed. So the
        # first run takes the live arguments out of the closure, and the second gets copies.
        first_arguments = [(args, kwargs)]
        saved_arguments = _copy_containers((args, kwargs))
        snapshot = _BlockSnapshot(self._block)
        start = end = _autograd.sequence_number()  # These will bound the first run's nodes.

        @_dynamo.skip_all
        def run(*_: torch.Tensor) -> Any:
            if first_arguments:
                args, kwargs = first_arguments.pop()
                return self.__wrapped__(*args, **kwargs)
            if versions[: len(tensors)] != list(map(_tensors.version, tensors)):
                raise RuntimeError(
                    f"an input of '{self._path}' has been modified by an inplace operation since "
                    "its forward, so recompute=True cannot run it again. Work on a copy."
                )
            with snapshot.restored(), Recomputation.running():
                return self._run_again(range(start, end), *_copy_containers(saved_arguments))

        given = tensors_in_arguments(args, kwargs)
        tensors = [tensor for tensor in given if not tensor.is_inference()]
        read = [*tensors, *(buffer for buffer in snapshot.not_copied if not buffer.is_inference())]
        versions = list(map(_tensors.version, read))
        # `checkpoint` needs its arguments only to know which devices' random state to restore, so
        # it gets one empty tensor for each. It also saves them. Given the real ones, a checkpoint
        # around this one would find more saved tensors in its second run than in its first, if
        # blocks had added to a list in between, and would raise.
        devices = dict.fromkeys(tensor.device for tensor in given)
        placeholders = [torch.empty(0, device=device) for device in devices]
        output = checkpoint(run, *placeholders, use_reentrant=False)
        end = _autograd.sequence_number()
        if versions != list(map(_tensors.version, read)):
            raise RuntimeError(
                f"'{self._path}' changed an input or a large buffer in place, so recompute=True "
                "could not run it again with the same result. Have it work on a copy."
            )
        return output

    def _run_again(self, nodes: range, args: Any, kwargs: Any) -> Any:
        state = state_of(self._block)
        assert state is not None
        below = filter(None, map(state_of, self._block.modules()))
        units = [unit.index for each in below for unit in each.needs]
        state.runtime.cache.recomputing(units, nodes)
        # Backward has usually gathered the weights by now. If not, this call does.
        return state.run("forward", self.__wrapped__, args, kwargs)


class _BlockSnapshot:
    """A block's training flags and buffers, as they were before its forward.

    The second run must read the same values, and must not update running statistics again.
    """

    def __init__(self, block: nn.Module) -> None:
        self._modes = {module: module.training for module in block.modules()}
        self._buffers = [
            (buffers, name, buffer.clone() if _is_copied(buffer) else buffer)
            for buffers in map(_modules.own_buffers, self._modes)
            for name, buffer in buffers.items()
            if buffer is not None
        ]
        self.not_copied = [buffer for *_, buffer in self._buffers if not _is_copied(buffer)]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Give the block copies of the saved state, and afterwards its present state again."""
        modes = {module: module.training for module in self._modes}
        current = [(buffers, name, buffers[name]) for buffers, name, _ in self._buffers]
        copies = [
            (buffers, name, saved.clone() if _is_copied(saved) else saved)
            for buffers, name, saved in self._buffers
        ]
        try:
            _set_state(self._modes, copies)
            yield
        finally:
            _set_state(modes, current)


def _is_copied(buffer: torch.Tensor) -> bool:
    return buffer.numel() <= _COPIED_ELEMENTS


def _set_state(modes: dict[nn.Module, bool], buffers: Sequence[Any]) -> None:
    for module, training in modes.items():
        vars(module)["training"] = training
    for holder, name, buffer in buffers:
        holder[name] = buffer


def _copy_containers(value: Any) -> Any:
    """Copy the lists, dicts and key-value caches in `value`, but not the tensors in them."""
    if is_cache(value):
        value = copy.copy(value)
        vars(value).update(_copy_containers(vars(value)))
        return value
    items, put = items_of(value)
    changes = []
    for key, old in items:
        new = _copy_containers(old)
        if new is not old:
            changes.append((key, new))
    can_grow = isinstance(value, list | dict | UserDict)
    return copy_with(value, changes, put) if changes or can_grow else value
