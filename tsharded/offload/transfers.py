"""The copies between masters in host memory and the rest of a step on the device."""

from collections.abc import Sequence

import torch

from tsharded._compat import _tensors
from tsharded.comm.streams import Handles
from tsharded.offload.cpu_mesh import guard_grad
from tsharded.runtime.transfer import (
    Context,
    GatherJob,
    GatherTransfer,
    GradJob,
    GradTransfer,
    Work,
)

UPLOAD = "upload"
DOWNLOAD = "download"


class Upload(GatherTransfer):
    """Goes before the all-gather, and copies a unit's masters to the device."""

    name = UPLOAD
    prepare_name = "stage"
    finish_name = "staged"
    uses_host_memory = True

    def new_work(self, job: GatherJob, context: Context) -> Work:
        return _UploadWork(job)


class Download(GradTransfer):
    """Ends the reduce chain, and copies a unit's gradient shards to the host."""

    name = DOWNLOAD
    prepare_name = "allocate_on_host"
    finish_name = "settle"
    uses_host_memory = True

    def new_work(self, job: GradJob, context: Context) -> Work:
        return _DownloadWork(job)

    def after_backward(self, masters: Sequence[torch.Tensor]) -> None:
        with _tensors.no_torch_function():
            for master in masters:
                guard_grad(master)


class CopyWork(Work):
    _sources: list[torch.Tensor]
    _targets: list[torch.Tensor]

    def launch(self, async_op: bool) -> Handles:
        """There are no handles: on a CPU, the copies are done when this returns."""
        for source, target in zip(self._sources, self._targets, strict=True):
            target.copy_(source, non_blocking=True)
        return []


class _UploadWork(CopyWork):
    def __init__(self, job: GatherJob) -> None:
        self._job = job

    def prepare(self) -> None:
        device = self._job.layout.mesh.device
        self._sources = self._job.shards()
        self._targets = [torch.empty_like(shard, device=device) for shard in self._sources]

    def finish(self) -> None:
        self._job.copies = self._targets

    def release(self) -> None:
        self._job.copies = None  # The next link has read them, and the job lives on.


class _DownloadWork(CopyWork):
    def __init__(self, job: GradJob) -> None:
        self._job = job

    def prepare(self) -> None:
        shards = self._job.shards
        self._job.shards = {}
        self._params = list(shards)
        self._sources = list(shards.values())
        self._targets = [
            param.allocate(shard.shape, shard.dtype) for param, shard in shards.items()
        ]

    def finish(self) -> None:
        """Add the copies to the gradients that the host has already."""
        job = self._job
        job.beside_masters = True
        for param, shard in zip(self._params, self._targets, strict=True):
            total = job.shard_of(param)
            if total is None:
                job.set_shard(param, shard)
            else:
                total += shard
