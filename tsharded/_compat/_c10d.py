"""Private API of process groups, for detecting desyncs and ending collectives that hang."""

from collections import Counter
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _ProcessGroupWrapper
from torch.distributed import distributed_c10d

from tsharded._compat import standby

_POINT_TO_POINT = ("send", "recv")
_UNUSED_TAGS = range(2**30, 2**30 + 8)  # gloo picks a network interface by the tag.


_groups_made: Counter[tuple[int, ...]] = Counter()


def new_group_of_members(ranks: list[int], backend: str, seconds: float) -> dist.ProcessGroup:
    """Make a group with the help of `ranks` alone, who must all call this.

    torch names each group by a count of those that this process has made. If only some ranks of the
    job advanced it, as those of one pipeline stage may, their next `dist.new_group` would hang.
    And torch would split the communicator of a default group with a device, which needs all ranks.
    """
    world = distributed_c10d._world
    count = world.group_count
    default = distributed_c10d._get_default_group()
    device = default.bound_device_id
    default.bound_device_id = None
    _groups_made[tuple(ranks)] += 1
    world.group_count = -_groups_made[tuple(ranks)]  # It is hashed into the name.
    try:
        timeout = timedelta(seconds=seconds)
        group = dist.new_group(ranks, timeout, backend, use_local_synchronization=True)
    finally:
        world.group_count = count
        default.bound_device_id = device
    assert isinstance(group, dist.ProcessGroup)
    return group


def collectives_issued(group: Any) -> int:
    """Count the collectives that this rank has issued on `group`, or return 0 if it keeps no count.

    gloo also counts sends and receives.
    """
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


def blocking_call(frame: FrameType | None) -> str:
    """Name the collective that a thread is blocked in, given its innermost frame, or return ""."""
    if frame is None or frame.f_code.co_filename != distributed_c10d.__file__:
        return ""
    name = frame.f_code.co_name
    return "" if any(word in name for word in _POINT_TO_POINT) else name


def is_destroying_world(frame: FrameType | None) -> bool:
    if frame is None or blocking_call(frame) != "destroy_process_group":
        return False
    return frame.f_locals.get("group") in (None, dist.group.WORLD)


def connect_again(store: dist.Store) -> dist.Store:
    """Open another connection to `store`, since one connection serves one thread at a time.

    A store that is written in Python may be unable to, and is then returned itself.
    """
    try:
        return store.clone()
    except RuntimeError:
        return store


def is_from_collective(error: BaseException) -> bool:
    """Whether a collective raised `error`.

    gloo's errors have no class of their own, but most start with the path of its source file.
    """
    marks = ("gloo/transport/", "pair closure")
    from_gloo = isinstance(error, RuntimeError) and any(mark in str(error) for mark in marks)
    return from_gloo or isinstance(error, dist.DistError)


def timeout_of(group: Any, device: torch.device) -> float:
    """Return the seconds after which a collective of `group` times out."""
    try:
        timeout: timedelta = _backend_of(group, device).options._timeout
    except (AttributeError, RuntimeError):
        timeout = dist.default_pg_timeout
    return timeout.total_seconds()


def is_gloo(group: Any, device: torch.device) -> bool:
    """Whether `group` uses gloo directly.

    gloo under TORCH_DISTRIBUTED_DEBUG=DETAIL does not count, because that wrapper's barriers have a
    timeout that cannot be changed.
    """
    return isinstance(group._get_backend(device), dist.ProcessGroupGloo)


def set_timeout(group: Any, seconds: float) -> None:
    for device in group._device_types:
        _backend_of(group, device).set_timeout(timedelta(seconds=seconds))


def abort_all() -> None:
    """Make every collective of this process fail, including those that block a thread now.

    torch's own function also forgets the groups, so a later `destroy_process_group` would raise.
    """
    for backend, _ in _all_backends():
        if isinstance(backend, dist.ProcessGroupGloo):
            _close_connections(backend)
    abort_gpu_backends()


def abort_gpu_backends() -> None:
    # Abort them in parallel. One abort can wait for a kernel that only another abort would end, so
    # a loop could hang.
    wait([standby.start(backend.abort) for backend in gpu_backends()])


def shut_down_gpu_backends() -> None:
    """Close the GPU communicators in order, which waits for the other ranks.

    torch still knows the groups afterwards, so `destroy_process_group` goes on working.
    """
    for backend in gpu_backends():
        backend.shutdown()


def gpu_backends() -> list[Any]:
    return [
        backend
        for backend, device in _all_backends()
        if device.type == "cuda" and not isinstance(backend, dist.ProcessGroupGloo)
    ]


def _all_backends() -> list[tuple[Any, torch.device]]:
    """List every group's backends, newest group first, which is the same order on all ranks."""
    groups = reversed(list(distributed_c10d._world.pg_names))
    return [
        (_backend_of(group, device), device) for group in groups for device in group._device_types
    ]


def _backend_of(group: Any, device: torch.device) -> Any:
    """Return the backend without the debugging wrapper, which passes on only some calls."""
    backend = group._get_backend(device)
    return backend.wrapped_pg if isinstance(backend, _ProcessGroupWrapper) else backend


def _close_connections(gloo: Any) -> None:
    """Unblock the threads that wait in gloo, which its own `abort` does not do.

    gloo closes all its connections when a receive times out, so this starts receives that nobody
    answers. It tries every peer, because a receive from a dead one fails before it can time out.
    """
    buffers = [torch.empty(1, device="cpu")]
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        for tag in _UNUSED_TAGS:
            with suppress(RuntimeError):
                gloo.recv(buffers, peer, tag).wait(timedelta(milliseconds=1))
