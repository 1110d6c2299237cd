"""Quantize an activation or an output gradient, in both layouts from one read."""

import torch
import triton
import triton.language as tl

from tsharded_kernels.cost import Meter
from tsharded_kernels.fp8.emit import (
    Fp8Operand,
    Fp8Request,
    Output,
    as_bits,
    emit,
    emit_cost,
    emit_twin,
    read_tile,
    this_tile,
    tile_grid,
)
from tsharded_kernels.fp8.scaled_tensor import SIDE
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import register


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    source: tl.tensor, target: tl.tuple, tokens: tl.tensor, width: tl.tensor, SIZE: tl.constexpr
) -> None:
    """data = fp8(source * scale), for each layout that `target` has.

    With both layouts, 4 bytes move for each element. An amax pass moves 2.
    """
    tile = this_tile(tokens, width, SIZE, SIZE)
    emit(target, read_tile(source, width, tile, SIZE, SIZE), tile)


KERNEL = Kernel(_quantize)


def quantize(matrix: torch.Tensor, request: Fp8Request) -> Fp8Operand:
    """Quantize a contiguous bf16 [tokens, width] matrix."""
    if matrix.dtype != torch.bfloat16 or not matrix.is_contiguous():
        raise ValueError(f"cannot quantize {matrix.dtype} with strides {matrix.stride()}")
    tokens, width = matrix.shape
    output = Output(tokens, width, matrix.dtype, matrix.device, request)
    grid = tile_grid(tokens, width, SIDE, SIDE)
    for target in output.passes():
        KERNEL.run(matrix.device, grid, as_bits(matrix), target, tokens, width, SIDE)
    assert isinstance(output.operand, Fp8Operand)
    return output.operand


def quantize_twin(matrix: torch.Tensor, request: Fp8Request) -> Fp8Operand:
    operand = emit_twin(matrix.float(), matrix.dtype, request)
    assert isinstance(operand, Fp8Operand)
    return operand


def quantize_cost(meter: Meter, matrix: torch.Tensor, request: Fp8Request) -> Fp8Operand:
    tokens, width = matrix.shape
    output = Output(tokens, width, matrix.dtype, matrix.device, request)
    operand = emit_cost(meter, matrix.nbytes, output)
    assert isinstance(operand, Fp8Operand)
    return operand


QUANTIZE = register(quantize, quantize_twin, quantize_cost)
