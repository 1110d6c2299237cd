"""State dicts of whole, plain tensors."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tsharded import desync
from tsharded._compat import _dtensor, _tensors
from tsharded.comm.mesh import MeshAxis, ShardMesh
from tsharded.hooks.compile import sees_through_wrappers
from tsharded.hooks.module import runtimes_in
from tsharded.materialize.buffers import compute_buffers
from tsharded.params.buffers import replace_buffers
from tsharded.params.param import ShardedParam
from tsharded.params.pipeline_stage import pipeline_of, stage_of


class ShardedStateDict:
    """A sharded model's state dict, with the parameter behind each key that has one."""

    def __init__(self, model: nn.Module, caller: str) -> None:
        runtimes = runtimes_in(model, caller)
        desync.barrier(runtimes[0].mesh.device_mesh, f"in tsharded.{caller}")
        units = [unit for runtime in runtimes for unit in runtime.units]
        if any(unit.user is not None for unit in units):
            raise RuntimeError(
                f"tsharded.{caller} cannot run while weights are gathered. Call it outside "
                "forward, backward and `tsharded.gathered`."
            )
        self.mesh: ShardMesh = runtimes[0].mesh
        if any(runtime.mesh != self.mesh for runtime in runtimes):
            raise ValueError(
                f"this model spans several meshes. Call tsharded.{caller} on each part."
            )
        self.state = model.state_dict(keep_vars=True)
        params = {id(param.master): param for unit in units for param in unit.params}
        self.params = {key: params[id(v)] for key, v in self.state.items() if id(v) in params}

    @property
    def pipeline(self) -> MeshAxis | None:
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
        value, param, mesh = self.state[key], self.params.get(key), self.mesh
        if not isinstance(value, torch.Tensor):
            return value
        if _is_extra_state(key) and _tensors.is_plain(value):
            return mesh.all_gather_object(value.cpu() if mesh.rank == 0 else None)[0]
        if param is None and isinstance(value, DTensor):
            return value.full_tensor()
        value = _dtensor.local(value).to(self.mesh.device, dtype)
        if param is None or not param.shape:
            return mesh.broadcast(value) if _tensors.is_plain(value) else value
        value = self.mesh.shard.all_gather_rows(value, param.shape[0])
        if self.mesh.tensor is None or param.split is None or (dim := param.split.dim) is None:
            return value
        rows = value.movedim(dim, 0)
        return self.mesh.tensor.all_gather_rows(rows, param.split.shape[dim]).movedim(0, dim)


def everyone(model: nn.Module, caller: str) -> ShardMesh:
    """The ranks that share `model` and, if it is a stage, the rest of its pipeline."""
    mesh = runtimes_in(model, caller)[0].mesh
    stage = next(filter(None, map(stage_of, model.parameters())), None)
    return mesh if stage is None else replace(mesh, pipeline=stage.axis)


def convene(model: nn.Module, caller: str) -> ShardMesh:
    """`everyone`, once all ranks that share `model` have come to this call."""
    desync.barrier(runtimes_in(model, caller)[0].mesh.device_mesh, f"in tsharded.{caller}")
    return everyone(model, caller)


@sees_through_wrappers
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The model's state as plain CPU tensors, on every rank. Every rank must call this.

    Parameters have their masters' dtype, tied ones share a tensor, and buffers are rank 0's.
    """
    contents = ShardedStateDict(model, "full_state_dict")
    state = contents.state
    # Ranks keep pace with one another, so no collective waits for longer than one tensor takes.
    with desync.watch_collective(contents.mesh.device_mesh, "in tsharded.full_state_dict"):
        for keys in contents.key_groups():
            value = contents.whole(keys[0])
            if isinstance(value, torch.Tensor):
                value = value.to("cpu", copy=True)
                value = value.contiguous() if value.layout is torch.strided else value
            state.update(dict.fromkeys(keys, value))
            desync.report_progress()
    return state


@sees_through_wrappers
def load_full_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Load whole tensors. Every rank passes the same `state`, and keeps its own rows of it.

    Parameters stay the same objects, and a model on the meta device is given memory. One name of
    a tied weight is enough. If `state` does not fit, nothing is changed.
    """
    contents = ShardedStateDict(model, "load_full_state_dict")
    # The tensors may be mapped from files, which some ranks read more slowly than others.
    with desync.slow_work_then_barrier(contents.mesh, "in tsharded.load_full_state_dict"):
        _load_rows(model, contents, _complete(contents.state, state))


def _load_rows(model: nn.Module, contents: ShardedStateDict, values: dict[str, Any]) -> None:
    device = contents.mesh.device
    compute_buffers(model, device)
    shards: dict[ShardedParam, torch.Tensor] = {}
    for key, param in contents.params.items():
        if param not in shards:
            rows = values[key].detach()[param.global_slices]
            if param.master.is_meta:
                param.replace_shard(rows)
                param.orig_dtype = rows.dtype
            shards[param] = param.distribute(rows.to(device))
            desync.report_progress()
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
    return _tensors.is_plain(value) or (target.is_sparse and value.is_sparse)
