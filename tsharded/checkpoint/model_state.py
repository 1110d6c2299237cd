"""Loads a checkpoint's parameters, buffers and extra state into a sharded model."""

import copy
import os
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor
from tsharded._compat.foreign import te_class_names
from tsharded.checkpoint import _dcp, _load_hooks, encoded
from tsharded.checkpoint.errors import check_fit, parsing
from tsharded.checkpoint.index import Box, Item
from tsharded.checkpoint.json_codec import DTYPES
from tsharded.checkpoint.reader import Reader
from tsharded.checkpoint.state_dict import ShardedStateDict, is_extra_state, stored_name
from tsharded.materialize.buffers import allocate_buffers
from tsharded.shards import in_use

_TRUST_TE = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"  # Transformer Engine's own switch.


class _Source(NamedTuple):
    """Where one of the model's tensors will be read from."""

    key: str  # In the model's state dict. Of a tied tensor, the first that the checkpoint has.
    item: Item
    box: Box  # This rank's part.


class ModelLoad:
    """Making one checks everything and changes nothing. `apply` then loads.

    The `kept` keys of the model are not looked for, and keep their values.
    """

    def __init__(
        self,
        model: nn.Module,
        sharded: ShardedStateDict,
        reader: Reader,
        saved: dict[str, Any],
        kept: set[str],
    ) -> None:
        self._model = model
        self._sharded = sharded
        self._reader = reader
        self._kept = kept
        self._sources: dict[int, _Source] = {}  # By the id of the model's own tensor.
        self._encoded = encoded.EncodedLoad(reader)
        self._values: dict[str, Any] = {}  # Read already: extra state and sparse buffers.
        self._orig_dtypes: dict[str, torch.dtype] = {}
        if reader.manifest is not None:
            with parsing(reader.state_file):
                names = reader.state["arrival_dtypes"]
                self._orig_dtypes = {key: DTYPES[name] for key, name in names.items()}
        advice = "Build the model as it was when the checkpoint was saved."
        check_fit(self._match_all(saved), "model", advice)

    def _match_all(self, saved: dict[str, Any]) -> list[str]:
        """Find the source of each value in the state dict, and return what does not fit."""
        state = self._sharded.state
        keys = {stored_name(key): key for key in state if key not in self._kept}
        problems = [f"'{name}' is not in the model" for name in saved if name not in keys]
        found = set()
        for name, key in keys.items():
            if name in saved:
                found.add(id(state[key]))
                problem = self._match(key, saved[name])
                if problem is not None:
                    problems.append(problem)
        for name, key in keys.items():
            # One name of a tied tensor is enough.
            if name not in saved and (is_extra_state(key) or id(state[key]) not in found):
                problems.append(f"'{name}' is missing")
        return problems

    def _match(self, key: str, saved: Any) -> str | None:
        """Note that `saved` is the source of `key`, or return why it cannot be."""
        own = self._sharded.state[key]
        if is_extra_state(key) or not isinstance(own, torch.Tensor):
            value = self._reader.read_all(saved)
            if _is_te_extra_state(self._model, key):
                value = _without_pickle(value)
            self._values[key] = value
            return None
        param = self._sharded.params.get(key)
        if encoded.is_entry(saved) or (param is not None and param.encoding is not None):
            return self._encoded.match(key, param, saved)
        if isinstance(saved, Item) and saved.dtype is None:
            saved = self._reader.read(saved)  # DCP pickles a sparse tensor as any other object.
        if not isinstance(saved, Item | torch.Tensor):
            return f"'{key}' is not a tensor"
        if tuple(saved.shape) != tuple(own.shape):
            return f"'{key}' has shape {list(saved.shape)}, not {list(own.shape)}"
        if saved.dtype is None or not torch.can_cast(saved.dtype, own.dtype):
            return f"'{key}' is {saved.dtype}, not {own.dtype}"
        layout = _dtensor.local(own).layout
        if isinstance(saved, torch.Tensor) and saved.layout == layout != torch.strided:
            self._values[key] = saved
            return None
        if isinstance(saved, torch.Tensor) or layout is not torch.strided:
            return f"'{key}' is not stored with the layout {layout}"

        box = _dcp.box_of(own)
        self._reader.check_covers(saved, box)
        first = self._sources.setdefault(id(own), _Source(key, saved, box))
        if first.item.chunks != saved.chunks:
            one, other = (
                self._reader.read(item, box).to(own.dtype) for item in (first.item, saved)
            )
            if not torch.equal(_bits(one), _bits(other)):
                return f"'{first.key}' and '{key}' are tied, but their values differ"
        return None

    def apply(self) -> None:
        loaded = {own: self._read(source) for own, source in self._sources.items()}
        loaded |= self._encoded.apply(self._orig_dtypes)
        state = copy.copy(self._sharded.state)  # A copy keeps the modules' versions.
        for key, own in self._sharded.state.items():
            if key not in self._kept:
                state[key] = self._values[key] if key in self._values else loaded[id(own)]
        allocate_buffers(self._model, self._sharded.mesh.device)
        self._load_state_dict(state)

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        """Load all that is not a parameter. The masters in `state` have their values already.

        `load_state_dict` would copy each master onto itself. That takes DTensor milliseconds for a
        shape that it has not seen, and torch's search for each module's keys is quadratic. So the
        masters are left out, unless the model has hooks, which must see a whole state dict.
        """
        params = self._sharded.params
        if not _load_hooks.has_custom_loading(self._model):
            _note_written([param.master for param in params.values()])
            rest = copy.copy(state)
            for key in params:
                del rest[key]
            # A key is unexpected if the model renames it when saving. The call below then says so.
            if not self._model.load_state_dict(rest, strict=False).unexpected_keys:
                return
        self._model.load_state_dict(state)

    def _read(self, source: _Source) -> torch.Tensor:
        """Read a parameter into its master and return that. Anything else gets a new tensor."""
        key, item, box = source
        own = self._sharded.state[key]
        param = self._sharded.params.get(key)
        if param is not None:
            if _dtensor.shard_in(own).is_meta:
                param.replace_shard(torch.empty(box.sizes, dtype=own.dtype, device="cpu"))
                param.orig_dtype = self._orig_dtypes.get(stored_name(key), param.orig_dtype)
            param.check_ready()  # One that has just been unfrozen gets its wider master first.
            self._reader.read_into(_dtensor.local(param.master), item, box)
            return param.master
        value = self._reader.read(item, box)
        if not isinstance(own, DTensor):
            return value
        shard = value.to(self._sharded.mesh.device)
        return _dtensor.distribute(shard, own.device_mesh, own.placements, item.shape)


