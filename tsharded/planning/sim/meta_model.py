"""A copy of the model on the meta device, with most repeated blocks left out."""

import copy
import glob
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tsharded._compat._modules import own_buffers, own_parameters
from tsharded.config.options import Precision
from tsharded.fp8.select import Fp8Selection
from tsharded.interop._experts import is_experts
from tsharded.params.keep_fp32 import Fp32Params
from tsharded.planning.sim.constants import is_small
from tsharded.planning.sim.dispatch_mode import META, SimulatedDevice
from tsharded.planning.sim.repeated_blocks import BlockBoundaries, RepeatedBlocks, SkippedBlock
from tsharded.pytree import find_tensors


class MetaModel:
    """See Note [Skipped blocks].

    Attributes:
        model: The copy.
        copies: For the modules that stand for skipped ones: how many in all, with themselves.
    """

    def __init__(
        self, model: nn.Module, stacks: Sequence[RepeatedBlocks], device: SimulatedDevice
    ) -> None:
        # `deepcopy`'s memo, by the `id` of an original. What is put here first is not copied.
        self._memo: dict[int, Any] = {}
        last_outputs: list[list[Any]] = [[] for _ in stacks]
        for stack, last_output in zip(stacks, last_outputs, strict=True):
            for block in stack.skipped:
                is_last = block is stack.skipped[-1]
                self._memo[id(block)] = SkippedBlock(block, last_output, is_last)
        self._simulated = dict.fromkeys(self._modules_not_skipped(model))  # An ordered set.
        for module in self._simulated:
            self._replace_tensors(module, device)
        self.model = copy.deepcopy(model, self._memo)
        if not model.training:  # As `from_pretrained` leaves it.
            self.model.train()

        self._boundaries = []
        self.copies: dict[nn.Module, int] = {}
        for stack, last_output in zip(stacks, last_outputs, strict=True):
            own = self._copy_of_stack(stack)
            self._boundaries.append(BlockBoundaries(own, last_output, device.timeline))
            for block in own.second_period:
                self.copies |= dict.fromkeys(block.modules(), 1 + stack.skipped_periods)

    def counterparts(self, originals: Iterable[nn.Module]) -> list[nn.Module]:
        """The copies of those of `originals` that are not skipped."""
        return [self._memo[id(module)] for module in originals if module in self._simulated]

    def precision(self, precision: Precision, fp32: Fp32Params, fp8: Fp8Selection) -> Precision:
        """Spell out which of the copy's weights are in fp32, and which of its layers in fp8.

        The choice must be the whole model's. Made again on fewer blocks, it could differ.
        """
        paths = [path for path, _ in self.model.named_parameters(remove_duplicate=False)]
        in_fp32 = [glob.escape(path) for path in paths if path in fp32.named]
        precision = replace(precision, keep_fp32=in_fp32)
        if precision.fp8 is None:
            return precision
        included = self.counterparts(fp8.layers)
        in_bf16 = self.counterparts(fp8.reasons)
        excluded = [layer for layer in in_bf16 if hasattr(layer, "weight") or is_experts(layer)]
        return replace(precision, fp8_include=included, fp8_exclude=excluded)

    def repeat_periods(self) -> None:
        """Add the skipped blocks' work to the timeline. Call it after a step's last backward."""
        for boundaries in self._boundaries:
            boundaries.repeat_periods()

    def _copy_of_stack(self, stack: RepeatedBlocks) -> RepeatedBlocks:
        return RepeatedBlocks(
            stack.period,
            boundaries=[self._memo[id(block)] for block in stack.boundaries],
            second_period=[self._memo[id(block)] for block in stack.second_period],
            last_simulated=self._memo[id(stack.last_simulated)],
            skipped=[self._memo[id(block)] for block in stack.skipped],
        )

    def _modules_not_skipped(self, module: nn.Module) -> Iterator[nn.Module]:
        if id(module) not in self._memo:
            yield module
            for child in module.children():
                yield from self._modules_not_skipped(child)

    def _replace_tensors(self, module: nn.Module, device: SimulatedDevice) -> None:
        """Put meta tensors into the memo, so that `deepcopy` copies none of the large ones."""
        for param in own_parameters(module).values():
            if param is not None and id(param) not in self._memo:
                meta = nn.Parameter(torch.empty_like(param, device=META), param.requires_grad)
                vars(meta).update(vars(param))
                self._memo[id(param)] = meta
        for buffer in own_buffers(module).values():
            if buffer is not None and id(buffer) not in self._memo:
                self._memo[id(buffer)] = device.upload(buffer)
        attributes = [value for name, value in vars(module).items() if name != "_modules"]
        for tensor in find_tensors(attributes):
            if id(tensor) in self._memo:
                continue
            if tensor.is_cpu and is_small(tensor):  # `shard` would leave it on the host.
                self._memo[id(tensor)] = tensor.detach().clone()
            else:
                self._memo[id(tensor)] = device.upload(tensor)
