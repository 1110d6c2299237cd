"""Cast and pack: a rank's shards go into its slots of the buffers that are gathered."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tsharded_kernels.access import BYTE, CODES, FORMATS, advance, convert
from tsharded_kernels.cost import Meter, Role, total_bytes
from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.launch import check_dense
from tsharded_kernels.multi_tensor import MultiTensorKernel, Table, locate, pick
from tsharded_kernels.registry import register

# The table's columns.
_OFFSET = tl.constexpr(0)  # In the slot, in bytes.
_COUNT = tl.constexpr(1)  # The shard's elements.
_PAIR = tl.constexpr(2)  # The shard's format * FORMATS + the slot's.
_COLUMNS = tl.constexpr(3)


@triton.jit(do_not_specialize=["rows"])
def _cast_pack(
    table: tl.tensor,
    rows: tl.tensor,
    shards: tl.tuple,
    slots: tl.tuple,
    CASTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """slot[offset + i] = cast(shard[i]). From fp32 to bf16, 6 bytes move for each element.

    `CASTS` has a bit for each pair of formats in the table, so that no other pair is compiled.
    """
    row, index, start = locate(table, rows, _COLUMNS, BLOCK)
    source = pick(shards, index)
    target = pick(slots, index) + tl.load(row + _OFFSET)
    count = tl.load(row + _COUNT) - start
    pair = tl.load(row + _PAIR)
    for FROM in tl.static_range(FORMATS):
        for TO in tl.static_range(FORMATS):
            if (CASTS >> (FROM * FORMATS.value + TO)) & 1:  # noqa: SIM102  Decided at compile time.
                if pair == FROM * FORMATS + TO:
                    source_block = advance(source, start, FROM)
                    target_block = advance(target, start, TO)
                    convert(source_block, target_block, count, FROM, TO, BLOCK, EDGE)


KERNEL = MultiTensorKernel(_cast_pack)
_TARGETS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass
class CastPackSpec:
    """What is the same in each `cast_pack` of one list of shards.

    The first launch keeps its table here, so later ones must bring tensors like the first's.
    """

    dtypes: Sequence[torch.dtype]
    spans: Sequence[Span]
    table: Table | None = None
    casts: int = 0  # The kernel's `CASTS`.


def cast_pack(
    spec: CastPackSpec, shards: Sequence[torch.Tensor], slots: Sequence[torch.Tensor]
) -> None:
    """Write each shard as its dtype at its span's offset in its slot, a tensor of bytes."""
    if spec.table is None:
        spec.table, spec.casts = _build_table(spec, shards, slots)
    addresses = [map(torch.Tensor.data_ptr, shards), map(torch.Tensor.data_ptr, slots)]
    spec.table.launch(addresses, spec.casts)


def _build_table(
    spec: CastPackSpec, shards: Sequence[torch.Tensor], slots: Sequence[torch.Tensor]
) -> tuple[Table, int]:
    device = slots[0].device
    rows = []
    casts = 0
    for shard, dtype, span, slot in zip(shards, spec.dtypes, spec.spans, slots, strict=True):
        check_dense(shard, device)
        check_dense(slot, device)
        count = shard.numel()
        if not count * dtype.itemsize <= span.chunk <= slot.numel() - span.offset:
            raise ValueError(f"a shard of {count} {dtype} elements does not fit in {span}")
        if shard.dtype in CODES and dtype in _TARGETS:
            pair = CODES[shard.dtype] * FORMATS.value + CODES[dtype]
        elif shard.dtype == dtype:  # Such as integers, which are copied as bytes.
            pair = BYTE.value * FORMATS.value + BYTE.value
            count = shard.nbytes
        else:
            raise ValueError(f"cast_pack cannot cast {shard.dtype} to {dtype}")
        casts |= 1 << pair
        rows.append((count, (span.offset, count, pair)))
    return Table(KERNEL, device, rows), casts


def cast_pack_twin(
    spec: CastPackSpec, shards: Sequence[torch.Tensor], slots: Sequence[torch.Tensor]
) -> None:
    for shard, dtype, span, slot in zip(shards, spec.dtypes, spec.spans, slots, strict=True):
        if shard.dtype == torch.float64 and dtype in _TARGETS:
            shard = shard.float()
        target = slot[span.offset : span.offset + shard.numel() * dtype.itemsize]
        target.view(dtype).copy_(shard.view(-1))


def cast_pack_cost(
    meter: Meter, spec: CastPackSpec, shards: Sequence[torch.Tensor], slots: Sequence[torch.Tensor]
) -> None:
    meter.label(slots, Role.GATHERED)  # On one rank, no all-gather follows to label them.
    pairs = zip(shards, spec.dtypes, strict=True)
    written = sum(shard.numel() * dtype.itemsize for shard, dtype in pairs)
    meter.move(total_bytes(shards) + written)


CAST_PACK = register(cast_pack, cast_pack_twin, cast_pack_cost)
