"""One all-reduce that replaces a unit's gradient shards by their mean over the replicas.

Whatever `.grad` held after the last average is the same on every replica, and so is its own mean.
That is why the average can be put off for any number of backwards, with no memory of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from tsharded._compat import _dtensor
from tsharded.comm.mesh import MeshAxis
from tsharded.params.param import ShardedParam, as_real
from tsharded.runtime.layout import pack
from tsharded.runtime.reduce_scatter import dense, flags_of
from tsharded_kernels.registry import KernelSet


class Average:
    def __init__(
        self,
        shards: dict[ShardedParam, torch.Tensor | None],
        hand_over: Callable[[ShardedParam, torch.Tensor], None],
        replicas: MeshAxis,
    ) -> None:
        """`hand_over` is given the gradients that only other replicas had."""
        self.shards, self.hand_over, self._replicas = shards, hand_over, replicas

    def pack(self, kernels: KernelSet) -> int:
        """Returns the bytes of the buffer."""
        device = self._replicas.device
        sizes = [as_real(_dtensor.shard_in(param.master)).numel() for param in self.shards]
        self._layout = pack(tuple(((size,), 4) for size in (*sizes, len(sizes))), 1)
        self._buffer = torch.empty(self._layout.size // 4, dtype=torch.float32, device=device)
        terms = [None if shard is None else dense(shard) for shard in self.shards.values()]
        terms.append(flags_of(tuple(term is not None for term in terms), 1, device))
        kernels.grad_pack(terms, self._layout.spans, 1 / self._replicas.size, self._buffer[None])
        return self._layout.size

    def reduce(self, async_op: bool) -> list[Any]:
        return [dist.all_reduce(self._buffer, group=self._replicas.group, async_op=async_op)]

    def unpack(self) -> None:
        *means, flags = (
            self._buffer[span.offset // 4 :][: span.total // 4] for span in self._layout.spans
        )
        # Only a replica that lacks a gradient waits for the device.
        lacks = any(shard is None for shard in self.shards.values())
        used = flags.tolist() if lacks else [True] * len(means)
        targets, sources = [], []
        for (param, shard), mean, wanted in zip(self.shards.items(), means, used, strict=True):
            if shard is None and wanted and param.master.requires_grad:
                self.hand_over(param, shard := torch.empty_like(_dtensor.local(param.master)))
            if shard is not None:
                targets.append(as_real(shard))
                sources.append(mean.view_as(targets[-1]))
        if targets:
            torch._foreach_copy_(targets, sources)
