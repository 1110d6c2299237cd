"""The largest magnitudes of a list of shards, by tensor, row, column or block."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from tsharded_kernels.fp8.rounding import magnitude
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
from tsharded_kernels.launch import MAX, MODEL_ROWS, TileKernel
from tsharded_kernels.multi_tensor import locate, pick


@triton.jit(do_not_specialize=["count"])
def _shard_amax(
    table: tl.tensor,
    count: tl.tensor,
    shards: tl.tuple,
    PRESENT: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """grid[cell] = max(grid[cell], |shard[i, j]|). From fp32, 4 bytes move for each element."""
    entry, index, tile = locate(table, count, PIECE_COLUMNS, BLOCK)
    shard = pick(shards, index)
    values, _, rows, live_rows, columns, live_columns = read_tile(shard, entry, tile, PRESENT, EDGE)
    bits = magnitude(values)
    grain = tl.load(entry + 4)
    grid = tl.load(entry + 5).to(tl.pointer_type(tl.int32))
    if grain == ROW:
        tl.atomic_max(grid + rows, tl.reduce(bits, 1, MAX), live_rows, sem="relaxed")
    elif grain == COLUMN:
        tl.atomic_max(grid + columns, tl.reduce(bits, 0, MAX), live_columns, sem="relaxed")
    else:
        largest = tl.reduce(tl.reduce(bits, 0, MAX), 0, MAX)
        tl.atomic_max(grid + tl.where(grain == TENSOR, 0, tile), largest, sem="relaxed")


KERNEL = TileKernel(_shard_amax, MODEL_ROWS)


def shard_amax(pieces: list[WeightShard], device: torch.device) -> None:
    """Raise each piece's grid, which starts as zeros, to the amax of its cells."""
    rows = [piece.cells(device) for piece in pieces]
    KERNEL(device, rows, [addresses_of(pieces)], formats_of(pieces))


def shard_amax_twin(pieces: list[WeightShard], device: torch.device) -> None:
    for shard, grain, skip, grid in pieces:
        if len(shard):
            # `abs` clears the sign that a reduction may leave on a NaN.
            grid.copy_(grain.amax(F.pad(shard, (0, 0, skip, 0))).abs())
