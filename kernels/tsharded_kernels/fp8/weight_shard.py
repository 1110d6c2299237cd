"""A shard of a weight as the amax and pack kernels see it: tiles on the whole weight's grid."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tsharded_kernels.access import CODES, FORMATS, pointer, widen
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE, ScaleGranularity
from tsharded_kernels.launch import address
from tsharded_kernels.multi_tensor import Row

# In a table, a granularity is its index in `_GRANULARITIES`.
TENSOR, ROW, COLUMN = (tl.constexpr(code) for code in range(3))
_GRANULARITIES = (
    ScaleGranularity.TENSOR,
    ScaleGranularity.ROW,
    ScaleGranularity.COLUMN,
    ScaleGranularity.BLOCK,
)

# The columns of those kernels' tables.
_FORMAT = tl.constexpr(0)
_HEIGHT = tl.constexpr(1)
_WIDTH = tl.constexpr(2)
_SKIP = tl.constexpr(3)
GRANULARITY = tl.constexpr(4)
GRID = tl.constexpr(5)  # An address.
TABLE_COLUMNS = tl.constexpr(6)


class WeightShard(NamedTuple):
    shard: torch.Tensor
    granularity: ScaleGranularity
    skip: int  # Rows of the shard's first block that belong to earlier shards.
    grid: torch.Tensor  # An fp32 amax or scale for each cell of the weight that the shard touches.

    def table_row(self, device: torch.device) -> Row:
        """The shard's number of tiles, and its columns in a kernel's table.

        The grid's address is among them, since it stays the same from step to step. That of an
        offloaded shard does not: see Note [Tables and arguments].
        """
        rows, columns = self.shard.shape
        source = address(self.shard, device)
        grid = address(self.grid, device)
        if columns % MULTIPLE or source % 16:
            raise ValueError(f"the rows of a shard of {columns} columns are not aligned")
        if rows and self.grid.shape != self.granularity.grid(self.skip + rows, columns):
            raise ValueError(f"{list(self.grid.shape)} scales do not fit {rows} x {columns} values")
        down, across = ScaleGranularity.BLOCK.grid(self.skip + rows, columns)
        tiles = down * across if rows else 0
        granularity = _GRANULARITIES.index(self.granularity)
        return tiles, (CODES[self.shard.dtype], rows, columns, self.skip, granularity, grid)


def addresses_of(weights: list[WeightShard]) -> list[int]:
    return [weight.shard.data_ptr() for weight in weights]


def formats_of(weights: list[WeightShard]) -> int:
    """A bit for each format among the shards, for `read_tile`."""
    return sum({1 << CODES[weight.shard.dtype] for weight in weights})


@triton.jit
def read_tile(
    source: tl.tensor, row: tl.tensor, tile: tl.tensor, PRESENT: tl.constexpr, SIZE: tl.constexpr
) -> tl.tuple:
    """A tile in fp32, with zeros outside the shard, and its place.

    `PRESENT` has a bit for each format in the table. Rows and columns are the shard's.
    """
    code = tl.load(row + _FORMAT)
    width = tl.multiple_of(tl.load(row + _WIDTH), 16)
    across = (width + SIZE - 1) // SIZE
    rows = tile // across * SIZE - tl.load(row + _SKIP) + tl.arange(0, SIZE)
    columns = tile % across * SIZE + tl.arange(0, SIZE)
    live_rows = (rows >= 0) & (rows < tl.load(row + _HEIGHT))
    live_columns = columns < width
    offsets = rows[:, None] * width + columns[None, :]
    live = live_rows[:, None] & live_columns[None, :]
    values = tl.full([SIZE, SIZE], 0, tl.float32)
    for FORMAT in tl.static_range(FORMATS):
        if (PRESENT >> FORMAT) & 1:  # noqa: SIM102  Decided at compile time.
            if code == FORMAT:
                values = widen(tl.load(pointer(source, FORMAT, True) + offsets, live, 0), FORMAT)
    return values, offsets, rows, live_rows, columns, live_columns
