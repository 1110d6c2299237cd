"""What one rank has to write for a checkpoint."""

import hashlib
import io
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor, _tensors
from tsharded.checkpoint import _dcp, _torchao, rng_state
from tsharded.checkpoint.index import Box, Item
from tsharded.checkpoint.json_codec import encode
from tsharded.checkpoint.model_state import stored_name
from tsharded.checkpoint.optimizer_state import class_names, named_state
from tsharded.checkpoint.pipeline import kind_of
from tsharded.checkpoint.state_dict import ShardedStateDict
from tsharded.comm.mesh import ShardMesh
from tsharded.desync import report_progress


@dataclass
class Piece:
    """A chunk that is yet to be written."""

    key: str
    box: Box
    data: torch.Tensor | dict[str, torch.Tensor] | bytes

    def serialized(self) -> bytes | memoryview:
        if isinstance(self.data, bytes):
            return self.data
        data = self.data
        if isinstance(data, dict):
            return _serialize({name: _host_copy(tensor) for name, tensor in data.items()})
        if _torchao.is_quantized(data):
            return _serialize(_host_copy(data))  # The copy is of floats.
        # `torch.save` writes all of a view's storage.
        tight = data.is_contiguous() and data.untyped_storage().nbytes() == data.nbytes
        return _serialize(data if data.is_cpu and tight else _host_copy(data))


