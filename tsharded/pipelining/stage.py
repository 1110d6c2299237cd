"""A sharded stage for the schedules of `torch.distributed.pipelining`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh

from tsharded.api import no_sync
from tsharded.comm.mesh import MeshAxis
from tsharded.hooks.module import runtimes_in
from tsharded.params.pipeline_stage import Stage
from tsharded.pipelining.ties import Ties, as_name_groups

# By the name of the pipeline's process group.
_latest: "WeakValueDictionary[str, _OwnStages]" = WeakValueDictionary()


class _OwnStages:
    """This rank's stages of one pipeline. An interleaved schedule has several, made one by one."""

    def __init__(self, axis: MeshAxis, count: int) -> None:
        self.axis = axis
        self.count = count
        self.modules: dict[int, nn.Module] = {}
        self.tied: list[tuple[str, ...]] | None = None
        self.ties: Ties | None = None  # From the first step on, when weights have been loaded.
        self.reduced: set[int] = set()  # The stages whose gradients are complete in this step.

    @classmethod
    def join(cls, stage: Stage, module: nn.Module) -> "_OwnStages":
        name = stage.axis.group.group_name
        own = _latest.get(name)
        if own is None or own.ties or own.count != stage.count or stage.index in own.modules:
            own = _latest[name] = cls(stage.axis, stage.count)
        own.modules[stage.index] = module
        return own


class PipelineStage(pipelining.PipelineStage):
    """torch's `PipelineStage`, with the same arguments, for a module that has been sharded.

    Weights are gathered once and gradients reduced once in each step of the schedule. From now
    on, gradient norms, `save`, `load` and `export` span all stages.

    Args:
        tied: Groups of parameter names, the same on every stage. Each group trains as one weight,
            from the values of its first stage. By default, a transformers model's embedding and
            head if its config ties them.
    """

    def __init__(
        self,
        submodule: nn.Module,
        *args: Any,
        tied: Iterable[Iterable[str]] | None = None,
        **kwargs: Any,
    ) -> None:
        name_groups = as_name_groups(tied)
        self._runtimes = runtimes_in(submodule, "pipelining.PipelineStage")
        super().__init__(submodule, *args, **kwargs)
        group: Any = self.group or dist.group.WORLD
        for runtime in self._runtimes:
            shared = set(runtime.mesh.members()) & set(dist.get_process_group_ranks(group))
            if len(shared) > 1:
                raise ValueError(
                    f"ranks {sorted(shared)} run different stages, but this one is sharded over "
                    "them. Give tsharded.shard a `mesh` without the pipeline's dimension, and give "
                    "that dimension's group to PipelineStage."
                )
        device = self._runtimes[0].mesh.device
        axis = MeshAxis.of(DeviceMesh.from_group(group, device.type), device)
        stage = Stage(self.stage_index, self.num_stages, axis)
        stage.mark(submodule.parameters())
        self._own_stages = _OwnStages.join(stage, submodule)
        if name_groups is not None:
            self._own_stages.tied = name_groups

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
        if self._own_stages.ties is not None:
            self._own_stages.ties.before_backward()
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
        own = self._own_stages
        # Under `no_sync`, the step that completes the gradients also sums them.
        if self.has_backward and all(each.syncing and each.averaging for each in self._runtimes):
            own.reduced.add(self.stage_index)
            if own.ties is not None and len(own.reduced) == len(own.modules):
                own.ties.sum_gradients()

    def clear_runtime_states(self) -> None:
        self._free_weights()  # The last step may have ended in an error.
        own = self._own_stages
        own.reduced.clear()
        if own.ties is None:
            own.ties = Ties(own.modules, own.axis, own.tied)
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
