"""Gathers an embedding or a head when the model reads its weight without calling it.

`units="auto"` takes these out of the root, but fused losses expect to find them whole anywhere.
"""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import nn

from tsharded._compat import _dynamo, _modules, _tensors
from tsharded.hooks.autograd import UnitCall, current_backward
from tsharded.pytree import map_tensors
from tsharded.runtime.runtime import Phase, Runtime
from tsharded.runtime.unit import Unit
from tsharded.shards.operation import Operation
from tsharded.weights.tensor import DESCRIPTIONS, name_of, run


class LazyParameters(dict[str, Any]):
    """Takes the place of the dict in which a module looks up its parameters."""

    owner: tuple[Runtime, Unit] | None = None

    @_dynamo.skip_all
    def __getitem__(self, name: str) -> Any:
        """Serves `module.weight`. Within a forward, it gathers until the end of the pass."""
        if self.owner is not None and self.owner[1].user is None:
            if torch.compiler.is_dynamo_compiling():
                _dynamo.break_graph()
            runtime, unit = self.owner
            phase = runtime.phase
            if phase is Phase.RECOMPUTE:
                current_backward(runtime)  # No hook may have started its pass yet.
            # In any other part of a backward it is a hook that asks, and that wants the master.
            if phase in (Phase.FORWARD, Phase.RECOMPUTE):
                call = UnitCall(runtime, unit, manual=True)
                call.pre_forward()
                runtime.at_pass_end.callback(call.post_forward)
        return super().__getitem__(name)

    @_dynamo.skip_all
    def items(self) -> Any:
        """Serves `parameters()`. Most callers want only a dtype or a device, so gather nothing."""
        if self.owner is None or self.owner[1].user is not None:
            return super().items()
        if torch.compiler.is_dynamo_compiling():
            _dynamo.break_graph()
        runtime, unit = self.owner
        if runtime.phase is not Phase.FORWARD:
            return super().items()
        dtypes = {id(param.master): param.dtype for param in unit.params}
        return [
            (name, _Pending.of(self, name, master, dtypes[id(master)], unit.mesh.device))
            if id(master) in dtypes
            else (name, master)
            for name, master in super().items()
        ]


class _Pending(torch.Tensor):
    """Describes a gathered weight, and gathers it only if its values are needed."""

    _source: tuple[LazyParameters, str]

    @staticmethod
    def of(
        holder: LazyParameters,
        name: str,
        master: torch.Tensor,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "_Pending":
        pending = torch.empty((), dtype=dtype, device=device).expand(master.shape).detach()
        pending.requires_grad = master.requires_grad and not torch.is_inference_mode_enabled()
        pending.__class__ = _Pending
        vars(pending).update(_source=(holder, name))
        return pending  # type: ignore[return-value]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def gathered(tensor: torch.Tensor) -> torch.Tensor:
            return tensor._source[0][tensor._source[1]] if type(tensor) is cls else tensor

        name = name_of(func)
        if name in DESCRIPTIONS or name.startswith("new"):
            with _tensors.no_torch_function():
                return func(*args, **kwargs or {})
        args, kwargs = map_tensors(gathered, (args, kwargs or {}))
        if func.__name__ == "__get__":  # `func` would miss the gathered weight's own attributes.
            return getattr(args[0], name)
        if func.__name__ == "__set__":
            return setattr(args[0], func.__self__.__name__, args[1])
        with _tensors.no_torch_function():
            return run(Operation(func, args, kwargs), watched=False)


def prepare(modules: Iterable[nn.Module]) -> None:
    """Give `modules` their lazy dicts. Call this before the units, which refer to those, exist."""
    for module in modules:
        _modules.set_own_parameters(module, LazyParameters(_modules.own_parameters(module)))


def connect(module: nn.Module, runtime: Runtime, unit: Unit) -> None:
    cast(LazyParameters, _modules.own_parameters(module)).owner = runtime, unit
