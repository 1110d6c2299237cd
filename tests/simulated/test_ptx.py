"""The PTX interpreter, on hand-written PTX and NumPy's memory."""

import ctypes
import math
import re
from fractions import Fraction

import numpy as np
import ptx
import pytest
import torch

from tests.simulated.ptx_module import MODULE


def program(body):
    return ptx.Program(MODULE.replace("BODY", body))


def launch(body, memory, threads=32, is_mapped=None, **options):
    """Runs one thread for each column of `memory`, whose four rows are the arrays."""
    addresses = [ctypes.c_uint64(row.ctypes.data) for row in memory]
    params = (ctypes.c_void_p * 4)(*map(ctypes.addressof, addresses))

    def is_inside(start, end):
        return memory.ctypes.data <= start and end <= memory.ctypes.data + memory.nbytes

    grid = (memory.shape[1] // threads, 1, 1)
    return program(body).launch(
        ctypes.addressof(params), grid, threads, 256, is_mapped or is_inside, **options
    )


def zeros(threads=64):
    return np.zeros((4, threads), np.uint64)


def evaluate(instruction, bits, *columns):
    """The low bits of `d` after an instruction on `a`, `b` and `c`, for each row of inputs."""
    count = len(columns[0])
    memory = zeros(count + -count % 32)
    memory[1 : 1 + len(columns), :count] = np.array(columns, np.uint64)
    loads = "ld.global.b64 a, [%rd1]; ld.global.b64 b, [%rd2]; ld.global.b64 c, [%rd3];"
    launch(f"{{ .reg .b64 a, b, c, d; {loads} {instruction}; st.global.b64 [%rd0], d; }}", memory)
    return (memory[0, :count] & np.uint64(2**bits - 1)).tolist()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("wgmma.fence.sync.aligned;", "unknown instruction"),
        ("add.sat.s32 %r1, %r1, 1;", "unknown modifier .sat"),
        ("max.xorsign.abs.f32 %r1, %r1, %r2;", "unknown modifier .xorsign"),
        ("add.rn.rz.f32 %r1, %r1, %r2;", "unknown modifier .rz"),
        ("add.rz.f64 %rd1, %rd1, %rd2;", "unknown modifier .rz"),
        ("cvt.rna.tf32.f32 %r1, %r2;", "unknown form"),
        ("ld.shared::cluster.b32 %r1, [%r2];", "unknown modifier .shared::cluster"),
        ("mov.u32 %r1, %clock;", "unknown name %clock"),
        ("mov.u32 %r8, 0;", "unknown name %r8"),
        ("{ .reg .b32 t; } mov.u32 t, 0;", "unknown name t"),
        ("mov.f32 %r1, 1.5;", "unknown literal"),
        ("max.f32 %r1, %r1, %r2, %r3;", "too many operands"),
        ("add.s32 %r1, %r1;", "too few operands"),
        ("ld.global.v4.b32 {%r1, %r2}, [%rd0];", "4 registers"),
        (".shared .b32 own;", "unknown directive"),
        ("bar.sync 1, 64;", "unknown barrier"),
        ("call.uni vprintf, (%rd0, %rd1);", "unknown function"),
    ],
)
def test_what_is_not_known_is_refused_before_any_launch(body, message):
    with pytest.raises(ptx.PtxError, match=re.escape(message)):
        program(body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %r1, [%rd0+2];", "misaligned"),
        ("st.global.v4.b32 [%rd0], {%r0, %r0, %r0, %r0};", "misaligned"),
        ("st.shared.b32 [smem+1], %r0;", "misaligned"),
        ("ld.global.b8 %rs1, [%rd0+-1];", "read of 1 bytes at unmapped"),
        ("st.global.b64 [%rd3+8], %rd0;", "write of 8 bytes at unmapped"),
        ("mov.b64 %rd4, 0; red.global.add.u32 [%rd4], 1;", "unmapped"),
        ("ld.shared.b32 %r1, [smem+256];", "outside the 256 bytes of shared"),
        ("st.shared.b32 [smem+-4], %r1;", "outside the 256 bytes of shared"),
        (".local .b32 own[2]; st.local.b32 [own+8], %r1;", "outside the 8 bytes of local"),
        ("setp.lt.u32 %p0, %r0, 5; @%p0 ret; bar.sync 0;", "divergent barrier"),
        ("setp.lt.u32 %p0, %r0, 32; @%p0 bar.sync 0;", "divergent barrier"),
        ("setp.lt.u32 %p0, %r0, 32; @%p0 bra B; bar.sync 0; ret; B: bar.sync 0;", "divergent"),
        ("setp.lt.u32 %p0, %r0, 5; @%p0 shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;", "divergent"),
        ("A: bar.sync 0; bra A;", "runaway loop"),
        ("T: .branchtargets A, A; brx.idx %r0, T; A: ret;", "index 2 is out of range"),
        ("trap;", r"test: the kernel trapped, in block \(0, 0, 0\), warp 0, at `trap`"),
    ],
)
def test_a_fault_ends_the_launch(body, message):
    with pytest.raises(ptx.PtxError, match=message):
        launch(body, zeros(), threads=64, max_steps=10_000)


