"""Gradient pack: whole gradients become the rank-major fp32 input of a reduce-scatter."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels.access import CODES, FORMATS, FP32, advance, read, write
from tsharded_kernels.cost import Meter, Role, total_bytes
from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.launch import address, check_dense
from tsharded_kernels.multi_tensor import MultiTensorKernel, Table, locate, pick
from tsharded_kernels.registry import register

# The table's columns. The last four count elements.
_FORMAT = tl.constexpr(0)  # The gradient's.
_OFFSET = tl.constexpr(1)  # In a slot, in bytes.
_SLOT_SIZE = tl.constexpr(2)  # In bytes.
_STRIDE = tl.constexpr(3)  # From one slot's part of the gradient to the next.
_CHUNK = tl.constexpr(4)  # The most that one slot holds of the gradient.
_TOTAL = tl.constexpr(5)  # The whole gradient, or 0 if it is missing.
_ROOM = tl.constexpr(6)  # What is written in each slot: the part, and zeros up to the next span.
_COLUMNS = tl.constexpr(7)


@triton.jit
def _scale_block(
    source: tl.tensor,
    target: tl.tensor,
    count: tl.tensor,
    room: tl.tensor,
    scale: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    if (count >= BLOCK) & (((source | target) & 15) == 0):
        write(target, read(source, count, FORMAT, BLOCK, True) * scale, room, FP32, BLOCK, True)
    else:
        done = 0
        while done < tl.minimum(room, BLOCK):
            values = read(advance(source, done, FORMAT), count - done, FORMAT, EDGE, False)
            write(advance(target, done, FP32), values * scale, room - done, FP32, EDGE, False)
            done += EDGE


@triton.jit(do_not_specialize=["rows"])
def _grad_pack(
    table: tl.tensor,
    rows: tl.tensor,
    grads: tl.tuple,
    buffer: tl.tensor,
    scale: tl.tensor,
    PRESENT: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """buffer[slot, offset + i] = scale * fp32(grad[slot * stride + i]), or 0 past the slot's part.

    From bf16, 6 bytes move for each element. `PRESENT` has a bit for each format in the table.
    """
    row, index, start = locate(table, rows, _COLUMNS, BLOCK)
    slot = tl.program_id(1).to(tl.int64)
    source = pick(grads, index)
    code = tl.load(row + _FORMAT)
    part = buffer.to(tl.int64) + tl.load(row + _OFFSET) + slot * tl.load(row + _SLOT_SIZE)
    target = advance(part, start, FP32)
    first = slot * tl.load(row + _STRIDE)
    count = tl.minimum(tl.load(row + _CHUNK), tl.load(row + _TOTAL) - first) - start
    room = tl.load(row + _ROOM) - start
    for FORMAT in tl.static_range(FORMATS):
        if (PRESENT >> FORMAT) & 1:  # noqa: SIM102  Decided at compile time.
            if code == FORMAT:
                block = advance(source, first + start, FORMAT)
                _scale_block(block, target, count, room, scale, FORMAT, BLOCK, EDGE)


KERNEL = MultiTensorKernel(_grad_pack)


def grad_pack(
    grads: Sequence[torch.Tensor | None], spans: Sequence[Span], scale: float, buffer: torch.Tensor
) -> None:
    """Fill `buffer`, fp32 in the shape [slots, length of a slot], from `grads` times `scale`.

    `spans` are in order and the first is at offset 0. Zeros stand for a missing gradient and pad
    each part up to the next span, so all of the buffer is written. `scale` is positive.
    """
    device = buffer.device
    check_dense(buffer, device)
    size = buffer.shape[1] * 4
    ends = [span.offset for span in spans[1:]] + [size]
    rows = []
    sources = []
    present = 0
    for grad, span, end in zip(grads, spans, ends, strict=True):
        if grad is None:
            sources.append(0)
            code = FP32.value
            total = 0
        else:
            sources.append(address(grad, device))
            code = CODES[grad.dtype]
            total = grad.numel()
            if total * 4 != span.total or span.offset + span.chunk > min(end, size):
                raise ValueError(f"{span} does not describe a gradient of {total} elements")
        present |= 1 << code
        room = (end - span.offset) // 4
        columns = (code, span.offset, size, span.stride // 4, span.chunk // 4, total, room)
        rows.append((room, columns))
    table = Table(KERNEL, device, rows)
    table.launch([sources], buffer, float(scale), present, slots=buffer.shape[0])


def grad_pack_twin(
    grads: Sequence[torch.Tensor | None], spans: Sequence[Span], scale: float, buffer: torch.Tensor
) -> None:
    ends = [span.offset // 4 for span in spans[1:]] + [buffer.shape[1]]
    for grad, span, end in zip(grads, spans, ends, strict=True):
        for slot, target in enumerate(buffer[:, span.offset // 4 : end]):
            count = 0
            if grad is not None:
                start, count = (size // 4 for size in span.part(slot))
                torch.mul(grad.view(-1)[start : start + count].float(), scale, out=target[:count])
            target[count:].zero_()


def grad_pack_cost(
    meter: Meter,
    grads: Sequence[torch.Tensor | None],
    spans: Sequence[Span],
    scale: float,
    buffer: torch.Tensor,
) -> None:
    meter.label(grads, Role.GRADIENT)
    meter.move(total_bytes(grads) + buffer.nbytes)


GRAD_PACK = register(grad_pack, grad_pack_twin, grad_pack_cost)
