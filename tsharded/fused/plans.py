"""Runs a recognised norm, MLP, attention or block on the fused functions.

A plan is made for one module and one kind of call. Making it probes the module and its parts, and
raises `Refusal` if one computes something else. `Survey` meanwhile notes the modules whose own
calls the plan will bypass, since nobody may have hooked or patched those.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from tsharded._compat import _autograd, _modules
from tsharded.fused import recognise
from tsharded.fused.attention import attention_inputs
from tsharded.fused.blueprint import (
    LAYER_INDEX,
    Blueprint,
    Refusal,
    Role,
    Watch,
    role_of,
    watch_module,
)
from tsharded.fused.calls import Call, Value, Values, fill
from tsharded.fused.mlp import gated, mlp
from tsharded.fused.norm import Norm, add, add_and_norm, norm
from tsharded.fused.projection import Projection, project
from tsharded.fused.recognise import Branch, HeadNorm
from tsharded.hooks.module import state_of
from tsharded.interop._transformers import records_outputs
from tsharded.precision.function_mode import is_on
from tsharded_kernels.registry import KernelSet

T = TypeVar("T")


class PartRefusal(Exception):
    """Says why a plan cannot be used, and which module is the cause."""

    def __init__(self, module: nn.Module, reason: str) -> None:
        super().__init__(reason)
        self.module = module


@dataclass
class Survey:
    """What a plan relies on."""

    watch: Watch
    bypassed: list[nn.Module] = field(default_factory=list)
    # The attention of a block. It is bypassed too, but transformers' own hooks on it still run.
    recorded: nn.Module | None = None
    # Each group of layers that is one matmul, after the MLP or the attention that holds it.
    projections: list[tuple[nn.Module, list[nn.Module]]] = field(default_factory=list)
    # Norms that would give fp32 if their weights were in fp32, where the fused ones do not.
    widening: list[nn.Module] = field(default_factory=list)

    def probe(self, probe: Callable[[Blueprint, Call], T], module: nn.Module, call: Call) -> T:
        try:
            return recognise.recognise(probe, Blueprint.of(module, self.watch), call)
        except Refusal as refusal:
            raise PartRefusal(module, str(refusal)) from None

    def bypass(self, parent: nn.Module, name: str) -> nn.Module:
        child = _modules.own_children(parent)[name]
        watch_module(child, self.watch)
        self.bypassed.append(child)
        return child

    def projection(self, parent: nn.Module, names: Sequence[str]) -> list[nn.Module]:
        layers = [self.bypass(parent, name) for name in names]
        self.projections.append((parent, layers))
        return layers


class Plan(Protocol):
    def __init__(self, module: nn.Module, call: Call, survey: Survey) -> None: ...

    def run(self, x: Tensor, given: Values, kernels: KernelSet) -> Any:
        """Return what the module's own forward would for the arguments `given`, `x` among them."""


class NormPlan:
    def __init__(
        self, module: nn.Module, call: Call, survey: Survey, feeds_matmul: bool = False
    ) -> None:
        """A matmul rounds its input to the compute dtype, whichever dtype the norm gave it."""
        if len(call.arguments) > 1:
            raise PartRefusal(module, "is given more than its input")
        form = survey.probe(recognise.as_norm, module, call)
        if form.widens and not feeds_matmul:
            survey.widening.append(module)
        self._spec = form.spec
        self._parameters = _modules.own_parameters(module)

    def read(self) -> Norm:
        """Return the norm with its gathered weights."""
        return Norm(self._spec, self._parameters.get("weight"), self._parameters.get("bias"))

    def run(self, x: Tensor, given: Values, kernels: KernelSet) -> Tensor:
        with unconverted():  # The module's state hooks the output, as the module holds weights.
            return norm(x, self.read(), kernels)


def _read(plan: NormPlan | None) -> Norm | None:
    return None if plan is None else plan.read()


class MlpPlan:
    def __init__(self, module: nn.Module, call: Call, survey: Survey) -> None:
        self.module = module
        self.form = survey.probe(recognise.as_mlp, module, call)
        self._first = survey.projection(module, self.form.first)
        self._second = survey.projection(module, [self.form.second])
        _bypass_activations(module, survey)

    def run(self, x: Tensor, given: Values, kernels: KernelSet) -> Tensor:
        _, output = self.run_after_norm(x, None, 1.0, None, kernels)
        return output

    def run_after_norm(
        self, x: Tensor, branch: Tensor | None, scale: float, norm: Norm | None, kernels: KernelSet
    ) -> tuple[Tensor, Tensor]:
        """Return h = x + scale * branch, and the MLP of the norm of h."""
        form = self.form
        with unconverted():
            first = Projection.of(self._first, kernels)
            second = Projection.of(self._second, kernels)
            results = mlp(x, branch, scale, norm, first, form.activation, form.is_gated, second)
            _register_pre_backward(self.module, results)
        return results


