"""What an MLP computes between its two matmuls: act(gate) * up, or act(gate) if it has no `up`.

`gate` and `up` are [tokens, width] matrices in 16 bits. Their rows may be any distance apart, so
they can be the halves of one matmul's result. No kernel here writes to them.
"""

import math
from enum import Enum

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tsharded_kernels._triton import INTERPRETED
from tsharded_kernels.cost import Meter, total_bytes
from tsharded_kernels.fp8.emit import (
    Fp8Request,
    Operand,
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


class Activation(Enum):
    """An activation function. Calling a member applies it, in torch's operators."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    RELU_SQUARED = 4

    def __call__(self, x: Tensor) -> Tensor:
        match self:
            case Activation.SILU:
                return F.silu(x)
            case Activation.GELU:
                return F.gelu(x)
            case Activation.GELU_TANH:
                return F.gelu(x, approximate="tanh")
            case Activation.RELU:
                return F.relu(x)
            case Activation.RELU_SQUARED:
                return F.relu(x).square()

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        """`grad` times the derivative at `x`."""
        match self:
            case Activation.SILU:
                return torch.ops.aten.silu_backward(grad, x)
            case Activation.GELU:
                return torch.ops.aten.gelu_backward(grad, x)
            case Activation.GELU_TANH:
                return torch.ops.aten.gelu_backward(grad, x, approximate="tanh")
            case Activation.RELU:
                return torch.ops.aten.threshold_backward(grad, x, 0)
            case Activation.RELU_SQUARED:
                return grad * (2 * F.relu(x))


_SILU = tl.constexpr(Activation.SILU.value)
_GELU = tl.constexpr(Activation.GELU.value)
_GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
_RELU = tl.constexpr(Activation.RELU.value)

_LOG2_E = tl.constexpr(math.log2(math.e))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_PEAK_DENSITY = tl.constexpr(1 / math.sqrt(2 * math.pi))  # Of the normal distribution.
# (1 + tanh(u)) / 2 = sigmoid(2 u), and GELU's approximation has 2 u = _LINEAR x + _CUBIC x^3.
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(0.044715 * _LINEAR.value)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """1 / (1 + exp(-x)), in four instructions.

    `tl.exp` and `/` would take three times as many, to keep results below 1e-38 from becoming zero.
    """
    total = 1 + tl.exp2(x * -_LOG2_E)
    if INTERPRETED:
        result = 1 / total
    else:
        assembly: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
        result = tl.inline_asm_elementwise(assembly, "=f,f", [total], tl.float32, True, 1)
    return result


@triton.jit
def value_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """act(x) and its derivative. The compiler drops the one that is not used."""
    if ACTIVATION == _SILU:
        share = _sigmoid(x)
        value = x * share
        slope = share + value * (1 - share)
    elif ACTIVATION == _GELU:
        share = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
        value = x * share
        slope = share + x * (tl.exp2(x * x * (-0.5 * _LOG2_E)) * _PEAK_DENSITY)
    elif ACTIVATION == _GELU_TANH:
        share = _sigmoid(x * (x * x * _CUBIC + _LINEAR))
        value = x * share
        slope = share + value * (1 - share) * (x * x * _CUBIC * 3 + _LINEAR)
    elif ACTIVATION == _RELU:
        value = tl.where(x <= 0, 0.0, x)  # A NaN stays one, so that the optimizer skips the step.
        slope = tl.where(x <= 0, 0.0, 1.0)
    else:
        positive = tl.where(x <= 0, 0.0, x)
        value = positive * positive
        slope = 2 * positive
    return value, slope


@triton.jit(do_not_specialize=["tokens"])
def _activate(
    gate: tl.tensor,
    up: tl.tensor,
    target: tl.tuple,
    tokens: tl.tensor,
    width: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """product = act(gate) * up.

    6 bytes move for each element, or 5 in one fp8 layout. An amax pass moves 4.
    """
    tile = this_tile(tokens, width, ROWS, COLUMNS)
    product, _slope = value_and_slope(read_tile(gate, gate_stride, tile, ROWS, COLUMNS), ACTIVATION)
    if up is not None:
        product *= read_tile(up, up_stride, tile, ROWS, COLUMNS)
    emit(target, product, tile)


KERNEL = Kernel(_activate)


def tile_shape(kernel: Kernel, outputs: list[Output | None]) -> tuple[int, int]:
    """The rows and columns of a program's tile."""
    present = [output for output in outputs if output is not None]
    # A tile's columns are the rows of a transposed layout, which must not get too short to write.
    transposes = any(output.request and output.request.transposed for output in present)
    columns = SIDE // 2 if transposes else SIDE
    shape = (kernel.tiling.block // columns, columns)
    for output in present:
        shape = output.tile(*shape)
    return shape


def check_matrices(gate: Tensor, *others: Tensor | None) -> None:
    if gate.ndim != 2 or gate.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"this kernel takes 16-bit matrices, not {gate.dtype} {list(gate.shape)}")
    for matrix in (gate, *others):
        if matrix is None:
            continue
        if (matrix.shape, matrix.dtype, matrix.device) != (gate.shape, gate.dtype, gate.device):
            raise ValueError(
                f"a {gate.dtype} gate of shape {list(gate.shape)} on {gate.device} does not go "
                f"with {matrix.dtype} of shape {list(matrix.shape)} on {matrix.device}"
            )
        if not has_dense_rows(matrix):
            raise ValueError(f"this kernel takes dense rows, not strides {matrix.stride()}")


def has_dense_rows(matrix: Tensor) -> bool:
    return matrix.stride(1) == 1 or matrix.is_contiguous()


def bits_and_stride(matrix: Tensor | None) -> tuple[Tensor | None, int | None]:
    return (None, None) if matrix is None else (as_bits(matrix), matrix.stride(0))


def output_like(gate: Tensor, request: Fp8Request | None) -> Output:
    tokens, width = gate.shape
    return Output(tokens, width, gate.dtype, gate.device, request)


def activate(
    gate: Tensor, up: Tensor | None, activation: Activation, request: Fp8Request | None
) -> Operand:
    """Return the product, as `request` asks for it."""
    check_matrices(gate, up)
    output = output_like(gate, request)
    tile = tile_shape(KERNEL, [output])
    grid = tile_grid(output.tokens, output.width, *tile)
    matrices, strides = zip(*map(bits_and_stride, (gate, up)), strict=True)
    for target in output.passes():
        arguments = (*matrices, target, *gate.shape, *strides, activation.value, *tile)
        KERNEL.run(gate.device, grid, *arguments)
    return output.operand


def activate_twin(
    gate: Tensor, up: Tensor | None, activation: Activation, request: Fp8Request | None
) -> Operand:
    product = activation(gate.float())
    if up is not None:
        product *= up.float()
    return emit_twin(product, gate.dtype, request)


def activate_cost(
    meter: Meter,
    gate: Tensor,
    up: Tensor | None,
    activation: Activation,
    request: Fp8Request | None,
) -> Operand:
    return emit_cost(meter, total_bytes([gate, up]), output_like(gate, request))


ACTIVATE = register(activate, activate_twin, activate_cost)
