"""`fuse=True`: finds the blocks and parts that the fused kernels compute, and gives them a forward.

To follow a call, read forward.py, which checks that the module is still what was probed, and then
plans.py. recognise.py and probe.py find out what a module computes.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from tsharded.comm.mesh import ShardMesh
from tsharded.config.options import Options
from tsharded.fused.blueprint import Role, Watch, role_of
from tsharded.fused.calls import Call, Key, Kind, Rotation
from tsharded.fused.experts_forward import FusedExperts
from tsharded.fused.forward import FusedForward, explain
from tsharded.fused.plans import (
    AttentionPlan,
    BlockPlan,
    GatePlan,
    MlpPlan,
    NormPlan,
    PartRefusal,
    Plan,
    Survey,
)
from tsharded.fused.projection import stack
from tsharded.hooks.module import state_of
from tsharded.hooks.recompute import RecomputedForward
from tsharded.interop import _experts
from tsharded.params.auto_units import all_blocks
from tsharded.params.partition import Partition
from tsharded.precision.casts import DTYPES, is_torch_layer
from tsharded.runtime.unit import Unit
from tsharded_kernels.registry import select_kernels

_REASON = "_tsharded_unfused_reason"  # The attribute in which a block keeps why it was left alone.

_PLANS: dict[Role, tuple[type[Plan], ...]] = {
    Role.NORM: (NormPlan,),
    Role.MLP: (MlpPlan, GatePlan),
    Role.ATTENTION: (AttentionPlan,),
    Role.BLOCK: (BlockPlan,),
}
_PATCHED = "it has had its forward replaced"


class _Recognised(NamedTuple):
    plan_classes: tuple[type[Plan], ...]
    call: Call


@dataclass(frozen=True)
class Fusion:
    """What `shard` will fuse."""

    recognised: dict[nn.Module, _Recognised] = field(default_factory=dict)
    # The groups of layers to gather side by side, by the paths of their layers.
    stacks: dict[tuple[str, ...], list[nn.Module]] = field(default_factory=dict)
    reasons: dict[nn.Module, str] = field(default_factory=dict)  # For blocks that are left alone.
    experts: list[nn.Module] = field(default_factory=list)  # The modules of stacked experts.

    def describe(self) -> list[str]:
        """List what ranks must agree on. Hooks and patches may differ: no collective shows them."""
        return [f"one matmul for {', '.join(paths)}" for paths in self.stacks]


def choose(model: nn.Module, partition: Partition, options: Options, mesh: ShardMesh) -> Fusion:
    """Probe the model's modules. It changes nothing in the model."""
    blocks = all_blocks(model)
    dtype = DTYPES[options.precision.compute]
    reason = None
    if not options.fuse:
        reason = "the model was sharded with fuse=False"
    elif dtype == torch.float32:
        reason = "fused kernels need a precision other than fp32"
    elif mesh.tensor is not None:
        reason = "fused kernels do not run under tensor parallelism"
    if reason is not None:
        return Fusion(reasons=dict.fromkeys(blocks, reason))

    fusion = Fusion()
    no_attention = "it has no attention that goes through transformers' AttentionInterface"
    fusion.reasons.update(dict.fromkeys(blocks, no_attention))
    experts = list(filter(_experts.is_experts, partition.paths))
    # They share a config, so all of them must know our implementation by the name that it gets.
    if all(map(_experts.has_usual_registry, experts)):
        fusion.experts.extend(experts)
    for module in partition.paths:
        role = role_of(module)
        # torch's own norms are one kernel already.
        if role not in _PLANS or is_torch_layer(module):
            continue
        call = _usual_call(module, role, dtype)
        survey = Survey(Watch())
        try:
            plan = _PLANS[role][0](module, call, survey)
        except PartRefusal as refusal:
            if role is Role.BLOCK:
                fusion.reasons[module] = explain(refusal, module)
            continue
        if isinstance(plan, MlpPlan) and not plan.form.is_gated:
            continue  # On its own it has nothing to fuse with.
        fusion.recognised[module] = _Recognised(_PLANS[role], call)
        for _, layers in survey.projections:
            if len(layers) > 1:
                fusion.stacks[tuple(partition.paths[layer] for layer in layers)] = layers
    return fusion


