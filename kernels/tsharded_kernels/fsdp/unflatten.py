"""Unflatten: the rank-major all-gather buffer becomes whole tensors."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels.access import BYTE, convert
from tsharded_kernels.cost import Meter, Role, total_bytes
from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.launch import address
from tsharded_kernels.multi_tensor import MultiTensorKernel, Table, locate, pick
from tsharded_kernels.registry import register

# The table's columns, all in bytes: the tensor's `Span`, and the size of a slot of its buffer.
_OFFSET = tl.constexpr(0)
_SLOT_SIZE = tl.constexpr(1)
_CHUNK = tl.constexpr(2)
_TOTAL = tl.constexpr(3)
_COLUMNS = tl.constexpr(4)


@triton.jit(do_not_specialize=["rows"])
def _unflatten(
    table: tl.tensor,
    rows: tl.tensor,
    buffers: tl.tuple,
    tensors: tl.tuple,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """tensor[slot * chunk + i] = buffer[slot, offset + i]. In bf16, 4 bytes move for each element.

    It copies bytes, so one variant serves every mix of dtypes.
    """
    row, index, start = locate(table, rows, _COLUMNS, BLOCK)
    slot = tl.program_id(1).to(tl.int64)
    source = pick(buffers, index) + tl.load(row + _OFFSET) + slot * tl.load(row + _SLOT_SIZE)
    target = pick(tensors, index)
    chunk = tl.load(row + _CHUNK)
    count = tl.minimum(chunk, tl.load(row + _TOTAL) - slot * chunk) - start
    convert(source + start, target + slot * chunk + start, count, BYTE, BYTE, BLOCK, EDGE)


KERNEL = MultiTensorKernel(_unflatten)


def unflatten(
    buffers: Sequence[torch.Tensor], spans: Sequence[Span], tensors: Sequence[torch.Tensor]
) -> None:
    """Fill each of `tensors` from its buffer, of bytes in the shape [slots, size of a slot].

    A tensor that every slot holds whole is taken from the first.
    """
    if not buffers:
        return
    device = buffers[0].device
    slots = buffers[0].shape[0]
    rows = []
    for buffer, span, tensor in zip(buffers, spans, tensors, strict=True):
        count, size = buffer.shape
        if tensor.nbytes != span.total or span.offset + span.chunk > size or count != slots:
            raise ValueError(f"{span} does not describe a tensor of {tensor.nbytes} bytes")
        rows.append((span.chunk, (span.offset, size, span.chunk, span.total)))
    sources = [address(buffer, device) for buffer in buffers]
    targets = [address(tensor, device) for tensor in tensors]
    Table(KERNEL, device, rows).launch([sources, targets], slots=slots)


def unflatten_twin(
    buffers: Sequence[torch.Tensor], spans: Sequence[Span], tensors: Sequence[torch.Tensor]
) -> None:
    for buffer, span, tensor in zip(buffers, spans, tensors, strict=True):
        if span.total:
            parts = buffer[:, span.offset : span.offset + span.chunk]
            target = tensor.view(-1).view(torch.uint8)
            full, rest = divmod(span.total, span.chunk)
            target[: full * span.chunk].view(full, span.chunk).copy_(parts[:full])
            if rest:
                target[-rest:].copy_(parts[full, :rest])


def unflatten_cost(
    meter: Meter,
    buffers: Sequence[torch.Tensor],
    spans: Sequence[Span],
    tensors: Sequence[torch.Tensor],
) -> None:
    meter.label(buffers, Role.BUFFER)
    meter.label(tensors, Role.GATHERED)
    meter.move(2 * total_bytes(tensors))


UNFLATTEN = register(unflatten, unflatten_twin, unflatten_cost)
