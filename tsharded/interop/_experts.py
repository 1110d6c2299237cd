"""transformers' registry of expert implementations, and the modules that dispatch through it."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

GATE_METHOD = "_apply_gate"

# The implementations that ours may take the place of, and the name that ours then has. The name
# says what to fall back to, as a config may be shared with a model that is not sharded.
_OUR_NAMES = {"auto": "tsharded", "grouped_mm": "tsharded_grouped_mm"}
_OURS = "_tsharded_experts"  # The attribute in which a module that we run keeps its implementation.

# It takes the module's arguments, and returns None to leave the call to transformers.
Implementation = Callable[[Tensor, Tensor, Tensor], Tensor | None]


def is_experts(module: nn.Module) -> bool:
    """Whether `module` holds stacked experts, and asks the registry how to run them."""
    own = vars(module)
    return "has_gate" in own and "is_transposed" in own and "config" in own


def has_usual_registry(module: nn.Module) -> bool:
    """Whether `module` asks the registry that we are in. Quantized experts have their own."""
    usual = sys.modules["transformers.integrations.moe"].ALL_EXPERTS_FUNCTIONS
    forwards = (vars(cls).get("forward") for cls in type(module).__mro__)
    closures = (inspect.getclosurevars(each) for each in forwards if inspect.isfunction(each))
    return any(each.nonlocals.get("experts_interface") is usual for each in closures)


class Names(NamedTuple):
    """What the parameters of one projection of all experts are called."""

    weight: str
    bias: str | None


def projections_of(module: Any) -> tuple[Names, Names]:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    first_bias, second_bias = (
        f"{name}_bias" if module.has_bias else None for name in (first, "down_proj")
    )
    return Names(first, first_bias), Names("down_proj", second_bias)


def apply_gate(module: Any, hidden: Tensor) -> Tensor:
    """Run the module's own code between its two projections."""
    return module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)


def has_post_norm(module: nn.Module) -> bool:
    return bool(vars(module).get("has_post_expert_norm"))


def apply_post_norm(module: Any, rows: Tensor, experts: Tensor) -> Tensor:
    return module._apply_post_expert_norm(rows, experts.long()) if has_post_norm(module) else rows


def why_not_ours(module: Any) -> str | None:
    """Say why a call of `module` must be, or will be, left to another implementation."""
    name = module.config._experts_implementation
    if name not in _OUR_NAMES.values():
        return f"runs on experts_implementation={name!r}. Leave that unset before `shard`"
    if vars(module).get("_is_expert_parallel"):
        return "runs under transformers' own expert parallelism"
    return None


def can_take_over(module: Any) -> bool:
    """Whether `why_not_ours` will give None after `take_over`."""
    name = module.config._experts_implementation
    is_default = name in _OUR_NAMES or name in _OUR_NAMES.values()
    return is_default and not vars(module).get("_is_expert_parallel")


def take_over(module: Any, implementation: Implementation) -> None:
    """Have `module` call `implementation`, unless the user has chosen another one."""
    register()
    vars(module)[_OURS] = implementation
    config = module.config
    name = config._experts_implementation
    config._experts_implementation_internal = _OUR_NAMES.get(name, name)


def implementation_of(module: nn.Module) -> Implementation | None:
    return vars(module).get(_OURS)


def hand_back(model: nn.Module) -> None:
    """Leave all experts of `model` to transformers again."""
    for module in model.modules():
        vars(module).pop(_OURS, None)


def register() -> None:
    from transformers.integrations.moe import ExpertsInterface

    for theirs, ours in _OUR_NAMES.items():
        ExpertsInterface.register(ours, _falling_back_to(theirs))


def _falling_back_to(name: str) -> Callable[..., Tensor]:
    registry = sys.modules["transformers.integrations.moe"].ALL_EXPERTS_FUNCTIONS

    def forward(
        module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        arguments = hidden_states, top_k_index, top_k_weights
        implementation = getattr(module, _OURS, None)
        output = None if implementation is None else implementation(*arguments)
        return registry[name](module, *arguments) if output is None else output

    return forward
