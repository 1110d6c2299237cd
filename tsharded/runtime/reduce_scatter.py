"""A gradient's way back: from each rank's whole gradient to the mean of this rank's rows.

*Packed* gradients are upcast to fp32, divided by the number of ranks and copied into one buffer,
which is reduce-scattered. A *direct* gradient is sent as autograd made it, by an all-to-all, and a
kernel sums what arrives in fp32: as accurate, for half the bytes. Either way a bf16 master's
gradient is rounded once, after the sum. All collectives of a unit are one NCCL launch.

A single rank sends nothing: one kernel converts autograd's tensors into `.grad`.

Note [Unused parameters]
A parameter that no rank has used must keep `.grad = None`, or an optimizer would decay it. So each
rank sends zeros for what it has not used, and a flag for each parameter that says whether it has.
A rank that has used all of them need not read the flags, so a usual step never waits for the GPU.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from math import prod
from typing import Self

import torch
import torch.distributed as dist

from tsharded._compat import _collectives, _dtensor, _nccl_group
from tsharded.comm.mesh import MeshAxis
from tsharded.comm.streams import Handles
from tsharded.params.param import ShardedParam, as_real
from tsharded.runtime.all_to_all_buffer import AllToAllBuffer
from tsharded.runtime.gradients import dense
from tsharded.runtime.layout import pack
from tsharded.runtime.transfer import Context, GradJob, GradTransfer, Work
from tsharded_kernels.fsdp.grad_pack import GRAD_PACK
from tsharded_kernels.fsdp.grad_sum import GRAD_SUM, GradSumSpec
from tsharded_kernels.registry import KernelSet

FP32_BYTES = 4

# How many kernels a single rank keeps. With experts, every step may use other parameters.
_LOCAL_KERNELS = 1024


class ReduceScatter(GradTransfer):
    """The first link of every reduce chain."""

    name = "reduce"
    prepare_name = "pack_grads"
    finish_name = "deliver"

    def __init__(self, single_rank: bool) -> None:
        super().__init__()
        self.overlaps = not single_rank
        self._buffer = AllToAllBuffer()
        self._layouts: dict[tuple[object, ...], ReduceLayout] = {}
        self._local_kernels: dict[tuple[object, ...], Callable[..., None]] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (not self.overlaps,)

    def new_work(self, job: GradJob, context: Context) -> Work:
        if not self.overlaps:
            return _SingleRankWork(job, context.kernels, self._local_kernels)
        key = (job.are_fp32_sums, *job.params)
        if key not in self._layouts:
            self._layouts[key] = ReduceLayout(job, context.kernels)
        return ReduceScatterWork(job, self._layouts[key], context.kernels, self._buffer)

    def drained(self) -> None:
        self._buffer.free()


class ReduceLayout:
    """What all reductions of the same parameters have in common."""

    def __init__(self, job: GradJob, kernels: KernelSet) -> None:
        ranks = job.mesh.shard.size
        self.scale = 1 / job.mesh.batches
        # A direct gradient travels in the compute dtype, which would round the sums of `no_sync`.
        self.direct = [param for param in job.params if param.direct and not job.are_fp32_sums]
        self.packed = [param for param in job.params if not param.direct or job.are_fp32_sums]
        self.params = self.packed + self.direct

        sizes = [(p.shape, FP32_BYTES * (2 if p.dtype.is_complex else 1)) for p in self.packed]
        flags = ((), FP32_BYTES * len(self.params))  # As a scalar, so that every rank gets all.
        placed = pack((*sizes, flags), ranks)
        self.spans = placed.spans
        self.length = placed.size // FP32_BYTES  # Of each rank's row of the packed buffer.
        self.starts = [span.offset // FP32_BYTES for span in self.spans]

        # Every rank's row has a scalar parameter whole, but a ring adds up each row in another
        # order. The ranks' copies of that parameter would drift apart, so scalars also take an
        # all-reduce, which gives all ranks the same bits. Two terms have only one order.
        self.scalars = [
            slice(start, start + span.total // FP32_BYTES)
            for param, start, span in zip(self.packed, self.starts, self.spans, strict=False)
            if not param.shape and ranks > 2
        ]

        self.sum_ranks = partial(kernels[GRAD_SUM], GradSumSpec(ranks, self.scale))
        self.round_to_masters = partial(kernels[GRAD_SUM], GradSumSpec(1, 1))

        direct_bytes = sum(prod(p.shape) * p.dtype.itemsize for p in self.direct) // ranks
        other_bytes = placed.size if self.packed else self.spans[-1].chunk
        self.bytes_sent = (direct_bytes + other_bytes) * (ranks - 1)


class ReduceScatterWork(Work):
    def __init__(
        self, job: GradJob, layout: ReduceLayout, kernels: KernelSet, buffer: AllToAllBuffer
    ) -> None:
        self.bytes_sent = layout.bytes_sent
        self._job = job
        self._axis: MeshAxis = job.mesh.shard
        self._layout = layout
        self._kernels = kernels
        self._buffer = buffer
        self._used = tuple([job.whole_grads[param] is not None for param in layout.params])

    def prepare(self) -> None:
        """Pack the packed gradients, and let go of the whole tensors that they came from."""
        layout = self._layout
        device = self._axis.device
        ranks = self._axis.size
        grads = self._job.whole_grads
        self._job.whole_grads = {}

        self._sent = [_as_sent(grads[param], param, device) for param in layout.direct]
        if layout.packed:
            self._input = torch.empty((ranks, layout.length), dtype=torch.float32, device=device)
            self._output = torch.empty(layout.length, dtype=torch.float32, device=device)
            packed = [grads[param] for param in layout.packed]
            terms = [None if grad is None else dense(grad) for grad in packed]
            terms.append(used_flags(self._used, 1, device))
            # Each term is divided first and then summed, since NCCL's own average is unreliable.
            self._kernels[GRAD_PACK](terms, layout.spans, layout.scale, self._input)
            if layout.scalars:
                self._scalars = torch.cat([self._input[0, cells] for cells in layout.scalars])
        else:
            self._sent.append(used_flags(self._used, ranks, device))
        self._received = self._buffer.room_for(self._sent, layout) if self._sent else []

    def launch(self, async_op: bool) -> Handles:
        group = self._axis.group
        # Only gloo is asked to be asynchronous, and it cannot join collectives into one launch.
        with nullcontext() if async_op else _nccl_group.one_launch(group, self._axis.device):
            handles = _collectives.all_to_all_each(self._received, self._sent, group, async_op)
            if self._layout.packed:
                whole = self._input.view(-1)
                handles += _collectives.reduce_scatter(self._output, whole, group, async_op)
            if self._layout.scalars:
                handles.append(dist.all_reduce(self._scalars, group=group, async_op=async_op))
        return handles

    def finish(self) -> None:
        """Add this rank's rows of each mean to its gradient."""
        layout = self._layout
        # Free the inputs first, so that new gradient shards can take their memory.
        del self._sent
        if layout.packed:
            del self._input

        unwanted = self._find_unwanted()
        if layout.packed:
            self._deliver_packed(unwanted)
        if layout.direct:
            received = self._received[: len(layout.direct)]
            _deliver_sums(self._job, layout.direct, received, layout.sum_ranks, unwanted)

    def _find_unwanted(self) -> set[ShardedParam]:
        """The parameters that no rank has used, or that have been frozen since their forward."""
        layout = self._layout
        used: list[float] | tuple[bool, ...] = self._used
        if not all(used):  # See Note [Unused parameters].
            start = layout.starts[-1]
            flags = self._output[start:] if layout.packed else self._received[-1].sum(0)
            used = flags[: len(used)].tolist()
        pairs = zip(layout.params, used, strict=True)
        return {param for param, by_any in pairs if not (by_any and param.master.requires_grad)}

    def _deliver_packed(self, unwanted: set[ShardedParam]) -> None:
        job = self._job
        layout = self._layout
        if layout.scalars:
            places = [self._output[cells] for cells in layout.scalars]
            torch._foreach_copy_(places, self._scalars.split([len(place) for place in places]))

        masters = [_dtensor.shard_in(param.master) for param in layout.packed]
        means = [
            self._output[start : start + master.numel() * (2 if master.is_complex() else 1)]
            for master, start in zip(masters, layout.starts, strict=False)
        ]
        if any(master.dtype is torch.bfloat16 for master in masters):
            # Every gradient gets memory of its own. One view would keep the whole fp32 buffer.
            _deliver_sums(job, layout.packed, means, layout.round_to_masters, unwanted)
            return

        # The output is in the masters' dtype already, so a first gradient is just a view of it.
        totals = []
        terms = []
        for param, master, mean in zip(layout.packed, masters, means, strict=True):
            if param in unwanted:
                continue
            if mean.dtype != master.dtype or master.ndim != 1:
                mean = mean.view(master.dtype).view_as(master)
            total = job.shard_of(param)
            if total is None:
                job.set_shard(param, mean)
            else:
                totals.append(total)
                terms.append(mean)
        if totals:
            torch._foreach_add_(totals, terms)


