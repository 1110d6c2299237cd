"""The forward that a recognised module is given. It decides at each call whether to run a plan."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from tsharded._compat import _autograd, _dynamo, _modules
from tsharded.fp8.linear import Fp8Forward
from tsharded.fused.blueprint import Watch
from tsharded.fused.calls import Call, Values, describe, find_input
from tsharded.fused.plans import PartRefusal, Plan, Survey
from tsharded.fused.projection import why_not_projection
from tsharded.hooks.module import state_of
from tsharded.interop._transformers import records_outputs
from tsharded.precision.function_mode import under_autocast
from tsharded_kernels.registry import KernelSet

T = TypeVar("T")

_REMEMBERED_CHANGES = 16  # Of the plan, between a checkpointed forward and its recomputation.


class _Option(NamedTuple):
    """A plan that can run while nothing in `survey` is hooked, or why there is no such plan."""

    plan: Plan | PartRefusal
    survey: Survey


class Decisions(Generic[T]):
    """How a module has chosen to run in its checkpointed forwards."""

    def __init__(self) -> None:
        # Each choice follows the number of the first autograd node that was made under it.
        self._changes: deque[tuple[int, T]] = deque(maxlen=_REMEMBERED_CHANGES)

    def as_in_first_run(self, choice: T) -> T:
        """Remember `choice` in a checkpointed forward, and return that one in its recomputation.

        Both runs must save the same tensors, even if a hook was removed between them.
        """
        changes = self._changes
        node = _autograd.running_node_number()
        if node is None:
            if not changes or changes[-1][1] is not choice:
                changes.append((_autograd.sequence_number(), choice))
            return choice
        earlier = [each for first_node, each in changes if first_node <= node]
        if earlier:
            return earlier[-1]
        return changes[0][1] if changes else choice


class FusedForward:
    """Takes the place of one module's `forward`. The module keeps its class."""

    def __init__(
        self,
        module: nn.Module,
        plan_classes: Sequence[type[Plan]],
        usual_call: Call,
        kernels: KernelSet,
    ) -> None:
        """The first of `plan_classes` that can run does. `usual_call` has the compute dtype."""
        self._module = module
        self._plan_classes = plan_classes
        self._dtype = usual_call.dtype
        self._kernels = kernels
        self._last_call = usual_call
        self._last_obstacle: str | None = None  # What kept the last call from any plan at all.
        self._options: dict[Call, tuple[Watch, list[_Option]]] = {}
        self._decisions: dict[Call, Decisions[Plan | None]] = {}

    def __getstate__(self) -> dict[str, object]:
        """Leave out the plans, which watch this module and not a copy of it."""
        return vars(self) | {"_options": {}, "_decisions": {}}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own forward, whose signature `inspect` then reports."""
        return type(self._module).forward.__get__(self._module)

    @_dynamo.skip
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if not torch.compiler.is_dynamo_compiling():
            chosen = self._choose(args, kwargs, _dynamo.watcher() is not None)
            if chosen is not None:
                plan, x, given = chosen
                return plan.run(x, given, self._kernels)
        return type(module).forward(module, *args, **kwargs)

    @_dynamo.skip_all
    def _choose(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiled: bool
    ) -> tuple[Plan, torch.Tensor, Values] | None:
        given: Values = dict([*enumerate(args), *kwargs.items()])
        found = find_input(given)
        if found is None:
            self._last_obstacle = "its input is not a plain tensor"
            return None
        key, x = found
        call = self._last_call = describe(given, key)
        self._last_obstacle = COMPILED if is_compiled else self._obstacle(x)
        plan = None
        if self._last_obstacle is None:
            plans = (_usable(option) for option in self._current_options(call))
            plan = next((each for each in plans if not isinstance(each, PartRefusal)), None)
        if _autograd.has_saved_tensor_hooks():
            plan = self._decisions.setdefault(call, Decisions()).as_in_first_run(plan)
        return None if plan is None else (plan, x, given)

    def _obstacle(self, x: torch.Tensor) -> str | None:
        """Say what about a call's input and surroundings keeps it from the fused kernels."""
        if x.dtype != self._dtype:
            return f"its input is in {x.dtype}. Cast what is added to the residual stream"
        if under_autocast(x.device) and torch.get_autocast_dtype(x.device.type) != x.dtype:
            return f"it runs under an autocast to another dtype than {x.dtype}"
        if _autograd.in_forward_mode():
            return FORWARD_MODE
        return None

    def _current_options(self, call: Call) -> list[_Option]:
        known = self._options.get(call)
        if known is not None and not known[0].has_changed():
            return known[1]
        watch = Watch()
        options = []
        for plan_class in self._plan_classes:
            survey = Survey(watch)
            try:
                plan = plan_class(self._module, call, survey)
                _check(self._module, survey)
            except PartRefusal as refusal:
                # With its traceback, the refusal would keep this call's activations alive.
                options.append(_Option(PartRefusal(refusal.module, str(refusal)), survey))
            else:
                options.append(_Option(plan, survey))
        watch.start()
        self._options[call] = watch, options
        return options

    def why_not_fused(self) -> str | None:
        """Say why a call like the last one would not run the first plan now."""
        state = state_of(self._module)
        if _dynamo.compiled_call(self._module) or (state and state.in_compile_wrapper):
            return COMPILED
        if self._last_obstacle is not None:
            return self._last_obstacle
        if state and state.model.compiles.found and not self._options:
            return COMPILED  # Dynamo has traced every call so far.
        plan = _usable(self._current_options(self._last_call)[0])
        return explain(plan, self._module) if isinstance(plan, PartRefusal) else None


