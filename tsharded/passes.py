"""Finds the models whose weights are in use, for code that is given nothing but a tensor."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from tsharded import _torch

if TYPE_CHECKING:
    from tsharded.runtime import Runtime
    from tsharded.unit import Unit

runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


def running() -> bool:
    """Whether a sharded model is in a forward or a backward."""
    return any(runtime.depth for runtime in runtimes)


def in_use(tensors: Iterable[torch.Tensor]) -> list[tuple["Runtime", "Unit", int]]:
    """The masters that `tensors` lie in, where a gathered copy may have been made of them.

    Each is given by its unit and its index there, in the order of `tensors`.
    """
    busy = [runtime for runtime in runtimes if runtime.depth or runtime.lent or runtime.keeping]
    found = []
    for tensor in tensors if busy else ():
        storage = _torch.storage_id(_torch.shard_in(tensor))
        for runtime in busy:
            if (place := runtime.find_master(tensor)) is not None:
                unit, index = place
                # A copy of a model has the same paths.
                if _torch.storage_id(_torch.shard_in(unit.masters[index])) == storage:
                    found.append((runtime, unit, index))
    return found
