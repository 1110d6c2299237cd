"""A sharded stage for the schedules of `torch.distributed.pipelining`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh

from tsharded.comm.mesh import MeshAxis
from tsharded.config.compatibility import check_context_parallel
from tsharded.hooks.contexts import no_sync
from tsharded.hooks.module import runtimes_in
from tsharded.params.pipeline_stage import Stage
from tsharded.pipelining.ties import Ties, as_name_groups

# The pipeline whose stages are being made, by the name of its process group.
_latest: "WeakValueDictionary[str, _LocalStages]" = WeakValueDictionary()


class _LocalStages:
    """This rank's stages of one pipeline. An interleaved schedule has several, made one by one."""

    def __init__(self, axis: MeshAxis, count: int) -> None:
        self.axis = axis
        self.count = count
        self.modules: dict[int, nn.Module] = {}
        self.tied: list[tuple[str, ...]] | None = None
        # Found in the first step, since weights may still be loaded after the stages are made.
        self.ties: Ties | None = None
        self.reduced: set[int] = set()  # The stages whose gradients are complete in this step.

    @classmethod
    def join(cls, stage: Stage, module: nn.Module) -> "_LocalStages":
        """Add `stage` to the pipeline that is being made on its group, or start a new one."""
        name = stage.axis.group.group_name
        local = _latest.get(name)
        if local is None or not local._has_room_for(stage):
            local = cls(stage.axis, stage.count)
            _latest[name] = local
        local.modules[stage.index] = module
        return local

    def _has_room_for(self, stage: Stage) -> bool:
        has_run = self.ties is not None
        return not has_run and self.count == stage.count and stage.index not in self.modules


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
        for runtime in self._runtimes:
            check_context_parallel(runtime.options.context_parallel, "pipeline parallelism")
        super().__init__(submodule, *args, **kwargs)
        group = self.group or dist.group.WORLD
        assert group is not None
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
        self._local_stages = _LocalStages.join(stage, submodule)
        if name_groups is not None:
            self._local_stages.tied = name_groups

    # The schedules call these methods, which torch does not document.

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
        if self._local_stages.ties is not None:
            self._local_stages.ties.before_backward()
        with ExitStack() as stack:
            stack.enter_context(self._keeping_weights())
            # Only the last microbatch reduce-scatters, which then overlaps its backward.
            if not last_backward:
                stack.enter_context(no_sync(self.submod))
            result = super().backward_maybe_with_nosync(backward_type, bwd_kwargs, last_backward)
        if last_backward:
            self._free_weights()
        return result

    def perform_reduce_grad(self, grad_scale_factor: int) -> None:
        self._free_weights()
        if self.has_backward:
            self._finish_gradients(grad_scale_factor)
        super().perform_reduce_grad(grad_scale_factor)
        if self.has_backward:
            self._sum_tied_gradients()

    def _finish_gradients(self, grad_scale_factor: int) -> None:
        for runtime in self._runtimes:
            if not runtime.reduces_grads and grad_scale_factor != 1:
                raise RuntimeError(
                    "the schedule would scale gradients that tsharded.no_sync still holds. Run "
                    "it outside that block, or build it with scale_grads=False."
                )
            runtime.finish_gradients(succeeded=True)

    def _sum_tied_gradients(self) -> None:
        local = self._local_stages
        # Under `no_sync` the gradients are incomplete. The step that completes them sums them.
        if all(each.reduces_grads and not each.postpones for each in self._runtimes):
            local.reduced.add(self.stage_index)
            if local.ties is not None and len(local.reduced) == len(local.modules):
                local.ties.sum_gradients()

    def clear_runtime_states(self) -> None:
        self._free_weights()  # The last step may have ended in an error.
        local = self._local_stages
        local.reduced.clear()
        if local.ties is None:
            local.ties = Ties(local.modules, local.axis, local.tied)
        super().clear_runtime_states()

    @contextmanager
    def _keeping_weights(self) -> Iterator[None]:
        """Keep weights gathered for the next microbatch, until `_free_weights`."""
        with ExitStack() as stack:
            for runtime in self._runtimes:
                stack.enter_context(runtime.cache.keep_gathered())
            yield

    def _free_weights(self) -> None:
        for runtime in self._runtimes:
            runtime.cache.end_reuse()
