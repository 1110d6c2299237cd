"""Decides which layers and experts compute in fp8. It changes nothing in the model."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tsharded._compat import _modules
from tsharded._compat.foreign import te_class_names
from tsharded.config.compatibility import check_fp8
from tsharded.config.options import Precision
from tsharded.config.recipes import Recipe, as_recipe
from tsharded.config.selection import modules_named, shown
from tsharded.fp8.gemm_cpu import MAX_GROUPS
from tsharded.interop import _experts
from tsharded.params.keep_fp32 import Fp32Params
from tsharded.params.linear_layers import (
    Paths,
    adapter_layers,
    conv1d_class,
    last_name,
    output_heads,
    routers,
)
from tsharded.params.partition import Partition
from tsharded.params.tensor_parallel import TPSpec
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE

_QUANTIZABLE = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class Fp8Selection:
    """What `choose` decided. Without fp8, it has no recipe and is empty."""

    recipe: Recipe | None = None
    layers: Paths = field(default_factory=dict)  # Those in fp8.
    experts: Paths = field(default_factory=dict)  # The modules of stacked experts that are in fp8.
    reasons: dict[nn.Module, str] = field(default_factory=dict)  # Why the others are not.

    def describe(self) -> list[str]:
        """Return lines that must be the same on every rank."""
        paths = [*self.layers.values(), *self.experts.values()]
        return [f"fp8={self.recipe}", *(f"'{path}' in fp8" for path in paths)]


def choose(
    model: nn.Module,
    partition: Partition,
    precision: Precision,
    kept: Fp32Params,
    quantized: Collection[str],
    device: torch.device,
    fused_experts: Collection[nn.Module],
) -> Fp8Selection:
    """Put linear layers and experts in fp8, unless something rules one out or a default spares it.

    `fp8_include` overrides only the defaults, such as that for the output head. `quantized` has
    the paths of the weights that `Precision(frozen=...)` has taken. Only `fused_experts` have a
    forward that can multiply in fp8.
    """
    if precision.fp8 is None:
        return Fp8Selection()
    recipe = as_recipe(precision.fp8)
    check_device(recipe, device)

    paths = partition.paths
    layers = [module for module in paths if _is_linear(module)]
    experts = [module for module, path in paths.items() if _holds_experts(module, path)]
    uses = [use for unit_uses in partition.units.values() for use in unit_uses]
    in_fp32 = {place for use in uses if use.path in kept.declared for place in use.places}
    in_4_bits = {place for use in uses if use.path in quantized for place in use.places}
    tied = {id(use.tensor) for use in uses if len(use.places) > 1}
    excluded = _layers_named("fp8_exclude", precision.fp8_exclude, paths)
    included = _layers_named("fp8_include", precision.fp8_include, paths) - excluded
    defaults = _in_bf16_by_default(layers, paths)

    selection = Fp8Selection(recipe)
    for layer in (*layers, *experts):
        weights = {(layer, name) for name in weight_names(layer)}
        reason: str | None
        if weights & in_fp32:
            reason = "its weight is kept in fp32"
        elif weights & in_4_bits:
            reason = "its weight is held in 4 bits"
        elif layer in excluded:
            reason = "it is in fp8_exclude"
        elif _is_linear(layer):
            reason = _why_unsupported(layer, tied)
        else:
            reason = _why_not_experts(layer, paths[layer], fused_experts, tied, device)
        if layer not in included:
            reason = reason or defaults.get(layer)
        elif reason:
            raise ValueError(
                f"fp8_include holds '{paths[layer]}', which cannot be in fp8: {reason}. Leave "
                "it out, or put it in fp8_exclude."
            )
        if reason:
            selection.reasons[layer] = reason
        elif _is_linear(layer):
            selection.layers[layer] = paths[layer]
        else:
            selection.experts[layer] = paths[layer]
    return selection


def weight_names(module: nn.Module) -> list[str]:
    """Return what the weights of a linear layer, or of a module of experts, are called."""
    if _experts.is_experts(module):
        return [names.weight for names in _experts.projections_of(module)]
    return ["weight"]


def why_no_grouped_matmul(capability: float) -> str | None:
    """Say why a GPU of this compute capability cannot multiply experts in fp8."""
    if int(capability) == 9:
        return None
    return f"torch's fp8 grouped matmul needs compute capability 9.x, and this GPU has {capability}"


def check_device(recipe: Recipe, device: torch.device) -> None:
    """Raise ValueError if `device` is a GPU that cannot run `recipe`. A CPU emulates them all."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        check_fp8(recipe, name, _capability(device), torch.version.cuda or "0")