def test_an_exception_in_is_mapped_reaches_the_caller_and_nothing_is_written():
    memory = zeros()
    with pytest.raises(ZeroDivisionError):
        launch("st.global.b64 [%rd0], 1;", memory, is_mapped=lambda start, end: 1 / 0)
    assert not memory.any()


def test_the_footprint_is_exact():
    memory = zeros(8192)  # Each row spans pages of the interpreter's bitmaps.
    footprint = launch(
        """ld.global.L1::evict_last.v2.b32 {%r1, %r2}, [%rd1];
        createpolicy.fractional.L2::evict_first.b64 %rd4, 1.0;
        ld.global.L2::cache_hint.b64 %rd5, [%rd1], %rd4;
        setp.lt.u32 %p0, %r0, 2;
        @%p0 st.global.b16 [%rd0+2], 1;
        @%p0 atom.global.add.u64 %rd5, [%rd3], 1;""",
        memory,
    )
    first, second, third, fourth = (row.ctypes.data for row in memory)
    assert footprint == ptx.Footprint(
        reads=[(second, third)],
        writes=[(first + 2, first + 4), (first + 10, first + 12), (fourth, fourth + 16)],
        bytes_read=2 * 8 * 8192,
        bytes_written=2 * (2 + 8),
    )


@pytest.mark.parametrize("barrier", ["bar.sync 0;", ""])
def test_warps_see_each_others_stores_only_after_a_barrier(barrier):
    memory = zeros()
    body = f"""shl.b32 %r1, %r0, 2; st.shared.b32 [%r1], %r0; {barrier}
        xor.b32 %r1, %r1, 128; ld.shared.b32 %r2, [%r1]; st.global.b32 [%rd0], %r2;"""
    launch(body, memory, threads=64)
    assert (memory[0].tolist() == [thread ^ 32 for thread in range(64)]) == bool(barrier)


@pytest.mark.parametrize(("unfinished", "expected"), [(0, 0x1234), (1, 2**64 - 1)])
def test_an_asynchronous_copy_arrives_when_it_is_waited_for(unfinished, expected):
    memory = zeros(32)
    memory[1] = 0xAB1234
    body = f"""shl.b32 %r1, %r0, 3; cp.async.ca.shared.global [%r1], [%rd1], 8, 2;
        cp.async.commit_group; cp.async.wait_group {unfinished};
        ld.shared.b64 %rd4, [%r1]; st.global.b64 [%rd0], %rd4;"""
    launch(body, memory)
    assert memory[0].tolist() == [expected] * 32


def test_lanes_meet_again_after_a_loop_and_after_code_below_the_return():
    memory = zeros(32)
    body = """mov.u32 %r1, 0;
        LOOP: add.u32 %r1, %r1, 1; setp.le.u32 %p0, %r1, %r0; @%p0 bra LOOP;
        setp.ge.u32 %p0, %r0, 7; @!%p0 bra COLD;
        BACK: shfl.sync.bfly.b32 %r2, %r1, 31, 31, -1; st.global.b32 [%rd0], %r2; ret;
        COLD: add.u32 %r1, %r1, 100; bra BACK;"""
    launch(body, memory)
    assert memory[0].tolist() == [lane + 1 + 100 * (lane < 7) for lane in reversed(range(32))]


