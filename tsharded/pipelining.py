"""A sharded stage for the schedules of `torch.distributed.pipelining`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh

from tsharded.api import no_sync
from tsharded.hooks import runtimes_in
from tsharded.ranks import along
from tsharded.stages import Stage

__all__ = ["PipelineStage"]


class PipelineStage(pipelining.PipelineStage):
    """torch's `PipelineStage`, with the same arguments, for a module that has been sharded.

    Weights are gathered once and gradients reduced once in each step of the schedule. From now
    on, gradient norms, `save`, `load` and `export` span all stages.
    """

    def __init__(self, submodule: nn.Module, *args: Any, **kwargs: Any) -> None:
        self._runtimes = runtimes_in(submodule, "pipelining.PipelineStage")
        super().__init__(submodule, *args, **kwargs)
        group: Any = self.group or dist.group.WORLD
        for runtime in self._runtimes:
            shared = set(runtime.ranks.crowd.members()) & set(dist.get_process_group_ranks(group))
            if len(shared) > 1:
                raise ValueError(
                    f"ranks {sorted(shared)} run different stages, but this one is sharded over "
                    "them. Give tsharded.shard a `mesh` without the pipeline's dimension, and give "
                    "that dimension's group to PipelineStage."
                )
        device = self._runtimes[0].ranks.device
        ranks = along(DeviceMesh.from_group(group, device.type), device)
        Stage(self.stage_index, self.num_stages, ranks).mark(submodule.parameters())

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Any:
        with self._keeping_weights():
            return super().forward_maybe_with_nosync(*args, **kwargs)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        if not self.has_backward and fwd_chunk_id + 1 == self.chunks:
            self._free_weights()
        return output

    def backward_maybe_with_nosync(
        self, backward_type: str, bwd_kwargs: dict[str, Any], last_backward: bool = False
    ) -> Any:
        if backward_type != "full":
            raise RuntimeError(
                "this schedule splits backward into a part for inputs and one for weights, which "
                "sharded stages cannot do. Use the GPipe, 1F1B or interleaved 1F1B schedule."
            )
        with ExitStack() as stack:
            stack.enter_context(self._keeping_weights())
            if not last_backward:  # The last one's reductions overlap its compute.
                stack.enter_context(no_sync(self.submod))
            result = super().backward_maybe_with_nosync(backward_type, bwd_kwargs, last_backward)
        if last_backward:
            self._free_weights()
        return result

    def perform_reduce_grad(self, grad_scale_factor: int) -> None:
        self._free_weights()
        for runtime in self._runtimes if self.has_backward else ():
            if not runtime.syncing and grad_scale_factor != 1:
                raise RuntimeError(
                    "the schedule would scale gradients that tsharded.no_sync still holds. Run "
                    "it outside that block, or build it with scale_grads=False."
                )
            runtime.finish_gradients(succeeded=True)
        super().perform_reduce_grad(grad_scale_factor)

    def clear_runtime_states(self) -> None:
        self._free_weights()  # The last step may have ended in an error.
        super().clear_runtime_states()

    @contextmanager
    def _keeping_weights(self) -> Iterator[None]:
        for runtime in self._runtimes:
            runtime.keeping = True
        try:
            yield
        finally:
            for runtime in self._runtimes:
                runtime.keeping = False

    def _free_weights(self) -> None:
        for runtime in self._runtimes:
            runtime.drop_recent()
