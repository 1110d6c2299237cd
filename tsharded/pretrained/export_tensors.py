"""The tensors that an export writes, each ready to be gathered when its turn comes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from tsharded.checkpoint.pipeline import join
from tsharded.checkpoint.state_dict import ShardedStateDict
from tsharded.comm.mesh import ShardMesh
from tsharded.interop import adapters
from tsharded.interop.slots import meta_like, slots_of


@dataclass(frozen=True, eq=False)
class LazyFullTensor:
    like: torch.Tensor  # On the meta device.
    gather: Callable[[], torch.Tensor]  # Every rank must call this.
    is_parameter: bool


def wholes_of(contents: ShardedStateDict, dtype: torch.dtype | None) -> dict[str, LazyFullTensor]:
    """By the keys of the state dict. Tied keys share one."""
    wholes: dict[str, LazyFullTensor] = {}
    for keys in contents.key_groups():
        value, param = contents.state[keys[0]], contents.params.get(keys[0])
        if isinstance(value, torch.Tensor):
            target = value.dtype
            if param is not None and value.is_floating_point():
                target = dtype or param.orig_dtype
            gather = partial(contents.whole, keys[0], target)
            wholes |= dict.fromkeys(
                keys, LazyFullTensor(meta_like(value, target), gather, param is not None)
            )
    return wholes


def of_all_stages(own: dict[str, LazyFullTensor], mesh: ShardMesh) -> dict[str, LazyFullTensor]:
    """`mesh` spans a pipeline. The stage that has a tensor gathers it, and sends it on."""
    stages = mesh.axes[0]
    keys: dict[LazyFullTensor, list[str]] = defaultdict(list)
    for key, whole in own.items():
        keys[whole].append(key)
    listed = [(names, whole.like, whole.is_parameter) for whole, names in keys.items()]

    def gather(owner: int, key: str, like: torch.Tensor) -> torch.Tensor:
        if owner == stages.rank:
            return stages.broadcast(own[key].gather(), owner)
        return stages.broadcast(torch.empty_like(like, device=stages.device), owner)

    parts = []
    for owner, tensors in enumerate(mesh.all_gather_object(listed)[:: mesh.size // stages.size]):
        for names, like, is_parameter in tensors:
            whole = LazyFullTensor(like, partial(gather, owner, names[0], like), is_parameter)
            parts.append(dict.fromkeys(names, whole))
    return join(parts)


def merged_wholes(
    model: nn.Module, contents: ShardedStateDict, dtype: torch.dtype | None
) -> dict[str, LazyFullTensor]:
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
                whole = LazyFullTensor(whole.like, partial(merge, key, whole.like.dtype), True)
            result[name] = whole
    return result
