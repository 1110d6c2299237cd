"""RMSNorm and LayerNorm: their definition, and what their forward and backward kernels share.

    normalized = (x - mean) * rstd,  where rstd = 1 / sqrt(mean((x - mean)^2) + eps)
    output = normalized * (weight + weight_offset) + bias

RMSNorm has no mean. Every kernel computes the output by the same fp32 operations from the same
saved statistics, so one that is rebuilt in backward equals the one that forward wrote.

Note [Rows and programs]
A program loads its columns of the weight once, and then steps through tiles of whole rows. So each
activation is read once, and the weight once for several rows. A row that does not fit in a
program's registers is *split* between programs. Its sums then take one more kernel and read.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tsharded_kernels._triton import ADD
from tsharded_kernels.access import BF16, bf16_bits, widen
from tsharded_kernels.cost import total_bytes

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_VECTOR = 8  # The 16-bit elements in one 16-byte access.
# The most elements that 8 warps hold in LayerNorm's backward without spilling.
_LARGEST_TILE = 8192
_LARGEST_UNALIGNED_TILE = 2048
_SPLIT_ROWS = 8  # They share each read of the weight.


@dataclass(frozen=True)
class NormSpec:
    centered: bool  # True for LayerNorm, which subtracts the mean.
    eps: float
    weight_offset: float = 0.0  # Gemma multiplies by 1 + weight.


class Norm(NamedTuple):
    """A norm over the last dimension. Its weight and bias are vectors in 16 bits or fp32."""

    spec: NormSpec
    weight: Tensor | None = None
    bias: Tensor | None = None


class NormStats(NamedTuple):
    """What forward leaves for backward. Save its fields with `save_for_backward`."""

    mean: Tensor | None  # Of each row, in fp32, if the norm is centered.
    rstd: Tensor
    amax: Tensor | None = None  # Of an fp8 output, as in `Fp8Operand`.

    @property
    def row_bytes(self) -> int:
        return total_bytes([self.mean, self.rstd])


class RowTiling(NamedTuple):
    """How a matrix is dealt out to programs. See Note [Rows and programs]."""

    width: int
    unit: int  # See `stride_unit`.
    rows: int  # Of a tile.
    columns: int

    @staticmethod
    def of(width: int, block: int) -> "RowTiling":
        """Tiles have `block` elements, or more if that keeps a row whole."""
        unit = stride_unit(width)
        columns = 1 << (width - 1).bit_length()
        largest = _LARGEST_TILE if unit == _VECTOR else _LARGEST_UNALIGNED_TILE
        block = min(block, largest)
        if columns > largest:
            columns = block
        return RowTiling(width, unit, max(block // columns, 1), columns)

    @property
    def splits(self) -> int:
        """The programs that share a row."""
        return -(-self.width // self.columns)

    def in_steps(self, block: int) -> "RowTiling":
        """Tiles of `block` elements, for a kernel that steps along split rows to sum them."""
        return self._replace(rows=_SPLIT_ROWS, columns=block // _SPLIT_ROWS)

    def programs(self, tokens: int, least_rows: int) -> int:
        """How many programs can each take `least_rows` rows, and at least one tile."""
        return max(-(-tokens // max(self.rows, least_rows)), 1)


@triton.jit
def load(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Values as fp32, with zeros where they are not live. bf16 comes as its bits: see `bits`."""
    values = tl.load(pointers, live, 0)
    if values.dtype == tl.uint16:
        values = widen(values, BF16)
    return values.to(tl.float32)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Store fp32 values, and return them as they were rounded."""
    if pointers.dtype.element_ty == tl.uint16:
        narrow = bf16_bits(values)
        rounded = widen(narrow, BF16)
    else:
        narrow = values.to(pointers.dtype.element_ty)
        rounded = narrow.to(tl.float32)
    tl.store(pointers, narrow, live)
    return rounded


@triton.jit
def row_sums(values: tl.tensor) -> tl.tensor:
    return tl.reduce(values, 1, ADD)[:, None]


@triton.jit
def load_affine(
    weight: tl.tensor, bias: tl.tensor, offset: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tuple:
    """These columns' gain and shift. A missing weight or bias gives a constant."""
    gain = tl.full(columns.shape, 1.0, tl.float32)
    if weight is not None:
        gain = load(weight + columns, columns < width) + offset
    # Adding -0.0 changes no value, not even the sign of a zero, so the compiler drops the addition.
    shift = tl.full(columns.shape, 0x80000000, tl.uint32).to(tl.float32, bitcast=True)
    if bias is not None:
        shift = load(bias + columns, columns < width)
    return gain, shift


