"""Lets a write to a master reach the runtime that may have gathered copies of it.

A tensor's methods are given nothing but the tensor, so they look for its model here.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import torch

from tsharded._compat import _dtensor, _tensors
from tsharded.shards.origin import origin

T = TypeVar("T")


class Owner(Protocol):
    """The runtime of a sharded model, as its masters see it. They go by their paths."""

    depth: int  # How many forwards and backwards are running.

    @property
    def may_have_copies(self) -> bool:
        """Whether any weights may be gathered or prefetched."""

    def master_at(self, path: str) -> torch.Tensor | None: ...

    def before_write(self, path: str) -> None:
        """Drop the copies that were made ahead of time, which are about to be stale."""

    def after_write(self, path: str) -> None:
        """Refresh the copies that modules are holding."""

    def announce_edit(self, path: str) -> None:
        """Check that all ranks are making this write."""


class OwnedMaster(NamedTuple):
    owner: Owner
    path: str


owners: weakref.WeakSet[Owner] = weakref.WeakSet()


def running() -> bool:
    """Whether a sharded model is in a forward or a backward."""
    return any(owner.depth for owner in owners)


def masters_with_copies(tensors: Iterable[torch.Tensor]) -> list[OwnedMaster]:
    """Find the masters that `tensors` are views of, among those that may have gathered copies."""
    busy = [owner for owner in owners if owner.may_have_copies]
    if not busy:
        return []
    return [master for tensor in tensors for master in _masters_under(tensor, busy)]


def write_to(masters: list[OwnedMaster], write: Callable[[], T]) -> T:
    """Run `write`, which changes `masters`, and keep their gathered copies in step."""
    for owner, path in masters:
        owner.before_write(path)
    result = write()
    for owner, path in masters:
        owner.after_write(path)
    return result


def announce_edit(tensor: torch.Tensor) -> None:
    """If `tensor` is a view of a master, all ranks must make this write: each has only its rows."""
    for owner, path in _masters_under(tensor, owners):
        owner.announce_edit(path)


def _masters_under(tensor: torch.Tensor, among: Iterable[Owner]) -> Iterator[OwnedMaster]:
    source = origin(tensor)
    if source is None:
        return
    storage = _tensors.storage_id(_dtensor.wait_for(_dtensor.shard_in(tensor)))
    for owner in among:
        master = owner.master_at(source.path)
        # The path is not enough: a gradient has its master's, and so has a copy of the model.
        if master is not None and _tensors.storage_id(_dtensor.shard_in(master)) == storage:
            yield OwnedMaster(owner, source.path)
