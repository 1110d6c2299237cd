"""The gradients' path, from each rank's whole gradients to the mean of this rank's rows.

Packed: upcast and scale into one buffer, and reduce-scatter it. Direct: all-to-all autograd's own
tensors, and sum what arrives in fp32, which is as accurate for half the bytes. Either way, a bf16
master's gradient is rounded once, after the sum. All of a unit's collectives are one NCCL group.

A single rank sends nothing: one kernel converts autograd's tensors into `.grad`.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tsharded._compat import _collectives, _dtensor, _nccl_group
from tsharded.comm.mesh import ShardMesh
from tsharded.params.param import ShardedParam, as_real
from tsharded.runtime.all_to_all_buffer import AllToAllBuffer
from tsharded.runtime.layout import pack
from tsharded.shards.row_writes import split_like
from tsharded_kernels.registry import KernelSet

# Whole gradients. Every rank lists the same parameters, with None for those it did not use.
Grads = dict[ShardedParam, torch.Tensor | None]

_LOCAL_SUMS = 16  # Kernels that a plan keeps. With experts, every step may use other parameters.


class Plan:
    """What all reductions of the same parameters have in common.

    `.grad` must stay None for a parameter that no rank used, so every rank gets every rank's
    "used" flags. They follow the packed gradients, or go direct if there are none.
    """

    def __init__(
        self,
        params: list[ShardedParam],
        allow_direct: bool,
        mesh: ShardMesh,
        kernels: KernelSet,
        inbox: AllToAllBuffer,
    ) -> None:
        self.inbox = inbox
        self.mesh, self.kernels = mesh, kernels
        self.local = params if mesh.shard.size == 1 else []
        sent = [] if mesh.shard.size == 1 else params
        self.direct = [param for param in sent if param.direct and allow_direct]
        self.packed = [param for param in sent if not (param.direct and allow_direct)]
        self.params = self.packed + self.direct + self.local
        sizes = tuple((p.shape, 8 if p.dtype.is_complex else 4) for p in self.packed)
        self.layout = pack((*sizes, ((), 4 * len(params))), mesh.shard.size)
        # Every slot has a scalar whole, but a ring adds up each slot in another order. Their copies
        # would drift apart, so they take an all-reduce, which gives all ranks the same bits.
        self.scalars = [
            slice(span.offset // 4, (span.offset + span.total) // 4)
            for param, span in zip(self.packed, self.layout.spans, strict=False)
            if not param.shape and mesh.shard.size > 2
        ]
        self.sum = kernels.grad_sum(mesh.shard.size, 1 / mesh.shard.size)
        self.narrow = kernels.grad_sum(1, 1)  # For packed gradients of bf16 masters.
        self._local_sums: dict[tuple[Any, ...], Callable[..., None]] = {}

    def local_sum(self, grads: dict[ShardedParam, torch.Tensor]) -> Callable[..., None]:
        """The kernel for a single rank's gradients. Each serves one list of shapes and dtypes."""
        key = tuple([(param, grad.dtype) for param, grad in grads.items()])
        if key not in self._local_sums:
            if len(self._local_sums) == _LOCAL_SUMS:
                self._local_sums.clear()
            self._local_sums[key] = self.kernels.grad_sum(1, 1)
        return self._local_sums[key]


