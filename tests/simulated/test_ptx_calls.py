"""Calls of functions that a PTX module defines."""

import numpy as np
import ptx
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tests.simulated.ptx_module import MODULE

RECURSIVE = ".func again() { call.uni again, (); ret; }"


@triton.jit
def _powers(bases, exponents, out, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(out + offsets, libdevice.pow(tl.load(bases + offsets), tl.load(exponents + offsets)))


def test_fp64_pow_equals_numpy():
    bases = np.concatenate([np.linspace(0.01, 3, 122), [0, 1, -2, -2, 1e-310, 0.999]])
    exponents = np.concatenate([np.linspace(-40, 40, 122), [2, 7, 3, 4, 0.5, 1e4]])
    inputs = [torch.from_numpy(each).cuda() for each in (bases, exponents)]
    out = torch.empty_like(inputs[0])
    compiled = _powers[(1,)](*inputs, out, SIZE=128, num_warps=1)
    assert compiled.asm["ptx"].count("call.uni") > 1
    np.testing.assert_allclose(out.cpu().numpy(), bases**exponents, rtol=1e-15)


def test_recursion_is_refused():
    with pytest.raises(ptx.PtxError, match="recursive"):
        ptx.Program(MODULE.replace("BODY", "call.uni again, ();") + RECURSIVE)
