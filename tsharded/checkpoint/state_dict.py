"""A sharded model's state dict, and its tensors gathered in full."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tsharded import desync
from tsharded._compat import _dtensor, _tensors
from tsharded.checkpoint.errors import summarize
from tsharded.comm.mesh import MeshAxis, ShardMesh
from tsharded.hooks.compile import sees_through_wrappers
from tsharded.hooks.idle import idle_units
from tsharded.hooks.module import runtimes_in
from tsharded.materialize.buffers import allocate_buffers, compute_buffers
from tsharded.params.param import ShardedParam
from tsharded.params.pipeline_stage import pipeline_of, stage_of
from tsharded.shards.encoded import stored_in


def stored_name(key: str) -> str:
    """The name of `key` in a checkpoint, which is the same whether or not the model is compiled."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def is_extra_state(key: str) -> bool:
    """Whether `key` holds what a module's `get_extra_state` returns, which may have any size."""
    return key.rpartition(".")[2] == "_extra_state"


def meet_all_stages(model: nn.Module, caller: str) -> ShardMesh:
    """Wait until the ranks of `model` are in `tsharded.<caller>`, and return their mesh.

    If `model` is a stage of a pipeline, the result also spans the ranks of the other stages.
    """
    mesh = runtimes_in(model, caller)[0].mesh
    desync.barrier(mesh.device_mesh, f"in tsharded.{caller}")
    for param in model.parameters():
        stage = stage_of(param)
        if stage is not None:
            return replace(mesh, pipeline=stage.axis)
    return mesh


class ShardedStateDict:
    """A sharded model's state dict, with the `ShardedParam` behind each key that has one."""

    def __init__(self, model: nn.Module, caller: str) -> None:
        self.mesh, units = idle_units(model, caller)
        self.state = model.state_dict(keep_vars=True)
        by_master = {id(param.master): param for unit in units for param in unit.params}
        self.params = {
            key: by_master[id(value)] for key, value in self.state.items() if id(value) in by_master
        }

    @property
    def pipeline(self) -> MeshAxis | None:
        """The ranks of the other stages, if the model is a part of a pipeline."""
        return pipeline_of([param.master for param in self.params.values()], "a checkpoint")


class TensorSpec(NamedTuple):
    """One tensor of a state dict, as rank 0 has it."""

    keys: list[str]  # Several, if it is tied.
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_meta: bool
    is_plain: bool  # Not a DTensor, a sparse tensor or another special kind.


class FullTensors:
    """Gathers the tensors of a sharded state dict in full. Every rank must make the same calls.

    Note [Buffers differ between ranks]
    A forward may replace a buffer, as a cache that grows with the longest sequence so far does. So
    a buffer's shape and dtype can differ between ranks, and some may not have it at all. If each
    rank sized a broadcast by its own buffer, it would receive garbage or hang. So making this
    object takes one collective, in which rank 0 describes all of its tensors that are not sharded.

    Attributes:
        specs: The tensors, in the order of rank 0's state dict.
    """

    def __init__(self, sharded: ShardedStateDict) -> None:
        self._sharded = sharded
        mesh = sharded.mesh
        self.specs: list[TensorSpec] = []
        unsharded: dict[int, TensorSpec] = {}  # By their positions among all tensors.
        for position, spec in enumerate(_describe_tensors(sharded.state)):
            if isinstance(sharded.state[spec.keys[0]], DTensor):
                self.specs.append(spec)
            else:
                unsharded[position] = spec
        if not mesh.is_trivial:
            unsharded = mesh.all_gather_object(unsharded if mesh.rank == 0 else {})[0]
        for position, spec in unsharded.items():
            self.specs.insert(position, spec)
        self._by_key = {key: spec for spec in self.specs for key in spec.keys}

    def check_has_values(self) -> None:
        for spec in self.specs:
            if spec.is_meta:
                raise RuntimeError(
                    f"'{spec.keys[0]}' is on the meta device and has no values. Load weights "
                    "first, or call tsharded.initialize."
                )

    def gather(self, key: str, dtype: torch.dtype | None = None) -> Any:
        """Return the full tensor, on the device. It may be the model's own, and not a copy."""
        mesh = self._sharded.mesh
        param = self._sharded.params.get(key)
        if param is not None and param.encoding is not None:
            stored = stored_in(param.master).to(mesh.device)
            whole = mesh.shard.all_gather_rows(stored, param.encoding.stored_shape[0])
            return param.encoding.decode(whole, dtype or param.master.dtype)
        if param is not None:
            shard = _dtensor.local(param.master).to(mesh.device, dtype)
            return _all_gather_param(shard, param, mesh)
        spec = self._by_key[key]
        own = self._sharded.state.get(key)
        if spec.is_plain:
            if mesh.rank != 0 and not mesh.is_trivial:
                # The broadcast needs only a shape and a dtype of this rank's.
                own = torch.zeros((), dtype=spec.dtype, device=mesh.device).expand(spec.shape)
            assert own is not None
            return mesh.broadcast(own.detach().to(mesh.device, dtype))
        if isinstance(own, DTensor):
            return own.full_tensor()
        # Collectives take no special kind of tensor, so each rank gives its own, if it has one.
        return own.detach().to(mesh.device, dtype) if isinstance(own, torch.Tensor) else own