class GatePlan:
    """Fuses only an MLP's activation and product, and calls its layers, which may have adapters."""

    def __init__(self, module: nn.Module, call: Call, survey: Survey) -> None:
        self._form = survey.probe(recognise.as_mlp, module, call)
        if not self._form.is_gated:
            raise PartRefusal(module, "has no gate")
        self._layers = _modules.own_children(module)
        _bypass_activations(module, survey)

    def run(self, x: Tensor, given: Values, kernels: KernelSet) -> Tensor:
        form = self._form
        outputs = {name: self._layers[name](x) for name in form.call_order}
        first = [outputs[name] for name in form.first]
        gate, up = first if len(first) == 2 else first[0].chunk(2, dim=-1)
        if type(gate) is type(up) is Tensor:
            with unconverted():
                hidden = gated(gate, up, form.activation, kernels)
        else:  # A hook has replaced a layer's output, by a DTensor for example.
            hidden = form.activation(gate) * up
        return self._layers[form.second](hidden)


class _MixturePlan:
    """Calls a block's mixture of experts as a module, so that its routing stays the model's own."""

    def __init__(self, block: nn.Module, module: nn.Module) -> None:
        self._block = block
        self._module = module

    def run_after_norm(
        self, x: Tensor, branch: Tensor | None, scale: float, norm: Norm | None, kernels: KernelSet
    ) -> tuple[Tensor, Tensor]:
        """Return h = x + scale * branch, and the mixture's output for the norm of h."""
        with unconverted():
            summed, normed = add_and_norm(x, branch, scale, norm, kernels)
            _register_pre_backward(self._block, [summed, normed])
        output = self._module(normed)
        return summed, output[0] if isinstance(output, tuple) else output


def _bypass_activations(module: nn.Module, survey: Survey) -> None:
    for name, child in module.named_children():
        if role_of(child) is not Role.LINEAR:
            survey.bypass(module, name)


class AttentionPlan:
    def __init__(
        self, module: nn.Module, call: Call, survey: Survey, block: nn.Module | None = None
    ) -> None:
        self.module = module
        # The norm before attention belongs to the block, which may be another unit.
        self._weight_holders = [module] if block is None else [module, block]
        self._form = form = survey.probe(recognise.as_attention, module, call)
        self._inputs = survey.projection(module, form.inputs)
        self._output = survey.projection(module, [form.output])
        self._q_norm = self._head_norm(form.q_norm, survey)
        self._k_norm = self._head_norm(form.k_norm, survey)

    def _head_norm(self, head_norm: HeadNorm | None, survey: Survey) -> NormPlan | None:
        if head_norm is None:
            return None
        child = survey.bypass(self.module, head_norm.name)
        return NormPlan(child, head_norm.call, survey, feeds_matmul=True)

    def run(self, x: Tensor, given: Values, kernels: KernelSet) -> tuple[Tensor, object]:
        _, output, weights = self.run_after_norm(x, None, given, kernels)
        return output, weights

    def run_after_norm(
        self, x: Tensor, norm: Norm | None, given: Values, kernels: KernelSet
    ) -> tuple[Tensor, Tensor, object]:
        """Return `x` for the residual sum, the attention over its norm, and attention's weights."""
        form = self._form
        templates = form.templates
        cos, sin = (None, None) if form.angles is None else given[form.angles]
        angles = (cos, sin) if form.rotates else (None, None)
        with unconverted():
            qkv = Projection.of(self._inputs, kernels)
            q_norm = _read(self._q_norm)
            k_norm = _read(self._k_norm)
            x, q, k, v = attention_inputs(x, norm, qkv, form.heads, q_norm, k_norm, *angles)
            for holder in self._weight_holders:
                _register_pre_backward(holder, [q, k, v])

        values = given | {Value.LAYER_INDEX: vars(self.module).get(LAYER_INDEX)}
        values[Value.COS] = cos
        values[Value.SIN] = sin
        if templates.cache is not None:
            key, args, kwargs = templates.cache
            k, v = given[key].update(k, v, *fill(args, values), **fill(kwargs, values))
        attend = form.find_attention()
        args = fill(templates.args, values)
        kwargs = fill(templates.kwargs, values)
        attended, values[Value.WEIGHTS] = attend(self.module, q, k, v, *args, **kwargs)

        with unconverted():
            attended = attended.reshape(*x.shape[:-1], form.heads.queries * form.heads.size)
            output = project(attended, Projection.of(self._output, kernels))
            _register_pre_backward(self.module, [output])
        return x, output, fill(templates.weights, values)


