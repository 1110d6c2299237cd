"""Keeps one rank's shards from being saved or loaded as if they were the whole tensors.

A DTensor has the whole tensor's shape, but pickles only this rank's rows. So the usual
`torch.save(model.state_dict())` on rank 0 would write a file that lacks most of the model, and
loading it would put rank 0's rows in every other rank's place. Torch objects to neither.
"""

import weakref
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor, _modules
from tsharded._compat.callers import callers

INSTEAD = (
    "On every rank, call tsharded.save(folder, model, optimizer) for a checkpoint, or "
    "tsharded.export(folder, model) or tsharded.full_state_dict(model) for whole weights."
)

# These packages pickle only to copy within a rank: to take a snapshot for an asynchronous save, to
# start a worker, or to make the cache key of a compiled graph.
_COPIERS = ("copy", "multiprocessing", "torch")

_ACCELERATE_SAVES = ("Accelerator.save_state", "Accelerator.save_model")


def _position(value: Any) -> list[tuple[int, int]]:
    """Return which part `value` is, and of how many, for each mesh dimension that splits it.

    An unpickled DTensor still has the position of the rank that pickled it.
    """
    if not isinstance(value, DTensor):
        return []
    mesh, placements = _dtensor.split_of(value)
    return [
        (index, mesh.size(dim))
        for dim, index in enumerate(mesh.get_coordinate() or ())
        if mesh.size(dim) > 1 and not placements[dim].is_replicate()
    ]


def is_split(value: Any) -> bool:
    """Whether other ranks hold parts of `value` that this one lacks."""
    return bool(_position(value))


def refuse_pickling(what: str) -> None:
    """Raise an error that names `what`, unless the caller pickles only to make a copy."""
    module, _ = next(callers())
    if module == "torch.serialization" or module.partition(".")[0] not in _COPIERS:
        raise RuntimeError(
            f"{what} is sharded, so torch.save or pickle would write only this rank's part of it. "
            f"{INSTEAD}"
        )


def guard_tensor(tensor: DTensor, what: str) -> None:
    """Make a plain DTensor refuse to be pickled, as ours do. The error calls it `what`."""
    if is_split(tensor):
        vars(tensor)["_tsharded_unpicklable"] = _Unpicklable(what)


class _Unpicklable:
    """An attribute that raises when it is pickled, which happens along with its tensor."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __reduce__(self) -> Any:
        refuse_pickling(self._what)
        return _Unpicklable, (self._what,)


def _check_own_shard(what: str, given: Any, param: torch.Tensor) -> None:
    """Refuse to load `given` into `param` if it is another rank's shard."""
    theirs = _position(given)
    if theirs and given.placements == _dtensor.split_of(param)[1] and theirs != _position(param):
        raise ValueError(
            f"the value given for {what} is another rank's shard, and lacks this rank's rows. Load "
            "a checkpoint with tsharded.load, or whole weights with tsharded.load_full_state_dict."
        )


# Modules


def guard_module(module: nn.Module, is_root: bool) -> None:
    """Make `module` refuse to load another rank's shards, and to be saved by Accelerate."""
    if _modules.own_parameters(module):
        module.register_load_state_dict_pre_hook(_before_module_loads)
    if is_root:
        module.register_state_dict_pre_hook(_before_state_dict)


def _before_module_loads(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    for name, param in _modules.own_parameters(module).items():
        if isinstance(param, DTensor):
            _check_own_shard(f"'{prefix}{name}'", state.get(prefix + name), param)


def _before_state_dict(model: nn.Module, *_: Any) -> None:
    """Refuse Accelerate's saving methods, at the last point that all ranks reach.

    Only the main process goes on to pickle, and an error there would leave the others waiting.
    """
    for module, frame in callers():
        function = frame.f_code.co_qualname
        saves = module.startswith("accelerate.") and function in _ACCELERATE_SAVES
        if saves and any(map(is_split, model.parameters())):
            raise RuntimeError(
                f"{function} would write only one rank's part of a sharded model. {INSTEAD}"
            )


# Optimizers

_guarded: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def guard_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Make a sharded model's optimizer refuse to pickle its state, or to load another rank's.

    It is called before each step, because torch has no hook that shows an optimizer any earlier. So
    it also checks the state that has been loaded by then.
    """
    if optimizer in _guarded:
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if any(map(is_split, params)):
        for param in params:
            _check_own_state(optimizer.state.get(param), param)
        optimizer.register_state_dict_post_hook(_after_state_dict)
        optimizer.register_load_state_dict_pre_hook(_before_optimizer_loads, prepend=True)
    _guarded.add(optimizer)


def _shards_in(value: Any) -> Iterator[DTensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _shards_in(item)
    elif is_split(value):
        yield value


def _check_own_state(state: Any, param: torch.Tensor) -> None:
    for shard in _shards_in(state):
        _check_own_shard(f"the optimizer's state of shape {list(shard.shape)}", shard, param)


def _before_optimizer_loads(optimizer: torch.optim.Optimizer, given: dict[str, Any]) -> None:
    keys = chain.from_iterable(group["params"] for group in given["param_groups"])
    params = chain.from_iterable(group["params"] for group in optimizer.param_groups)
    for key, param in zip(keys, params, strict=False):  # Torch refuses groups of other sizes.
        _check_own_state(given["state"].get(key), param)


def _after_state_dict(optimizer: torch.optim.Optimizer, packed: dict[str, Any]) -> None:
    for shard in _shards_in(packed["state"]):
        guard_tensor(shard, "the optimizer's state")
