"""Unflatten: the rank-major gather buffer becomes whole tensors."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.launch import Kernel, address
from tsharded_kernels.multi_tensor import BYTE, convert, locate, pick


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
    row, index, start = locate(table, rows, 4, BLOCK)
    slot = tl.program_id(1).to(tl.int64)
    source = pick(buffers, index) + tl.load(row) + slot * tl.load(row + 1)
    target = pick(tensors, index)
    chunk = tl.load(row + 2)
    count = tl.minimum(chunk, tl.load(row + 3) - slot * chunk) - start
    convert(source + start, target + slot * chunk + start, count, BYTE, BYTE, BLOCK, EDGE)


KERNEL = Kernel(_unflatten)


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
    KERNEL(device, rows, [sources, targets], slots=slots)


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