def _capability(device: torch.device) -> float:
    major, minor = torch.cuda.get_device_capability(device)
    return float(f"{major}.{minor}")


def _holds_experts(module: nn.Module, path: str) -> bool:
    stacked = any(param.ndim == 3 for param in module.parameters(recurse=False))
    return _experts.is_experts(module) or (stacked and "expert" in last_name(path))


def _is_linear(module: nn.Module) -> bool:
    from_te = "TransformerEngineBaseModule" in te_class_names(module)
    return isinstance(module, nn.Linear) or conv1d_class(module) is not None or from_te


def _why_unsupported(layer: nn.Module, tied: set[int]) -> str | None:
    """Return why `layer` cannot be in fp8, or None. `tied` holds the ids of tied parameters."""
    if te_class_names(layer):
        return "it is a Transformer Engine module, which follows TE's own autocast"
    base: Any = conv1d_class(layer) or nn.Linear
    if type(layer).forward is not base.forward or "forward" in vars(layer):
        return "it has a forward of its own"
    reason = _why_not_weight(layer, "weight", 2, tied)
    if reason is not None:
        return reason
    weight: Any = layer.weight
    split = TPSpec.of(weight)
    if split is not None:
        if base is not nn.Linear or split.dim is None:
            return "its weight is a DTensor that is split by neither inputs nor outputs"
        if weight.shape[split.dim] % (MULTIPLE * split.mesh.size()):
            return f"its tensor-parallel parts' sizes are not multiples of {MULTIPLE}"
    return None


def _why_not_experts(
    module: nn.Module, path: str, fused: Collection[nn.Module], tied: set[int], device: torch.device
) -> str | None:
    """Return why a module of stacked experts cannot be in fp8, or None."""
    if not _experts.is_experts(module):
        return "its stacked experts do not run through transformers' registry of implementations"
    if module not in fused:
        return "its experts are not fused, as with fuse=False or tensor parallelism"
    if not _experts.can_take_over(module):
        return "it was given an experts_implementation, or transformers' own expert parallelism"
    if "forward" in vars(module):
        return "it has a forward of its own"
    if last_name(path) == "base_layer":  # That is where peft keeps a module that it adapts.
        return "an adapter adds to its stacked weights before they are multiplied"
    for name in weight_names(module):
        reason = _why_not_weight(module, name, 3, tied)
        if reason is not None:
            return reason
        count = len(getattr(module, name))
        if count > MAX_GROUPS:
            return f"it has {count} experts, and the grouped matmul takes at most {MAX_GROUPS}"
    return why_no_grouped_matmul(_capability(device)) if device.type == "cuda" else None


def _why_not_weight(module: nn.Module, name: str, ndim: int, tied: set[int]) -> str | None:
    weight = _modules.own_parameters(module).get(name)
    if weight is None:
        return "its weight is computed from other tensors"
    if id(weight) in tied:
        return "its weight is tied"
    if weight.dtype not in _QUANTIZABLE:
        return f"its weight is {weight.dtype}"
    sizes = list(weight.shape[ndim - 2 :])
    if weight.ndim != ndim or 0 in weight.shape or any(size % MULTIPLE for size in sizes):
        return f"its weight's sizes, {sizes}, are not multiples of {MULTIPLE}"
    return None


def _in_bf16_by_default(layers: list[nn.Module], paths: Paths) -> dict[nn.Module, str]:
    """Return the layers where fp8 would work but cost accuracy or speed, each with the reason."""
    reasons = dict.fromkeys(output_heads(layers, paths), "it is the output head")
    for module in paths:
        if isinstance(module, nn.MultiheadAttention):
            reasons[module.out_proj] = "its parent reads the weight without calling it"
    reasons.update(dict.fromkeys(routers(paths), "it routes tokens to experts"))
    reasons.update(dict.fromkeys(adapter_layers(paths), "it is a low-rank adapter"))
    return reasons


def _layers_named(option: str, selectors: Iterable[object], paths: Paths) -> set[nn.Module]:
    """Return the linear layers and the experts in all the modules that `selectors` match."""
    selected: set[nn.Module] = set()
    for selector in selectors:
        matches = modules_named(option, selector, paths)
        inside = {below for module in matches for below in module.modules()}
        found = set(filter(_is_linear, inside))
        # No default keeps experts out of fp8, so including a block asks nothing of its experts.
        if option == "fp8_exclude" or not found:
            found.update(module for module in inside if _holds_experts(module, paths[module]))
        if not found:
            raise ValueError(
                f"{option} holds {shown(selector)}, which matches no linear layer of the model. A "
                "pattern must match a whole path of named_modules(), as '*.down_proj' does."
            )
        selected |= found
    return selected