def _usual_call(module: nn.Module, role: Role, dtype: torch.dtype) -> Call:
    """Describe a call as transformers makes it. One that differs is probed when it is made."""
    if role is Role.NORM:
        shape = module.get_parameter("weight").shape
        return Call.with_only_input(3, shape[-1] if shape else 1, dtype)
    if role is Role.BLOCK:
        attention = next(child for child in module.children() if role_of(child) is Role.ATTENTION)
        return _usual_call(attention, Role.ATTENTION, dtype)
    # Of an MLP's or attention's layers, only the last may take another width than the model's.
    layers = [vars(child) for child in module.children() if role_of(child) is Role.LINEAR]
    widths = [layer["in_features"] for layer in layers]
    if len(layers) > 2:
        width = max(widths, key=widths.count)
    else:
        width = max(layers, key=lambda layer: layer["out_features"])["in_features"]
    if role is Role.MLP:
        return Call.with_only_input(3, width, dtype)
    rotated = vars(module).get("rotary_ndims") or vars(module).get("head_dim")
    arguments: dict[Key, Hashable] = {
        0: Kind.INPUT,
        "position_embeddings": Rotation(rotated) if isinstance(rotated, int) else None,
        "attention_mask": Kind.OTHER,
        "position_ids": Kind.OTHER,
    }
    return Call(3, width, dtype, tuple(arguments.items()))


def apply(fusion: Fusion, units: Sequence[Unit], options: Options, mesh: ShardMesh) -> None:
    """Stack the weights and replace the forwards. It must follow fp8's conversion."""
    units_of = {place: unit for unit in units for param in unit.params for place in param.places}
    for layers in fusion.stacks.values():
        if unit := units_of.get((layers[0], "weight")):
            stack(layers, [unit])
    for module, reason in fusion.reasons.items():
        vars(module)[_REASON] = reason
    kernels = select_kernels(options.kernels, mesh.device)
    for module, (plan_classes, call) in fusion.recognised.items():
        if _REASON in vars(module):
            vars(module)[_REASON] = _PATCHED  # It shows only if our forward is not in place.
        if "forward" not in vars(module):
            vars(module)["forward"] = FusedForward(module, plan_classes, call, kernels)
    dtype = DTYPES[options.precision.compute]
    for module in fusion.experts:
        _experts.take_over(module, FusedExperts(module, dtype, mesh.device, kernels))


def reasons_in(model: nn.Module) -> dict[str, str]:
    """Return the paths of the repeated blocks that are not fused as a whole, with the reasons."""
    reasons = {}
    for path, module in model.named_modules():
        state = state_of(module)
        if state is not None and _REASON in vars(module):
            forward = state.replacement_of("forward")
            if isinstance(forward, RecomputedForward):
                forward = forward.hidden
            reason = vars(module)[_REASON]
            if isinstance(forward, FusedForward):
                reason = forward.why_not_fused()
            experts_reason = _why_not_experts(module, is_fused=reason is None)
            found = [each for each in (reason, experts_reason) if each is not None]
            if found:
                reasons[path] = "; ".join(found)
    return reasons


def _why_not_experts(block: nn.Module, is_fused: bool) -> str | None:
    """Say why the experts of `block` are not fused. `is_fused` is whether the rest of it is."""
    for path, module in block.named_modules():
        implementation = _experts.implementation_of(module)
        reason = None
        if isinstance(implementation, FusedExperts):
            reason = implementation.why_not_fused()
        elif is_fused and _experts.is_experts(module):
            reason = "is in a model whose experts have a registry of their own"
        if reason is not None:
            return f"its {path} {reason}" if path else f"it {reason}"
    return None
