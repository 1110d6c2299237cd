"""Where the rest of tsharded says what it is about to do with the other ranks."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, TypeVar

from torch.distributed.device_mesh import DeviceMesh

from tsharded._compat import _c10d
from tsharded.comm.mesh import ShardMesh
from tsharded.desync import registry
from tsharded.desync.diagnosis import Tag
from tsharded.desync.progress import slow_work

YEAR = 365 * 24 * 3600
_STEP = Tag("stepping an optimizer")

T = TypeVar("T")


def barrier(device_mesh: DeviceMesh, doing: str) -> None:
    """Wait until all ranks have reached a call that runs collectives of its own."""
    if ledger := registry.tracker_of(device_mesh):
        ledger.announce(Tag(doing), meet=True)


def all_gather_after_slow_work(mesh: ShardMesh, doing: str, value: T) -> list[T]:
    """Every rank's `value`, however long each has worked for it. See Note [Slow is not stuck]."""
    if mesh.is_trivial:
        return mesh.all_gather_object(value)
    ledger = registry.join(mesh)
    groups = [axis.group for axis in mesh.axes]
    device = mesh.device
    with ExitStack() as stack:
        if all(_c10d.is_gloo(group, device) for group in groups):
            # gloo waits on the host too, and unlike a meeting it notices a killed rank at once.
            ledger.announce(Tag(doing))
            for group in groups:
                stack.callback(_c10d.set_timeout, group, _c10d.timeout_of(group, device))
                _c10d.set_timeout(group, YEAR)
        else:
            ledger.meet(Tag(doing))
        stack.enter_context(ledger)
        return mesh.all_gather_object(value)


@contextmanager
def slow_work_then_barrier(mesh: ShardMesh, doing: str) -> Iterator[None]:
    """For slow work on every rank, which all must have finished before the next collective."""
    try:
        with slow_work():
            yield
    except Exception:  # The caller may go on, and must then be in step with the others.
        all_gather_after_slow_work(mesh, doing, None)
        raise
    all_gather_after_slow_work(mesh, doing, None)


def note_background_save(device_mesh: DeviceMesh, save: Future[None]) -> None:
    """Until `save` has ended, ranks meet before the first collective of each step.

    One rank may stop between two steps to wait for the save. The others must not wait for that rank
    inside a collective: see Note [Slow is not stuck]. Every rank must call this.
    """
    if ledger := registry.tracker_of(device_mesh):
        ledger.background_save = save
        ledger.meets_next = True


def before_step(masters: Iterable[Any]) -> None:
    """A step is a meeting, unless this rank has seen its reductions finish among all ranks.

    It has not on a GPU, where the host runs ahead, nor along only one of a mesh's dimensions.
    """
    if not registry.is_empty():
        meshes = {
            id(device_mesh): device_mesh for device_mesh in map(attrgetter("device_mesh"), masters)
        }
        for device_mesh in dict.fromkeys(meshes.values()):  # Hashing a mesh is slow.
            if ledger := registry.tracker_of(device_mesh):
                ledger.announce(
                    _STEP, meet=device_mesh.device_type != "cpu" or device_mesh.ndim > 1
                )
                if ledger.background_save is not None:
                    ledger.meets_next = True


def watch_collective(device_mesh: DeviceMesh, doing: str) -> AbstractContextManager[None]:
    """For a `with` around a collective that is part of every step."""
    # Several in a row count as one, or what follows the last would be a surprise in every step.
    if (ledger := registry.tracker_of(device_mesh)) and (
        ledger.fault or ledger.state[0].tag != Tag(doing)
    ):
        ledger.announce(Tag(doing))
    return ledger or nullcontext()
