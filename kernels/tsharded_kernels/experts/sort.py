"""Sorts the pairs of a token and one of its experts by expert, with a stable counting sort.

One kernel counts each expert's pairs in each block of pairs. A running sum of those counts, expert
by expert, says where each block's pairs of each expert end, and a second kernel puts them there.
No atomic operation is used, so the order is the same in every run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tsharded_kernels._triton import ADD
from tsharded_kernels.cost import Meter
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import register


class Sorting(NamedTuple):
    """Which *row* each pair has: expert 0's come first, in the order of their tokens. All int32."""

    rows: Tensor  # [tokens, top_k]: the row of each pair.
    pairs: Tensor  # [rows]: the pair of each row, as token * top_k + slot.
    experts: Tensor  # [rows]: the expert of each row.
    ends: Tensor  # [experts]: where each expert's rows end. A grouped matmul takes it as `offs`.

    @property
    def counts(self) -> Tensor:
        """How many rows each expert has."""
        return torch.diff(self.ends, prepend=self.ends.new_zeros(1))


@triton.jit
def _chosen_experts(
    index: tl.tensor, pairs: tl.tensor, count: tl.tensor, experts: tl.tensor
) -> tl.tensor:
    """The experts of `pairs`, or -1 past the last pair and for an expert that does not exist."""
    chosen = tl.load(index + pairs, pairs < count, -1)
    return tl.where((chosen >= 0) & (chosen < experts), chosen, -1).to(tl.int32)


@triton.jit(do_not_specialize=["count", "experts", "blocks"])
def _count_pairs(
    index: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """counts[expert, block] = how many of the block's pairs chose the expert."""
    block = tl.program_id(0)
    chosen = _chosen_experts(index, block * BLOCK + tl.arange(0, BLOCK), count, experts)
    first = 0
    while first < experts:
        candidates = first + tl.arange(0, EDGE)
        found = tl.reduce((candidates[:, None] == chosen[None, :]).to(tl.int32), 1, ADD)
        tl.store(counts + candidates.to(tl.int64) * blocks + block, found, candidates < experts)
        first += EDGE


@triton.jit(do_not_specialize=["count", "experts", "blocks"])
def _place_pairs(
    index: tl.tensor,
    block_ends: tl.tensor,
    rows: tl.tensor,
    row_pairs: tl.tensor,
    row_experts: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """row = block_ends[expert, block] - the block's pairs of that expert from this one on.

    24 bytes move for each pair.
    """
    block = tl.program_id(0)
    pairs = block * BLOCK + tl.arange(0, BLOCK)
    chosen = _chosen_experts(index, pairs, count, experts)
    follows = (chosen[:, None] == chosen[None, :]) & (pairs[:, None] <= pairs[None, :])
    is_valid = chosen >= 0
    end = tl.load(block_ends + chosen.to(tl.int64) * blocks + block, is_valid, 0)
    row = end - tl.reduce(follows.to(tl.int32), 1, ADD)
    tl.store(rows + pairs, row, is_valid)
    tl.store(row_pairs + row, pairs, is_valid)
    tl.store(row_experts + row, chosen, is_valid)


COUNT_KERNEL = Kernel(_count_pairs)
PLACE_KERNEL = Kernel(_place_pairs)


def _blocks(index: Tensor) -> int:
    return triton.cdiv(index.numel(), PLACE_KERNEL.tiling.block)


def _allocate(index: Tensor, ends: Tensor) -> Sorting:
    rows = index.new_empty(index.shape, dtype=torch.int32)
    pairs = rows.new_empty(index.numel())
    return Sorting(rows, pairs, torch.empty_like(pairs), ends)


def sort_pairs(index: Tensor, experts: int) -> Sorting:
    """Sort `index`, the [tokens, top_k] experts that a router chose.

    If one is outside range(experts), `ends` stops short of the number of pairs, and the other
    fields must not be used.
    """
    if index.ndim != 2 or index.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"this kernel takes a matrix of integers, not {index.dtype} {index.shape}")
    if not index.numel():
        return _allocate(index, index.new_zeros(experts, dtype=torch.int32))
    index = index.contiguous()
    blocks = _blocks(index)
    sizes = (index.numel(), experts, blocks, PLACE_KERNEL.tiling.block)
    counts = index.new_empty(experts * blocks, dtype=torch.int32)
    COUNT_KERNEL.run(index.device, (blocks,), index, counts, *sizes, COUNT_KERNEL.tiling.edge)
    block_ends = counts.cumsum(0, dtype=torch.int32)
    sorting = _allocate(index, block_ends[blocks - 1 :: blocks].contiguous())
    PLACE_KERNEL.run(index.device, (blocks,), index, block_ends, *sorting[:3], *sizes)
    return sorting


def sort_pairs_twin(index: Tensor, experts: int) -> Sorting:
    chosen, pairs = index.flatten().sort(stable=True)
    bounds = torch.searchsorted(chosen, torch.arange(experts + 1, device=index.device))
    ends = bounds[1:] - bounds[0]
    return Sorting(pairs.argsort().view(index.shape).int(), pairs.int(), chosen.int(), ends.int())


def sort_pairs_cost(meter: Meter, index: Tensor, experts: int) -> Sorting:
    sorting = _allocate(index, index.new_empty(experts, dtype=torch.int32))
    if index.numel():
        counts_bytes = sorting.ends.nbytes * _blocks(index)
        meter.move(index.nbytes + counts_bytes)
        meter.move(2 * counts_bytes)  # Their running sum.
        meter.move(2 * sorting.ends.nbytes)
        meter.move(index.nbytes + 4 * sorting.pairs.nbytes)
    return sorting


SORT_PAIRS = register(sort_pairs, sort_pairs_twin, sort_pairs_cost)
