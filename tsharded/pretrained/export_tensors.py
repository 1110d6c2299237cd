"""The tensors of `export` and `full_tensors`, each ready to be gathered when its turn comes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from tsharded.checkpoint.pipeline import LocalStages, join_stages
from tsharded.checkpoint.state_dict import FullTensors, ShardedStateDict
from tsharded.comm.mesh import ShardMesh
from tsharded.hosts.group import HostGroup
from tsharded.interop import adapters
from tsharded.interop.slots import Slot, slots_of


@dataclass(frozen=True, eq=False)
class LazyFullTensor:
    like: torch.Tensor  # On the meta device, with the shape and dtype that `gather` will give.
    gather: Callable[[], torch.Tensor]  # Every rank must call this.
    is_parameter: bool


LazyState = dict[str, LazyFullTensor]  # Tied keys have the same value.


def check_dtype(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype={dtype!r} is not a floating dtype, such as torch.bfloat16.")


def whole_model(
    model: nn.Module, mesh: ShardMesh, caller: str, dtype: torch.dtype | None, merge: bool
) -> LazyState:
    """The tensors of `model`, and of a pipeline's other stages. Every rank must call this."""
    hosts = HostGroup(mesh, f"in tsharded.{caller}")
    sharded = hosts.run_all(lambda: ShardedStateDict(model, caller))
    if merge and (isinstance(model, LocalStages) or not adapters.has_adapters(model)):
        raise ValueError("merge=True needs one PEFT model, and this is none.")

    full = FullTensors(sharded)
    tensors = hosts.run_all(lambda: lazy_state(sharded, full, dtype))
    if merge:
        merger = hosts.run_all(lambda: Merger(model, sharded, full))
        own_sources = merger.sources if sharded.mesh.rank == 0 or mesh.is_trivial else {}
        tensors = merger.merged_state(tensors, sharded.mesh.all_gather_object(own_sources)[0])
    if hosts.run_all(lambda: sharded.pipeline) is not None:
        tensors = of_all_stages(tensors, mesh)
    return tensors


def lazy_state(
    sharded: ShardedStateDict, full: FullTensors, dtype: torch.dtype | None
) -> LazyState:
    """The tensors of the state dict. Floating parameters get `dtype`, or their original one."""
    full.check_has_values()
    tensors: LazyState = {}
    for spec in full.specs:
        key = spec.keys[0]
        param = sharded.params.get(key)
        target = spec.dtype
        if param is not None and spec.dtype.is_floating_point:
            target = dtype or param.orig_dtype
        like = torch.empty(spec.shape, dtype=target, device="meta")
        lazy = LazyFullTensor(like, partial(full.gather, key, target), param is not None)
        tensors.update(dict.fromkeys(spec.keys, lazy))
    return tensors


def of_all_stages(own: LazyState, mesh: ShardMesh) -> LazyState:
    """Add the tensors of a pipeline's other stages. Each gathers and broadcasts its own."""
    stages = mesh.pipeline
    assert stages is not None
    keys: dict[LazyFullTensor, list[str]] = defaultdict(list)
    for key, lazy in own.items():
        keys[lazy].append(key)
    own_list = [(names, lazy.like, lazy.is_parameter) for lazy, names in keys.items()]

    def gather(owner: int, key: str, like: torch.Tensor) -> torch.Tensor:
        if owner == stages.rank:
            return stages.broadcast(own[key].gather(), owner)
        return stages.broadcast(torch.empty_like(like, device=stages.device), owner)

    ranks_in_a_stage = mesh.size // stages.size
    lists = mesh.all_gather_object(own_list)[::ranks_in_a_stage]
    parts = []
    for owner, tensors in enumerate(lists):
        for names, like, is_parameter in tensors:
            lazy = LazyFullTensor(like, partial(gather, owner, names[0], like), is_parameter)
            parts.append(dict.fromkeys(names, lazy))
    return join_stages(parts)


class Merger:
    """Makes the tensors of the model inside PEFT's wrappers, with the adapters added in.

    Attributes:
        sources: For each tensor's name in the plain model, its key in the PEFT model's state dict.
    """

    def __init__(self, model: nn.Module, sharded: ShardedStateDict, full: FullTensors) -> None:
        config = getattr(model, "active_peft_config", None)
        if config and config.is_prompt_learning:
            raise ValueError(
                "a learned prompt is no change to the weights, so it cannot be merged."
            )
        self._full = full
        self._keys = {id(value): key for key, value in sharded.state.items()}
        base = adapters.base_of(model)
        idle = {below for module in adapters.idle_modules(base) for below in module.modules()}
        # The adapted layer that each module is a part of. If such layers are nested, the outermost.
        layers: dict[nn.Module, nn.Module] = {}
        for layer in filter(adapters.is_adapted, base.modules()):
            for below in layer.modules():
                layers.setdefault(below, layer)

        self.sources: dict[str, str] = {}
        self._adapted: dict[str, tuple[nn.Module, Slot]] = {}
        state = base.state_dict(keep_vars=True)
        slots = slots_of(base)
        for key, name in adapters.plain_keys(base, state).items():
            module = slots[key].module if key in slots else None
            if module in idle or id(state[key]) not in self._keys:
                continue
            self.sources[name] = self._keys[id(state[key])]
            if module in layers:
                self._adapted[name] = (layers[module], slots[key])

    def merged_state(self, unmerged: LazyState, sources: dict[str, str]) -> LazyState:
        """`sources` must be rank 0's. See Note [Buffers differ between ranks]."""
        tensors = {}
        for name, key in sources.items():
            lazy = unmerged.get(key)
            if lazy is None:
                continue  # Extra state that is no tensor.
            if name in self._adapted and lazy.like.is_floating_point():
                merge = partial(self._merge, *self._adapted[name], lazy.like.dtype)
                lazy = LazyFullTensor(lazy.like, merge, is_parameter=True)
            tensors[name] = lazy
        return tensors

    def _merge(self, layer: nn.Module, wanted: Slot, dtype: torch.dtype) -> torch.Tensor:
        parts = {}
        for slot in slots_of(layer).values():
            own = slot.get()
            if own.is_floating_point() and id(own) in self._keys:
                # In fp32, so that the sum is rounded once. A copy, as the sum is written into it.
                parts[slot] = self._full.gather(self._keys[id(own)], torch.float32).clone()
        adapters.merged(layer, parts)
        return parts[wanted].to(dtype)
