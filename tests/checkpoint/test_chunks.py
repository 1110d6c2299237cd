"""Small chunks are read without `torch.load`, and come out as it would give them."""

import io
import itertools
from contextlib import closing
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.checkpoint.runs import Run, Trap
from tests.pool import DEVICE
from tsharded import DamagedCheckpoint
from tsharded.checkpoint import _dcp, chunks
from tsharded.checkpoint.chunks import ChunkReader
from tsharded.checkpoint.index import Box, Chunk, Item

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.complex128, torch.complex64, torch.bool, torch.uint8, torch.uint16),
    *(torch.int64, torch.int32, torch.int16, torch.int8),
]


def serialized(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def written(file, data, like):
    """Append a chunk to `file`, and return an item that describes it as a tensor like `like`."""
    with file.open("ab") as stream:
        chunk = Chunk(Box.whole(like.shape), file.name, stream.tell(), len(data))
        stream.write(data)
    return Item(("x",), like.dtype, tuple(like.shape), (chunk,))


def read_back(folder, items):
    with closing(ChunkReader(folder)) as reader:
        for item in items:
            reader.check_tensor(item, *item.chunks)
        return [reader.read(item, *item.chunks) for item in items]


def test_contiguous_tensors_need_no_torch_load(tmp_path):
    shapes = [(), (1,), (3, 5), (5, 3), (3, 5), (2, 1, 300)]
    tensors = [(9 * torch.rand(shape)).to(dtype) for dtype in DTYPES for shape in shapes]
    items = [written(tmp_path / str(i % 5), serialized(t), t) for i, t in enumerate(tensors)]
    with mock.patch.object(torch, "load", None), mock.patch.object(chunks, "_MAX_OPEN_FILES", 2):
        torch.testing.assert_close(read_back(tmp_path, items), tensors, rtol=0, atol=0)


def test_a_view_is_not_taken_for_the_contiguous_tensor_before_it(tmp_path):
    plain = torch.randn(4, 4, dtype=torch.complex64)
    longer = torch.randn(5, 4, dtype=torch.complex64)
    tensors = [plain, plain.t(), plain.conj(), longer[1:], longer[:4], plain[0].expand(4, 4), plain]
    items = [written(tmp_path / "data", serialized(tensor), tensor) for tensor in tensors]
    assert items[0].chunks[0].length == items[1].chunks[0].length
    torch.testing.assert_close(read_back(tmp_path, items), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("harm", ["dtype", "shape", "cut", "pickle"])
def test_a_chunk_that_is_not_what_the_metadata_says_is_damage(harm, tmp_path):
    like = torch.ones(2, 30)
    data = {
        "dtype": serialized(like.int()),
        "shape": serialized(like.view(30, 2)),
        "cut": serialized(like)[:-300],
        "pickle": serialized([like, Trap(tmp_path / "sprung")]),
    }
    items = [written(tmp_path / "data", each, like) for each in (serialized(like), data[harm])]
    with closing(ChunkReader(tmp_path)) as reader:
        reader.check_tensor(items[0], *items[0].chunks)
        with pytest.raises(DamagedCheckpoint):
            reader.check_tensor(items[1], *items[1].chunks)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.ranks(2)
def test_loading_a_run_calls_torch_load_only_for_the_random_state(tmp_path):
    run = Run().train([0])
    run.save(tmp_path)
    with mock.patch.object(torch, "load", wraps=torch.load) as load:
        run.load(tmp_path)
    assert load.call_count == 1


@pytest.mark.ranks(4)
def test_a_ranks_box_holds_what_dtensor_gives_it():
    mesh = init_device_mesh(DEVICE, (2, 2))
    kinds = (Replicate(), Shard(0), Shard(1))
    for shape, *placements in itertools.product([(1, 2), (5, 3), (8, 7)], kinds, kinds):
        full = torch.rand(shape, device=DEVICE)
        tensor = distribute_tensor(full, mesh, placements, src_data_rank=None)
        box = _dcp.box_of(tensor)
        assert torch.equal(full[box.within(Box.whole(shape))], tensor.to_local())
