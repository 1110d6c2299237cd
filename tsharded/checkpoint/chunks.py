"""Reads chunks from a checkpoint's data files, without running any code that they may hold.

Note [Small chunks]
Each chunk is the output of one `torch.save`: a zip archive with a pickle, followed by the tensor's
bytes. `torch.load` takes about half a millisecond for one, however small, and every chunk is read
twice: to check it, and to load it. A model with thousands of small tensors would wait for that.

So a small chunk that holds nothing but a contiguous tensor is read directly. Its *header*, which is
all that comes before the tensor's bytes, depends only on the dtype and the shape. We parse the
first header of each kind, and only compare the others with it. Any other chunk, a damaged one
included, is left to `torch.load(weights_only=True)`.
"""

import io
import math
import pickle
import struct
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tsharded.checkpoint import _dcp
from tsharded.checkpoint.errors import damaged, parsing
from tsharded.checkpoint.index import Chunk, Item
from tsharded.checkpoint.json_codec import DTYPES
from tsharded.checkpoint.manifest import size_of
from tsharded.desync import report_progress

SMALL_CHUNK_BYTES = 4 << 20  # A larger one takes so long to checksum that `torch.load` is no cost.

_MAX_OPEN_FILES = 64  # There is one for each rank that saved, and a process may open only so many.


class ChunkReader:
    """The data files in one folder. They stay open until `close`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[str, int] = {}
        self._streams: dict[str, io.BufferedReader] = {}
        # By a chunk's dtype, shape and length. See Note [Small chunks].
        self._headers: dict[tuple[torch.dtype, tuple[int, ...], int], bytes] = {}

    def close(self) -> None:
        while self._streams:
            self._close_newest()

    def check_length(self, chunk: Chunk) -> None:
        if chunk.file not in self._sizes:
            self._sizes[chunk.file] = size_of(self._folder / chunk.file)
        if self._sizes[chunk.file] < chunk.start + chunk.length:
            raise damaged(self._folder / chunk.file, "is cut short")

    def check_crcs(self, chunk: Chunk) -> None:
        """Check the CRCs that `torch.save` writes and `torch.load` never reads."""
        with (
            self._reading(chunk) as stream,
            zipfile.ZipFile(io.BytesIO(stream.read(chunk.length))) as archive,
        ):
            has_crcs = any(member.CRC for member in archive.infolist())  # They can be turned off.
            if has_crcs and archive.testzip() is not None:
                raise ValueError("a chunk does not have the checksum that it was saved with")

    def check_tensor(self, item: Item, chunk: Chunk) -> None:
        """Raise unless `chunk` holds the tensor that the metadata describes."""
        if self._seek_to_values(item, chunk) is None:
            self._torch_load(item, chunk, "meta")

    def read(self, item: Item, chunk: Chunk) -> Any:
        """Return the value in `chunk`, on the CPU."""
        stream = self._seek_to_values(item, chunk)
        if stream is None:
            return self._torch_load(item, chunk, "cpu")
        assert item.dtype is not None
        values = bytearray(chunk.box.numel * item.dtype.itemsize)
        if stream.readinto(values) != len(values):
            raise damaged(self._folder / chunk.file, "is cut short")
        return torch.frombuffer(values, dtype=item.dtype).view(chunk.box.sizes)

    def _seek_to_values(self, item: Item, chunk: Chunk) -> io.BufferedReader | None:
        """Return the file, at the tensor's first byte, if `chunk` can be read directly."""
        if item.dtype is None or chunk.length > SMALL_CHUNK_BYTES:
            return None
        stream = self._seek_to(chunk)
        kind = (item.dtype, chunk.box.sizes, chunk.length)
        header = self._headers.get(kind)
        if header is not None and stream.read(len(header)) == header:
            return stream
        stream.seek(chunk.start)
        header = _parse_header(stream.read(chunk.length), item.dtype, chunk.box.sizes)
        if header is None:
            return None
        self._headers[kind] = header
        stream.seek(chunk.start + len(header))
        return stream

    def _torch_load(self, item: Item, chunk: Chunk, device: str) -> Any:
        with self._reading(chunk) as stream:
            try:
                value = torch.load(_dcp.view(stream, chunk), device, weights_only=True)
            except pickle.UnpicklingError:  # torch's message advises turning the check off.
                problem = f"holds '{item.key}' as a pickle that could run code"
                raise damaged(self._folder / chunk.file, problem) from None
            if item.dtype is None:
                return value
            expected = (chunk.box.sizes, item.dtype, torch.strided)
            if (value.shape, value.dtype, value.layout) != expected:
                raise ValueError(f"'{item.key}' is not the tensor that the metadata describes")
            return value.detach()

    @contextmanager
    def _reading(self, chunk: Chunk) -> Iterator[io.BufferedReader]:
        with parsing(self._folder / chunk.file):
            yield self._seek_to(chunk)

    def _seek_to(self, chunk: Chunk) -> io.BufferedReader:
        report_progress()
        self.check_length(chunk)
        if chunk.file not in self._streams:
            # Each tensor goes through the files in the same order. So closing the oldest would
            # close every file just before it is needed again.
            if len(self._streams) == _MAX_OPEN_FILES:
                self._close_newest()
            self._streams[chunk.file] = (self._folder / chunk.file).open("rb")
        stream = self._streams[chunk.file]
        stream.seek(chunk.start)
        return stream

    def _close_newest(self) -> None:
        _, stream = self._streams.popitem()
        stream.close()


