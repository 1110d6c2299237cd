"""Makes several collectives one NCCL group, on either of torch's NCCL backends.

NCCL puts a group's collectives, and the sends and receives of its all-to-alls, in one kernel.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _ProcessGroupWrapper

# Until torch 2.16, there is no such backend, and `isinstance(backend, ())` is False.
_NEW_BACKEND: Any = getattr(dist.distributed_c10d, "ProcessGroupNCCL2", ())


def takes_several(backend: Any) -> bool:
    """Whether a backend should be given several collectives at once.

    gloo gains nothing by it. TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend in one that compares
    every collective across the ranks. That wrapper refuses grouped collectives in torch 2.11, and
    in any version it may have gloo inside.
    """
    return not isinstance(backend, dist.ProcessGroupGloo | _ProcessGroupWrapper)


def one_launch(group: Any, device: torch.device) -> AbstractContextManager[None]:
    """Group the collectives inside the block. They must have `async_op=False`.

    They start as the block ends, on the current stream, and torch holds none of their tensors.
    """
    backend = group._get_backend(device)
    if isinstance(backend, _NEW_BACKEND):
        return one_launch_on_new_backend(backend)
    if takes_several(backend) and getattr(backend, "supports_coalescing", False):
        return _coalesced(group, device)
    return nullcontext()


def one_launch_on_new_backend(backend: Any) -> AbstractContextManager[None]:
    """Group the collectives inside the block, if `backend` is the NCCL backend of torch 2.16.

    That backend launches each collective on its own, even those that it was asked to coalesce.
    NCCL's groups nest, so one that is opened around them defers them all. The communicator must
    exist by then. It does, because `shard` has compared the ranks' models over it.
    """
    if isinstance(backend, _NEW_BACKEND) and _is_blocking(backend) and _group_functions():
        return _inside_nccl_group()
    return nullcontext()


@contextmanager
def _coalesced(group: Any, device: torch.device) -> Iterator[None]:
    group._start_coalescing(device)
    try:
        yield
    finally:
        # A group that an error left open would swallow every later collective of this thread.
        handle = group._end_coalescing(device)
    if handle is not None:
        handle.wait()  # It holds back the stream, and not the host.


@contextmanager
def _inside_nccl_group() -> Iterator[None]:
    start, end = _group_functions()
    start()
    try:
        yield
    finally:
        code = end()
    if code:
        raise dist.DistBackendError(
            f"NCCL could not launch a group of collectives (error {code}). Run with "
            "NCCL_DEBUG=WARN to see why."
        )


def _is_blocking(backend: Any) -> bool:
    """Whether the communicator has launched its kernels when `ncclGroupEnd` returns.

    A non-blocking one may launch later, after we have recorded the event that is meant to follow
    the collectives. A stream that waits for that event would then read their output too early.
    """
    options = backend.options
    return not (
        options.config.blocking == 0
        or options.enable_reconfigure
        or os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING", "0") != "0"
        or os.environ.get("NCCL_COMM_BLOCKING") == "0"
    )


@cache
def _group_functions() -> tuple[Callable[[], int], ...]:
    """Return `ncclGroupStart` and `ncclGroupEnd` of torch's NCCL, or () if torch hides them."""
    # As the linker does, look for a preloaded NCCL first, and then among torch's own libraries.
    for path in (None, str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so")):
        library = ctypes.CDLL(path)
        if hasattr(library, "ncclGroupStart"):
            return library.ncclGroupStart, library.ncclGroupEnd
    return ()