class _BranchPlan:
    """The norms and the dropout around a block's attention or MLP."""

    def __init__(
        self, block: nn.Module, branch: Branch, call: Call, survey: Survey, feeds_matmul: bool
    ) -> None:
        self.scale = branch.scale
        self.pre_norm = self.post_norm = None
        if branch.pre_norm is not None:
            child = survey.bypass(block, branch.pre_norm)
            self.pre_norm = NormPlan(child, call, survey, feeds_matmul)
        if branch.post_norm is not None:
            self.post_norm = NormPlan(survey.bypass(block, branch.post_norm), call, survey)
        self._dropout = None if branch.dropout is None else survey.bypass(block, branch.dropout)

    def drop(self, output: Tensor) -> Tensor:
        return output if self._dropout is None else self._dropout.forward(output)

    def add_to(self, x: Tensor, output: Tensor, kernels: KernelSet) -> Tensor:
        with unconverted():
            return add(x, output, self.scale, kernels, _read(self.post_norm))


class BlockPlan:
    def __init__(self, module: nn.Module, call: Call, survey: Survey) -> None:
        self._module = module
        self._form = form = survey.probe(recognise.as_block, module, call)
        plain_call = Call.with_only_input(call.ndim, call.width, call.dtype)
        survey.recorded = survey.bypass(module, form.attention.part)
        self._attention = AttentionPlan(survey.recorded, form.attention_call(call), survey, module)
        part = module.get_submodule(form.mlp.part)
        is_dense = role_of(part) is not Role.MIXTURE
        self._mlp: MlpPlan | _MixturePlan
        if is_dense:
            self._mlp = MlpPlan(survey.bypass(module, form.mlp.part), plain_call, survey)
        else:
            self._mlp = _MixturePlan(module, part)
        self._first = _BranchPlan(module, form.attention, plain_call, survey, feeds_matmul=True)
        self._second = _BranchPlan(module, form.mlp, plain_call, survey, feeds_matmul=is_dense)

    def run(self, x: Tensor, given: Values, kernels: KernelSet) -> Any:
        form = self._form
        first = self._first
        second = self._second
        values = given | {Value.INPUT: None}
        arguments = {key: fill(template, values) for key, template in form.attention_arguments}
        attention = self._attention
        x, attended, weights = _gathering(attention.module, attention.run_after_norm)(
            x, _read(first.pre_norm), arguments, kernels
        )
        for hook in _modules.only_forward_hooks(attention.module) or ():
            if records_outputs(hook):
                hook(attention.module, (), (attended, weights))
        attended = first.drop(attended)

        run_mlp = self._mlp.run_after_norm
        if isinstance(self._mlp, MlpPlan):
            run_mlp = _gathering(self._mlp.module, run_mlp)
        if form.is_parallel:
            # Each branch takes the norm for itself, which moves fewer bytes than sharing it would:
            # neither saves it, and their gradients meet inside the norm's backward.
            x, output = run_mlp(x, None, 1.0, _read(second.pre_norm), kernels)
            x = first.add_to(x, attended, kernels)
        elif first.post_norm is None:
            x, output = run_mlp(x, attended, first.scale, _read(second.pre_norm), kernels)
        else:
            x = first.add_to(x, attended, kernels)
            x, output = run_mlp(x, None, 1.0, _read(second.pre_norm), kernels)
        x = second.add_to(x, second.drop(output), kernels)
        _register_pre_backward(self._module, [x])
        return fill(form.result, given | {Value.OUTPUT: x, Value.WEIGHTS: weights})


@contextmanager
def unconverted() -> Iterator[None]:
    """Leave `MixedDtypeMode`. It would slow the fused functions, which take each dtype as it is."""
    if not is_on():
        yield
        return
    mode = _autograd.pop_function_mode()
    try:
        yield
    finally:
        _autograd.push_function_mode(mode)


def _gathering(part: nn.Module, function: Callable[..., T]) -> Callable[..., T]:
    """Return `function` as a call of `part`, if that is a unit, as in a very large block."""
    state = state_of(part)
    if state is None or all(unit.user is not None for unit in state.needs):
        return function
    return lambda *args: cast(T, state.run("forward", function, args, {}))


def _register_pre_backward(module: nn.Module, tensors: Sequence[Tensor]) -> None:
    """Have the weights of `module` gathered again, if backward starts from one of `tensors`.

    The layers that a plan bypasses would have done this for their outputs. Backward may start from
    a key in a cache, or from the output of a block that is not a unit itself.
    """
    state = state_of(module)
    if state is not None and torch.is_grad_enabled():
        for unit in state.needs:
            if unit.user is not None:
                unit.user.register_pre_backward(tensors)