class _SingleRankWork(Work):
    """With nothing to send, all the work is in `finish`."""

    def __init__(
        self, job: GradJob, kernels: KernelSet, kept: dict[tuple[object, ...], Callable[..., None]]
    ) -> None:
        self._job = job
        self._kernels = kernels
        self._kept = kept

    def prepare(self) -> None:
        grads = self._job.whole_grads
        self._job.whole_grads = {}
        self._grads = {
            param: dense(grad)
            for param, grad in grads.items()
            if grad is not None and param.master.requires_grad
        }

    def launch(self, async_op: bool) -> Handles:
        return []

    def finish(self) -> None:
        if not self._grads:
            return
        # A kernel serves one list of shapes and dtypes.
        key = tuple([(param, grad.dtype) for param, grad in self._grads.items()])
        if key not in self._kept:
            if len(self._kept) == _LOCAL_KERNELS:
                self._kept.clear()
            spec = GradSumSpec(1, 1 / self._job.mesh.batches)
            self._kept[key] = partial(self._kernels[GRAD_SUM], spec)
        grads = list(self._grads.values())
        _deliver_sums(self._job, list(self._grads), grads, self._kept[key], unwanted=set())


def _deliver_sums(
    job: GradJob,
    params: list[ShardedParam],
    terms: list[torch.Tensor],
    kernel: Callable[..., None],
    unwanted: set[ShardedParam],
) -> None:
    """Have `kernel` add each parameter's `terms` to its gradient, or write them to a new one."""
    shards = []
    adds = []
    for param in params:
        shard = None if param in unwanted else job.shard_of(param)
        adds.append(shard is not None)
        if shard is None:
            # The kernel writes to every parameter of its table, so an unwanted one needs room too.
            shard = torch.empty_like(_dtensor.shard_in(param.master), device=job.mesh.device)
            if param not in unwanted:
                job.set_shard(param, shard)
        elif not shard.is_contiguous():  # The user has assigned this gradient.
            shard = shard.contiguous()
            job.set_shard(param, shard)
        shards.append(as_real(shard) if param.dtype.is_complex else shard)
    kernel(terms, shards, adds)


def _as_sent(grad: torch.Tensor | None, param: ShardedParam, device: torch.device) -> torch.Tensor:
    """Return a direct gradient in the dtype that all ranks send. Usually it is `grad` itself."""
    if grad is None:
        return torch.zeros(param.shape, dtype=param.dtype, device=device)
    if grad.dtype == param.dtype and not grad.is_sparse and grad.is_contiguous():
        return grad
    return dense(grad).to(param.dtype)


@lru_cache(maxsize=256)
def used_flags(used: tuple[bool, ...], copies: int, device: torch.device) -> torch.Tensor:
    """Return `copies` rows of flags on the device. The cache saves a usual step their upload."""
    return torch.tensor([used] * copies, dtype=torch.float32, device=device)