@triton.jit
def standardize(
    values: tl.tensor, means: tl.tensor, rstds: tl.tensor, rows: tl.tensor, tokens: tl.tensor
) -> tl.tuple:
    """(values - mean) * rstd by the saved statistics of `rows`, and that rstd."""
    if means is not None:
        values -= tl.load(means + rows, rows < tokens, 0)
    rstd = tl.load(rstds + rows, rows < tokens, 0)
    return values * rstd, rstd


def bits(tensor: Tensor | None) -> Tensor | None:
    """A kernel's argument for `load` or `store`. The interpreter can only handle bf16 as bits."""
    if tensor is not None and tensor.dtype == torch.bfloat16:
        return tensor.view(torch.uint16)
    return tensor


def stride_unit(width: int) -> int:
    """Row strides are passed in this unit, so that the compiler knows how rows are aligned."""
    return math.gcd(width, _VECTOR)


def strided(matrix: Tensor | None, unit: int) -> tuple[Tensor | None, int]:
    """A matrix's `bits` and its row stride in `unit`s. It is copied if it has no such stride."""
    if matrix is None:
        return None, 0
    down, across = matrix.stride()
    if across != 1 or down % unit:
        matrix = matrix.contiguous()
        down = matrix.shape[1]
    return bits(matrix), down // unit


def affine_args(norm: Norm) -> tuple[Tensor | None, Tensor | None, float]:
    """The first arguments of `load_affine`."""
    weight = None if norm.weight is None else norm.weight.contiguous()
    bias = None if norm.bias is None else norm.bias.contiguous()
    return bits(weight), bits(bias), float(norm.spec.weight_offset)


def check_operands(x: Tensor, norm: Norm, *like_x: Tensor | None) -> None:
    """Raise for operands that would make a kernel read out of bounds."""
    if x.ndim != 2 or not x.shape[1]:
        raise ValueError(f"a norm's kernel takes [tokens, width], not {list(x.shape)}")
    expected = [(tensor, x.shape) for tensor in (x, *like_x)]
    expected += [(norm.weight, x.shape[1:]), (norm.bias, x.shape[1:])]
    device = x.device
    for tensor, shape in expected:
        if tensor is None:
            continue
        if tensor.shape != shape or tensor.device != device or tensor.dtype not in _DTYPES:
            raise ValueError(
                f"a norm of {list(x.shape)} needs bf16, fp16 or fp32 of shape {list(shape)} on "
                f"{device}, but got {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
            )


def row_statistics(values: Tensor, spec: NormSpec) -> NormStats:
    """The statistics of fp32 or fp64 values, in differentiable operators."""
    mean = None
    if spec.centered:
        mean = values.mean(-1)
        values = values - mean[..., None]
    return NormStats(mean, torch.rsqrt(values.square().mean(-1) + spec.eps))


def standardize_twin(values: Tensor, stats: NormStats) -> Tensor:
    if stats.mean is not None:
        values = values - stats.mean[..., None]
    return values * stats.rstd[..., None]


def affine_twin(values: Tensor, norm: Norm) -> Tensor:
    if norm.weight is not None:
        values = values * (norm.weight.to(values.dtype) + norm.spec.weight_offset)
    if norm.bias is not None:
        values = values + norm.bias.to(values.dtype)
    return values
