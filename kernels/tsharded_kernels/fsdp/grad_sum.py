"""Gradient sum: every rank's part of a gradient, as all-to-all left them, becomes a shard."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tsharded_kernels.access import BF16, CODES, FORMATS, FP32, advance, read, write
from tsharded_kernels.cost import Meter, Role, total_bytes
from tsharded_kernels.launch import check_dense
from tsharded_kernels.multi_tensor import MultiTensorKernel, Table, locate, pick
from tsharded_kernels.registry import register

# The table's columns.
_LENGTH = tl.constexpr(0)  # The elements of the shard, and of each part that was received.
_PAIR = tl.constexpr(1)  # The shard's format * FORMATS + that of the parts.
_COLUMNS = tl.constexpr(2)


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
    source = advance(source, start, FORMAT)
    target = advance(target, start, TO)
    count = length - start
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
    row, index, start = locate(table, rows, _COLUMNS, BLOCK)
    length = tl.load(row + _LENGTH)
    pair = tl.load(row + _PAIR)
    source = pick(received, index)
    target = pick(shards, index)
    place = (source, target, length, pick(adds, index), parts)
    # Every part starts at a multiple of 16 bytes if the first does and 8 divides the length.
    aligned = ((source | target | (length * 2)) & 15) == 0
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


KERNEL = MultiTensorKernel(_grad_sum)
_SHARD_DTYPES = (torch.float32, torch.bfloat16)


@dataclass
class GradSumSpec:
    """What is the same in each `grad_sum` into one list of shards.

    The first launch keeps its table here, so later ones must bring tensors like the first's.
    """

    parts: int
    scale: float
    table: Table | None = None
    present: int = 0  # The kernel's `PRESENT`.


def grad_sum(
    spec: GradSumSpec,
    received: Sequence[torch.Tensor],
    shards: Sequence[torch.Tensor],
    adds: Sequence[bool],
) -> None:
    """Set each shard to the scaled sum of its parts, or add that to it where `adds` says so.

    Each of `received` holds `spec.parts` tensors of its shard's size, one after another.
    """
    if spec.table is None:
        spec.table, spec.present = _build_table(spec.parts, received, shards)
    varying = [
        map(torch.Tensor.data_ptr, received),
        map(torch.Tensor.data_ptr, shards),
        map(int, adds),
    ]
    unroll = math.gcd(spec.parts, 8)
    spec.table.launch(varying, spec.parts, float(spec.scale), unroll, spec.present)


def _build_table(
    parts: int, received: Sequence[torch.Tensor], shards: Sequence[torch.Tensor]
) -> tuple[Table, int]:
    device = shards[0].device
    rows = []
    present = 0
    for source, shard in zip(received, shards, strict=True):
        check_dense(source, device)
        check_dense(shard, device)
        count = shard.numel()
        if source.numel() != parts * count or shard.dtype not in _SHARD_DTYPES:
            raise ValueError(f"{source.numel()} elements do not sum to {count} in {shard.dtype}")
        pair = CODES[shard.dtype] * FORMATS.value + CODES[source.dtype]
        present |= 1 << pair
        rows.append((count, (count, pair)))
    return Table(KERNEL, device, rows), present


def grad_sum_twin(
    spec: GradSumSpec,
    received: Sequence[torch.Tensor],
    shards: Sequence[torch.Tensor],
    adds: Sequence[bool],
) -> None:
    for source, shard, add in zip(received, shards, adds, strict=True):
        in_place = shard.dtype == torch.float32 and not add
        total = shard.zero_() if in_place else torch.zeros_like(shard, dtype=torch.float32)
        for part in source.view(spec.parts, *shard.shape):
            total += part
        total *= spec.scale
        if not in_place:
            shard.copy_(total.add_(shard) if add else total)


def grad_sum_cost(
    meter: Meter,
    spec: GradSumSpec,
    received: Sequence[torch.Tensor],
    shards: Sequence[torch.Tensor],
    adds: Sequence[bool],
) -> None:
    # On one rank there is no all-to-all and no buffer, and these are the gradients themselves.
    meter.label(received, Role.GRADIENT, unless=Role.BUFFER)
    added_to = itertools.compress(shards, adds)
    meter.move(total_bytes([*received, *added_to, *shards]))


GRAD_SUM = register(grad_sum, grad_sum_twin, grad_sum_cost)
