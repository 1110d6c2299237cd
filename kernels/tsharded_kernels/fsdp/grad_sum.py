"""Gradient sum: every rank's part of a gradient, as all-to-all left them, becomes a shard."""

import math
from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels.launch import Kernel, Table, check_dense
from tsharded_kernels.multi_tensor import (
    BF16,
    CODES,
    FORMATS,
    FP32,
    advance,
    locate,
    pick,
    read,
    write,
)


@triton.jit
def _sum_block(
    place: tl.tuple,
    start: tl.tensor,
    scale: tl.tensor,
    FORMAT: tl.constexpr,
    TO: tl.constexpr,
    UNROLL: tl.constexpr,
    SIZE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    source, target, length, adds, parts = place
    source, target, count = (
        advance(source, start, FORMAT),
        advance(target, start, TO),
        length - start,
    )
    total = tl.full([SIZE], 0, tl.float32)
    done = 0
    while done < parts:
        for _ in tl.static_range(UNROLL):  # These loads are in flight together.
            total += read(source, count, FORMAT, SIZE, WHOLE)
            source = advance(source, length, FORMAT)
        done += UNROLL
    total *= scale
    if adds != 0:
        total += read(target, count, TO, SIZE, WHOLE)
    write(target, total, count, TO, SIZE, WHOLE)


@triton.jit(do_not_specialize=["rows", "parts"])
def _grad_sum(
    table: tl.tensor,
    rows: tl.tensor,
    received: tl.tuple,
    shards: tl.tuple,
    adds: tl.tuple,
    parts: tl.tensor,
    scale: tl.tensor,
    UNROLL: tl.constexpr,
    PRESENT: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """shard[i] (+)= scale * (received[0, i] + received[1, i] + ...), in fp32 and in that order.

    From bf16, 2 bytes move for each element received, and 4 for each of an fp32 shard (8 to add).
    A bf16 shard is rounded once. `PRESENT` has a bit for each pair of formats in the table.
    """
    row, index, start = locate(table, rows, 2, BLOCK)
    length = tl.load(row)
    pair = tl.load(row + 1)
    place = (pick(received, index), pick(shards, index), length, pick(adds, index), parts)
    # Every part starts at a multiple of 16 bytes if the first does and 8 divides the length.
    aligned = ((place[0] | place[1] | (length * 2)) & 15) == 0
    for TO in tl.static_range(FP32, BF16.value + 1):
        for FORMAT in tl.static_range(FORMATS):
            if (PRESENT >> (TO * FORMATS.value + FORMAT)) & 1:  # noqa: SIM102  At compile time.
                if pair == TO * FORMATS + FORMAT:
                    if (length - start >= BLOCK) & aligned:
                        _sum_block(place, start, scale, FORMAT, TO, UNROLL, BLOCK, True)
                    else:
                        first = start
                        while first < tl.minimum(length, start + BLOCK):
                            _sum_block(place, first, scale, FORMAT, TO, 1, EDGE, False)
                            first += EDGE


KERNEL = Kernel(_grad_sum)
_SHARDS = (torch.float32, torch.bfloat16)


class GradSum:
    """Each of `received` is `parts` tensors like its shard. Their sum is added to it, or set.

    It builds its table at the first call. Later ones must bring tensors like the first's.
    """

    def __init__(self, parts: int, scale: float) -> None:
        self._parts, self._scale = parts, float(scale)
        self._table: Table | None = None
        self._present = 0

    def __call__(
        self, received: Sequence[torch.Tensor], shards: Sequence[torch.Tensor], adds: Sequence[bool]
    ) -> None:
        if self._table is None:
            self._table = Table(KERNEL, shards[0].device, self._rows(received, shards))
        addresses = [map(torch.Tensor.data_ptr, tensors) for tensors in (received, shards)]
        varying = [*addresses, map(int, adds)]
        unroll = math.gcd(self._parts, 8)
        self._table.launch(varying, self._parts, self._scale, unroll, self._present)

    def _rows(
        self, received: Sequence[torch.Tensor], shards: Sequence[torch.Tensor]
    ) -> Iterator[tuple[int, tuple[int, ...]]]:
        device = shards[0].device
        for source, shard in zip(received, shards, strict=True):
            check_dense(source, device)
            check_dense(shard, device)
            count, code = shard.numel(), CODES[source.dtype]
            if source.numel() != self._parts * count or shard.dtype not in _SHARDS:
                raise ValueError(
                    f"{source.numel()} elements do not sum to {count} in {shard.dtype}"
                )
            pair = CODES[shard.dtype] * FORMATS.value + code
            self._present |= 1 << pair
            yield count, (count, pair)


def grad_sum_twin(
    parts: int,
    scale: float,
    received: Sequence[torch.Tensor],
    shards: Sequence[torch.Tensor],
    adds: Sequence[bool],
) -> None:
    for source, shard, add in zip(received, shards, adds, strict=True):
        in_place = shard.dtype == torch.float32 and not add
        total = shard.zero_() if in_place else torch.zeros_like(shard, dtype=torch.float32)
        for part in source.view(parts, *shard.shape):
            total += part
        total *= scale
        if not in_place:
            shard.copy_(total.add_(shard) if add else total)
