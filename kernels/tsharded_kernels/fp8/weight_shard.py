"""A shard of a weight as the amax and pack kernels see it: tiles on the whole weight's grid."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tsharded_kernels.fp8.scaled_tensor import MULTIPLE, ScaleGranularity
from tsharded_kernels.launch import address
from tsharded_kernels.multi_tensor import CODES, FORMATS, pointer, widen

TENSOR, ROW, COLUMN, BLOCK_GRAIN = (tl.constexpr(code) for code in range(4))
_GRAINS = (
    ScaleGranularity.TENSOR,
    ScaleGranularity.ROW,
    ScaleGranularity.COLUMN,
    ScaleGranularity.BLOCK,
)

PIECE_COLUMNS = tl.constexpr(6)


class WeightShard(NamedTuple):
    shard: torch.Tensor
    grain: ScaleGranularity
    skip: int  # Rows of the shard's first block that belong to earlier shards.
    grid: torch.Tensor  # An fp32 amax or scale for each cell of the grain that the shard touches.

    def cells(self, device: torch.device) -> tuple[int, tuple[int, ...]]:
        """Its number of tiles, and its `PIECE_COLUMNS` columns in a kernel's table.

        The grid stays where it is from step to step. An offloaded shard does not.
        """
        rows, columns = self.shard.shape
        source, grid = address(self.shard, device), address(self.grid, device)
        if columns % MULTIPLE or source % 16:
            raise ValueError(f"the rows of a shard of {columns} columns are not aligned")
        if rows and self.grid.shape != self.grain.grid(self.skip + rows, columns):
            raise ValueError(f"{list(self.grid.shape)} scales do not fit {rows} x {columns} values")
        down, across = ScaleGranularity.BLOCK.grid(self.skip + rows, columns)
        code, grain = CODES[self.shard.dtype], _GRAINS.index(self.grain)
        return down * across if rows else 0, (code, rows, columns, self.skip, grain, grid)


def addresses_of(pieces: list[WeightShard]) -> list[int]:
    return [piece.shard.data_ptr() for piece in pieces]


def formats_of(pieces: list[WeightShard]) -> int:
    return sum({1 << CODES[piece.shard.dtype] for piece in pieces})


@triton.jit
def read_tile(
    source: tl.tensor, entry: tl.tensor, tile: tl.tensor, PRESENT: tl.constexpr, SIZE: tl.constexpr
) -> tl.tuple:
    """A tile in fp32, with zeros outside the shard, and its place.

    `PRESENT` has a bit for each format in the table. Rows and columns are the shard's.
    """
    code = tl.load(entry)
    width = tl.multiple_of(tl.load(entry + 2), 16)
    across = (width + SIZE - 1) // SIZE
    rows = tile // across * SIZE - tl.load(entry + 3) + tl.arange(0, SIZE)
    columns = tile % across * SIZE + tl.arange(0, SIZE)
    live_rows = (rows >= 0) & (rows < tl.load(entry + 1))
    live_columns = columns < width
    offsets = rows[:, None] * width + columns[None, :]
    live = live_rows[:, None] & live_columns[None, :]
    values = tl.full([SIZE, SIZE], 0, tl.float32)
    for FORMAT in tl.static_range(FORMATS):
        if (PRESENT >> FORMAT) & 1:  # noqa: SIM102  Decided at compile time.
            if code == FORMAT:
                values = widen(tl.load(pointer(source, FORMAT, True) + offsets, live, 0), FORMAT)
    return values, offsets, rows, live_rows, columns, live_columns
