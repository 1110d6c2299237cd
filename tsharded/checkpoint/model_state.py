"""A checkpoint's weights and buffers, into a sharded model."""

import copy
import os
import warnings
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor
from tsharded._compat.foreign import te_class_names
from tsharded.checkpoint import _dcp
from tsharded.checkpoint.errors import check_fit, parsing
from tsharded.checkpoint.index import Box, Item
from tsharded.checkpoint.json_codec import DTYPES
from tsharded.checkpoint.reader import Reader
from tsharded.checkpoint.state_dict import ShardedStateDict
from tsharded.params.buffers import replace_buffers

_TRUST_TE = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"  # Transformer Engine's own switch.


def stored_name(key: str) -> str:
    """A model has the same names in a checkpoint whether or not it is compiled."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


class ModelLoad:
    """Making one checks everything and changes nothing. `apply` then loads."""

    def __init__(
        self, model: nn.Module, contents: ShardedStateDict, reader: Reader, saved: dict[str, Any]
    ) -> None:
        self._model, self._contents, self._reader = model, contents, reader
        self._tensors: dict[int, tuple[str, Any]] = {}  # By the id of the model's own tensor.
        self._others: dict[str, Any] = {}
        with parsing(reader.state_file):
            names = {} if reader.manifest is None else reader.state["arrival_dtypes"]
            self._arrival_dtypes = {key: DTYPES[name] for key, name in names.items()}

        own = {stored_name(key): key for key in contents.state}
        problems = [f"'{name}' is not in the model" for name in saved if name not in own]
        for name, key in own.items():
            if name in saved and (problem := self._take(key, saved[name])):
                problems.append(problem)
        named = {id(contents.state[key]) for name, key in own.items() if name in saved}
        for name, key in own.items():
            if name not in saved and (is_extra_state(key) or id(contents.state[key]) not in named):
                problems.append(f"'{name}' is missing")
        check_fit(problems, "model", "Build the model as it was when the checkpoint was saved.")

    def _take(self, key: str, saved: Any) -> str | None:
        own, reader = self._contents.state[key], self._reader
        if is_extra_state(key) or not isinstance(own, torch.Tensor):
            self._others[key] = reader.read_all(saved)
            if _belongs_to_te(self._model, key):
                self._others[key] = _without_pickle(self._others[key])
            return None
        if isinstance(saved, Item) and saved.dtype is None:
            saved = reader.read(saved)
        if not isinstance(saved, Item | torch.Tensor):
            return f"'{key}' is not a tensor"
        if tuple(saved.shape) != tuple(own.shape):
            return f"'{key}' has shape {list(saved.shape)}, not {list(own.shape)}"
        if saved.dtype is None or not torch.can_cast(saved.dtype, own.dtype):
            return f"'{key}' is {saved.dtype}, not {own.dtype}"
        if isinstance(saved, torch.Tensor) and saved.layout == own.layout != torch.strided:
            self._others[key] = saved
            return None
        if isinstance(saved, torch.Tensor) or own.layout is not torch.strided:
            return f"'{key}' is not stored with the layout {own.layout}"
        reader.check_covers(saved, box := _own_box(own))
        first_key, first = self._tensors.setdefault(id(own), (key, saved))
        if first.chunks != saved.chunks:
            one, other = (reader.read(item, box).to(own.dtype) for item in (first, saved))
            if not torch.equal(_bits(one), _bits(other)):
                return f"'{first_key}' and '{key}' are tied, but their values differ"
        return None

    def apply(self) -> None:
        contents, device = self._contents, self._contents.mesh.device
        loaded = {own: self._load(key, item) for own, (key, item) in self._tensors.items()}
        values = copy.copy(contents.state)  # It keeps the modules' versions, which loading reads.
        for key, own in contents.state.items():
            values[key] = self._others[key] if key in self._others else loaded[id(own)]
        buffers = [buffer for buffer in self._model.buffers() if buffer.is_meta]
        replace_buffers(self._model, {old: torch.empty_like(old, device=device) for old in buffers})
        # The masters are copied onto themselves, which is free. Hooks run as for any state dict.
        self._model.load_state_dict(values)

    def _load(self, key: str, item: Item) -> torch.Tensor:
        own, param = self._contents.state[key], self._contents.params.get(key)
        box = _own_box(own)
        if param is not None:
            if own.is_meta:
                param.replace_shard(torch.empty(box.sizes, dtype=own.dtype, device="cpu"))
                param.orig_dtype = self._arrival_dtypes.get(stored_name(key), param.orig_dtype)
            param.check_ready()  # One that has just been unfrozen gets its wider master first.
            self._reader.read_into(_dtensor.local(param.master), item, box)
            return param.master
        value = self._reader.read(item, box)
        if not isinstance(own, DTensor):
            return value
        shard = value.to(self._contents.mesh.device)
        return _dtensor.distribute(shard, own.device_mesh, own.placements, item.shape)


def _own_box(tensor: torch.Tensor) -> Box:
    if isinstance(tensor, DTensor):
        return _dcp.own_box(tensor.shape, tensor.device_mesh, tensor.placements)
    return Box.whole(tensor.shape)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8) if tensor.numel() else tensor


def _belongs_to_te(model: nn.Module, key: str) -> bool:
    """A state dict hook may have renamed the key. Then any of TE's modules could be its owner."""
    try:
        owners = [model.get_submodule(key.rpartition(".")[0])]
    except AttributeError:
        owners = list(model.modules())
    return is_extra_state(key) and any(map(te_class_names, owners))


def _without_pickle(state: Any) -> Any:
    """Transformer Engine unpickles any extra state that is not empty."""
    empty = state is None or (isinstance(state, torch.Tensor) and not state.numel())
    if empty or os.environ.get(_TRUST_TE) == "1":
        return state
    warnings.warn(
        "Transformer Engine's delayed scaling state is a pickle, which could run code, so it was "
        f"not loaded. If you trust this checkpoint, set {_TRUST_TE}=1.",
        stacklevel=1,
    )
    return torch.empty(0, dtype=torch.uint8)
