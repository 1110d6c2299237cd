"""Every kernel variant that the runtime launches compiles, and its machine code is sound."""

import importlib
import json
import pkgutil

import pytest

import tsharded_kernels
from tests.programs import output_of
from tsharded_kernels.launch import MODEL_ROWS, Kernel

NOT_STREAMING = {"_count_step", "_scales"}
REDUCTIONS = {"_sum_squares", "_shard_amax", "_amax"}


def all_kernels(with_fp8):
    for found in pkgutil.walk_packages(tsharded_kernels.__path__, "tsharded_kernels."):
        if with_fp8 or ".fp8" not in found.name:
            values = vars(importlib.import_module(found.name)).values()
            yield from (value.name for value in values if isinstance(value, Kernel))


@pytest.mark.cpu
@pytest.mark.parametrize("architecture", [80, 89, 90, 100])
def test_compiles_with_wide_accesses_and_no_spills(architecture):
    output = output_of("-m", "tests.kernels.compiler", architecture, CUDA_VISIBLE_DEVICES="")
    variants = json.loads(output.splitlines()[-1])
    skipped = set(all_kernels(with_fp8=False)) if architecture == 89 else set()
    assert {each["name"] for each in variants} == set(all_kernels(architecture >= 89)) - skipped
    for variant in variants:
        assert (variant["architecture"], variant["stack"]) == (architecture, 0), variant
        if variant["name"] not in NOT_STREAMING:
            wide = {access[:3] for access in variant["accesses"] if ".128" in access}
            assert wide == ({"LDG"} if variant["name"] in REDUCTIONS else {"LDG", "STG"}), variant
        if variant["name"] == "_sum_squares":
            # Without its branches, `pick` costs each program a read of every address.
            assert variant["branches"] >= MODEL_ROWS // 2, variant
        if "quantize" in variant["name"]:
            # A cast by way of fp16 would round twice.
            casts = {cast.replace("e5m2", "e4m3") for cast in variant["fp8_casts"]}
            assert casts == {"cvt.rn.satfinite.e4m3x2.f32"}, variant
