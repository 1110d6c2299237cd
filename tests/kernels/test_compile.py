"""The kernels compile for real GPUs, and their machine code is sound."""

import json

import pytest

from tests.kernels.examples import NOT_STREAMING, all_kernels
from tests.programs import output_of
from tsharded_kernels.multi_tensor import MODEL_ROWS

pytestmark = pytest.mark.cpu

REDUCTIONS = {"_norm_split_sums", "_sum_squares", "_shard_amax", "_pair_dots", "_group_amax"}
FILLS = {"_clear_unused"}
FP8_CASTS = {"_quantize", "_quantize_groups", "_quantize_pack"}


def fp8_kernels():
    kernels = all_kernels().items()
    names = {name for name, kernel in kernels if ".fp8" in kernel.source.fn.__module__}
    return names | {"_activate_backward_blockwise", "_rotary_backward_fp8"}


def assert_compile_well(names, architecture, *flags):
    """With no spills, 16-byte accesses, and fp8 casts that round once."""
    command = ["-m", "tests.kernels.compiler", architecture, *names, *flags]
    variants = json.loads(output_of(*command, CUDA_VISIBLE_DEVICES="").splitlines()[-1])
    assert {variant["name"] for variant in variants} == names
    for variant in variants:
        assert (variant["architecture"], variant["stack"]) == (architecture, 0), variant
        if variant["name"] not in NOT_STREAMING:
            wide = {access[:3] for access in variant["accesses"] if ".128" in access}
            reduces = variant["name"] in REDUCTIONS or variant["takes_amax"]
            assert "LDG" in wide or variant["name"] in FILLS, variant
            assert "STG" in wide or reduces, variant
        if variant["name"] == "_sum_squares":
            # Without its branches, `pick` costs each program a read of every address.
            assert variant["branches"] >= MODEL_ROWS // 2, variant
        if variant["name"] in FP8_CASTS and not variant["takes_amax"]:
            # A cast by way of fp16 would round twice.
            casts = {cast.replace("e5m2", "e4m3") for cast in variant["fp8_casts"]}
            assert casts == {"cvt.rn.satfinite.e4m3x2.f32"}, variant


def test_every_kernel_compiles_for_sm_90():
    assert_compile_well(set(all_kernels()), 90)


def test_the_fp8_casts_compile_for_sm_89():
    """They have assembly of their own there."""
    assert_compile_well(FP8_CASTS, 89)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 89, 90, 100])
def test_every_variant_that_training_launches_compiles(architecture):
    names = set(all_kernels())
    if architecture == 80:  # It has no fp8.
        names -= fp8_kernels()
    elif architecture == 89:  # For the other kernels it is like sm_80.
        names = fp8_kernels()
    assert_compile_well(names, architecture, "--training")