def test_atomics_return_what_they_found():
    memory = zeros()
    body = """ld.param.u64 %rd4, [p3];
        atom.global.gpu.acq_rel.add.u32 %r1, [%rd4], 1; st.global.b32 [%rd0], %r1;
        atom.global.cas.b32 %r1, [%rd4+8], 0, %r0; st.global.b32 [%rd1], %r1;
        neg.s32 %r2, %r0; red.global.min.s32 [%rd4+16], %r2;"""
    launch(body, memory)
    assert sorted(memory[0]) == list(range(64))
    assert memory[1].tolist() == [0, 0] + [1] * 62
    assert memory[3, :3].tolist() == [64, 1, 2**32 - 63]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("shfl.sync.up.b32 d, a, 3, 0, -1", lambda lane: lane - 3 if lane >= 3 else lane),
        ("shfl.sync.down.b32 d, a, 3, 0x181F, -1", lambda lane: lane + 3 * (lane % 8 < 5)),
        ("shfl.sync.idx.b32 d, a, 2, 0x101F, -1", lambda lane: lane // 16 * 16 + 2),
        ("redux.sync.add.s32 d, a, -1", lambda lane: sum(range(32))),
        ("setp.lt.u32 %p0, a, 3; vote.sync.ballot.b32 d, %p0, -1", lambda lane: 0b111),
    ],
)
def test_exchanges_among_lanes(instruction, expected):
    assert evaluate(instruction, 32, range(32)) == [expected(lane) for lane in range(32)]


NAN, INF, ONE, MINUS = 0x7FFFFFFF, 0x7F800000, 0x3F800000, 0x80000000


@pytest.mark.parametrize(
    ("instruction", "inputs", "bits", "expected"),
    [
        ("max.f32 d, a, b", (ONE, NAN), 32, ONE),
        ("min.f32 d, a, b", (NAN, ONE), 32, ONE),
        ("max.NaN.f32 d, a, b", (ONE, 0xFFC00001), 32, NAN),
        ("min.f32 d, a, b", (0, MINUS), 32, MINUS),
        ("max.bf16x2 d, a, b", (0x7FFF_0000, 0x3F80_8000), 32, 0x3F80_0000),
        ("sub.f32 d, a, a", (INF,), 32, NAN),
        ("sub.rm.f32 d, a, a", (ONE,), 32, MINUS),
        ("mul.f32 d, a, b", (1, ONE), 32, 1),
        ("mul.ftz.f32 d, a, b", (MINUS | 1, 0x7F000000), 32, MINUS),
        ("ex2.approx.ftz.f32 d, a", (0xC3020000,), 32, 0),  # 2 ** -130
        ("add.sat.f32 d, a, b", (NAN, ONE), 32, 0),
        ("add.f32x2 d, a, b", (ONE << 32, ONE << 32 | ONE), 64, 0x40000000 << 32 | ONE),
        ("cvt.rn.satfinite.e4m3x2.f32 d, a, b", (MINUS | INF, NAN), 16, 0xFE7F),
        ("cvt.rn.satfinite.e5m2x2.f32 d, a, b", (INF, ONE), 16, 0x7B3C),
        ("cvt.rn.bf16.f32 d, a", (0x7F800001,), 16, 0x7FFF),
        ("cvt.rzi.s32.f32 d, a", (NAN,), 32, 0),
        ("cvt.rzi.s32.f32 d, a", (INF,), 32, 2**31 - 1),
        ("cvt.rzi.u32.f32 d, a", (MINUS | ONE,), 32, 0),
        ("cvt.rni.s32.f32 d, a", (0x40200000,), 32, 2),  # 2.5
        ("cvt.rn.f32.s64 d, a", (2**62 + 2**38 + 1,), 32, 0x5E800001),  # Just above a tie.
        ("setp.ne.f32 %p0, a, a; selp.b32 d, 1, 0, %p0", (NAN,), 32, 0),
        ("setp.geu.f32 %p0, a, a; selp.b32 d, 1, 0, %p0", (NAN,), 32, 1),
        ("setp.lt.u64 %p0, a, b; selp.b32 d, 1, 0, %p0", (1, 2**63), 32, 1),
        ("div.s64 d, a, -1", (2**63,), 64, 2**63),
        ("rem.s32 d, a, 4", (2**32 - 7,), 32, 2**32 - 3),
        ("mul.hi.u64 d, a, a", (2**63,), 64, 2**62),
        ("add.cc.u32 d, a, a; addc.u32 d, 5, 0", (MINUS,), 32, 6),
        ("sub.cc.u64 d, 0, a; subc.u64 d, 5, 0", (1,), 64, 4),
        ("shl.b32 d, a, 64", (1,), 32, 0),
        ("shr.s32 d, a, 99", (MINUS,), 32, 2**32 - 1),
        ("shf.l.wrap.b32 d, a, b, 36", (0xA0000000, 1), 32, 0x1A),
        ("shf.r.clamp.b32 d, a, b, 36", (1, 2), 32, 2),
        ("bfe.s32 d, a, 4, 4", (0x90,), 32, 2**32 - 7),
        ("bfi.b32 d, a, b, 4, 8", (0xFAB, 0x11111), 32, 0x11AB1),
        ("prmt.b32 d, a, b, 0x8741", (0x332281, 0x77000044), 32, 0xFF774422),
        ("lop3.b32 d, a, b, c, 0xCA", (0xFF00, 0x1234, 0x5678), 32, 0x1278),  # a ? b : c
        ("add.s16x2 d, a, a", (0x0001_8001,), 32, 0x0002_0002),
        ("popc.b32 d, a", (2**40 + 7,), 32, 3),
        ("clz.b32 d, a", (0,), 32, 32),
        ("brev.b32 d, a", (6,), 32, 0x60000000),
    ],
)
def test_edge_cases_follow_the_ptx_manual(instruction, inputs, bits, expected):
    assert evaluate(instruction, bits, *([each] for each in inputs)) == [expected]


