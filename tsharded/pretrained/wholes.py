"""The tensors that an export writes, each ready to be gathered when its turn comes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from tsharded.checkpoint.full import Contents
from tsharded.checkpoint.parts import join
from tsharded.crowd import Crowd
from tsharded.pretrained import adapters
from tsharded.pretrained.slots import meta_like, slots_of


@dataclass(frozen=True, eq=False)
class Whole:
    like: torch.Tensor  # On the meta device.
    gather: Callable[[], torch.Tensor]  # Every rank must call this.
    is_parameter: bool


def wholes_of(contents: Contents, dtype: torch.dtype | None) -> dict[str, Whole]:
    """By the keys of the state dict. Tied keys share one."""
    wholes: dict[str, Whole] = {}
    for keys in contents.key_groups():
        value, param = contents.state[keys[0]], contents.params.get(keys[0])
        if isinstance(value, torch.Tensor):
            target = value.dtype
            if param is not None and value.is_floating_point():
                target = dtype or param.arrival_dtype
            gather = partial(contents.whole, keys[0], target)
            wholes |= dict.fromkeys(
                keys, Whole(meta_like(value, target), gather, param is not None)
            )
    return wholes


def of_all_stages(own: dict[str, Whole], crowd: Crowd) -> dict[str, Whole]:
    """`crowd` spans a pipeline. The stage that has a tensor gathers it, and sends it on."""
    stages = crowd.axes[0]
    keys: dict[Whole, list[str]] = defaultdict(list)
    for key, whole in own.items():
        keys[whole].append(key)
    listed = [(names, whole.like, whole.is_parameter) for whole, names in keys.items()]

    def gather(owner: int, key: str, like: torch.Tensor) -> torch.Tensor:
        if owner == stages.rank:
            return stages.from_first(own[key].gather(), owner)
        return stages.from_first(torch.empty_like(like, device=stages.device), owner)

    parts = []
    for owner, tensors in enumerate(crowd.exchange(listed)[:: crowd.world // stages.world]):
        for names, like, is_parameter in tensors:
            whole = Whole(like, partial(gather, owner, names[0], like), is_parameter)
            parts.append(dict.fromkeys(names, whole))
    return join(parts)


def merged_wholes(
    model: nn.Module, contents: Contents, dtype: torch.dtype | None
) -> dict[str, Whole]:
    """Of the model inside PEFT's wrappers, by its own names, with the adapters added in."""
    base = adapters.base_of(model)
    saved = base.state_dict(keep_vars=True)
    keys = {id(value): key for key, value in contents.state.items()}
    wholes, slots = wholes_of(contents, dtype), slots_of(base)
    if (prompt := getattr(model, "active_peft_config", None)) and prompt.is_prompt_learning:
        raise ValueError("a learned prompt is no change to the weights, so it cannot be merged.")
    idle = {below for module in adapters.idle_modules(base) for below in module.modules()}
    # Of wrappers inside each other, the outermost.
    layers = {
        below: layer
        for layer in reversed(list(base.modules()))
        if adapters.is_adapted(layer)
        for below in layer.modules()
    }

    def merge(key: str, target: torch.dtype) -> torch.Tensor:
        parts = {}
        for slot in slots_of(layer := layers[slots[key].module]).values():
            if (own := slot.get()).is_floating_point() and id(own) in keys:
                # The sum is rounded once. A copy, as the result is written into it.
                parts[slot] = contents.whole(keys[id(own)], torch.float32).clone()
        adapters.merged(layer, parts)
        return parts[slots[key]].to(target)

    result = {}
    for key, name in adapters.plain_keys(base, saved).items():
        module = slots[key].module if key in slots else None
        if module not in idle and (whole := wholes.get(keys.get(id(saved[key]), ""))):
            if module in layers and whole.like.is_floating_point():
                whole = Whole(whole.like, partial(merge, key, whole.like.dtype), True)
            result[name] = whole
    return result
