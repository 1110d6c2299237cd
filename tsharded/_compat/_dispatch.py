"""Private or version-dependent API of torch's dispatch, most of it for the planner."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

M = TypeVar("M", bound=DispatchMode)

Operator = torch._ops.OpOverload

aten = torch.ops.aten
GROUPED_MM = aten._grouped_mm.default

no_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction

# Calls a function with the function mode still on inside it.
# Until torch 2.14 at the latest, this may be None: 2.11 lacks it.
redispatch: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)

# Until torch 2.14, memory-efficient attention takes no grouped queries. Only the numbers are
# compared, since the whole version would put the nightly builds of 2.14 before that release.
GROUPED_QUERIES_NEED_FLASH = tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14)


class LoneMesh(DeviceMesh):
    """The first rank's view of a mesh, for which torch knows no process group."""

    def __init__(self, group: Any) -> None:
        ranks = torch.arange(group.size())
        # DTensor's caches swap a mesh for an equal one. This name keeps them from handing the
        # planner's mesh to a real model, or one simulated axis to another.
        names = (f"simulated, {group.stride} apart",)
        super().__init__("cpu", ranks, mesh_dim_names=names, _init_backend=False, _rank=0)
        self._coordinate_on_dim = (0,)
        self._group = group

    def get_group(self, mesh_dim: Any = None) -> Any:
        return self._group


def backward(loss: torch.Tensor) -> None:
    """Run backward with the current function mode still on.

    `loss.backward()` would turn the mode off, also for the forwards that backward recomputes.
    """
    engine: Any = torch.autograd.Variable._execution_engine
    grads = (torch.ones_like(loss),)
    engine.run_backward(
        (loss,), grads, False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def dispatch_mode(kind: type[M]) -> M:
    """Return the active dispatch mode of this class."""
    return next(mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, kind))


def inferring_shapes() -> bool:
    """Whether DTensor is trying an operator on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def named_arguments(func: Operator, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs


@cache
def written_arguments(func: Operator) -> list[str]:
    """Name the arguments that an operator writes to."""
    return [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]


@cache
def only_reshapes(func: Operator) -> bool:
    return func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags


def flash_attention(*args: Any, scale: float | None) -> torch.Tensor:
    """Run flash attention on a query, key, value, dropout probability and `is_causal`."""
    return aten._scaled_dot_product_flash_attention(*args, scale=scale)[0]


def efficient_attention(*args: Any, scale: float | None) -> torch.Tensor:
    """Run memory-efficient attention. It takes a bias after the value, unlike `flash_attention`."""
    return aten._scaled_dot_product_efficient_attention(*args[:4], True, *args[4:], scale=scale)[0]


def try_flash_attention_first(device: torch.device) -> None:
    """Put flash attention before cuDNN's for good. cuDNN still takes what flash refuses: masks."""
    # A process's first attention on a GPU sets the default order, over any that was set before.
    heads = torch.zeros(1, 1, 8, 8, device=device)
    torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
    flash = torch.nn.attention.SDPBackend.FLASH_ATTENTION.value
    others = [backend for backend in torch._C._get_sdp_priority_order() if backend != flash]
    torch._C._set_sdp_priority_order([flash, *others])