FORMATS = {
    "f32": (torch.float32, torch.uint32),
    "f16": (torch.float16, torch.uint16),
    "bf16": (torch.bfloat16, torch.uint16),
    "e4m3": (torch.float8_e4m3fn, torch.uint8),
    "e5m2": (torch.float8_e5m2, torch.uint8),
}


def values_of(words, name):
    dtype, unsigned = FORMATS[name]
    return torch.tensor(words).to(unsigned).view(dtype).double()


def rounded(exact, name, rounding):
    """A fraction rounded to a format, by the definition."""
    info = torch.finfo(FORMATS[name][0])
    exponent = math.frexp(max(abs(exact), info.tiny))[1] - 1
    if exact and Fraction(2) ** exponent > abs(exact) >= info.tiny:
        exponent -= 1  # frexp saw it rounded up to a power of two.
    unit = Fraction(2) ** exponent * Fraction(info.eps)
    to_integer = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[rounding]
    result = float(to_integer(exact / unit) * unit)
    if abs(result) <= info.max:
        return result
    is_inwards = rounding in ("rz", "rm" if exact > 0 else "rp")
    return math.copysign(info.max if is_inwards else math.inf, result)


@pytest.mark.parametrize(
    ("name", "rounding"),
    [("f32", "rn"), ("f32", "rz"), ("f32", "rm"), ("f32", "rp"), ("f16", "rn"), ("bf16", "rn")],
)
def test_arithmetic_rounds_the_exact_result_once(name, rounding):
    bits = torch.finfo(FORMATS[name][0]).bits
    words = np.random.default_rng(0).integers(2**bits, size=(3, 2000))
    words[:2, ::2] &= -1 << bits // 4 + 1  # Short mantissas make products that are ties.
    values = values_of(words, name)
    is_usable = (values.isfinite() & (values != 0)).all(0)
    words = words[:, is_usable.numpy()]
    rows = [[Fraction(value) for value in row] for row in values.T[is_usable].tolist()]
    formulas = {
        "add": ("a, b", lambda a, b, c: a + b),
        "mul": ("a, b", lambda a, b, c: a * b),
        "fma": ("a, b, c", lambda a, b, c: a * b + c),
    }
    if name == "f32":
        formulas["div"] = ("a, b", lambda a, b, c: a / b)
    for opcode, (operands, formula) in formulas.items():
        results = evaluate(f"{opcode}.{rounding}.{name} d, {operands}", bits, *words)
        expected = [rounded(formula(*row), name, rounding) for row in rows]
        assert values_of(results, name).tolist() == expected, opcode


@pytest.mark.parametrize("name", ["f16", "bf16", "e4m3", "e5m2"])
def test_casts_equal_torch_on_and_beside_every_tie(name):
    dtype = FORMATS[name][0]
    info = torch.finfo(dtype)
    every = np.arange(2**info.bits)
    neighbours = values_of(every, name)
    ties = ((neighbours[:-1] + neighbours[1:]) / 2).float().view(torch.int32).numpy()
    anywhere = np.arange(0, 2**32, 2**20)
    words = (np.concatenate([ties, anywhere])[:, None] + np.array([-1, 0, 1])).flatten() % 2**32
    values = values_of(words, "f32").float()
    if info.bits == 8:
        values = values.clamp(-info.max, info.max)
    saturation = ".satfinite" if info.bits == 8 else ""
    narrow = evaluate(f"cvt.rn{saturation}.{name}x2.f32 d, 0f00000000, a", info.bits, words)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(values_of(narrow, name), values.to(dtype).double(), **exactly)

    if info.bits == 8:
        wide = values_of(evaluate(f"cvt.rn.f16x2.{name}x2 d, a", 16, every), "f16")
    else:
        wide = values_of(evaluate(f"cvt.f32.{name} d, a", 32, every), "f32")
    torch.testing.assert_close(wide, neighbours, **exactly)