def tree_of(contents: ShardedStateDict, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    tree: dict[str, Any] = {"model": {stored_name(k): v for k, v in contents.state.items()}}
    if optimizer is not None:
        tree["optimizer"] = named_state(optimizer, contents)
    params = contents.params.items()
    return tree | {"arrival_dtypes": {stored_name(k): str(p.orig_dtype) for k, p in params}}


class Snapshot:
    """Whatever is not split over the ranks is the first rank's, except for the random state.

    Attributes:
        items: All items but those that only another rank has. They have no chunks yet.
        sources: For each item, the key of the pieces that hold it. Tied tensors have the same.
        pieces: What this rank writes.
        extra_pieces: The tensors in `extra`. They get a file of their own, to be read alone.
        shared: What must be the same on every rank.
        state: The JSON that describes all values, and refers to items for the tensors.
    """

    def __init__(
        self,
        tree: dict[str, Any],
        mesh: ShardMesh,
        optimizer: torch.optim.Optimizer | None,
        extra: Any,
    ) -> None:
        self._first = mesh.rank == 0
        self.items: list[Item] = []
        self.sources: dict[str, str] = {}
        self.pieces: list[Piece] = []
        self.shared: dict[str, Any] = {"an optimizer": optimizer is not None}
        self._keys: dict[int, tuple[str, torch.Tensor]] = {}  # The tensor keeps its id in use.

        tree = dict(tree)
        arrival_dtypes = tree.pop("arrival_dtypes")
        leaves = _dcp.leaves(tree)
        for path, value in leaves:
            if _is_dense(value):
                self._add_tensor(path, value)
        state = {name: encode(part, name, self._refer) for name, part in tree.items()}
        for path, value in leaves:
            if self._first and not _is_dense(value):
                self._add_object(path, value)  # For `dcp.load`. Our own `load` reads the JSON.
        self._add_object(("random", str(mesh.rank)), rng_state.capture(mesh.axes[0].device))

        self._keys.clear()
        count = len(self.pieces)
        try:
            state["extra"] = encode(extra if self._first else None, "extra", self._refer_in_extra)
        except RecursionError:
            raise TypeError("extra contains itself, or is nested too deeply to save.") from None
        self.pieces, self.extra_pieces = self.pieces[:count], self.pieces[count:]
        self._keys.clear()

        state["world_size"] = mesh.size
        state["optimizer_classes"] = None if optimizer is None else class_names(optimizer)
        state["arrival_dtypes"] = arrival_dtypes
        self.state = json.dumps(state, separators=(",", ":"), allow_nan=False).encode()

    def copy_to_host(self) -> None:
        """Afterwards training may change the tensors."""
        for piece in (*self.pieces, *self.extra_pieces):
            if isinstance(piece.data, torch.Tensor):
                piece.data = _host_copy(piece.data)
            elif isinstance(piece.data, dict):
                piece.data = {name: _host_copy(tensor) for name, tensor in piece.data.items()}
            report_progress()

    def release(self) -> None:
        self.pieces.clear()
        self.extra_pieces.clear()

    def _refer(self, tensor: torch.Tensor, where: str, section: str = "nested") -> list[str]:
        if id(tensor) not in self._keys:
            self._add_tensor((section, str(len(self.items))), tensor, where)
        return [self._keys[id(tensor)][0], kind_of(tensor) or "plain"]

    def _refer_in_extra(self, tensor: torch.Tensor, where: str) -> list[str]:
        if isinstance(tensor, DTensor):
            raise TypeError(
                f"{where} is sharded, and extra holds only whole tensors. Pass its full_tensor(), "
                "or save the model that it belongs to in a folder of its own."
            )
        return self._refer(tensor, where, "extra")

    def _add_object(self, path: tuple[str | int, ...], value: Any) -> None:
        self.items.append(item := Item(path, None, (), ()))
        self.sources[item.key] = item.key
        self.pieces.append(Piece(item.key, Box.whole(()), bytes(_serialize(value))))

    def _add_tensor(
        self, path: tuple[str | int, ...], tensor: torch.Tensor, where: str | None = None
    ) -> None:
        key, shard = ".".join(map(str, path)), _dtensor.local(tensor)
        of_other_stage = kind_of(tensor) is not None and not isinstance(tensor, DTensor)
        in_optimizer = path[:2] == ("optimizer", "state")
        quantized = in_optimizer and isinstance(tensor, DTensor) and _torchao.is_quantized(shard)
        if not (of_other_stage or quantized):
            _check_storable(where or f"'{key}'", tensor, shard)
        self.items.append(item := Item(path, tensor.dtype, tuple(tensor.shape), ()))
        self.sources[key] = self._keys.setdefault(id(tensor), (key, tensor))[0]
        box, writes = Box.whole(item.shape), self._first and not of_other_stage
        if isinstance(tensor, DTensor):
            mesh, placements = tensor.device_mesh, tensor.placements
            box = _dcp.own_box(item.shape, mesh, placements)
            places = zip(placements, mesh.get_coordinate() or (), strict=True)
            writes = not any(placement.is_replicate() and index for placement, index in places)
        if kind_of(tensor):
            self.shared[f"'{key}'"] = (item.shape, str(item.dtype), self.sources[key])
        elif in_optimizer and item.shape:
            # It could be an optimizer's own kind of shard, of which one rank's is not enough.
            data = _host_copy(shard).view(-1).view(torch.uint8).numpy()
            self.shared[f"'{key}', which is not a DTensor"] = hashlib.sha256(data.data).digest()
        if writes and box.numel and self.sources[key] == key:
            self.pieces.append(Piece(key, box, shard))
            if quantized:
                codes = _torchao.codes_of(shard)
                self.pieces.append(Piece(_torchao.codes_key(key, box), Box.whole(()), codes))


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _check_storable(name: str, tensor: torch.Tensor, shard: torch.Tensor) -> None:
    if shard.is_meta:
        raise RuntimeError(f"{name} is on the meta device and has no values. Load weights first.")
    if not _tensors.is_plain(shard) or shard.is_quantized or shard.is_nested:
        raise TypeError(
            f"{name} is a special kind of tensor ({type(shard).__name__}, {shard.dtype}), which a "
            "checkpoint cannot hold. Keep it as plain tensors."
        )
    if isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements):
        raise TypeError(f"{name} is a DTensor that awaits a reduction. Redistribute it first.")


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _serialize(value: Any) -> memoryview:
    """In memory, since `torch.save` would hide a file's error behind one of its own."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getbuffer()
