"""Cuts a twin's work into pieces, so that its temporaries stay small and in the cache."""

import itertools
from collections.abc import Iterator

import torch


def chunks(matrix: torch.Tensor) -> Iterator[tuple[slice, slice]]:
    """Cut a matrix into runs of whole rows, or parts of one row that start at multiples of 2^16."""
    rows, width = matrix.shape
    if not rows * width:
        return
    if torch.compiler.is_compiling():  # Fused code has no temporaries.
        yield slice(0, rows), slice(0, width)
        return
    size = torch.get_num_threads() << 16 if matrix.is_cpu else 1 << 24
    height = max(1, size // width)
    for row, column in itertools.product(range(0, rows, height), range(0, width, size)):
        yield slice(row, min(row + height, rows)), slice(column, min(column + size, width))
        if matrix.untyped_storage().device.type == "meta":
            return  # Fake tensors have no values, and no later piece needs more memory.


def flat_chunks(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Cut contiguous tensors of one size at the same places."""
    rows = [tensor.view(1, tensor.numel()) for tensor in tensors]
    for place in chunks(rows[0]):
        yield [row[place] for row in rows]
