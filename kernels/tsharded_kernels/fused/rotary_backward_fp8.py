"""Rotate the gradients of q and k back, and write them with that of v as one matrix in fp8."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels._triton import ADD
from tsharded_kernels.cost import Meter, total_bytes
from tsharded_kernels.fp8.emit import Fp8Request, Operand, Output, emit, emit_twin
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE, SIDE
from tsharded_kernels.fused.heads import (
    Angles,
    Heads,
    HeadTile,
    angle_arguments,
    angle_bytes,
    load_angles,
    load_pairs,
    rotated_size,
    token_offsets,
    turn,
)
from tsharded_kernels.fused.rotary_backward import gradient_arguments, rotated_back
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import register

# A program does this many tiles side by side, with one read of cos and sin. With more, a batch of
# 8,192 tokens would have too few programs to fill an H100.
TILES_PER_PROGRAM = 8


@triton.jit
def _of_section(
    head: tl.tensor, for_q: tl.tensor, for_k: tl.tensor, for_v: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The one of three scalars that belongs to this head of the product."""
    after_q = tl.where(head < TILE.queries + TILE.keys, for_k, for_v)
    return tl.where(head < TILE.queries, for_q, after_q)


@triton.jit(do_not_specialize=["tokens", "length"])
def _rotary_backward_fp8(
    dq: tl.tensor,
    dq_sequence_stride: tl.tensor,
    dq_head_stride: tl.tensor,
    dq_token_stride: tl.tensor,
    dk: tl.tensor,
    dk_sequence_stride: tl.tensor,
    dk_head_stride: tl.tensor,
    dk_token_stride: tl.tensor,
    dv: tl.tensor,
    dv_sequence_stride: tl.tensor,
    dv_head_stride: tl.tensor,
    dv_token_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_sequence_stride: tl.tensor,
    angle_token_stride: tl.tensor,
    target: tl.tuple,
    partial_sums: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    HEADS_PER_PROGRAM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """fp8(g * cos - rotate_half(g * sin)) for q and k, beside fp8(g) for v, and their column sums.

    With both layouts, 4 bytes move for each element, and 2 in an amax pass.
    """
    V_START: tl.constexpr = TILE.queries + TILE.keys
    ALL_HEADS: tl.constexpr = V_START + TILE.keys
    ACROSS: tl.constexpr = (ALL_HEADS + HEADS_PER_PROGRAM - 1) // HEADS_PER_PROGRAM
    COLUMNS: tl.constexpr = TILE.heads * TILE.size
    strip = tl.program_id(0) // ACROSS
    head = tl.program_id(0) % ACROSS * HEADS_PER_PROGRAM
    end = head + HEADS_PER_PROGRAM
    if TILE.heads < HEADS_PER_PROGRAM:  # Otherwise the compiler sees that there is no loop.
        end = tl.minimum(end, ALL_HEADS)
    rows = strip * TILE.rows + tl.arange(0, TILE.rows)[:, None, None]
    live = rows < tokens
    angle_offsets = token_offsets(rows, length, angle_sequence_stride, angle_token_stride)
    angles = load_angles(cos, sin, angle_offsets, live & (head < V_START), TILE)

    while head < end:
        source = _of_section(head, dq, dk, dv, TILE)
        sequence_stride = _of_section(
            head, dq_sequence_stride, dk_sequence_stride, dv_sequence_stride, TILE
        )
        head_stride = _of_section(head, dq_head_stride, dk_head_stride, dv_head_stride, TILE)
        token_stride = _of_section(head, dq_token_stride, dk_token_stride, dv_token_stride, TILE)
        heads = head - _of_section(head, 0, TILE.queries, V_START, TILE)
        heads = heads.to(tl.int64) + tl.arange(0, TILE.heads)[None, :, None]
        offsets = token_offsets(rows, length, sequence_stride, token_stride) + heads * head_stride
        first, second = load_pairs(source + offsets, live, TILE.size, TILE)
        if head < V_START:
            first, second = turn(first, second, angles, True, TILE)

        pairs = tl.join(first, second)
        if not TILE.interleaved:
            pairs = tl.permute(pairs, (0, 1, 3, 2))
        values = tl.reshape(pairs, (TILE.rows, COLUMNS))
        column = head // TILE.heads * COLUMNS
        if partial_sums is not None:
            sums = partial_sums + strip.to(tl.int64) * (ALL_HEADS * TILE.size) + column
            tl.store(sums + tl.arange(0, COLUMNS), tl.reduce(values, 0, ADD))
        emit(target, values, (strip * TILE.rows, column, tokens, ALL_HEADS * TILE.size))
        head += TILE.heads


KERNEL = Kernel(_rotary_backward_fp8)


def fits_fp8_tiles(heads: Heads, angles: Angles | None, request: Fp8Request) -> bool:
    """Whether `rotary_backward_fp8` can do these heads.

    Its tiles are as wide as a block of scales, and each holds whole heads of one of q, k and v.
    """
    if SIDE % heads.size or any(count * heads.size % SIDE for count in heads.counts):
        return False
    if angles is None:
        return True
    in_bf16 = angles.cos.dtype == angles.sin.dtype == torch.bfloat16
    if request.blockwise and not in_bf16:  # Those of 128 tokens would not fit in registers.
        return False
    return heads.interleaved or rotated_size(angles) == heads.size


def rotary_backward_fp8(
    grads: Sequence[torch.Tensor],
    heads: Heads,
    angles: Angles | None,
    request: Fp8Request,
    column_sums: bool,
) -> tuple[Operand, torch.Tensor | None]:
    """As `rotary_backward` with no norms and no clip, but return the gradient in fp8.

    The second result is the fp32 sum of each column before rounding, which is a bias's gradient.
    """
    if not fits_fp8_tiles(heads, angles, request):
        raise ValueError(f"{heads} do not fit the tiles of this kernel. Use rotary_backward.")
    length = grads[0].shape[2]
    output, tile, partial_sums = _prepare(grads, heads, angles, request, column_sums)
    heads_per_program = _heads_per_program(tile, request)
    across = triton.cdiv(sum(heads.counts), heads_per_program)
    grid = (triton.cdiv(output.tokens, tile.rows) * across,)
    passes = output.passes()
    for target in passes:
        KERNEL.run(
            grads[0].device,
            grid,
            *gradient_arguments(grads),
            *angle_arguments(angles),
            target,
            partial_sums if target is passes[-1] else None,
            output.tokens,
            length,
            heads_per_program,
            tile,
        )
    return output.operand, None if partial_sums is None else partial_sums.sum(0)


def _prepare(
    grads: Sequence[torch.Tensor],
    heads: Heads,
    angles: Angles | None,
    request: Fp8Request,
    column_sums: bool,
) -> tuple[Output, HeadTile, torch.Tensor | None]:
    """Choose the tile, and allocate the result and each strip of tiles' column sums."""
    batch, _, length, _ = grads[0].shape
    output = Output(batch * length, heads.width, grads[0].dtype, grads[0].device, request)
    rows, _ = output.tile(max(KERNEL.tiling.block // SIDE, MULTIPLE), SIDE)
    tile = HeadTile.of(heads, angles, None, heads.size, rows * SIDE, SIDE // heads.size)
    partial_sums = None
    if column_sums:
        strips = triton.cdiv(output.tokens, rows)
        partial_sums = grads[0].new_empty(strips, heads.width, dtype=torch.float32)
    return output, tile, partial_sums


def _heads_per_program(tile: HeadTile, request: Fp8Request) -> int:
    # Blockwise tiles have 128 tokens. To keep their angles for a next tile would take half of all
    # registers, and make this one spill.
    return tile.heads if request.blockwise else TILES_PER_PROGRAM * tile.heads


def rotary_backward_fp8_twin(
    grads: Sequence[torch.Tensor],
    heads: Heads,
    angles: Angles | None,
    request: Fp8Request,
    column_sums: bool,
) -> tuple[Operand, torch.Tensor | None]:
    values = rotated_back(grads, heads, angles).view(-1, heads.width)
    return emit_twin(values, grads[0].dtype, request), values.sum(0) if column_sums else None


def rotary_backward_fp8_cost(
    meter: Meter,
    grads: Sequence[torch.Tensor],
    heads: Heads,
    angles: Angles | None,
    request: Fp8Request,
    column_sums: bool,
) -> tuple[Operand, torch.Tensor | None]:
    output, tile, partial_sums = _prepare(grads, heads, angles, request, column_sums)
    angle_reads = triton.cdiv(heads.queries + heads.keys, _heads_per_program(tile, request))
    read = total_bytes(grads) + angle_reads * angle_bytes(angles, output.tokens)
    if output.needs_amax_pass:
        meter.move(read)
    meter.move(read + output.written_bytes + total_bytes([partial_sums]))
    if partial_sums is None:
        return output.operand, None
    sums = partial_sums.new_empty(heads.width)
    meter.move(partial_sums.nbytes + sums.nbytes)
    return output.operand, sums


ROTARY_BACKWARD_FP8 = register(
    rotary_backward_fp8, rotary_backward_fp8_twin, rotary_backward_fp8_cost
)
