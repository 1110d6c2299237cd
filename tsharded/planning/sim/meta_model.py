"""A copy of the model on the meta device, with most blocks of each run left out."""

import copy
import glob
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tsharded._compat._modules import own_buffers, own_parameters
from tsharded.config.options import Precision
from tsharded.fp8.select import Fp8Selection
from tsharded.params.keep_fp32 import Fp32Params
from tsharded.planning.sim.constants import is_small
from tsharded.planning.sim.dispatch_mode import META, SimulatedDevice
from tsharded.planning.sim.repeated_blocks import BlockBoundaries, RepeatedBlocks, Skipped
from tsharded.pytree import find_tensors


class MetaModel:
    def __init__(
        self, model: nn.Module, runs: Sequence[RepeatedBlocks], device: SimulatedDevice
    ) -> None:
        self._memo: dict[int, Any] = {}
        outputs: list[list[Any]] = [[] for _ in runs]
        for run, output in zip(runs, outputs, strict=True):
            for block in run.skipped:
                self._memo[id(block)] = Skipped(block, output, block is run.skipped[-1])
        self._kept = dict.fromkeys(self._modules(model))
        for module in self._kept:
            self._share(module, device)
        self.model = copy.deepcopy(model, self._memo)
        if not model.training:  # As `from_pretrained` leaves it.
            self.model.train()

        self.marks = []
        self.copies: dict[nn.Module, int] = {}  # Of the modules that stand for skipped ones.
        for run, output in zip(runs, outputs, strict=True):
            own = RepeatedBlocks(run.period, *map(self.of, run[1:]))
            self.marks.append(BlockBoundaries(own, output, device.timeline))
            self.copies |= {m: 1 + run.times for block in own.repeated for m in block.modules()}

    def of(self, original: Any) -> Any:
        """The copy of a module, or of each of a list."""
        if isinstance(original, list):
            return list(map(self.of, original))
        return self._memo[id(original)]

    def kept(self, modules: Any) -> list[nn.Module]:
        return [self.of(module) for module in modules if module in self._kept]

    def precision(self, precision: Precision, kept: Fp32Params, choice: Fp8Selection) -> Precision:
        """With the weights in fp32, and the layers in fp8, that the whole model would have."""
        paths = [path for path, _ in self.model.named_parameters(remove_duplicate=False)]
        in_fp32 = [glob.escape(path) for path in paths if path in kept.declared]
        precision = replace(precision, keep_fp32=in_fp32)
        if precision.fp8 is None:
            return precision
        chosen = self.kept(choice.layers)
        others = [m for m in self.kept(choice.reasons) if hasattr(m, "weight")]
        return replace(precision, fp8_include=chosen, fp8_exclude=others)

    def _modules(self, module: nn.Module) -> Iterator[nn.Module]:
        if id(module) not in self._memo:
            yield module
            for child in module.children():
                yield from self._modules(child)

    def _share(self, module: nn.Module, device: SimulatedDevice) -> None:
        """Keep `deepcopy` from copying any of the module's large tensors."""
        for param in own_parameters(module).values():
            if param is not None and id(param) not in self._memo:
                twin = nn.Parameter(torch.empty_like(param, device=META), param.requires_grad)
                vars(twin).update(vars(param))
                self._memo[id(param)] = twin
        for buffer in own_buffers(module).values():
            if buffer is not None and id(buffer) not in self._memo:
                self._memo[id(buffer)] = device.upload(buffer)
        others = [value for name, value in vars(module).items() if name != "_modules"]
        for tensor in find_tensors(others):
            if id(tensor) not in self._memo:
                on_host = tensor.is_cpu and is_small(tensor)  # `shard` would leave it there.
                self._memo[id(tensor)] = (
                    tensor.detach().clone() if on_host else device.upload(tensor)
                )
