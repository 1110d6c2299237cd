"""Decides which layers compute in fp8. It changes nothing in the model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tsharded._compat import _modules
from tsharded._compat.foreign import foreign_classes, te_class_names
from tsharded.config.compatibility import check_fp8
from tsharded.config.options import Precision
from tsharded.config.recipes import Recipe, as_recipe
from tsharded.config.selection import modules_named, shown
from tsharded.params.auto_units import is_list
from tsharded.params.keep_fp32 import Fp32Params
from tsharded.params.partition import Partition
from tsharded.params.tensor_parallel import TPSpec
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE

_HEAD = re.compile(r"(.*_)?head|classifier|score|output")
_WIDE = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class Fp8Selection:
    recipe: Recipe | None = None
    layers: dict[nn.Module, str] = field(default_factory=dict)  # In fp8, with their paths.
    reasons: dict[nn.Module, str] = field(default_factory=dict)  # Why the others are not.

    def describe(self) -> list[str]:
        return [f"fp8={self.recipe}", *(f"'{path}' in fp8" for path in self.layers.values())]


def choose(
    model: nn.Module, plan: Partition, precision: Precision, kept: Fp32Params, device: torch.device
) -> Fp8Selection:
    if precision.fp8 is None:
        return Fp8Selection()
    choice = Fp8Selection(recipe := as_recipe(precision.fp8))
    check_device(recipe, device)
    layers = [module for module in plan.paths if _is_linear(module)]
    claims = [claim for claims in plan.units.values() for claim in claims]
    in_fp32 = {place for claim in claims if claim.path in kept.declared for place in claim.places}
    tied = {id(claim.tensor) for claim in claims if len(claim.places) > 1}
    excluded = _select("fp8_exclude", precision.fp8_exclude, plan.paths)
    included = _select("fp8_include", precision.fp8_include, plan.paths)
    defaults = _kept_by_default(model, layers, plan.paths)
    for layer in layers:
        reason = "it is in fp8_exclude" if layer in excluded else _obstacle(layer, tied)
        if (layer, "weight") in in_fp32:
            reason = "its weight is kept in fp32"
        if reason and layer in included and layer not in excluded:
            raise ValueError(
                f"fp8_include holds '{plan.paths[layer]}', which cannot be in fp8: {reason}. Leave "
                "it out, or put it in fp8_exclude."
            )
        if reason := reason or (None if layer in included else defaults.get(layer)):
            choice.reasons[layer] = reason
        else:
            choice.layers[layer] = plan.paths[layer]
    for module, path in plan.paths.items():
        stacked = any(param.ndim == 3 for param in module.parameters(recurse=False))
        if stacked and "expert" in path.rpartition(".")[2]:
            choice.reasons[module] = "its experts are stacked in one parameter, and are no layers"
    return choice


def check_device(recipe: Recipe, device: torch.device) -> None:
    """Raises ValueError if `device` is a GPU that cannot run `recipe`. A CPU emulates them all."""
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        name = torch.cuda.get_device_name(device)
        check_fp8(recipe, name, float(f"{major}.{minor}"), torch.version.cuda or "0")


def conv1d_class(module: nn.Module) -> type | None:
    """GPT-2's linear layer, whose weight is stored transposed, if `module` is one."""
    return foreign_classes(module, "transformers.pytorch_utils").get("Conv1D")


def _is_linear(module: nn.Module) -> bool:
    from_te = "TransformerEngineBaseModule" in te_class_names(module)
    return isinstance(module, nn.Linear) or conv1d_class(module) is not None or from_te


def _obstacle(layer: nn.Module, tied: set[int]) -> str | None:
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
    if weight.dtype not in _WIDE:
        return f"its weight is {weight.dtype}"
    if weight.ndim != 2 or any(size == 0 or size % MULTIPLE for size in weight.shape):
        return f"its weight's sizes, {list(weight.shape)}, are not multiples of {MULTIPLE}"
    if split := TPSpec.of(weight):
        if base is not nn.Linear or split.dim is None:
            return "its weight is a DTensor that is split by neither inputs nor outputs"
        if weight.shape[split.dim] % (MULTIPLE * split.mesh.size()):
            return f"its tensor-parallel parts' sizes are not multiples of {MULTIPLE}"
    return None


def _kept_by_default(
    model: nn.Module, layers: list[nn.Module], paths: dict[nn.Module, str]
) -> dict[nn.Module, str]:
    reasons = dict.fromkeys(_heads(model, layers, paths), "it is the output head")
    for module in paths:
        children = dict(module.named_children())
        if isinstance(module, nn.MultiheadAttention):
            reasons[module.out_proj] = "its parent reads the weight without calling it"
        for name, child in children.items():
            if name.startswith("lora_"):
                reasons.update(dict.fromkeys(child.modules(), "it is a low-rank adapter"))
            elif name in ("gate", "router") and "experts" in children:
                reasons.update(dict.fromkeys(child.modules(), "it routes tokens to experts"))
    return reasons


def _heads(model: nn.Module, layers: list[nn.Module], paths: dict[nn.Module, str]) -> list[Any]:
    """Those that the model declares or names as heads, or else its last layer outside a block."""
    in_blocks: set[nn.Module] = set()
    heads = []
    for module in paths:
        if callable(declare := getattr(type(module), "get_output_embeddings", None)):
            try:  # noqa: SIM105
                heads.append(declare(module))
            except (AttributeError, NotImplementedError):  # A model with no head.
                pass
        if is_list(module):
            classes = [type(child) for child in module.children()]
            for child in module.children():
                if not isinstance(module, nn.Sequential) or classes.count(type(child)) > 1:
                    in_blocks.update(below for below in child.modules() if below is not child)
    outside = [layer for layer in layers if layer not in in_blocks]
    heads += [layer for layer in outside if _HEAD.fullmatch(paths[layer].rpartition(".")[2])]
    if heads := [head for head in heads if head in paths]:
        return heads
    return [layers[-1]] if len(layers) > 1 and layers[-1] in outside else []


def _select(option: str, selectors: Iterable[Any], paths: dict[nn.Module, str]) -> set[nn.Module]:
    """The linear layers in all that `selectors` match."""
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
