"""Quantized weights in a checkpoint, which holds their bytes as they are.

For such a weight, the model's state has `{"encoding": name, "bytes": tensor}`. The bytes are
split by rows like any tensor, so any number of ranks can read them. See Note [Encoded shards].
"""

from typing import Any

import torch

from tsharded._compat import _dtensor
from tsharded.checkpoint import _dcp
from tsharded.checkpoint.index import Box, Item
from tsharded.checkpoint.reader import Reader
from tsharded.checkpoint.state_dict import ShardedStateDict, stored_name
from tsharded.params.param import ShardedParam
from tsharded.shards.encoded import distributed_bytes


def with_bytes(state: dict[str, Any], sharded: ShardedStateDict) -> dict[str, Any]:
    """Replace each quantized weight in `state`, whose keys are stored names, by its entry."""
    entries: dict[ShardedParam, dict[str, Any]] = {}  # Tied names share one, so it is written once.
    state = dict(state)
    for key, param in sharded.params.items():
        if param.encoding is not None and stored_name(key) in state:
            entry = {"encoding": param.encoding.name, "bytes": distributed_bytes(param.master)}
            state[stored_name(key)] = entries.setdefault(param, entry)
    return state


def is_entry(saved: Any) -> bool:
    return isinstance(saved, dict) and saved.keys() == {"encoding", "bytes"}


class EncodedLoad:
    """Loads the quantized weights of a model, from saved bytes or else from floats."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._sources: dict[ShardedParam, tuple[str, Item, Box]] = {}

    def match(self, key: str, param: ShardedParam | None, saved: Any) -> str | None:
        """Note that `saved` is the source of `param`, or return why it cannot be."""
        if param is None or param.encoding is None:
            return (
                f"'{key}' was saved as {saved['encoding']}, so freeze it and shard with the same "
                "Precision(frozen=...)"
            )
        encoding = param.encoding
        if is_entry(saved):
            item = saved["bytes"]
            if saved["encoding"] != encoding.name:
                return f"'{key}' is {saved['encoding']}, not {encoding.name}"
            fits = isinstance(item, Item) and item.shape == encoding.stored_shape
            if not fits or item.dtype != torch.uint8:
                return f"'{key}' does not have the bytes of {encoding.name}"
            box = _dcp.box_of(distributed_bytes(param.master))
        else:
            item = saved
            if not (isinstance(item, Item) and item.dtype and item.dtype.is_floating_point):
                return f"'{key}' is not a tensor of floats"
            if item.shape != param.shape:
                return f"'{key}' has shape {list(item.shape)}, not {list(param.shape)}"
            starts = tuple(each.start for each in param.source_slices)
            box = Box(starts, tuple(each.stop - each.start for each in param.source_slices))

        self._reader.check_covers(item, box)
        first_key, first, first_box = self._sources.setdefault(param, (key, item, box))
        if first.chunks != item.chunks:
            one = self._reader.read(first, first_box)
            if not torch.equal(one, self._reader.read(item, box).to(one.dtype)):
                return f"'{first_key}' and '{key}' are tied, but their values differ"
        return None

    def apply(self, orig_dtypes: dict[str, torch.dtype]) -> dict[int, torch.Tensor]:
        """Read into the masters, and return them by their ids."""
        for param, (key, item, box) in self._sources.items():
            values = self._reader.read(item, box)
            is_bytes = item.dtype == torch.uint8
            shard = param.shard_holding(values) if is_bytes else param.shard_from(values)
            if param.master.is_meta:
                param.orig_dtype = orig_dtypes.get(stored_name(key), param.orig_dtype)
                param.replace_shard(shard)
            else:
                _dtensor.local(param.master).copy_(shard)
        return {id(param.master): param.master for param in self._sources}
