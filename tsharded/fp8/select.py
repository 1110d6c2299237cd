"""Decides which layers compute in fp8. It changes nothing in the model."""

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
    reasons: dict[nn.Module, str] = field(default_factory=dict)  # Why the others are not.

    def describe(self) -> list[str]:
        """Return lines that must be the same on every rank."""
        return [f"fp8={self.recipe}", *(f"'{path}' in fp8" for path in self.layers.values())]


def choose(
    model: nn.Module,
    partition: Partition,
    precision: Precision,
    kept: Fp32Params,
    quantized: Collection[str],
    device: torch.device,
) -> Fp8Selection:
    """Put every linear layer in fp8, unless something rules that out or a default spares it.

    `fp8_include` overrides only the defaults, such as that for the output head. `quantized` has
    the paths of the weights that `Precision(frozen=...)` has taken.
    """
    if precision.fp8 is None:
        return Fp8Selection()
    recipe = as_recipe(precision.fp8)
    check_device(recipe, device)

    paths = partition.paths
    layers = [module for module in paths if _is_linear(module)]
    uses = [use for unit_uses in partition.units.values() for use in unit_uses]
    in_fp32 = {place for use in uses if use.path in kept.declared for place in use.places}
    in_4_bits = {place for use in uses if use.path in quantized for place in use.places}
    tied = {id(use.tensor) for use in uses if len(use.places) > 1}
    excluded = _layers_named("fp8_exclude", precision.fp8_exclude, paths)
    included = _layers_named("fp8_include", precision.fp8_include, paths) - excluded
    defaults = _in_bf16_by_default(layers, paths)

    selection = Fp8Selection(recipe)
    for layer in layers:
        reason: str | None
        if (layer, "weight") in in_fp32:
            reason = "its weight is kept in fp32"
        elif (layer, "weight") in in_4_bits:
            reason = "its weight is held in 4 bits"
        elif layer in excluded:
            reason = "it is in fp8_exclude"
        else:
            reason = _why_unsupported(layer, tied)
        if layer not in included:
            reason = reason or defaults.get(layer)
        elif reason:
            raise ValueError(
                f"fp8_include holds '{paths[layer]}', which cannot be in fp8: {reason}. Leave "
                "it out, or put it in fp8_exclude."
            )
        if reason:
            selection.reasons[layer] = reason
        else:
            selection.layers[layer] = paths[layer]
    for module, path in paths.items():
        stacked = any(param.ndim == 3 for param in module.parameters(recurse=False))
        if stacked and "expert" in last_name(path):
            reason = "its experts are stacked in one parameter, and are no layers"
            selection.reasons[module] = reason
    return selection


def check_device(recipe: Recipe, device: torch.device) -> None:
    """Raise ValueError if `device` is a GPU that cannot run `recipe`. A CPU emulates them all."""
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        name = torch.cuda.get_device_name(device)
        check_fp8(recipe, name, float(f"{major}.{minor}"), torch.version.cuda or "0")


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
    weight = _modules.own_parameters(layer).get("weight")
    if weight is None:
        return "its weight is computed from other tensors"
    if id(weight) in tied:
        return "its weight is tied"
    if weight.dtype not in _QUANTIZABLE:
        return f"its weight is {weight.dtype}"
    if weight.ndim != 2 or any(size == 0 or size % MULTIPLE for size in weight.shape):
        return f"its weight's sizes, {list(weight.shape)}, are not multiples of {MULTIPLE}"
    split = TPSpec.of(weight)
    if split is not None:
        if base is not nn.Linear or split.dim is None:
            return "its weight is a DTensor that is split by neither inputs nor outputs"
        if weight.shape[split.dim] % (MULTIPLE * split.mesh.size()):
            return f"its tensor-parallel parts' sizes are not multiples of {MULTIPLE}"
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
    """Return the linear layers in all the modules that `selectors` match."""
    selected: set[nn.Module] = set()
    for selector in selectors:
        matches = modules_named(option, selector, paths)
        found = {below for module in matches for below in module.modules() if _is_linear(below)}
        if not found:
            raise ValueError(
                f"{option} holds {shown(selector)}, which matches no linear layer of the model. A "
                "pattern must match a whole path of named_modules(), as '*.down_proj' does."
            )
        selected |= found
    return selected