class Reduction:
    """One reduction of one unit's gradients."""

    def __init__(self, grads: Grads, plan: Plan, accumulate: bool) -> None:
        self._grads, self._plan, self.params = grads, plan, plan.params
        self._used = tuple([grads[param] is not None for param in plan.params])
        self.accumulate = accumulate  # Into `.grad`; otherwise the caller takes `shards`.
        self.shards: dict[ShardedParam, DTensor] = {}

    def pack(self) -> None:
        plan = self._plan
        if plan.local:
            return
        grads, self._grads = self._grads, {}
        device, world, length = plan.mesh.device, plan.mesh.shard.size, plan.layout.size // 4
        # All is allocated now, so that the reduce stream's wait covers the memory's last use.
        self._sent = [_as_sent(grads[param], param, device) for param in plan.direct]
        self._input: Any = None
        if plan.packed:
            self._input = torch.empty((world, length), dtype=torch.float32, device=device)
            self._output = torch.empty(length, dtype=torch.float32, device=device)
            packed = [None if (grad := grads[p]) is None else dense(grad) for p in plan.packed]
            packed.append(flags_of(self._used, 1, device))
            plan.kernels.grad_pack(packed, plan.layout.spans, 1 / world, self._input)
            if plan.scalars:
                self._scalars = torch.cat([self._input[0, cells] for cells in plan.scalars])
        else:
            self._sent.append(flags_of(self._used, world, device))
        self._received = plan.inbox.room_for(self._sent, plan) if self._sent else []

    def reduce(self, async_op: bool) -> list[Any]:
        mesh = self._plan.mesh
        # Only gloo's collectives are asynchronous here, and it has no groups.
        with nullcontext() if async_op else _nccl_group.one_launch(mesh.shard.group, mesh.device):
            return self._start_collectives(async_op)

    def _start_collectives(self, async_op: bool) -> list[Any]:
        group = self._plan.mesh.shard.group
        handles = _collectives.all_to_all_each(self._received, self._sent, group, async_op)
        if self._input is not None:
            # A sum of scaled terms, because NCCL's AVG is unreliable in the versions supported.
            handles += _collectives.reduce_scatter(
                self._output, self._input.view(-1), group, async_op
            )
        if self._plan.scalars:
            handles.append(dist.all_reduce(self._scalars, group=group, async_op=async_op))
        return handles

    def deliver(self) -> None:
        plan = self._plan
        if plan.local:
            self._deliver_local()
            return
        del self._input, self._sent
        flags = None if plan.packed else self._received[-1]
        used: Sequence[object] = self._used
        if not all(used):  # The only case in which the host waits for the device.
            start = plan.layout.spans[-1].offset // 4
            used = (self._output[start:] if flags is None else flags.sum(0))[: len(used)].tolist()
        pairs = zip(plan.params, used, strict=True)
        unwanted = {
            param for param, any_rank in pairs if not (any_rank and param.master.requires_grad)
        }
        if plan.packed:
            self._deliver_packed(unwanted)
        if plan.direct:
            self._deliver_sums(plan.direct, self._received[: len(plan.direct)], plan.sum, unwanted)

    def _deliver_local(self) -> None:
        grads, self._grads = self._grads, {}
        wanted = {
            param: dense(grad)
            for param, grad in grads.items()
            if grad is not None and param.master.requires_grad
        }
        if wanted:
            kernel = self._plan.local_sum(wanted)
            self._deliver_sums(list(wanted), list(wanted.values()), kernel, unwanted=set())

    def _deliver_packed(self, unwanted: set[ShardedParam]) -> None:
        plan = self._plan
        if plan.scalars:
            places = [self._output[cells] for cells in plan.scalars]
            torch._foreach_copy_(places, self._scalars.split(list(map(len, places))))
        likes, parts = [_dtensor.shard_in(param.master) for param in plan.packed], []
        for like, span in zip(likes, plan.layout.spans, strict=False):
            start = span.offset // 4
            parts.append(self._output[start : start + like.numel() * (1 + like.is_complex())])
        if any(like.dtype is torch.bfloat16 for like in likes):
            # All get memory of their own, since one view would keep the whole fp32 buffer.
            self._deliver_sums(plan.packed, parts, plan.narrow, unwanted)
            return
        totals, terms = [], []
        for param, like, shard in zip(plan.packed, likes, parts, strict=True):
            if param not in unwanted:
                if shard.dtype != like.dtype or like.ndim != 1:
                    shard = shard.view(like.dtype).view_as(like)
                if (total := self._total(param)) is not None:
                    totals.append(total)
                    terms.append(shard)
                else:
                    self._hand_over(param, shard)
        if totals:
            torch._foreach_add_(totals, terms)

    def _deliver_sums(
        self,
        params: list[ShardedParam],
        received: list[torch.Tensor],
        kernel: Callable[..., None],
        unwanted: set[ShardedParam],
    ) -> None:
        shards, adds, device = [], [], self._plan.mesh.device
        for param in params:
            shard = None if param in unwanted else self._total(param)
            adds.append(shard is not None)
            if shard is None:
                shard = torch.empty_like(_dtensor.shard_in(param.master), device=device)
                if param not in unwanted:
                    self._hand_over(param, shard)
            elif not shard.is_contiguous():  # The user has assigned it.
                self._hand_over(param, shard := shard.contiguous())
            shards.append(as_real(shard) if param.dtype.is_complex else shard)
        kernel(received, shards, adds)

    def _total(self, param: ShardedParam) -> torch.Tensor | None:
        """The shard to add to, if there is one."""
        adds = self.accumulate and param.master.grad is not None
        return _dtensor.local(placed_grad(param.master)) if adds else None

    def _hand_over(self, param: ShardedParam, shard: torch.Tensor) -> None:
        grad = _dtensor.distribute_like(shard, param.master)
        if self.accumulate:
            param.master.grad = grad
        else:
            self.shards[param] = grad


def dense(grad: torch.Tensor) -> torch.Tensor:
    """As kernels take it."""
    if grad.is_sparse or grad.is_complex():
        grad = as_real(grad.to_dense())
    return grad.contiguous()


def _as_sent(grad: torch.Tensor | None, param: ShardedParam, device: torch.device) -> torch.Tensor:
    """Usually `grad` itself. Every rank must send the same dtype, and zeros for nothing."""
    if grad is None:
        return torch.zeros(param.shape, dtype=param.dtype, device=device)
    if grad.dtype == param.dtype and not grad.is_sparse and grad.is_contiguous():
        return grad
    return dense(grad).to(param.dtype)


@lru_cache(maxsize=256)
def flags_of(used: tuple[bool, ...], copies: int, device: torch.device) -> torch.Tensor:
    return torch.tensor([used] * copies, dtype=torch.float32, device=device)


def placed_grad(param: torch.Tensor) -> torch.Tensor:
    """`param.grad`, split as `param` is. A loss on the DTensor itself may leave it otherwise."""
    grad = param.grad
    assert grad is not None
    if isinstance(param, DTensor) and not isinstance(grad, DTensor):  # A hook has returned it.
        param.grad = grad = split_like(param, grad)
    elif not _dtensor.same_split(grad, param):
        placements = cast(DTensor, param).placements
        param.grad = grad = cast(DTensor, grad).redistribute(placements=placements)
    return grad
