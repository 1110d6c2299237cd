"""What agreement needs of process groups, and torch has no public API for."""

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


def collectives_issued(group: Any) -> int:
    """gloo also counts sends and receives, and some backends count nothing."""
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


def blocking_call(frame: FrameType | None) -> str:
    """The collective of `torch.distributed` that a thread is in, given its innermost frame."""
    if frame is None or frame.f_code.co_filename != distributed_c10d.__file__:
        return ""
    name = frame.f_code.co_name
    return "" if any(word in name for word in _POINT_TO_POINT) else name


def is_destroying_world(frame: FrameType | None) -> bool:
    if frame is None or blocking_call(frame) != "destroy_process_group":
        return False
    return frame.f_locals.get("group") in (None, dist.group.WORLD)


def connect_again(store: dist.Store) -> dist.Store:
    """A connection serves one thread at a time. Stores written in Python may have only one."""
    try:
        return store.clone()
    except RuntimeError:
        return store


def is_from_collective(error: BaseException) -> bool:
    """gloo's errors have no class of their own, but most start with its source file."""
    marks = ("gloo/transport/", "pair closure")
    from_gloo = isinstance(error, RuntimeError) and any(mark in str(error) for mark in marks)
    return from_gloo or isinstance(error, dist.DistError)


def timeout_of(group: Any, device: torch.device) -> float:
    try:
        timeout: timedelta = _backend_of(group, device).options._timeout
    except (AttributeError, RuntimeError):
        timeout = dist.default_pg_timeout
    return timeout.total_seconds()


def is_gloo(group: Any, device: torch.device) -> bool:
    """Not under the debugging wrapper, whose barriers have a timeout that cannot be changed."""
    return isinstance(group._get_backend(device), dist.ProcessGroupGloo)


def set_timeout(group: Any, seconds: float) -> None:
    for device in group._device_types:
        _backend_of(group, device).set_timeout(timedelta(seconds=seconds))


def abort_all() -> None:
    """Make every collective of this process fail, those that block a thread now included.

    torch's own function also forgets the groups, and then `destroy_process_group` raises.
    """
    for backend, _ in _all_backends():
        if isinstance(backend, dist.ProcessGroupGloo):
            _close_connections(backend)
    abort_gpu_backends()


def abort_gpu_backends() -> None:
    # All at once: an abort can wait for a kernel that only another one would end.
    wait([standby.start(backend.abort) for backend in gpu_backends()])


def shut_down_gpu_backends() -> None:
    """This waits for the other ranks. The groups stay known, so they can still be destroyed."""
    for backend in gpu_backends():
        backend.shutdown()


def gpu_backends() -> list[Any]:
    return [
        backend
        for backend, device in _all_backends()
        if device.type == "cuda" and not isinstance(backend, dist.ProcessGroupGloo)
    ]


def _all_backends() -> list[tuple[Any, torch.device]]:
    """The newest group's first, which is an order that ranks share."""
    groups = reversed(list(distributed_c10d._world.pg_names))
    return [(_backend_of(g, device), device) for g in groups for device in g._device_types]


def _backend_of(group: Any, device: torch.device) -> Any:
    """Without the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL, which passes on only some calls."""
    backend = group._get_backend(device)
    return backend.wrapped_pg if isinstance(backend, _ProcessGroupWrapper) else backend


def _close_connections(gloo: Any) -> None:
    """gloo's `abort` frees nobody. But when a receive times out, it closes all connections."""
    inbox = [torch.empty(1, device="cpu")]
    for peer in set(range(gloo.size())) - {gloo.rank()}:  # With a dead one, it fails too early.
        for tag in _UNUSED_TAGS:
            with suppress(RuntimeError):
                gloo.recv(inbox, peer, tag).wait(timedelta(milliseconds=1))
