"""Gradient pack: whole gradients become the rank-major fp32 input of a reduce-scatter."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.launch import Kernel, address, check_dense
from tsharded_kernels.multi_tensor import CODES, FORMATS, FP32, advance, locate, pick, read, write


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
    row, index, start = locate(table, rows, 7, BLOCK)
    slot = tl.program_id(1).to(tl.int64)
    source = pick(grads, index)
    code = tl.load(row)
    target = advance(buffer.to(tl.int64) + tl.load(row + 1) + slot * tl.load(row + 2), start, FP32)
    first = slot * tl.load(row + 3)
    count = tl.minimum(tl.load(row + 4), tl.load(row + 5) - first) - start
    room = tl.load(row + 6) - start
    for FORMAT in tl.static_range(FORMATS):
        if (PRESENT >> FORMAT) & 1:  # noqa: SIM102  Decided at compile time.
            if code == FORMAT:
                block = advance(source, first + start, FORMAT)
                _scale_block(block, target, count, room, scale, FORMAT, BLOCK, EDGE)


KERNEL = Kernel(_grad_pack)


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
        source, code, total = 0, FP32.value, 0
        if grad is not None:
            source, code, total = address(grad, device), CODES[grad.dtype], grad.numel()
            if total * 4 != span.total or span.offset + span.chunk > min(end, size):
                raise ValueError(f"{span} does not describe a gradient of {total} elements")
        present |= 1 << code
        room = (end - span.offset) // 4
        where = (span.offset, size, span.stride // 4, span.chunk // 4)
        rows.append((room, (code, *where, total, room)))
        sources.append(source)
    KERNEL(device, rows, [sources], buffer, float(scale), present, slots=buffer.shape[0])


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
