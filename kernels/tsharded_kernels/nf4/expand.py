"""Expand: the NF4 records in a rank-major all-gather buffer become whole weights."""

from array import array
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels.access import CODES, FP32, advance, pointer, write
from tsharded_kernels.cost import Meter, Role, total_bytes
from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.launch import address, check_flat
from tsharded_kernels.multi_tensor import MultiTensorKernel, Table, locate, pick, upload
from tsharded_kernels.nf4.records import (
    BLOCK_SIZE,
    CODE_BYTES,
    LEVELS,
    RECORD_BYTES,
    RECORD_SIZE,
    dequantize,
    records_for,
)
from tsharded_kernels.registry import register

# The table's columns.
_OFFSET = tl.constexpr(0)  # Of the weight's records in a slot, in bytes.
_SLOT_SIZE = tl.constexpr(1)  # In bytes.
_CHUNK = tl.constexpr(2)  # The most elements of the weight that one slot holds.
_TOTAL = tl.constexpr(3)  # The weight's elements.
_COLUMNS = tl.constexpr(4)

# See Note [NF4 records] in records.py.
_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_RECORD_SIZE = tl.constexpr(RECORD_SIZE)
_CODE_BYTES = tl.constexpr(CODE_BYTES)
_RECORD_BYTES = tl.constexpr(RECORD_BYTES)
_BLOCKS_IN_A_RECORD = tl.constexpr(RECORD_SIZE // BLOCK_SIZE)

_LEVELS_AS_BYTES = array("f", LEVELS).tobytes()
_TARGETS = (torch.float32, torch.bfloat16, torch.float16)


@triton.jit
def _read_records(
    source: tl.tensor, levels: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """The first `SIZE` elements of the records at `source`. Those from `count` on mean nothing."""
    block = tl.arange(0, SIZE // _BLOCK_SIZE)
    record_start = block // _BLOCKS_IN_A_RECORD * _RECORD_BYTES
    in_record = block % _BLOCKS_IN_A_RECORD
    first_byte = tl.multiple_of(source.to(tl.pointer_type(tl.uint8)), 16)
    code_starts = record_start + in_record * (_BLOCK_SIZE // 2)
    code_pointers = first_byte + code_starts[:, None] + tl.arange(0, _BLOCK_SIZE // 2)[None, :]
    scale_pointers = pointer(source, FP32, True) + (record_start + _CODE_BYTES) // 4 + in_record
    if WHOLE:
        pairs = tl.load(code_pointers)
        scales = tl.load(scale_pointers)
    else:
        live = block * _BLOCK_SIZE < count
        pairs = tl.load(code_pointers, mask=live[:, None], other=0)
        scales = tl.load(scale_pointers, mask=live, other=0)
    codes = tl.reshape(tl.join(pairs >> 4, pairs & 15), [SIZE])
    # The levels are looked up in shared memory. Choosing among sixteen constants would take more
    # instructions than a GPU can issue while an element's bytes move.
    blocks = tl.reshape(
        tl.gather(levels, codes.to(tl.int32), 0), [SIZE // _BLOCK_SIZE, _BLOCK_SIZE]
    )
    return tl.reshape(blocks * scales[:, None], [SIZE])


@triton.jit(do_not_specialize=["rows"])
def _expand_nf4(
    table: tl.tensor,
    rows: tl.tensor,
    buffers: tl.tuple,
    tensors: tl.tuple,
    levels_pointer: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """tensor[i] = LEVELS[code[i]] * scale[i // 64]. Into bf16, 2.56 bytes move for each element.

    `BLOCK` and `EDGE` are whole numbers of records.
    """
    row, index, start = locate(table, rows, _COLUMNS, BLOCK)
    slot = tl.program_id(1).to(tl.int64)
    chunk = tl.load(row + _CHUNK)
    count = tl.minimum(chunk, tl.load(row + _TOTAL) - slot * chunk) - start
    source = pick(buffers, index) + tl.load(row + _OFFSET) + slot * tl.load(row + _SLOT_SIZE)
    source += start // _RECORD_SIZE * _RECORD_BYTES
    target = advance(pick(tensors, index), slot * chunk + start, FORMAT)
    levels = tl.load(levels_pointer + tl.arange(0, 16))
    if (count >= BLOCK) & ((target & 15) == 0):
        write(target, _read_records(source, levels, count, BLOCK, True), count, FORMAT, BLOCK, True)
    else:
        done = 0
        while done < tl.minimum(count, BLOCK):
            records = source + done // _RECORD_SIZE * _RECORD_BYTES
            values = _read_records(records, levels, count - done, EDGE, False)
            write(advance(target, done, FORMAT), values, count - done, FORMAT, EDGE, False)
            done += EDGE


KERNEL = MultiTensorKernel(_expand_nf4)


def expand_nf4(
    buffers: Sequence[torch.Tensor], spans: Sequence[Span], tensors: Sequence[torch.Tensor]
) -> None:
    """Fill each of `tensors` from its buffer, of bytes in the shape [slots, size of a slot].

    The tensors have one dtype.
    """
    if not buffers:
        return
    device = buffers[0].device
    slots = buffers[0].shape[0]
    dtype = tensors[0].dtype
    if dtype not in _TARGETS:
        raise ValueError(f"expand_nf4 cannot write {dtype}")
    check_flat(tensors, dtype, device)
    sources = [address(buffer, device) for buffer in buffers]
    rows = []
    for buffer, source, span, tensor in zip(buffers, sources, spans, tensors, strict=True):
        count, size = buffer.shape
        is_whole = span.total == records_for(tensor.numel()) * RECORD_BYTES
        is_inside = span.offset + span.chunk <= size and count == slots
        if not (is_whole and is_inside) or span.chunk % RECORD_BYTES:
            raise ValueError(f"{span} does not describe the records of {tensor.numel()} elements")
        if (source | span.offset | size) % 16:
            raise ValueError("NF4 records must start at multiples of 16 bytes")
        chunk = span.chunk // RECORD_BYTES * RECORD_SIZE
        rows.append((chunk, (span.offset, size, chunk, tensor.numel())))
    targets = map(torch.Tensor.data_ptr, tensors)
    levels = upload(_LEVELS_AS_BYTES, device).view(torch.float32)
    Table(KERNEL, device, rows).launch([sources, targets], levels, CODES[dtype], slots=slots)


def expand_nf4_twin(
    buffers: Sequence[torch.Tensor], spans: Sequence[Span], tensors: Sequence[torch.Tensor]
) -> None:
    for buffer, span, tensor in zip(buffers, spans, tensors, strict=True):
        for slot in range(len(buffer)):
            start, length = span.part(slot)
            if length:
                records = buffer[slot, span.offset : span.offset + length].view(-1, RECORD_BYTES)
                first = start // RECORD_BYTES * RECORD_SIZE
                dequantize(records, tensor.view(-1)[first : first + len(records) * RECORD_SIZE])


def expand_nf4_cost(
    meter: Meter,
    buffers: Sequence[torch.Tensor],
    spans: Sequence[Span],
    tensors: Sequence[torch.Tensor],
) -> None:
    meter.label(buffers, Role.BUFFER)
    meter.label(tensors, Role.GATHERED)
    meter.move(sum(span.total for span in spans) + total_bytes(tensors))


EXPAND_NF4 = register(expand_nf4, expand_nf4_twin, expand_nf4_cost)
