"""What the calls of one module need besides their weights. It is settled once, by `shard`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from tsharded._compat import _autograd
from tsharded.config.options import Precision
from tsharded.hooks.inputs import InputMover, call_on
from tsharded.precision.casts import DTYPES, Casts, call_in_fp32, has_statistics, is_torch_layer
from tsharded.precision.function_mode import MixedDtypeMode
from tsharded.runtime.unit import Unit

Method = Callable[..., Any]


@dataclass(frozen=True)
class ModulePolicy:
    device: torch.device
    compute_dtype: torch.dtype
    is_unit: bool
    holds_weights: bool  # It is a unit, or has parameters of its own.
    may_keep_tensors: bool  # Its forward may leave one in an attribute, as an auxiliary loss.
    only_looks_up: bool  # It is a unit and a plain embedding, whose backward reads no weight.
    runs_in_fp32: bool  # It has running statistics.
    moves_inputs: bool  # It is the root, and may be given inputs that are still on the CPU.
    casts: Casts | None

    @classmethod
    def of(
        cls,
        module: nn.Module,
        path: str,
        needs: Sequence[Unit],
        precision: Precision,
        device: torch.device,
        mode: MixedDtypeMode,
    ) -> Self:
        is_unit = not path or any(unit.path == path for unit in needs)
        gathered_in = {param.dtype for unit in needs for param in unit.params}
        return cls(
            device=device,
            compute_dtype=DTYPES[precision.compute],
            is_unit=is_unit,
            holds_weights=is_unit or next(module.parameters(recurse=False), None) is not None,
            may_keep_tensors=not is_torch_layer(module),
            only_looks_up=is_unit and type(module).forward is nn.Embedding.forward,
            runs_in_fp32=has_statistics(module),
            moves_inputs=precision.cast_inputs and not path and device.type != "cpu",
            casts=Casts(module, mode, device, gathered_in) if precision.cast_inputs else None,
        )

    @property
    def is_plain(self) -> bool:
        """Whether a call inside its unit's forward has nothing to convert or move, as a rule."""
        if self.is_unit or self.runs_in_fp32 or self.moves_inputs:
            return False
        return self.casts is None or self.casts.is_plain

    def wrap(
        self, module: nn.Module, method: Method, outermost: bool, converting: bool, compiled: bool
    ) -> Method:
        """Return `method` with the conversions and moves around it.

        `converting` says whether the caller was running under the model's `MixedDtypeMode`.
        """
        if self.runs_in_fp32:
            method = partial(call_in_fp32, module, self.compute_dtype, method)
        if self.casts is not None:
            inherited = None if outermost or self.is_unit else converting
            method = partial(self.casts.run, inherited, outermost, compiled, method)
        if self.moves_inputs:
            return partial(call_on, self.device, False, method)
        if InputMover.put_back and _autograd.running_backward() is not None:
            return partial(call_on, self.device, True, method)
        return method

    def trace(self, module: nn.Module, method: Method, args: Any, kwargs: Any) -> Any:
        """Call `method` with the conversions that can be part of a compiled graph."""
        if self.runs_in_fp32:
            method = partial(call_in_fp32, module, self.compute_dtype, method)
        if self.casts is not None:
            return self.casts.trace(method, args, kwargs)
        return method(*args, **kwargs)
