"""The PTX interpreter, on what Triton compiles for kinds of kernels that the project may add."""

import ctypes

import ptx
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra import libdevice


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def outputs_of(kernel, inputs, shape, dtype=torch.float32, grid=(1,), **constants):
    out = torch.zeros(shape, dtype=dtype).cuda()
    kernel[grid](*(each.cuda() for each in inputs), out, **constants)
    return out.cpu()


@triton.jit
def _functions(source, out, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    x = tl.load(source + index, eviction_policy="evict_last")
    results = (
        x * tl.sigmoid(x),
        tl.log(tl.abs(x)),
        tl.rsqrt(tl.abs(x)),
        tl.sin(x * 1048576.0),  # So large an angle takes a table, and an array in local memory.
        tl.cos(x),
        tl.erf(x),
        tl.floor(x),
        libdevice.tanh(x),
        libdevice.exp(x),
        libdevice.log1p(tl.abs(x)),
        libdevice.pow(tl.abs(x), x),
        tl.exp(x.to(tl.float64)).to(tl.float32),
    )
    for row in tl.static_range(len(results)):
        tl.store(out + row * SIZE + index, results[row], cache_modifier=".cs")


def test_elementary_functions():
    x = 3 * random(128)
    wide = x.double()
    size = wide.abs()
    expected = [F.silu(wide), size.log(), size.rsqrt(), (wide * 2**20).sin(), wide.cos()]
    expected += [wide.erf(), wide.floor(), wide.tanh(), wide.exp(), size.log1p(), size**wide]
    expected += [wide.exp()]
    out = outputs_of(_functions, [x], (len(expected), 128), SIZE=128)
    torch.testing.assert_close(out, torch.stack(expected).float(), rtol=1e-6, atol=0)


@triton.jit
def _row_statistics(source, out, width, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    x = tl.load(source + tl.program_id(0) * width + index, index < width, float("-inf"))
    x = x.to(tl.float32)
    largest, position = tl.max(x, 0, return_indices=True)
    inside = tl.where(index < width, x, 0)
    out += 4 * tl.program_id(0)
    tl.store(out, largest + tl.log(tl.sum(tl.exp(x - largest))))
    tl.store(out + 1, tl.rsqrt(tl.sum(inside * inside) / width))
    tl.store(out + 2, position)
    tl.store(out + 3, tl.max(tl.cumsum(inside)))


def test_reductions_and_scans_over_rows():
    x = random(3, 1000, dtype=torch.bfloat16)
    out = outputs_of(_row_statistics, [x], (3, 4), grid=(3,), width=1000, BLOCK=1024)
    x = x.double()
    expected = [x.logsumexp(1), x.square().mean(1).rsqrt(), x.argmax(1), x.cumsum(1).amax(1)]
    torch.testing.assert_close(out, torch.stack(expected, 1).float())


@triton.jit
def _narrow_and_transposed(first, second, out, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    a = tl.load(first + index)
    b = tl.load(second + index)
    tl.store(out + index, tl.trans(tl.where(a > b, a * b, tl.abs(a - b))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_packed_arithmetic_and_a_transpose(dtype):
    a, b = random(2, 64, 64, dtype=dtype)
    out = outputs_of(_narrow_and_transposed, [a, b], (64, 64), dtype, SIZE=64)
    assert torch.equal(out, torch.where(a > b, a * b, (a - b).abs()).T)


@triton.jit
def _column_totals(source, out, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.atomic_add(out + index, tl.load(source + tl.program_id(0) * SIZE + index))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_atomic_sums(dtype):
    x = (4 * random(5, 1024)).round().to(dtype)  # Exact in any order.
    out = outputs_of(_column_totals, [x], (1024,), dtype, grid=(5,), SIZE=1024)
    assert torch.equal(out, x.sum(0))


@triton.jit
def _pipelined_totals(source, out, rows, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    total = tl.zeros((SIZE,), tl.float32)
    for row in tl.range(rows, num_stages=3):
        total += tl.load(source + row * SIZE + index)
    tl.store(out + index, total)


def test_a_pipelined_loop():
    x = random(7, 512)
    out = torch.zeros(512).cuda()
    compiled = _pipelined_totals[(1,)](x.cuda(), out, 7, SIZE=512)
    assert "cp.async" in compiled.asm["ptx"]
    torch.testing.assert_close(out.cpu(), x.sum(0))


@triton.jit(debug=True)
def _asserts(source):
    tl.device_assert(tl.load(source) > 0, "must be positive")


def test_a_failed_assertion_gives_its_message():
    compiled = _asserts[(1,)](torch.ones(1).cuda())
    program = ptx.Program(compiled.asm["ptx"])
    value = ctypes.c_float(-1)
    address = ctypes.c_uint64(ctypes.addressof(value))
    count = len(program.parameter_sizes)
    params = (ctypes.c_void_p * count)(*[ctypes.addressof(address)] * count)
    with pytest.raises(ptx.PtxError, match="assertion failed: must be positive"):
        program.launch(ctypes.addressof(params), (1, 1, 1), 128, 0, lambda start, end: True)
