"""The largest magnitudes of a list of shards, by tensor, row, column or block."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from tsharded_kernels._triton import MAX
from tsharded_kernels.cost import Meter
from tsharded_kernels.fp8.rounding import magnitude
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
from tsharded_kernels.multi_tensor import MODEL_ROWS, Table, TileKernel, locate, pick
from tsharded_kernels.registry import register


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
    row, index, tile = locate(table, count, TABLE_COLUMNS, BLOCK)
    shard = pick(shards, index)
    values, _, rows, live_rows, columns, live_columns = read_tile(shard, row, tile, PRESENT, EDGE)
    bits = magnitude(values)
    granularity = tl.load(row + GRANULARITY)
    grid = tl.load(row + GRID).to(tl.pointer_type(tl.int32))
    if granularity == ROW:
        tl.atomic_max(grid + rows, tl.reduce(bits, 1, MAX), live_rows, sem="relaxed")
    elif granularity == COLUMN:
        tl.atomic_max(grid + columns, tl.reduce(bits, 0, MAX), live_columns, sem="relaxed")
    else:
        largest = tl.reduce(tl.reduce(bits, 0, MAX), 0, MAX)
        tl.atomic_max(grid + tl.where(granularity == TENSOR, 0, tile), largest, sem="relaxed")


KERNEL = TileKernel(_shard_amax, MODEL_ROWS)


def shard_amax(weights: list[WeightShard], device: torch.device) -> None:
    """Raise each weight's grid, which starts as zeros, to the amax of its cells.

    Weights that are given the same grid get the amax of them all.
    """
    rows = [weight.table_row(device) for weight in weights]
    Table(KERNEL, device, rows).launch([addresses_of(weights)], formats_of(weights))


def shard_amax_twin(weights: list[WeightShard], device: torch.device) -> None:
    for shard, granularity, skip, grid in weights:
        if len(shard):
            # `abs` clears the sign that a reduction may leave on a NaN.
            amax = granularity.amax(F.pad(shard, (0, 0, skip, 0))).abs()
            bits = grid.view(torch.int32)
            bits.copy_(torch.maximum(bits, amax.view(torch.int32)))


def shard_amax_cost(meter: Meter, weights: list[WeightShard], device: torch.device) -> None:
    meter.move_whole_model([weight.shard for weight in weights])


SHARD_AMAX = register(shard_amax, shard_amax_twin, shard_amax_cost)
