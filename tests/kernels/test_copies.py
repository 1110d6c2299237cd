"""Casts, copies and sums: kernel against twin, and twin against plain torch."""

import random

import pytest
import torch

from tests.kernels.samples import FLOATS, assert_same_bits, device, shapes, values
from tests.pool import DEVICE, SIMULATED
from tsharded.comm.mesh import own_rows
from tsharded.runtime.layout import pack
from tsharded_kernels.fsdp.cast_pack import CAST_PACK, CastPackSpec
from tsharded_kernels.fsdp.grad_pack import GRAD_PACK
from tsharded_kernels.fsdp.grad_sum import GRAD_SUM, GradSumSpec
from tsharded_kernels.fsdp.unflatten import UNFLATTEN
from tsharded_kernels.registry import KERNEL_SETS

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("tiling")]

SEEDS = range(8)
CANARY = 0xA5


def rows(tensor, rank, world):
    return tensor[own_rows(len(tensor), rank, world)] if tensor.ndim else tensor


def canaries(*shape):
    return torch.full(shape, CANARY, dtype=torch.uint8, device=device())


def random_unit(rng):
    tensors, dtypes = [], []
    for shape in shapes(rng):
        dtype = rng.choice([*FLOATS, torch.float32, torch.float32, torch.int64, torch.int8])
        tensors.append(values(rng, shape, dtype))
        dtypes.append(rng.choice(FLOATS[:3]) if dtype.is_floating_point else dtype)
    return tensors, dtypes


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_pack_then_unflatten_is_a_cast(kernels, seed):
    rng = random.Random(seed)
    kernels = KERNEL_SETS[kernels]
    world = [1, 2, 3, 7][seed % 4]
    tensors, dtypes = random_unit(rng)
    layout = pack(tuple((t.shape, d.itemsize) for t, d in zip(tensors, dtypes, strict=True)), world)
    buffer = canaries(world, layout.size)
    for rank in range(world):
        kernels[CAST_PACK](
            CastPackSpec(dtypes, layout.spans),
            [rows(t, rank, world) for t in tensors],
            [buffer[rank]] * 6,
        )

    untouched = torch.ones_like(buffer, dtype=torch.bool)
    for span in layout.spans:
        for rank in range(world):
            untouched[rank, span.offset : span.offset + span.part(rank)[1]] = False
    assert (buffer[untouched] == CANARY).all()

    rooms = [canaries(span.total + 32) for span in layout.spans]
    wholes = [
        room[16:-16].view(dtype).view(tensor.shape)
        for room, tensor, dtype in zip(rooms, tensors, dtypes, strict=True)
    ]
    kernels[UNFLATTEN]([buffer] * 6, layout.spans, wholes)
    for room, whole, tensor in zip(rooms, wholes, tensors, strict=True):
        source = tensor.float() if tensor.is_floating_point() else tensor
        assert_same_bits(whole, source.to(whole.dtype))
        assert (torch.cat([room[:16], room[-16:]]) == CANARY).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_survives_the_trip_through_fp32(dtype):
    every = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype)
    for source, target in [(every, torch.float32), (every.float(), dtype)]:
        layout = pack(((source.shape, target.itemsize),), 1)
        slot = canaries(layout.size)
        KERNEL_SETS["triton"][CAST_PACK](CastPackSpec([target], layout.spans), [source], [slot])
        assert_same_bits(slot.view(target), every.to(target))


