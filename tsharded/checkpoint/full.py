"""State dicts of whole, plain tensors."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tsharded import _torch, agreement
from tsharded.buffers import replace_buffers
from tsharded.checkpoint.buffers import compute_buffers
from tsharded.compiled import sees_through_wrappers
from tsharded.crowd import Crowd
from tsharded.hooks import runtimes_in
from tsharded.param import Param
from tsharded.ranks import Ranks
from tsharded.stages import pipeline_of, stage_of


class Contents:
    """A sharded model's state dict, with the parameter behind each key that has one."""

    def __init__(self, model: nn.Module, caller: str) -> None:
        runtimes = runtimes_in(model, caller)
        agreement.together(runtimes[0].ranks.mesh, f"in tsharded.{caller}")
        units = [unit for runtime in runtimes for unit in runtime.units]
        if any(unit.user is not None for unit in units):
            raise RuntimeError(
                f"tsharded.{caller} cannot run while weights are gathered. Call it outside "
                "forward, backward and `tsharded.gathered`."
            )
        self.ranks: Ranks = runtimes[0].ranks
        if any(runtime.ranks != self.ranks for runtime in runtimes):
            raise ValueError(
                f"this model spans several meshes. Call tsharded.{caller} on each part."
            )
        self.state = model.state_dict(keep_vars=True)
        params = {id(param.master): param for unit in units for param in unit.params}
        self.params = {key: params[id(v)] for key, v in self.state.items() if id(v) in params}

    @property
    def pipeline(self) -> Ranks | None:
        return pipeline_of([param.master for param in self.params.values()], "a checkpoint")

    def key_groups(self) -> list[list[str]]:
        """All the keys of each value."""
        keys: dict[object, list[str]] = {}
        for key, value in self.state.items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                raise RuntimeError(
                    f"'{key}' is on the meta device and has no values. Load weights first, or "
                    "call tsharded.initialize."
                )
            keys.setdefault(id(value) if isinstance(value, torch.Tensor) else key, []).append(key)
        return list(keys.values())

    def whole(self, key: str, dtype: torch.dtype | None = None) -> Any:
        """A tensor is on the device, and may be the model's own. Every rank must call this."""
        value, param, crowd = self.state[key], self.params.get(key), self.ranks.crowd
        if not isinstance(value, torch.Tensor):
            return value
        if _is_extra_state(key) and _torch.is_plain(value):
            return crowd.exchange(value.cpu() if crowd.rank == 0 else None)[0]
        if param is None and isinstance(value, DTensor):
            return value.full_tensor()
        value = _torch.local(value).to(self.ranks.device, dtype)
        if param is None or not param.shape:
            return crowd.from_first(value) if _torch.is_plain(value) else value
        value = self.ranks.concatenate(value, param.shape[0])
        if self.ranks.tensor is None or param.split is None or (dim := param.split.dim) is None:
            return value
        rows = value.movedim(dim, 0)
        return self.ranks.tensor.concatenate(rows, param.split.shape[dim]).movedim(0, dim)


def everyone(model: nn.Module, caller: str) -> Crowd:
    """The ranks that share `model` and, if it is a stage, the rest of its pipeline."""
    axes = runtimes_in(model, caller)[0].ranks.crowd.axes
    stage = next(filter(None, map(stage_of, model.parameters())), None)
    return Crowd(axes if stage is None else (stage.ranks, *axes))


def convene(model: nn.Module, caller: str) -> Crowd:
    """`everyone`, once all ranks that share `model` have come to this call."""
    agreement.together(runtimes_in(model, caller)[0].ranks.mesh, f"in tsharded.{caller}")
    return everyone(model, caller)


@sees_through_wrappers
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The model's state as plain CPU tensors, on every rank. Every rank must call this.

    Parameters have their masters' dtype, tied ones share a tensor, and buffers are rank 0's.
    """
    contents = Contents(model, "full_state_dict")
    state = contents.state
    # Ranks keep pace with one another, so no collective waits for longer than one tensor takes.
    with agreement.watched(contents.ranks.mesh, "in tsharded.full_state_dict"):
        for keys in contents.key_groups():
            value = contents.whole(keys[0])
            if isinstance(value, torch.Tensor):
                value = value.to("cpu", copy=True)
                value = value.contiguous() if value.layout is torch.strided else value
            state.update(dict.fromkeys(keys, value))
            agreement.report_progress()
    return state


@sees_through_wrappers
def load_full_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Load whole tensors. Every rank passes the same `state`, and keeps its own rows of it.

    Parameters stay the same objects, and a model on the meta device is given memory. One name of
    a tied weight is enough. If `state` does not fit, nothing is changed.
    """
    contents = Contents(model, "load_full_state_dict")
    # The tensors may be mapped from files, which some ranks read more slowly than others.
    with agreement.working_together(contents.ranks.crowd, "in tsharded.load_full_state_dict"):
        _load_rows(model, contents, _complete(contents.state, state))


def _load_rows(model: nn.Module, contents: Contents, values: dict[str, Any]) -> None:
    device = contents.ranks.device
    compute_buffers(model, device)
    shards: dict[Param, torch.Tensor] = {}
    for key, param in contents.params.items():
        if param not in shards:
            rows = values[key].detach()[param.box]
            if param.master.is_meta:
                param.replace_shard(rows)
                param.arrival_dtype = rows.dtype
            shards[param] = param.distribute(rows.to(device))
            agreement.report_progress()
        values[key] = shards[param]
    empty = {old: torch.empty_like(old, device=device) for old in model.buffers() if old.is_meta}
    replace_buffers(model, empty)
    model.load_state_dict(values)


def _complete(own: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, checked against the model's `own` state, with every name of a tied tensor."""
    if not isinstance(given, Mapping):
        raise TypeError(f"the state must be a dict of tensors, not {type(given).__name__}.")
    problems = [f"'{key}' is not in the model" for key in given if key not in own]
    sources: dict[int, str] = {}
    for key, tensor in own.items():
        if key not in given or not isinstance(tensor, torch.Tensor) or _is_extra_state(key):
            continue
        value = given[key]
        if not isinstance(value, torch.Tensor) or value.is_meta or not _is_whole(value, tensor):
            problems.append(f"'{key}' is not a plain tensor with values")
        elif value.shape != tensor.shape:
            problems.append(f"'{key}' has shape {list(value.shape)}, not {list(tensor.shape)}")
        else:
            first = sources.setdefault(id(tensor), key)
            if given[first] is not value and not torch.equal(given[first], value):
                problems.append(f"'{first}' and '{key}' are tied, but their values differ")

    values = copy.copy(own)  # It keeps the modules' versions, which loading reads.
    for key, tensor in own.items():
        source = key if key in given else sources.get(id(tensor))
        if source is None:
            problems.append(f"'{key}' is missing")
        else:
            values[key] = given[source]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(
            f"the state does not fit the model, and nothing was loaded: {'; '.join(problems[:5])}"
            f"{more}. Pass the whole state dict of the same architecture on every rank."
        )
    return values


def _is_extra_state(key: str) -> bool:
    """What `get_extra_state` returns may have any size, and another on each rank."""
    return key.rpartition(".")[2] == "_extra_state"


def _is_whole(value: torch.Tensor, target: torch.Tensor) -> bool:
    return _torch.is_plain(value) or (target.is_sparse and value.is_sparse)
