"""Cast and pack: a rank's shards go into its slots of the buffers that are gathered."""

from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.launch import Kernel, Table, check_dense
from tsharded_kernels.multi_tensor import BYTE, CODES, FORMATS, advance, convert, locate, pick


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
    row, index, start = locate(table, rows, 3, BLOCK)
    source = pick(shards, index)
    target = pick(slots, index) + tl.load(row)
    count = tl.load(row + 1) - start
    pair = tl.load(row + 2)
    for FROM in tl.static_range(FORMATS):
        for TO in tl.static_range(FORMATS):
            if (CASTS >> (FROM * FORMATS.value + TO)) & 1:  # noqa: SIM102  Decided at compile time.
                if pair == FROM * FORMATS + TO:
                    ends = advance(source, start, FROM), advance(target, start, TO)
                    convert(ends[0], ends[1], count, FROM, TO, BLOCK, EDGE)


KERNEL = Kernel(_cast_pack)
_TARGETS = (torch.float32, torch.bfloat16, torch.float16)


class CastPack:
    """Writes each shard as its dtype at its span's offset in its slot, a tensor of bytes.

    It builds its table at the first call. Later ones must bring tensors like the first's.
    """

    def __init__(self, dtypes: Sequence[torch.dtype], spans: Sequence[Span]) -> None:
        self._dtypes, self._spans = dtypes, spans
        self._table: Table | None = None
        self._casts = 0

    def __call__(self, shards: Sequence[torch.Tensor], slots: Sequence[torch.Tensor]) -> None:
        if self._table is None:
            self._table = Table(KERNEL, slots[0].device, self._rows(shards, slots))
        addresses = [map(torch.Tensor.data_ptr, tensors) for tensors in (shards, slots)]
        self._table.launch(addresses, self._casts)

    def _rows(
        self, shards: Sequence[torch.Tensor], slots: Sequence[torch.Tensor]
    ) -> Iterator[tuple[int, tuple[int, ...]]]:
        device, jobs = slots[0].device, (shards, self._dtypes, self._spans, slots)
        for shard, dtype, span, slot in zip(*jobs, strict=True):
            check_dense(shard, device)
            check_dense(slot, device)
            count = shard.numel()
            if not count * dtype.itemsize <= span.chunk <= slot.numel() - span.offset:
                raise ValueError(f"a shard of {count} {dtype} elements does not fit in {span}")
            if shard.dtype in CODES and dtype in _TARGETS:
                pair = CODES[shard.dtype] * FORMATS.value + CODES[dtype]
            elif shard.dtype == dtype:
                pair, count = BYTE.value * FORMATS.value + BYTE.value, shard.nbytes
            else:
                raise ValueError(f"cast_pack cannot cast {shard.dtype} to {dtype}")
            self._casts |= 1 << pair
            yield count, (span.offset, count, pair)


def cast_pack_twin(
    dtypes: Sequence[torch.dtype],
    spans: Sequence[Span],
    shards: Sequence[torch.Tensor],
    slots: Sequence[torch.Tensor],
) -> None:
    for shard, dtype, span, slot in zip(shards, dtypes, spans, slots, strict=True):
        if shard.dtype == torch.float64 and dtype in _TARGETS:
            shard = shard.float()
        target = slot[span.offset : span.offset + shard.numel() * dtype.itemsize]
        target.view(dtype).copy_(shard.view(-1))