# The classes that a pickle names for a tensor's storage. Later dtypes have none of their own.
_STORAGES = {
    torch.float64: "torch.DoubleStorage",
    torch.float32: "torch.FloatStorage",
    torch.float16: "torch.HalfStorage",
    torch.bfloat16: "torch.BFloat16Storage",
    torch.complex128: "torch.ComplexDoubleStorage",
    torch.complex64: "torch.ComplexFloatStorage",
    torch.int64: "torch.LongStorage",
    torch.int32: "torch.IntStorage",
    torch.int16: "torch.ShortStorage",
    torch.int8: "torch.CharStorage",
    torch.uint8: "torch.ByteStorage",
    torch.bool: "torch.BoolStorage",
}
_UNTYPED_STORAGE = "torch.storage.UntypedStorage"
_REBUILD = "torch._utils._rebuild_tensor_v2"
_REBUILD_UNTYPED = "torch._utils._rebuild_tensor_v3"
_HOOKS = "collections.OrderedDict"
_CONSTANTS = {*_STORAGES.values(), _UNTYPED_STORAGE, *DTYPES}

# The start of a zip archive's member, of which we need the lengths of its name and its padding.
_MEMBER_HEADER = struct.Struct("<26xHH")


class _Describer(pickle.Unpickler):
    """Describes a tensor's pickle, and imports nothing. A call becomes `(name, *arguments)`."""

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name in _CONSTANTS:
            return full_name
        if full_name in (_REBUILD, _REBUILD_UNTYPED, _HOOKS):
            return lambda *arguments: (full_name, *arguments)
        raise pickle.UnpicklingError(full_name)

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _description_of(dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """What `_Describer` makes of a contiguous CPU tensor that fills its storage."""
    numel = math.prod(shape)
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    offset = 0
    requires_grad = False
    view = (offset, shape, strides, requires_grad, (_HOOKS,))
    if dtype in _STORAGES:
        return (_REBUILD, ("storage", _STORAGES[dtype], "0", "cpu", numel), *view)
    storage = ("storage", _UNTYPED_STORAGE, "0", "cpu", numel * dtype.itemsize)
    return (_REBUILD_UNTYPED, storage, *view, str(dtype))


def _parse_header(chunk: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> bytes | None:
    """Return the header of `chunk`, if it holds a contiguous tensor of that dtype and shape."""
    try:
        with zipfile.ZipFile(io.BytesIO(chunk)) as archive:
            values = archive.getinfo("archive/data/0")
            pickled = archive.getinfo("archive/data.pkl")
            byte_order = archive.getinfo("archive/byteorder")
        if _member(chunk, byte_order) != sys.byteorder.encode():
            return None
        if _Describer(io.BytesIO(_member(chunk, pickled))).load() != _description_of(dtype, shape):
            return None
        span = _span(chunk, values)
    except Exception:  # `torch.load` will either read it, or say what is wrong with it.
        return None
    # An equal header vouches for another chunk only if it holds all that we have just checked.
    comes_last = values.header_offset > max(pickled.header_offset, byte_order.header_offset)
    is_whole = values.file_size == math.prod(shape) * dtype.itemsize and span.stop <= len(chunk)
    return chunk[: span.start] if comes_last and is_whole else None


def _member(chunk: bytes, member: zipfile.ZipInfo) -> bytes:
    return chunk[_span(chunk, member)]


def _span(chunk: bytes, member: zipfile.ZipInfo) -> slice:
    """Where a member's bytes lie in its archive."""
    if member.compress_type != zipfile.ZIP_STORED or member.header_offset < 0:
        raise ValueError(f"{member.filename} cannot be read in place")
    name_length, padding = _MEMBER_HEADER.unpack_from(chunk, member.header_offset)
    start = member.header_offset + _MEMBER_HEADER.size + name_length + padding
    return slice(start, start + member.file_size)
