"""Quantize and pack: a rank's shards go into its slot of the gather buffer as e4m3."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels.fp8.rounding import encode, encode_twin
from tsharded_kernels.fp8.weight_shard import (
    COLUMN,
    PIECE_COLUMNS,
    ROW,
    TENSOR,
    WeightShard,
    addresses_of,
    formats_of,
    read_tile,
)
from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.launch import TileKernel, address
from tsharded_kernels.multi_tensor import BYTE, locate, pick, pointer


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
    entry, index, tile = locate(table, count, PIECE_COLUMNS, BLOCK)
    shard = pick(shards, index)
    values, offsets, rows, live_rows, columns, live_columns = read_tile(
        shard, entry, tile, PRESENT, EDGE
    )
    grain = tl.load(entry + 4)
    grid = tl.load(entry + 5).to(tl.pointer_type(tl.float32))
    if grain == ROW:
        values *= tl.load(grid + rows, live_rows, 0)[:, None]
    elif grain == COLUMN:
        values *= tl.load(grid + columns, live_columns, 0)[None, :]
    else:
        values *= tl.load(grid + tl.where(grain == TENSOR, 0, tile))
    target = pointer(pick(targets, index), BYTE, True)
    tl.store(target + offsets, encode(values, False), live_rows[:, None] & live_columns[None, :])


KERNEL = TileKernel(_quantize_pack)


def quantize_pack(
    pieces: list[WeightShard], spans: Sequence[Span], slots: Sequence[torch.Tensor]
) -> None:
    """Write each shard, times the scales in its grid, at its span's offset in its slot."""
    device = slots[0].device
    targets = []
    for piece, span, slot in zip(pieces, spans, slots, strict=True):
        target = address(slot, device) + span.offset
        if piece.shard.numel() > min(span.chunk, slot.numel() - span.offset) or target % 16:
            raise ValueError(f"a shard of {piece.shard.numel()} bytes does not fit in {span}")
        targets.append(target)
    rows = [piece.cells(device) for piece in pieces]
    KERNEL(device, rows, [addresses_of(pieces), targets], formats_of(pieces))


def quantize_pack_twin(
    pieces: list[WeightShard], spans: Sequence[Span], slots: Sequence[torch.Tensor]
) -> None:
    for (shard, grain, skip, grid), span, slot in zip(pieces, spans, slots, strict=True):
        if rows := len(shard):
            scales = grain.spread(grid, skip + rows, shard.shape[1])[skip:]
            data = encode_twin(shard.float() * scales, torch.float8_e4m3fn)
            slot[span.offset :][: shard.numel()] = data.view(torch.uint8).flatten()
