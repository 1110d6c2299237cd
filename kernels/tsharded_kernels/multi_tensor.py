"""Device code that every kernel shares: find a program's tensor, and read or write one block.

Addresses are 64-bit integers until the access itself. A block is *whole* if it is full and all
its addresses are multiples of 16. Whole blocks use unmasked vector accesses; the others go in
masked steps of `EDGE` elements, which keeps their registers from costing the main path.
"""

import torch
import triton
import triton.language as tl

from tsharded_kernels.launch import INTERPRETED

FP32, BF16, FP16, FP64, BYTE = (tl.constexpr(code) for code in range(5))
FORMATS = tl.constexpr(5)

CODES: dict[torch.dtype, int] = {
    torch.float32: FP32.value,
    torch.bfloat16: BF16.value,
    torch.float16: FP16.value,
    torch.float64: FP64.value,
}


@triton.jit
def locate(
    table: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """This program's row past its first column, the row's index, and its own first element."""
    program = tl.program_id(0)
    low = 0
    high = rows
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * (COLUMNS + 1)) <= program
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    row = table + low * (COLUMNS + 1)
    return row + 1, low, (program.to(tl.int64) - tl.load(row)) * BLOCK


@triton.jit
def pick(column: tl.tuple, index: tl.tensor) -> tl.tensor:
    """column[index], for a kernel argument whose length is a power of two.

    Triton can index a tuple only by a constant. So this halves it with a branch for each bit of
    the index, which all threads of a program take alike.
    """
    if INTERPRETED:  # It runs in Python, and would pay for every branch.
        value = column[index.handle.data.item()].to(tl.int64)
    else:
        value = _pick_from(column, index, 0)
    return value


@triton.jit
def _pick_from(part: tl.tuple, index: tl.tensor, FIRST: tl.constexpr) -> tl.tensor:
    HALF: tl.constexpr = len(part) // 2
    if HALF == 1:
        value = tl.where((index & 1) == 0, part[0].to(tl.int64), part[1].to(tl.int64))
        # LLVM merges branches that have the same code, and every program would then read every
        # element. It cannot merge moves whose comments differ.
        MOVE: tl.constexpr = f"mov.b64 $0, $1; // {FIRST}"
        value = tl.inline_asm_elementwise(MOVE, "=l,l", [value], tl.int64, False, 1)
    elif (index & HALF) == 0:
        value = _pick_from(part[:HALF], index, FIRST)
    else:
        value = _pick_from(part[HALF:], index, FIRST + HALF)
    return value


@triton.jit
def advance(address: tl.tensor, elements: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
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
def _bf16_bits(values: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        # The interpreter's own cast does not round to nearest even, as the hardware's does.
        bits = values.to(tl.uint32, bitcast=True).to(tl.int64)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = tl.where(values != values, 0x7FC0, rounded).to(tl.uint16)
    else:
        result = values.to(tl.bfloat16).to(tl.uint16, bitcast=True)
    return result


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
        values = _bf16_bits(values)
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
