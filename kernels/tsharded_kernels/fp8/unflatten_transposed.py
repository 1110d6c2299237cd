"""Unflatten, transposed: the rank-major gather buffer becomes the transposes of byte matrices."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels.access import BYTE, pointer
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE, ScaleGranularity
from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.fsdp.unflatten import unflatten_cost
from tsharded_kernels.launch import address
from tsharded_kernels.multi_tensor import Table, TileKernel, locate, pick
from tsharded_kernels.registry import register

# The table's columns.
_SLOT_SIZE = tl.constexpr(0)  # In bytes.
_CHUNK = tl.constexpr(1)  # The most rows of the matrix that one slot holds.
_HEIGHT = tl.constexpr(2)  # Of one matrix of the batch, before it is transposed.
_WIDTH = tl.constexpr(3)
_STRIDE = tl.constexpr(4)  # From one row of the transpose to the next.
_COLUMNS = tl.constexpr(5)


@triton.jit(do_not_specialize=["count"])
def _unflatten_transposed(
    table: tl.tensor,
    count: tl.tensor,
    matrices: tl.tuple,
    tensors: tl.tuple,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """tensor[j, i] = buffer[i // chunk, offset + i % chunk * width + j]: 2 bytes an element."""
    row, index, tile = locate(table, count, _COLUMNS, BLOCK)
    source = pointer(pick(matrices, index), BYTE, True)
    target = pointer(pick(tensors, index), BYTE, True)
    slot_size = tl.multiple_of(tl.load(row + _SLOT_SIZE), 16)
    chunk = tl.load(row + _CHUNK).to(tl.int32)
    height = tl.multiple_of(tl.load(row + _HEIGHT), 16)
    width = tl.multiple_of(tl.load(row + _WIDTH), 16)
    stride = tl.multiple_of(tl.load(row + _STRIDE), 16)
    across = (width + EDGE - 1) // EDGE
    down = ((height + EDGE - 1) // EDGE).to(tl.int32)
    strip = (tile // across).to(tl.int32)
    matrix = strip // down
    rows = strip % down * EDGE + tl.arange(0, EDGE)
    columns = (tile % across).to(tl.int32) * EDGE + tl.arange(0, EDGE)
    batch_rows = matrix * height.to(tl.int32) + rows
    starts = batch_rows // chunk * slot_size + batch_rows % chunk * width
    live = (rows < height)[:, None] & (columns < width)[None, :]
    values = tl.load(source + starts[:, None] + columns[None, :], live, 0)
    live = (columns < width)[:, None] & (rows < height)[None, :]
    target += matrix * width * stride
    tl.store(target + columns[:, None] * stride + rows[None, :], tl.trans(values), live)


KERNEL = TileKernel(_unflatten_transposed)


def unflatten_transposed(
    buffers: Sequence[torch.Tensor], spans: Sequence[Span], tensors: Sequence[torch.Tensor]
) -> None:
    """Fill `tensors` with the transposes of the matrices that `spans` find in `buffers`.

    Each of `tensors` may be some of the columns of a wider matrix, or a batch of whole matrices.
    """
    if not buffers:
        return
    device = buffers[0].device
    rows = []
    sources = []
    targets = []
    for buffer, span, tensor in zip(buffers, spans, tensors, strict=True):
        source = address(buffer, device) + span.offset
        target = address(tensor[0] if tensor.ndim == 2 else tensor, device)
        stride = tensor.stride(-2)
        size = buffer.shape[1]
        *batch, width, height = tensor.shape
        if tensor.nbytes != span.total or span.offset + span.chunk > size:
            raise ValueError(f"{span} does not describe a tensor of {tensor.nbytes} bytes")
        if (width | height | stride | source | target | size) % MULTIPLE:
            raise ValueError(f"the rows of a {height} x {width} matrix at {span} are not aligned")
        down, across = ScaleGranularity.BLOCK.grid(height, width)
        tiles = math.prod(batch) * down * across
        rows.append((tiles, (size, span.chunk // width, height, width, stride)))
        sources.append(source)
        targets.append(target)
    Table(KERNEL, device, rows).launch([sources, targets])


def unflatten_transposed_twin(
    buffers: Sequence[torch.Tensor], spans: Sequence[Span], tensors: Sequence[torch.Tensor]
) -> None:
    for buffer, span, tensor in zip(buffers, spans, tensors, strict=True):
        whole = buffer[:, span.offset : span.offset + span.chunk].flatten()[: span.total]
        tensor.view(torch.uint8).copy_(whole.view(tensor.mT.shape).mT)


UNFLATTEN_TRANSPOSED = register(unflatten_transposed, unflatten_transposed_twin, unflatten_cost)