def _describe_tensors(state: Mapping[str, Any]) -> list[TensorSpec]:
    keys_by_id = defaultdict(list)
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            keys_by_id[id(value)].append(key)
    specs = []
    for keys in keys_by_id.values():
        tensor = state[keys[0]]
        is_plain = _tensors.is_plain(tensor)
        specs.append(TensorSpec(keys, tuple(tensor.shape), tensor.dtype, tensor.is_meta, is_plain))
    return specs


def _all_gather_param(shard: torch.Tensor, param: ShardedParam, mesh: ShardMesh) -> torch.Tensor:
    """Join a parameter's shards, and then the parts that tensor parallelism has made of it."""
    if not param.shape:
        return mesh.broadcast(shard)
    part = mesh.shard.all_gather_rows(shard, param.shape[0])
    if mesh.tensor is None or param.split is None or param.split.dim is None:
        return part
    dim = param.split.dim
    full = mesh.tensor.all_gather_rows(part.movedim(dim, 0), param.split.shape[dim])
    return full.movedim(0, dim)


@sees_through_wrappers
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The model's state as plain CPU tensors, on every rank. Every rank must call this.

    Parameters have their masters' dtype, tied ones share a tensor, and buffers are rank 0's.
    """
    sharded = ShardedStateDict(model, "full_state_dict")
    state = copy.copy(sharded.state)  # A copy keeps the modules' versions.
    # Ranks keep pace with one another, so no collective waits for longer than one tensor takes.
    with desync.watch_collective(sharded.mesh.device_mesh, "in tsharded.full_state_dict"):
        tensors = FullTensors(sharded)
        tensors.check_has_values()
        for spec in tensors.specs:
            value = tensors.gather(spec.keys[0])
            if isinstance(value, torch.Tensor):
                value = value.to("cpu", copy=True)
                if value.layout is torch.strided:
                    value = value.contiguous()
            state.update(dict.fromkeys(spec.keys, value))
            desync.report_progress()

    gathered = {key for spec in tensors.specs for key in spec.keys}
    for key, own in sharded.state.items():
        if isinstance(own, torch.Tensor) and key not in gathered and not is_extra_state(key):
            del state[key]  # A buffer that rank 0 does not have.
    return state


@sees_through_wrappers
def load_full_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Load whole tensors. Every rank passes the same `state`, and keeps its own rows of it.

    Parameters stay the same objects, and a model on the meta device is given memory. One name of
    a tied weight is enough. If `state` does not fit, nothing is changed.
    """
    sharded = ShardedStateDict(model, "load_full_state_dict")
    # The tensors may be mapped from files, which some ranks read more slowly than others.
    with desync.slow_work_then_barrier(sharded.mesh, "in tsharded.load_full_state_dict"):
        _load_rows(model, sharded, _complete(sharded.state, state))


def _load_rows(model: nn.Module, sharded: ShardedStateDict, values: dict[str, Any]) -> None:
    device = sharded.mesh.device
    compute_buffers(model, device)
    keep_own_rows(values, sharded.params, device)
    allocate_buffers(model, device)
    model.load_state_dict(values)


def keep_own_rows(
    values: dict[str, Any], params: Mapping[str, ShardedParam], device: torch.device
) -> None:
    """Replace whole `values` by DTensors like their masters. A meta master is given memory."""
    shards: dict[ShardedParam, torch.Tensor] = {}
    for key, param in params.items():
        if param not in shards:
            rows = param.shard_from(values[key].detach()[param.source_slices])
            if param.master.is_meta:
                param.replace_shard(rows)
                param.orig_dtype = rows.dtype
            shards[param] = param.distribute(rows.to(device))
            desync.report_progress()
        values[key] = shards[param]


def _complete(own: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Check `given` against the model's `own` state, and add the missing names of tied tensors."""
    if not isinstance(given, Mapping):
        raise TypeError(f"the state must be a dict of tensors, not {type(given).__name__}.")
    problems = [f"'{key}' is not in the model" for key in given if key not in own]
    sources: dict[int, str] = {}  # For each of the model's tensors, its first key in `given`.
    for key, tensor in own.items():
        if key not in given or not isinstance(tensor, torch.Tensor) or is_extra_state(key):
            continue
        value = given[key]
        if not isinstance(value, torch.Tensor) or value.is_meta or not _is_loadable(value, tensor):
            problems.append(f"'{key}' is not a plain tensor with values")
        elif value.shape != tensor.shape:
            problems.append(f"'{key}' has shape {list(value.shape)}, not {list(tensor.shape)}")
        else:
            first = sources.setdefault(id(tensor), key)
            if given[first] is not value and not torch.equal(given[first], value):
                problems.append(f"'{first}' and '{key}' are tied, but their values differ")

    values = copy.copy(own)  # A copy keeps the modules' versions.
    for key, tensor in own.items():
        source = key if key in given else sources.get(id(tensor))
        if source is None:
            problems.append(f"'{key}' is missing")
        else:
            values[key] = given[source]
    if problems:
        raise ValueError(
            f"the state does not fit the model, and nothing was loaded: {summarize(problems)}. "
            "Pass the whole state dict of the same architecture on every rank."
        )
    return values


def _is_loadable(value: torch.Tensor, target: torch.Tensor) -> bool:
    return _tensors.is_plain(value) or (target.is_sparse and value.is_sparse)
