"""What one rank has to write for a checkpoint."""

import hashlib
import io
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor, _tensors
from tsharded.checkpoint import _dcp, _torchao, encoded, rng_state
from tsharded.checkpoint.index import Box, Item
from tsharded.checkpoint.json_codec import encode
from tsharded.checkpoint.optimizer_state import class_names, named_state
from tsharded.checkpoint.pipeline import kind_of
from tsharded.checkpoint.state_dict import ShardedStateDict, stored_name
from tsharded.comm.mesh import ShardMesh
from tsharded.desync import report_progress


@dataclass
class PendingChunk:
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


def tree_of(sharded: ShardedStateDict, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    """The state dicts to save, and the dtype that each parameter had before sharding."""
    tree: dict[str, Any] = {}
    tree["model"] = {stored_name(key): value for key, value in sharded.state.items()}
    if optimizer is not None:
        tree["optimizer"] = named_state(optimizer, sharded)
    tree["arrival_dtypes"] = {
        stored_name(key): str(param.orig_dtype) for key, param in sharded.params.items()
    }
    tree["model"] = encoded.with_bytes(tree["model"], sharded)
    return tree


class Snapshot:
    """Decides what this rank writes: its shards, its random state, and on rank 0 all the rest.

    Attributes:
        items: All items but those that only another rank has. They have no chunks yet.
        sources: For each item, the key of the chunks that hold it. Tied tensors have the same.
        chunks: What this rank writes.
        extra_chunks: The tensors in `extra`. They get a file of their own.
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
        self._is_rank0 = mesh.rank == 0
        self.items: list[Item] = []
        self.sources: dict[str, str] = {}
        self.chunks: list[PendingChunk] = []
        self.shared: dict[str, Any] = {"an optimizer": optimizer is not None}
        # Each tensor's first key, by its id. Holding the tensor keeps that id from being reused.
        self._keys: dict[int, tuple[str, torch.Tensor]] = {}

        tree = dict(tree)
        arrival_dtypes = tree.pop("arrival_dtypes")
        leaves = _dcp.leaves(tree)
        for path, value in leaves:
            if _is_dense(value):
                self._add_tensor(path, value)
        state = {name: encode(part, name, self._refer) for name, part in tree.items()}
        for path, value in leaves:
            if self._is_rank0 and not _is_dense(value):
                self._add_object(path, value)  # For `dcp.load`. Our own `load` reads the JSON.
        self._add_object(("random", str(mesh.rank)), rng_state.capture(mesh.axes[0].device))

        self._keys.clear()  # A tensor in `extra` is not tied to the model's, and has its own file.
        count = len(self.chunks)
        try:
            state["extra"] = encode(
                extra if self._is_rank0 else None, "extra", self._refer_in_extra
            )
        except RecursionError:
            raise TypeError("extra contains itself, or is nested too deeply to save.") from None
        self.extra_chunks = self.chunks[count:]
        del self.chunks[count:]
        self._keys.clear()

        state["world_size"] = mesh.size
        state["optimizer_classes"] = None if optimizer is None else class_names(optimizer)
        state["arrival_dtypes"] = arrival_dtypes
        self.state = json.dumps(state, separators=(",", ":"), allow_nan=False).encode()

    def copy_to_host(self) -> None:
        """Copy all chunks to host memory, so that training may go on changing the tensors."""
        for chunk in (*self.chunks, *self.extra_chunks):
            if isinstance(chunk.data, torch.Tensor):
                chunk.data = _host_copy(chunk.data)
            elif isinstance(chunk.data, dict):
                chunk.data = {name: _host_copy(tensor) for name, tensor in chunk.data.items()}
            report_progress()

    def release(self) -> None:
        """Free the chunks' memory."""
        self.chunks.clear()
        self.extra_chunks.clear()

    def _refer(self, tensor: torch.Tensor, where: str, section: str = "nested") -> list[str]:
        """Return what stands for a tensor in the JSON: the key of its item, and its kind."""
        if id(tensor) not in self._keys:  # DCP has no key for it, as for one inside a tuple.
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
        item = Item(path, None, (), ())
        self.items.append(item)
        self.sources[item.key] = item.key
        self.chunks.append(PendingChunk(item.key, Box.whole(()), bytes(_serialize(value))))

    def _add_tensor(
        self, path: tuple[str | int, ...], tensor: torch.Tensor, where: str | None = None
    ) -> None:
        item = Item(path, tensor.dtype, tuple(tensor.shape), ())
        key = item.key
        shard = _dtensor.local(tensor)
        is_dtensor = isinstance(tensor, DTensor)
        is_stand_in = not is_dtensor and kind_of(tensor) is not None  # For another stage's DTensor.
        in_optimizer = path[:2] == ("optimizer", "state")
        quantized = in_optimizer and is_dtensor and _torchao.is_quantized(shard)
        if not (is_stand_in or quantized):
            _check_storable(where or f"'{key}'", tensor, shard)

        self.items.append(item)
        source, _ = self._keys.setdefault(id(tensor), (key, tensor))
        self.sources[key] = source
        if is_dtensor or is_stand_in:
            self.shared[f"'{key}'"] = (item.shape, str(item.dtype), source)
        elif in_optimizer and item.shape:
            # Only rank 0's is saved. If an optimizer keeps a shard as a plain tensor, the other
            # ranks' shards would be lost without a word. So it must be the same on all ranks.
            data = _host_copy(shard).view(-1).view(torch.uint8).numpy()
            self.shared[f"'{key}', which is not a DTensor"] = hashlib.sha256(data.data).digest()

        if is_stand_in or source != key or not self._is_writer_of(tensor):
            return
        box = _dcp.box_of(tensor)
        if box.numel:
            self.chunks.append(PendingChunk(key, box, shard))
            if quantized:
                codes = _torchao.codes_of(shard)
                self.chunks.append(PendingChunk(_torchao.codes_key(key, box), Box.whole(()), codes))

    def _is_writer_of(self, tensor: torch.Tensor) -> bool:
        """Of the ranks that hold the same values, only the first writes them."""
        if not isinstance(tensor, DTensor):
            return self._is_rank0
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
        return all(index == 0 for placement, index in places if placement.is_replicate())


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
    """Serialize in memory. Given a file, `torch.save` would hide a full disk in its own error."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getbuffer()