def _note_written(masters: list[DTensor]) -> None:
    """Tell autograd and the runtime that their copies of the masters are stale, as a write does."""
    with_copies = in_use.masters_with_copies(masters)
    in_use.write_to(with_copies, lambda: torch.autograd.graph.increment_version(masters))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor as bytes, so that a NaN equals itself."""
    return tensor.reshape(-1).view(torch.uint8) if tensor.numel() else tensor


def _is_te_extra_state(model: nn.Module, key: str) -> bool:
    if not is_extra_state(key):
        return False
    try:
        owners = [model.get_submodule(key.rpartition(".")[0])]
    except AttributeError:  # A state dict hook has renamed the key, so any module could own it.
        owners = list(model.modules())
    return any(te_class_names(owner) for owner in owners)


def _without_pickle(state: Any) -> Any:
    """Empty a Transformer Engine module's extra state, which that module would unpickle."""
    empty = state is None or (isinstance(state, torch.Tensor) and not state.numel())
    if empty or os.environ.get(_TRUST_TE) == "1":
        return state
    warnings.warn(
        "Transformer Engine's delayed scaling state is a pickle, which could run code, so it was "
        f"not loaded. If you trust this checkpoint, set {_TRUST_TE}=1.",
        stacklevel=1,
    )
    return torch.empty(0, dtype=torch.uint8)
