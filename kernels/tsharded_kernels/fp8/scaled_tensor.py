"""An fp8 matrix with its scales, and which elements share a scale."""

from enum import Enum
from typing import NamedTuple

import torch
import torch.nn.functional as F

SIDE = 128  # Of a block that shares a scale, and of a kernel's tile.
MULTIPLE = 16  # fp8 matmuls need their sizes to be multiples of this.


class ScaleGranularity(Enum):
    """The rows and columns that share a scale; 0 stands for all."""

    TENSOR = (0, 0)
    ROW = (1, 0)
    COLUMN = (0, 1)
    BLOCK = (SIDE, SIDE)
    BLOCK_1x128 = (1, SIDE)

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales of such a matrix."""
        height, width = self.value
        return -(-rows // height) if height else 1, -(-columns // width) if width else 1

    def amax(self, matrix: torch.Tensor) -> torch.Tensor:
        """The largest magnitude under each scale, in fp32. A NaN counts as the largest."""
        rows, columns = matrix.shape
        down, across = self.grid(rows, columns)
        height = self.value[0] or max(rows, 1)
        width = self.value[1] or columns
        padded = F.pad(matrix.abs(), (0, across * width - columns, 0, down * height - rows))
        return padded.reshape(down, height, across, width).amax((1, 3)).float()

    def spread(self, scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        """`scales` in a shape that broadcasts against the matrix."""
        for dim, (side, size) in enumerate(zip(self.value, (rows, columns), strict=True)):
            if side > 1:
                scales = scales.repeat_interleave(side, dim).narrow(dim, 0, size)
        return scales


class Quantized(NamedTuple):
    data: torch.Tensor  # Row-major. With rowwise scales, it may be a batch of matrices.
    scales: torch.Tensor  # The fp32 multipliers that dequantize, in the shape that `grid` gives.
    granularity: ScaleGranularity

    def dequantize(self) -> torch.Tensor:
        return self.data.float() * self.granularity.spread(self.scales, *self.data.shape[-2:])