COMPILED = "it runs under torch.compile, which fuses it in its own way"
FORWARD_MODE = "it runs under forward-mode autograd, for which the kernels have no formulas"


def explain(refusal: PartRefusal, module: nn.Module) -> str:
    """Word `refusal` as the reason why `module`, which is or holds its cause, is not fused."""
    path = next(path for path, part in module.named_modules() if part is refusal.module)
    return f"its {path} {refusal}" if path else f"it {refusal}"


def _usable(option: _Option) -> Plan | PartRefusal:
    survey = option.survey
    if not isinstance(option.plan, PartRefusal):
        for module in filter(_modules.has_hooks, survey.bypassed):
            if _modules.has_global_hooks():
                return PartRefusal(module, "is hooked by a global module hook")
            hooks = _modules.only_forward_hooks(module)
            if module is not survey.recorded or not hooks or not all(map(records_outputs, hooks)):
                return PartRefusal(module, "has a hook")
    return option.plan


def _check(module: nn.Module, survey: Survey) -> None:
    """Raise if the sharded `module` does more than its probes saw, or its weights do not suit."""
    if module.training and vars(module).get("gradient_checkpointing"):
        raise PartRefusal(
            module,
            "uses transformers' gradient checkpointing, so only its parts are fused. Use "
            "recompute=True instead",
        )
    for part in survey.bypassed:
        _check_unpatched(part)
    parts = [part for part, _ in survey.projections]
    for parent in (module, *parts):
        for child in parent.children():
            if child in survey.bypassed and child not in parts and _is_unit_within(child, parent):
                raise PartRefusal(child, "is a unit of its own. Leave it out of `units`")
    for part, layers in survey.projections:
        for layer in layers:
            if type(layer) is not nn.Linear or not _has_torchs_forward(type(layer)):
                name = f"{type(layer).__module__}.{type(layer).__name__}"
                raise PartRefusal(layer, f"is not a plain nn.Linear, but a {name}")
            if "weight" not in _modules.own_parameters(layer):
                raise PartRefusal(layer, "has a weight that is not a parameter")
        state = state_of(part)
        reason = why_not_projection(layers, state.needs if state else ())
        if reason is not None:
            raise PartRefusal(part, f"cannot run as fused matmuls, because {reason}")
    for norm in survey.widening:
        state = state_of(norm)
        params = [param for unit in (state.needs if state else ()) for param in unit.params]
        held = [param for param in params if any(place is norm for place, _ in param.places)]
        if any(param.dtype == torch.float32 for param in held):
            raise PartRefusal(norm, "is kept in fp32, and returns fp32")


def _has_torchs_forward(cls: type[nn.Module]) -> bool:
    """Whether nobody has patched the `forward` of one of torch's classes."""
    return getattr(cls.forward, "__globals__", {}).get("__name__") == cls.__module__


def _check_unpatched(module: nn.Module) -> None:
    state = state_of(module)
    replacement_of = vars(module).get if state is None else state.replacement_of
    if _dynamo.compiled_call(module) is not None:
        raise PartRefusal(module, "is compiled")
    if not isinstance(replacement_of("forward"), FusedForward | Fp8Forward | None):
        raise PartRefusal(module, "has had its forward replaced")
    if replacement_of(_modules.CALL_METHOD) is not None or not _modules.has_plain_call(module):
        raise PartRefusal(module, "does more in a call than run its forward")


def _is_unit_within(child: nn.Module, parent: nn.Module) -> bool:
    inner = state_of(child)
    outer = state_of(parent)
    return inner is not None and not set(inner.needs) <= set(outer.needs if outer else ())