@pytest.mark.parametrize("seed", SEEDS)
def test_gradient_pack_upcasts_scales_and_pads(seed):
    rng, world = random.Random(seed), [1, 2, 3, 7][seed % 4]
    sizes = shapes(rng)
    grads = [
        values(rng, size, rng.choice(FLOATS)) if rng.random() < 0.8 else None for size in sizes
    ]
    layout = pack(tuple((size, 4) for size in sizes), world)

    expected = torch.zeros(world, layout.size // 4, device=DEVICE)
    for grad, span in zip(grads, layout.spans, strict=True):
        for rank in range(world if grad is not None else 0):
            part = rows(grad, rank, world).flatten().float() * (1 / world)
            expected[rank, span.offset // 4 :][: len(part)] = part
    for kernels in KERNEL_SETS.values():
        buffer = canaries(world + 1, layout.size)
        kernels[GRAD_PACK](grads, layout.spans, 1 / world, buffer[:world].view(torch.float32))
        assert_same_bits(buffer[:world].view(torch.float32), expected)
        assert (buffer[world] == CANARY).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_gradient_sum_adds_in_rank_order_in_fp32(seed):
    rng, world = random.Random(seed), [1, 2, 3, 8, 12, 16][seed % 6]
    sizes = [size for size in shapes(rng) if size]
    received = [values(rng, (world, *size), rng.choice(FLOATS[:3])) for size in sizes]
    before = [values(rng, size, rng.choice(FLOATS[:2])) for size in sizes]
    adds = [rng.random() < 0.5 for _ in sizes]
    for kernels in KERNEL_SETS.values():
        rooms = [canaries(shard.nbytes + 32) for shard in before]
        pairs = zip(rooms, before, strict=True)
        shards = [room[16:-16].view(old.dtype).view_as(old).copy_(old) for room, old in pairs]
        kernels[GRAD_SUM](GradSumSpec(world, 1 / world), received, shards, adds)
        for parts, old, add, shard, room in zip(received, before, adds, shards, rooms, strict=True):
            mean = sum(part.float() for part in parts) * (1 / world)
            assert_same_bits(shard, (old.float() + mean if add else mean).to(old.dtype))
            assert (torch.cat([room[:16], room[-16:]]) == CANARY).all()


def test_whole_blocks_of_the_interpreters_tiling():
    tensor = values(random.Random(0), (2, (1 << 18) + 8), torch.float32).clone()
    layout = pack(((tensor.shape, 2),), 2)
    buffer, whole = canaries(2, layout.size), torch.empty_like(tensor, dtype=torch.bfloat16)
    for rank in range(2):
        KERNEL_SETS["triton"][CAST_PACK](
            CastPackSpec([torch.bfloat16], layout.spans), [tensor[rank]], [buffer[rank]]
        )
    KERNEL_SETS["triton"][UNFLATTEN]([buffer], layout.spans, [whole])
    assert_same_bits(whole, tensor.bfloat16())


def test_launchers_refuse_what_would_write_out_of_bounds():
    kernels, layout = KERNEL_SETS["triton"], pack((((4, 4), 4),), 2)
    whole, buffer = torch.ones(4, 4, device=DEVICE), canaries(2, layout.size)
    with pytest.raises(ValueError, match="does not fit"):
        kernels[CAST_PACK](CastPackSpec([torch.float32], layout.spans), [whole], [buffer[0]])
    with pytest.raises(ValueError, match="does not describe"):
        kernels[UNFLATTEN]([buffer], layout.spans, [whole[:2]])
    with pytest.raises(ValueError, match="does not describe"):
        kernels[GRAD_PACK]([whole[:2]], layout.spans, 1.0, buffer.view(torch.float32))
    with pytest.raises(ValueError, match="contiguous"):
        kernels[UNFLATTEN]([buffer], layout.spans, [whole.t()])


@pytest.mark.skipif(DEVICE == "cpu" or SIMULATED, reason="only a real GPU is quick enough")
def test_offsets_beyond_32_bits():
    count = (1 << 31) + 4099
    if torch.cuda.mem_get_info()[0] < 10 * count:
        pytest.skip("needs 20 GiB of free GPU memory")
    tensor = torch.zeros(count, dtype=torch.bfloat16, device=DEVICE)
    tensor[-5000:] = torch.randn(5000, device=DEVICE)
    layout = pack((((count,), 2),), 1)
    buffer, whole = canaries(1, layout.size), torch.ones_like(tensor)
    KERNEL_SETS["triton"][CAST_PACK](
        CastPackSpec([torch.bfloat16], layout.spans), [tensor], [buffer[0]]
    )
    KERNEL_SETS["triton"][UNFLATTEN]([buffer], layout.spans, [whole])
    assert torch.equal(whole, tensor)
    del tensor, buffer, whole
    torch.cuda.empty_cache()
