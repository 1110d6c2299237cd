"""Quantize and pack: a rank's shards go into its slot of the all-gather buffer as e4m3."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels.access import BYTE, pointer
from tsharded_kernels.cost import Meter, Role
from tsharded_kernels.fp8.rounding import encode, encode_twin
from tsharded_kernels.fp8.weight_shard import (
    COLUMN,
    GRANULARITY,
    GRID,
    ROW,
    TABLE_COLUMNS,
    TENSOR,
    WeightShard,
    addresses_of,
    formats_of,
    read_tile,
)
from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.launch import address
from tsharded_kernels.multi_tensor import Table, TileKernel, locate, pick
from tsharded_kernels.registry import register


@triton.jit(do_not_specialize=["count"])
def _quantize_pack(
    table: tl.tensor,
    count: tl.tensor,
    shards: tl.tuple,
    targets: tl.tuple,
    PRESENT: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """slot[offset + i] = e4m3(shard[i] * scale). From fp32, 5 bytes move for each element."""
    row, index, tile = locate(table, count, TABLE_COLUMNS, BLOCK)
    shard = pick(shards, index)
    values, offsets, rows, live_rows, columns, live_columns = read_tile(
        shard, row, tile, PRESENT, EDGE
    )
    granularity = tl.load(row + GRANULARITY)
    grid = tl.load(row + GRID).to(tl.pointer_type(tl.float32))
    if granularity == ROW:
        values *= tl.load(grid + rows, live_rows, 0)[:, None]
    elif granularity == COLUMN:
        values *= tl.load(grid + columns, live_columns, 0)[None, :]
    else:
        values *= tl.load(grid + tl.where(granularity == TENSOR, 0, tile))
    target = pointer(pick(targets, index), BYTE, True)
    tl.store(target + offsets, encode(values, False), live_rows[:, None] & live_columns[None, :])


KERNEL = TileKernel(_quantize_pack)


def quantize_pack(
    weights: list[WeightShard], spans: Sequence[Span], slots: Sequence[torch.Tensor]
) -> None:
    """Write each shard, times the scales in its grid, at its span's offset in its slot."""
    device = slots[0].device
    targets = []
    for weight, span, slot in zip(weights, spans, slots, strict=True):
        target = address(slot, device) + span.offset
        if weight.shard.numel() > min(span.chunk, slot.numel() - span.offset) or target % 16:
            raise ValueError(f"a shard of {weight.shard.numel()} bytes does not fit in {span}")
        targets.append(target)
    rows = [weight.table_row(device) for weight in weights]
    Table(KERNEL, device, rows).launch([addresses_of(weights), targets], formats_of(weights))


def quantize_pack_twin(
    weights: list[WeightShard], spans: Sequence[Span], slots: Sequence[torch.Tensor]
) -> None:
    for (shard, granularity, skip, grid), span, slot in zip(weights, spans, slots, strict=True):
        if len(shard):
            scales = granularity.spread(grid, skip + len(shard), shard.shape[1])[skip:]
            data = encode_twin(shard.float() * scales, torch.float8_e4m3fn)
            slot[span.offset :][: shard.numel()] = data.view(torch.uint8).flatten()


def quantize_pack_cost(
    meter: Meter, weights: list[WeightShard], spans: Sequence[Span], slots: Sequence[torch.Tensor]
) -> None:
    meter.label(slots, Role.GATHERED)
    meter.move(sum(weight.shard.nbytes + weight.shard.numel() for weight in weights))


QUANTIZE_PACK = register(quantize_pack, quantize_pack_twin, quantize_pack_cost)
