"""Gradient norm: the sum of squares of a list of tensors, which is also the non-finite check."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tsharded_kernels._triton import ADD
from tsharded_kernels.access import CODES, advance, read
from tsharded_kernels.chunks import flat_chunks
from tsharded_kernels.cost import Meter
from tsharded_kernels.launch import check_flat
from tsharded_kernels.multi_tensor import MODEL_ROWS, MultiTensorKernel, Table, locate, pick
from tsharded_kernels.registry import register

# The table's columns.
_COUNT = tl.constexpr(0)  # The gradient's elements.
_FIRST_TERM = tl.constexpr(1)  # Where in `sums` its first block's sum goes.
_COLUMNS = tl.constexpr(2)


@triton.jit(do_not_specialize=["rows"])
def _sum_squares(
    table: tl.tensor,
    rows: tl.tensor,
    grads: tl.tuple,
    sums: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """sums[block] = sum(grad[i] ** 2) over one block. In fp32, 4 bytes move for each element.

    With no atomics, the same gradients always give the same bits.
    """
    row, index, start = locate(table, rows, _COLUMNS, BLOCK)
    source = advance(pick(grads, index), start, FORMAT)
    count = tl.load(row + _COUNT) - start
    if (count >= BLOCK) & ((source & 15) == 0):
        block = read(source, count, FORMAT, BLOCK, True)
        total = tl.reduce(block * block, 0, ADD)
    else:
        squares = tl.full([EDGE], 0, tl.float32)
        done = 0
        while done < tl.minimum(count, BLOCK):
            values = read(advance(source, done, FORMAT), count - done, FORMAT, EDGE, False)
            squares += values * values
            done += EDGE
        total = tl.reduce(squares, 0, ADD)
    tl.store(sums + tl.load(row + _FIRST_TERM) + start // BLOCK, total)


KERNEL = MultiTensorKernel(_sum_squares, MODEL_ROWS)


class Squares(NamedTuple):
    """The terms of a sum of squares. They show which tensor made it infinite."""

    grads: Sequence[torch.Tensor]
    sums: torch.Tensor
    block: int | None  # The elements in each term, or None for a whole tensor.

    def lengths(self) -> list[int]:
        """How many terms each tensor has."""
        return [-(-grad.numel() // self.block) if self.block else 1 for grad in self.grads]


def sum_squares(
    grads: Sequence[torch.Tensor], device: torch.device, trail: list[Squares] | None = None
) -> torch.Tensor:
    """The sum of squares of tensors of one floating dtype, in fp32, as an fp64 scalar.

    It is not finite if an element is not, or if squares overflow fp32 (from about 1e19).
    Its terms are appended to `trail`.
    """
    check_flat(grads, grads[0].dtype, device)
    counts = list(map(torch.Tensor.numel, grads))
    block = KERNEL.tiling_on(device).block
    *first_terms, terms = itertools.accumulate((-(-count // block) for count in counts), initial=0)
    sums = torch.empty(terms, dtype=torch.float32, device=device)
    rows = zip(counts, zip(counts, first_terms, strict=True), strict=True)
    table = Table(KERNEL, device, rows)
    table.launch([map(torch.Tensor.data_ptr, grads)], sums, CODES[grads[0].dtype])
    if trail is not None:
        trail.append(Squares(grads, sums, block))
    return sums.sum(dtype=torch.float64)


def sum_squares_twin(
    grads: Sequence[torch.Tensor], device: torch.device, trail: list[Squares] | None = None
) -> torch.Tensor:
    sums = torch.zeros(len(grads), dtype=torch.float64, device=device)
    for index, grad in enumerate(grads):
        for (chunk,) in flat_chunks(grad):
            sums[index].add_(chunk.float().square().sum())
    if trail is not None:
        trail.append(Squares(grads, sums, None))
    return sums.sum()


def sum_squares_cost(
    meter: Meter,
    grads: Sequence[torch.Tensor],
    device: torch.device,
    trail: list[Squares] | None = None,
) -> torch.Tensor:
    meter.move_whole_model(grads)
    if trail is not None and not meter.is_on_host(grads[0]):
        # The terms are small, but the optimizer keeps a copy of them for good. That splits a free
        # block of the caching allocator, and so changes what the allocator must reserve.
        block = KERNEL.tiling_on(device).block
        terms = sum(-(-grad.numel() // block) * meter.copies(grad) for grad in grads)
        sums = torch.empty(terms, dtype=torch.float32, device=device)
        trail.append(Squares(grads, sums, block))
    return torch.empty((), dtype=torch.float64, device=device)


SUM_SQUARES = register(sum_squares, sum_squares_twin, sum_squares_cost)
