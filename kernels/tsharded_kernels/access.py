"""Device code that reads and writes a block of elements at an address, in any float format.

Addresses are 64-bit integers until the access itself. A block is *whole* if it is full and all
its addresses are multiples of 16. Whole blocks use unmasked vector accesses; the others go in
masked steps of `EDGE` elements, which keeps their registers from costing the main path.
"""

import torch
import triton
import triton.language as tl

from tsharded_kernels._triton import INTERPRETED

# The codes of formats, for tables and constexprs.
FP32, BF16, FP16, FP64, BYTE = (tl.constexpr(code) for code in range(5))
FORMATS = tl.constexpr(5)

CODES: dict[torch.dtype, int] = {
    torch.float32: FP32.value,
    torch.bfloat16: BF16.value,
    torch.float16: FP16.value,
    torch.float64: FP64.value,
}


@triton.jit
def advance(address: tl.tensor, elements: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The address that lies so many elements further on."""
    if FORMAT == FP64:
        address += elements * 8
    elif FORMAT == FP32:
        address += elements * 4
    elif FORMAT == BYTE:
        address += elements
    else:
        address += elements * 2
    return address


@triton.jit
def pointer(address: tl.tensor, FORMAT: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """The address as a pointer. bf16 is seen as its bits, which the interpreter can handle."""
    if FORMAT == FP32:
        first = address.to(tl.pointer_type(tl.float32))
    elif FORMAT == BF16:
        first = address.to(tl.pointer_type(tl.uint16))
    elif FORMAT == FP16:
        first = address.to(tl.pointer_type(tl.float16))
    elif FORMAT == FP64:
        first = address.to(tl.pointer_type(tl.float64))
    else:
        first = address.to(tl.pointer_type(tl.uint8))
    if ALIGNED:
        first = tl.multiple_of(first, 16)
    return first


@triton.jit
def widen(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """What was loaded through `pointer`, as fp32. Bytes stay bytes."""
    if FORMAT == BF16:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif FORMAT != BYTE:
        values = values.to(tl.float32)
    return values


@triton.jit
def read(
    address: tl.tensor,
    count: tl.tensor,
    FORMAT: tl.constexpr,
    SIZE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """`SIZE` elements as fp32 (bytes stay bytes), with zeros from `count` on."""
    pointers = pointer(address, FORMAT, WHOLE) + tl.arange(0, SIZE)
    if WHOLE:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=tl.arange(0, SIZE) < count, other=0)
    return widen(values, FORMAT)


@triton.jit
def bf16_bits(values: tl.tensor) -> tl.tensor:
    """fp32 values rounded to the nearest bf16, as uint16. `widen` is the way back."""
    if INTERPRETED:
        # The interpreter's own cast does not round to nearest even, as the hardware's does.
        bits = values.to(tl.uint32, bitcast=True).to(tl.int64)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = tl.where(values != values, 0x7FC0, rounded).to(tl.uint16)
    else:
        result = values.to(tl.bfloat16).to(tl.uint16, bitcast=True)
    return result


@triton.jit
def load_floats(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Elements as fp32, or zeros where they are not live. bf16 must be passed as its bits."""
    values = tl.load(pointers, live, 0)
    if values.dtype == tl.uint16:
        values = widen(values, BF16)
    return values.to(tl.float32)


@triton.jit
def store_floats(pointers: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    """Round the live fp32 values to nearest even, and store them where `load_floats` reads."""
    if pointers.dtype.element_ty == tl.uint16:
        values = bf16_bits(values)
    tl.store(pointers, values.to(pointers.dtype.element_ty), live)


@triton.jit
def write(
    address: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    FORMAT: tl.constexpr,
    SIZE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """Store the first `count` of `SIZE` values, rounded to nearest even."""
    pointers = pointer(address, FORMAT, WHOLE) + tl.arange(0, SIZE)
    if FORMAT == BF16:
        values = bf16_bits(values)
    elif FORMAT == FP16:
        values = values.to(tl.float16)
    if WHOLE:
        tl.store(pointers, values)
    else:
        tl.store(pointers, values, mask=tl.arange(0, SIZE) < count)


@triton.jit
def convert(
    source: tl.tensor,
    target: tl.tensor,
    count: tl.tensor,
    FROM: tl.constexpr,
    TO: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """Move min(`count`, `BLOCK`) elements from one format to another."""
    if (count >= BLOCK) & (((source | target) & 15) == 0):
        write(target, read(source, count, FROM, BLOCK, True), count, TO, BLOCK, True)
    else:
        done = 0
        while done < tl.minimum(count, BLOCK):
            values = read(advance(source, done, FROM), count - done, FROM, EDGE, False)
            write(advance(target, done, TO), values, count - done, TO, EDGE, False)
            done += EDGE
