"""The gradients of act(gate) * up, and that product again, from one read of `gate` and `up`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tsharded_kernels._triton import ADD, INTERPRETED
from tsharded_kernels.access import BF16, bf16_bits, widen
from tsharded_kernels.cost import Meter, total_bytes
from tsharded_kernels.fp8.emit import (
    Fp8Request,
    Operand,
    Output,
    emit,
    emit_twin,
    read_tile,
    shifted,
    this_tile,
    tile_grid,
)
from tsharded_kernels.fp8.scaled_tensor import SIDE
from tsharded_kernels.fused.gated import (
    Activation,
    bits_and_stride,
    check_matrices,
    output_like,
    tile_shape,
    value_and_slope,
)
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import register


@triton.jit
def _emit_gradient(
    target: tl.tuple, partial_sums: tl.tensor, values: tl.tensor, tile: tl.tuple
) -> None:
    """`emit` a tile, and store its columns' sums in the row of `partial_sums` for its rows."""
    if partial_sums is not None:
        first_row, first_column, _tokens, end = tile
        columns = first_column + tl.arange(0, values.shape[1])
        start = (first_row // values.shape[0]).to(tl.int64) * target.width
        tl.store(partial_sums + start + columns, tl.reduce(values, 0, ADD), columns < end)
    emit(target, values, tile)


@triton.jit
def _pack(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """Round two fp32 tiles to bf16, and keep each pair in one register."""
    if INTERPRETED:
        pairs = (bf16_bits(high).to(tl.uint32) << 16) | bf16_bits(low).to(tl.uint32)
    else:
        # The compiler would see through casts and shifts, and keep both tiles.
        assembly: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $2;"
        pairs = tl.inline_asm_elementwise(assembly, "=r,f,f", [high, low], tl.uint32, False, 1)
    return pairs


@triton.jit(do_not_specialize=["tokens"])
def _activate_backward(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    target: tl.tuple,
    product_target: tl.tuple,
    partial_sums: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    grad_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    SIDE_BY_SIDE: tl.constexpr,
    PACK: tl.constexpr,
    REBUILD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """grad_gate = grad * up * act'(gate), grad_up = grad * act(gate), product = act(gate) * up.

    12 bytes move for each element of `gate`, or 11 in fp8 with the gradients in both layouts and
    the product in one. An amax pass moves 6.
    """
    tile = this_tile(tokens, width, ROWS, COLUMNS)
    grads = read_tile(grad, grad_stride, tile, ROWS, COLUMNS)
    value, slope = value_and_slope(read_tile(gate, gate_stride, tile, ROWS, COLUMNS), ACTIVATION)
    if up is None:
        grad_gate = grads * slope
        product = value
    else:
        ups = read_tile(up, up_stride, tile, ROWS, COLUMNS)
        grad_gate = grads * ups * slope
        grad_up = grads * value
        product = value * ups

    if PACK:
        pairs = _pack(grad_gate, grad_up)

    # Every tile is inside the matrix. Without these branches the assembler would interleave the
    # work on the three results, which would undo what packing saves.
    first_row, first_column, _tokens, _end = tile
    if REBUILD and (not PACK or first_row < tokens):
        emit(product_target, product, tile)
    if not PACK or first_column < width:
        _emit_gradient(target, partial_sums, widen(pairs >> 16, BF16) if PACK else grad_gate, tile)
    if up is not None:
        if SIDE_BY_SIDE:
            up_tile = shifted(tile, width)
        else:
            up_tile = (first_row + tokens, first_column, 2 * tokens, width)
        if not PACK or first_row < tokens:
            _emit_gradient(target, partial_sums, widen(pairs, BF16) if PACK else grad_up, up_tile)


KERNEL = Kernel(_activate_backward)
BLOCKWISE_KERNEL = Kernel(_activate_backward, name="_activate_backward_blockwise")


class Wanted(NamedTuple):
    """What `activate_backward` is to return. A request of None stands for 16 bits."""

    grad_request: Fp8Request | None = None
    product: bool = False
    product_request: Fp8Request | None = None  # It must need no amax pass.
    column_sums: bool = False
    # With False, the gradient of `up` comes below that of `gate`, so that each is contiguous. That
    # takes 16 bits, and no column sums.
    side_by_side: bool = True

    @property
    def kernel(self) -> Kernel:
        """A blockwise tile is larger than the others, and needs more warps."""
        requests = (self.grad_request, self.product_request)
        large = any(request is not None and request.blockwise for request in requests)
        return BLOCKWISE_KERNEL if large else KERNEL


class Gradients(NamedTuple):
    grad: Operand  # Of `gate`, and then of `up`.
    product: Operand | None
    column_sums: Tensor | None  # Of `grad` before it was quantized, in fp32.


def splits_a_block(request: Fp8Request | None, up: Tensor | None) -> bool:
    """Whether a block of 128 columns would hold gradients of both `gate` and `up`.

    Two programs would then share one scale, so `activate_backward` cannot serve this request.
    """
    if request is None or up is None:
        return False
    return request.blockwise and request.plain and up.shape[1] % SIDE != 0


def _packs(up: Tensor | None, wanted: Wanted) -> bool:
    """Whether the two gradients are rounded to bf16 before fp8, as an unfused layer's are.

    Three fp32 tiles would take most of a program's registers, and spill at blockwise's 128 x 128.
    """
    return up is not None and wanted.grad_request is not None


def _backward_outputs(
    gate: Tensor, up: Tensor | None, wanted: Wanted
) -> tuple[Output, Output | None]:
    """Allocate the gradient, and the product if it is wanted."""
    if splits_a_block(wanted.grad_request, up):
        raise ValueError(f"blockwise gradients need a multiple of {SIDE} columns in gate and up")
    if not wanted.side_by_side and (wanted.grad_request is not None or wanted.column_sums):
        raise ValueError("fp8 and column sums need the gradients of gate and up side by side")
    product = output_like(gate, wanted.product_request) if wanted.product else None
    if product is not None and product.needs_amax_pass:
        raise ValueError("rebuilding the product in fp8 needs the amax that forward found")
    tokens, width = gate.shape
    if up is not None and wanted.side_by_side:
        width *= 2
    elif up is not None:
        tokens *= 2
    return Output(tokens, width, gate.dtype, gate.device, wanted.grad_request), product


def _partial_sums(gate: Tensor, output: Output, rows: int) -> Tensor:
    """A row for each row of tiles. Atomic sums would differ from run to run."""
    return gate.new_empty((-(-output.tokens // rows), output.width), dtype=torch.float32)


def activate_backward(
    grad: Tensor, gate: Tensor, up: Tensor | None, activation: Activation, wanted: Wanted
) -> Gradients:
    """From the product's gradient, find those of `gate` and `up`, and rebuild the product."""
    check_matrices(gate, up, grad)
    output, product = _backward_outputs(gate, up, wanted)
    rows, columns = tile_shape(wanted.kernel, [output, product])
    tokens, width = gate.shape
    grid = tile_grid(tokens, width, rows, columns)
    partial_sums = _partial_sums(gate, output, rows) if wanted.column_sums else None
    product_target = None if product is None else product.write_target()
    matrices, strides = zip(*map(bits_and_stride, (grad, gate, up)), strict=True)
    constexprs = (activation.value, wanted.side_by_side, _packs(up, wanted))
    for target in output.passes():
        extras = (None, None) if target.TAKES_AMAX else (product_target, partial_sums)
        rebuild = extras[0] is not None  # Triton 3.6 cannot compare a `Target` with None.
        arguments = (*matrices, target, *extras, tokens, width, *strides, *constexprs)
        wanted.kernel.run(gate.device, grid, *arguments, rebuild, rows, columns)
    return _gradients(output, product, partial_sums)


def _gradients(output: Output, product: Output | None, partial_sums: Tensor | None) -> Gradients:
    return Gradients(
        output.operand,
        None if product is None else product.operand,
        None if partial_sums is None else partial_sums.sum(0),
    )


def activate_backward_twin(
    grad: Tensor, gate: Tensor, up: Tensor | None, activation: Activation, wanted: Wanted
) -> Gradients:
    grads = grad.float()
    gates = gate.float()
    value = activation(gates)
    if up is None:
        stacked = activation.backward(grads, gates)
    else:
        ups = up.float()
        halves = [activation.backward(grads * ups, gates), grads * value]
        stacked = torch.cat(halves, 1 if wanted.side_by_side else 0)
        value *= ups
    if _packs(up, wanted):
        stacked = stacked.bfloat16().float()
    return Gradients(
        emit_twin(stacked, gate.dtype, wanted.grad_request),
        emit_twin(value, gate.dtype, wanted.product_request) if wanted.product else None,
        stacked.sum(0) if wanted.column_sums else None,
    )


def activate_backward_cost(
    meter: Meter,
    grad: Tensor,
    gate: Tensor,
    up: Tensor | None,
    activation: Activation,
    wanted: Wanted,
) -> Gradients:
    output, product = _backward_outputs(gate, up, wanted)
    rows, _ = tile_shape(wanted.kernel, [output, product])
    partial_sums = _partial_sums(gate, output, rows) if wanted.column_sums else None
    read = total_bytes([grad, gate, up])
    written = output.written_bytes + total_bytes([partial_sums])
    if product is not None:
        written += product.written_bytes
    for target in output.passes():
        meter.move(read if target.TAKES_AMAX else read + written)
    return _gradients(output, product, partial_sums)


ACTIVATE_BACKWARD = register(activate_backward, activate_backward_twin, activate_backward_cost)
