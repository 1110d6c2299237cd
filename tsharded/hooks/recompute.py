"""`recompute=True`: a block keeps only its inputs, and runs its forward again in backward.

The second run happens inside the block's backward, so it uses the weights gathered for that.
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
from tsharded.pytree import copy_with, entries_of
from tsharded.shards.operation import Rerun

# Larger buffers are masks and tables, which would cost too much to copy at each forward.
_COPIED_ELEMENTS = 1 << 16


def check(plan: Partition) -> None:
    for block in plan.blocks:
        if any(map(te_class_names, block.modules())):
            raise ValueError(
                f"'{plan.paths[block]}' holds Transformer Engine modules, whose fp8 state "
                "recompute=True would not restore. Call the block through te.checkpoint instead."
            )


def apply(model: nn.Module, plan: Partition) -> None:
    """Before the modules get their entries."""
    if not plan.blocks:
        warnings.warn(
            "recompute=True found no blocks in this model, and so saves nothing. Name them with "
            "`units`.",
            stacklevel=4,
        )
    for block in plan.blocks:
        vars(block)["forward"] = _Recomputed(block, plan.paths[block])
    for module in model.modules():
        if makes_cache(module):
            module.register_forward_pre_hook(without_cache, with_kwargs=True)


class _Recomputed:
    """Stands in for a block's `forward`."""

    def __init__(self, block: nn.Module, path: str) -> None:
        self._block, self._path, self._hidden = block, path, vars(block).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._hidden or type(self._block).forward.__get__(self._block)

    @_dynamo.skip
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        block = self._block
        forward = self._hidden or partial(type(block).forward, block)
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
        # The graph will own `run`, so the live arguments must not stay in it: the block may add
        # its results to them.
        first, inputs, state = [(args, kwargs)], _copy((args, kwargs)), _State(self._block)
        start = end = _autograd.sequence_number()

        @_dynamo.skip_all
        def run(*_: torch.Tensor) -> Any:
            if first:
                args, kwargs = first.pop()
                return self.__wrapped__(*args, **kwargs)
            if versions[: len(tensors)] != list(map(_tensors.version, tensors)):
                raise RuntimeError(
                    f"an input of '{self._path}' has been modified by an inplace operation since "
                    "its forward, so recompute=True cannot run it again. Work on a copy."
                )
            with state.restored(), Rerun.running():
                return self._run_again(range(start, end), *_copy(inputs))

        given = tensors_in_arguments(args, kwargs)
        tensors = [tensor for tensor in given if not tensor.is_inference()]
        read = [*tensors, *(buffer for buffer in state.shared if not buffer.is_inference())]
        versions = list(map(_tensors.version, read))
        # torch goes by its arguments only to know whose random state to restore. It also saves
        # them, and a checkpoint around this one would find more the second time if blocks have
        # added to a list since.
        devices = dict.fromkeys(tensor.device for tensor in given)
        stand_ins = [torch.empty(0, device=device) for device in devices]
        output = checkpoint(run, *stand_ins, use_reentrant=False)
        end = _autograd.sequence_number()
        if versions != list(map(_tensors.version, read)):
            raise RuntimeError(
                f"'{self._path}' changed an input or a large buffer in place, so recompute=True "
                "could not run it again with the same result. Have it work on a copy."
            )
        return output

    def _run_again(self, nodes: range, args: Any, kwargs: Any) -> Any:
        entry = state_of(self._block)
        assert entry is not None
        below = filter(None, map(state_of, self._block.modules()))
        entry.runtime.awaited = {unit for each in below for unit in each.needs}
        entry.runtime.rerun_nodes = nodes
        # Backward has usually gathered the weights by now. If not, the entry does.
        return entry.run("forward", self.__wrapped__, args, kwargs)


class _State:
    """What a block's forward may read and change, such as running statistics, as it was before."""

    def __init__(self, block: nn.Module) -> None:
        self._modes = {module: module.training for module in block.modules()}
        self._buffers = [
            (buffers, name, buffer.clone() if _is_copied(buffer) else buffer)
            for buffers in map(_modules.own_buffers, self._modes)
            for name, buffer in buffers.items()
            if buffer is not None
        ]
        self.shared = [buffer for *_, buffer in self._buffers if not _is_copied(buffer)]

    @contextmanager
    def restored(self) -> Iterator[None]:
        modes = {module: module.training for module in self._modes}
        current = [(buffers, name, buffers[name]) for buffers, name, _ in self._buffers]
        copies = [(*place, b.clone() if _is_copied(b) else b) for *place, b in self._buffers]
        try:
            _put(self._modes, copies)
            yield
        finally:
            _put(modes, current)


def _is_copied(buffer: torch.Tensor) -> bool:
    return buffer.numel() <= _COPIED_ELEMENTS


def _put(modes: dict[nn.Module, bool], buffers: Sequence[Any]) -> None:
    for module, training in modes.items():
        vars(module)["training"] = training
    for holder, name, buffer in buffers:
        holder[name] = buffer


def _copy(value: Any) -> Any:
    """New containers around the same tensors."""
    if is_cache(value):
        value = copy.copy(value)
        vars(value).update(_copy(vars(value)))
        return value
    items, put = entries_of(value)
    changes = [(key, new) for key, old in items if (new := _copy(old)) is not old]
    can_grow = isinstance(value, list | dict | UserDict)
    return copy_with(value, changes, put) if changes or can_grow else value
