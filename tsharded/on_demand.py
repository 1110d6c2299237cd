"""Gathers an embedding or a head when the model reads its weight without calling it.

`units="auto"` takes these out of the root, but fused losses expect to find them whole anywhere.
"""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import nn

from tsharded import _dynamo, _torch
from tsharded.call import Call
from tsharded.runtime import Runtime
from tsharded.unit import Unit


class OnDemand(dict[str, Any]):
    """Takes the place of the dict in which a module looks up its parameters."""

    owner: tuple[Runtime, Unit] | None = None

    @_dynamo.skip_all
    def __getitem__(self, name: str) -> Any:
        if self.owner is not None and self.owner[1].user is None:
            if torch.compiler.is_dynamo_compiling():
                _dynamo.break_graph()
            runtime, unit = self.owner
            # In backward only a recomputation has gradients on. A hook wants the master.
            computing = _torch.running_backward() is None or torch.is_grad_enabled()
            if runtime.depth and computing:
                # Nothing announces its uses in backward, so it is not tracked.
                runtime.at_pass_end.callback(Call(runtime, unit, unit.exact, tracked=False).finish)
        return super().__getitem__(name)


def prepare(modules: Iterable[nn.Module]) -> None:
    """Before the units are built."""
    for module in modules:
        _torch.set_own_parameters(module, OnDemand(_torch.own_parameters(module)))


def connect(module: nn.Module, runtime: Runtime, unit: Unit) -> None:
    cast(OnDemand, _torch.own_parameters(module)).owner = runtime, unit
