"""What the rest of tsharded calls before it runs a collective outside a unit's forward or backward.

Each `doing` completes a sentence of an error, as in "rank 1 was *in tsharded.save*".
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TypeVar

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tsharded._compat import _c10d
from tsharded.comm.mesh import ShardMesh
from tsharded.desync import registry
from tsharded.desync.diagnosis import Tag
from tsharded.desync.progress import slow_work

YEAR = 365 * 24 * 3600  # In seconds. As a process group's timeout, it stands for none.
_OPTIMIZER_STEP = Tag("stepping an optimizer")

T = TypeVar("T")


def barrier(device_mesh: DeviceMesh, doing: str) -> None:
    """Wait until all ranks have reached a call that runs collectives of its own.

    Several in a row with the same `doing` count as one.
    """
    tracker = registry.tracker_of(device_mesh)
    if tracker is not None:
        tracker.announce(Tag(doing), meet=True)


def watch_collective(device_mesh: DeviceMesh, doing: str) -> AbstractContextManager[None]:
    """Announce a collective that is part of every step, and return the context to run it in."""
    tracker = registry.tracker_of(device_mesh)
    if tracker is None:
        return nullcontext()
    # Several in a row count as one. Otherwise this tag would be followed by itself and then by
    # another, and every step would have an unexpected tag, and so a barrier.
    if tracker.fault or tracker.state.record.tag != Tag(doing):
        tracker.announce(Tag(doing))
    return tracker


def all_gather_after_slow_work(mesh: ShardMesh, doing: str, value: T) -> list[T]:
    """Return every rank's `value`, however late some come. See Note [Slow is not stuck]."""
    if mesh.is_trivial:
        return mesh.all_gather_object(value)
    tracker = registry.join(mesh)
    groups = [axis.group for axis in mesh.axes]
    with ExitStack() as stack:
        if all(_c10d.is_gloo(group, mesh.device) for group in groups):
            # gloo waits on the host too, and unlike a store barrier it notices a killed rank at
            # once. So wait inside the all-gather, with the groups' own timeouts lifted.
            tracker.announce(Tag(doing))
            for group in groups:
                stack.callback(_c10d.set_timeout, group, _c10d.timeout_of(group, mesh.device))
                _c10d.set_timeout(group, YEAR)
        else:
            tracker.meet(Tag(doing))
        with tracker:
            return mesh.all_gather_object(value)


@contextmanager
def slow_work_then_barrier(mesh: ShardMesh, doing: str) -> Iterator[None]:
    """Wrap slow work that every rank must have finished before the next collective."""
    try:
        with slow_work():
            yield
    except Exception:
        # The caller may catch the error and go on. It must then be in step with the other ranks.
        all_gather_after_slow_work(mesh, doing, None)
        raise
    all_gather_after_slow_work(mesh, doing, None)


def note_background_save(device_mesh: DeviceMesh, save: Future[None]) -> None:
    """Put a barrier before each step's first collective, until `save` has ended on all ranks.

    One rank may stop between two steps to wait for the save. The others must not wait for that rank
    inside a collective: see Note [Slow is not stuck]. Every rank must call this.
    """
    tracker = registry.tracker_of(device_mesh)
    if tracker is not None:
        tracker.background_save = save
        tracker.barrier_at_next_tag = True


def before_step(masters: Iterable[DTensor]) -> None:
    """Announce an optimizer's step, so that no rank updates its weights after a desync.

    On a CPU mesh of one dimension, the finished reductions prove that all ranks agree so far.
    Elsewhere the step needs a barrier: on a GPU the host runs ahead of its reductions, and with
    several dimensions a reduction reaches only some of the ranks.
    """
    if registry.is_empty():
        return
    # By identity first, since hashing a mesh for every parameter is slow.
    by_identity = {id(master.device_mesh): master.device_mesh for master in masters}
    for device_mesh in dict.fromkeys(by_identity.values()):
        tracker = registry.tracker_of(device_mesh)
        if tracker is None:
            continue
        needs_barrier = device_mesh.device_type != "cpu" or device_mesh.ndim > 1
        tracker.announce(_OPTIMIZER_STEP, meet=needs_barrier)
        if tracker.background_save is not None:
            tracker.barrier_at_next_tag = True
