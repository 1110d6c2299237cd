"""Finds the models whose weights are in use, for code that is given nothing but a tensor."""

import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from tsharded._compat import _dtensor, _tensors

if TYPE_CHECKING:
    from tsharded.runtime.runtime import Runtime
    from tsharded.runtime.unit import Unit

Place = tuple["Runtime", "Unit", int]

runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


def running() -> bool:
    """Whether a sharded model is in a forward or a backward."""
    return any(runtime.depth for runtime in runtimes)


def in_use(tensors: Iterable[torch.Tensor]) -> list[Place]:
    """The masters that `tensors` lie in, where a gathered copy may have been made of them.

    Each is given by its unit and its index there, in the order of `tensors`.
    """
    busy = [runtime for runtime in runtimes if runtime.depth or runtime.lent or runtime.keeping]
    return [place for tensor in tensors for place in _places(tensor, busy)] if busy else []


def announce_edit(tensor: torch.Tensor) -> None:
    """If `tensor` lies in a master, all ranks must make this write, as each has only its rows."""
    for runtime, unit, index in _places(tensor, runtimes):
        runtime.tagger.announce_edit([unit.params[index]])


def _places(tensor: torch.Tensor, among: Iterable["Runtime"]) -> Iterator[Place]:
    storage = _tensors.storage_id(_dtensor.awaited(_dtensor.shard_in(tensor)))
    for runtime in among:
        if (place := runtime.find_master(tensor)) is not None:
            unit, index = place
            # A gradient has the same path as its master, and so has a copy of the model.
            if _tensors.storage_id(_dtensor.shard_in(unit.masters[index])) == storage:
                yield runtime, unit, index
