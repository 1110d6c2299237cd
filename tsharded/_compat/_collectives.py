"""Collectives, through private or version-dependent API of torch.

Most call the group's own methods, which skip the checks and host time of torch's wrappers.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import (
    AllgatherOptions,
    AllToAllOptions,
    ReduceScatterOptions,
)

from tsharded._compat import _nccl_group

# Until torch 2.13, which renamed the collectives, each is looked up under both of its names.
all_gather: Callable[..., Any] = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def reduce_scatter(
    output: torch.Tensor, whole: torch.Tensor, group: Any, async_op: bool
) -> list[Any]:
    """Sum `whole` over the ranks, put this rank's part in `output`, and return the handles."""
    options = _options(ReduceScatterOptions, async_op)
    reduce = getattr(group, "reduce_scatter_single", None) or group._reduce_scatter_base
    return _wait_unless_async([reduce(output, whole, options)], async_op)


def all_gather_each(
    wholes: list[torch.Tensor], parts: list[torch.Tensor], group: Any, async_op: bool
) -> list[Any]:
    """All-gather each of `parts` into its whole, in one NCCL kernel, and return the handles."""
    backend = group._get_backend(wholes[0].device)
    # gloo's grouped gather would copy everything into one buffer and out again.
    if len(wholes) == 1 or not _nccl_group.takes_several(backend):
        pairs = zip(wholes, parts, strict=True)
        return [all_gather(whole, part, group=group, async_op=async_op) for whole, part in pairs]
    options = _options(AllgatherOptions, async_op)
    grouped = getattr(group, "all_gather_single_coalesced", None)
    with nullcontext() if async_op else _nccl_group.one_launch_on_new_backend(backend):
        work = (grouped or group.allgather_into_tensor_coalesced)(wholes, parts, options)
    return _wait_unless_async([work], async_op)


def all_to_all_each(
    outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: Any, async_op: bool
) -> list[Any]:
    """Run an all-to-all with even splits for each pair of tensors, and return the handles."""
    options = _options(AllToAllOptions, async_op)
    exchange = getattr(group, "all_to_all_single", None) or group.alltoall_base
    pairs = zip(outputs, inputs, strict=True)
    return _wait_unless_async(
        [exchange(out, tensor, [], [], options) for out, tensor in pairs], async_op
    )


def all_to_all_rows(
    output: torch.Tensor,
    rows: torch.Tensor,
    received: list[int],
    sent: list[int],
    group: Any,
    async_op: bool,
) -> list[Any]:
    """Run an all-to-all in which this rank gets and gives those numbers of rows."""
    exchange = getattr(group, "all_to_all_single", None) or group.alltoall_base
    options = _options(AllToAllOptions, async_op)
    return _wait_unless_async([exchange(output, rows, received, sent, options)], async_op)


@cache
def _options(kind: Any, async_op: bool) -> Any:
    options = kind()
    options.asyncOp = async_op
    return options


def _wait_unless_async(handles: list[Any], async_op: bool) -> list[Any]:
    """Wait for the handles unless `async_op`, as torch's wrappers do.

    On a GPU, the wait holds back the current stream and not the host.
    """
    if not async_op:
        for handle in handles:
            if handle is not None:
                handle.wait()
    return handles
