"""How many tokens the routers send to each expert, for `stats`.

Counting takes a kernel in each layer, so it does not start until `stats` has first been called.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tsharded._compat import _autograd
from tsharded.comm.mesh import ShardMesh
from tsharded.hooks.module import state_of
from tsharded.interop._experts import is_experts


class _Counter:
    """Stands in front of the calls of one layer of experts."""

    def __init__(self, experts: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.tokens = torch.zeros(experts, dtype=torch.int64, device=device)

    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = method(*args, **kwargs)
        if _autograd.running_backward() is None:  # A recomputation would count them again.
            chosen = (args[1] if len(args) > 1 else kwargs["top_k_index"]).flatten()
            self.tokens.index_add_(0, chosen, self.tokens.new_ones(()).expand(len(chosen)))
        return output


def expert_load(model: nn.Module, mesh: ShardMesh) -> dict[str, list[int]]:
    """By layer, each expert's tokens on all ranks since the last call. All ranks must call it."""
    counters = {}
    for path, module in model.named_modules():
        state = state_of(module)
        if state is not None and is_experts(module):
            if not isinstance(state.interceptor, _Counter):
                state.intercept(_Counter(vars(module)["num_experts"], mesh.device))
            assert isinstance(state.interceptor, _Counter)
            counters[path] = state.interceptor.tokens
    if not counters:
        return {}
    totals = torch.cat(list(counters.values()))
    torch._foreach_zero_(list(counters.values()))
    for axis in (mesh.shard, mesh.replicate):  # Tensor-parallel ranks have the same tokens.
        if axis is not None and not axis.is_trivial:
            dist.all_reduce(totals, group=axis.group)
    layers = totals.cpu().split([len(each) for each in counters.values()])
    return {path: tokens.tolist() for path, tokens in zip(counters, layers, strict=True)}
