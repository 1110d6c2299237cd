"""HSDP: groups of ranks that each shard the whole model, and all-reduce their gradient shards.

Whatever `.grad` held after the last all-reduce is the same on every replica, and so is its own
mean. So the all-reduce can run on `.grad` itself, and can be postponed for any number of
microbatches without memory of its own.
"""

import torch
import torch.distributed as dist

from tsharded._compat import _dtensor
from tsharded.comm.streams import Handles
from tsharded.params.param import as_real
from tsharded.runtime.gradients import dense
from tsharded.runtime.layout import pack
from tsharded.runtime.reduce_scatter import FP32_BYTES, used_flags
from tsharded.runtime.transfer import Context, GradJob, GradTransfer, Work
from tsharded_kernels.fsdp.grad_pack import GRAD_PACK


class ReplicaAllReduce(GradTransfer):
    """Follows the reduce-scatter, and turns each gradient shard into its mean over the replicas."""

    name = "average"
    prepare_name = "pack_shards"
    finish_name = "unpack_shards"
    can_be_postponed = True

    def new_work(self, job: GradJob, context: Context) -> "ReplicaAllReduceWork":
        return ReplicaAllReduceWork(self, job, context)


class ReplicaAllReduceWork(Work):
    def __init__(self, transfer: ReplicaAllReduce, job: GradJob, context: Context) -> None:
        assert job.mesh.replicate is not None
        self._axis = job.mesh.replicate
        self._transfer = transfer
        self._job = job
        self._context = context
        self._params = job.params
        self._grads_differ = job.in_grad  # Between the replicas, until `finish`.
        if job.in_grad:
            earlier = transfer.postponed.pop(job.unit, {})
            self._params = list(earlier | dict.fromkeys(job.params))

    def prepare(self) -> None:
        """Copy the shards into one fp32 buffer, divided by the number of replicas."""
        doing = "averaging the gradients of {} over the replicas"
        self._context.tagger.announce_collective(doing, self._job.path, self._params)
        device = self._axis.device
        replicas = self._axis.size
        self._shards = [self._job.shard_of(param) for param in self._params]
        terms = [None if shard is None else dense(shard) for shard in self._shards]
        # See Note [Unused parameters] in reduce_scatter.py.
        terms.append(used_flags(tuple(term is not None for term in terms), 1, device))

        lengths = [as_real(_dtensor.shard_in(param.master)).numel() for param in self._params]
        lengths.append(len(self._params))
        layout = pack(tuple(((length,), FP32_BYTES) for length in lengths), 1)
        self._spans = layout.spans
        self._buffer = torch.empty(layout.size // FP32_BYTES, dtype=torch.float32, device=device)
        self._context.kernels[GRAD_PACK](terms, layout.spans, 1 / replicas, self._buffer[None])
        # A ring all-reduce is a reduce-scatter and an all-gather.
        self.bytes_sent = 2 * layout.size * (replicas - 1) // replicas

    def launch(self, async_op: bool) -> Handles:
        return [dist.all_reduce(self._buffer, group=self._axis.group, async_op=async_op)]

    def finish(self) -> None:
        """Copy the means back, and make the gradients that only other replicas had."""
        *means, flags = (
            self._buffer[span.offset // FP32_BYTES :][: span.total // FP32_BYTES]
            for span in self._spans
        )
        lacks_some = any(shard is None for shard in self._shards)
        used = flags.tolist() if lacks_some else [True] * len(means)
        targets = []
        sources = []
        for param, shard, mean, by_any in zip(self._params, self._shards, means, used, strict=True):
            if shard is None and by_any and param.master.requires_grad:
                shard = torch.empty_like(_dtensor.local(param.master), device=self._axis.device)
                self._job.set_shard(param, shard)
            if shard is not None:
                targets.append(as_real(shard))
                sources.append(mean.view_as(targets[-1]))
        if targets:
            torch._foreach_copy_(targets, sources)
        self._grads_differ = False

    def release(self) -> None:
        if self._grads_differ:  # An error came between. The next backward makes up for it.
            self._transfer.postpone(self._job.unit, self._params)
