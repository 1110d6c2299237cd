"""Grouped rows are quantized as the twin and torchao do it, and padded as CUDA needs."""

import itertools
import random

import pytest
import torch

from tests.fp8.references import torchao_quantized
from tests.fp8.support import needs_fp8, needs_torchao
from tests.kernels.samples import assert_same_bits, assert_same_fp8, matrix
from tests.pool import DEVICE
from tsharded_kernels.fp8.quantize_groups import QUANTIZE_GROUPS, GroupedRows

pytestmark = [needs_fp8, pytest.mark.cuda]

# Groups that are empty, end on a tile's edge, share a tile, and span several tiles.
SIZES = [[0], [1], [0, 0, 0], [128, 0, 128], [0, 3, 13, 0, 17, 300, 0], [127, 1, 1, 15, 16]]


def ends_of(sizes):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=DEVICE)


@pytest.mark.pairwise
@pytest.mark.parametrize("kind", ["usual", "zero", "outliers", "nan", "anything"])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("layouts", [(True, True), (True, False), (False, True)], ids=str)
def test_the_kernel_equals_its_twin(layouts, sizes, kind):
    rng = random.Random(f"{layouts}{sizes}{kind}")
    top_k = rng.choice([None, 1, 3])
    sizes = [size * (top_k or 1) for size in sizes]
    rows = sum(sizes)
    width = rng.choice([16, 144])
    pairs = None
    if top_k is not None:
        pairs = torch.tensor(rng.sample(range(rows), rows), dtype=torch.int32, device=DEVICE)
    grouped = GroupedRows(matrix(rng, (rows // (top_k or 1), width), kind), ends_of(sizes), pairs)
    plain, transposed = layouts
    fold = None
    if plain and rng.random() < 0.5:
        fold = matrix(rng, (len(sizes), width), "outliers", torch.float32).abs() / 4

    ours = QUANTIZE_GROUPS.launcher(grouped, plain, transposed, fold)
    twins = QUANTIZE_GROUPS.twin(grouped, plain, transposed, fold)
    for dim, wanted in enumerate((plain, transposed)):
        assert (ours[dim] is not None) == (twins[dim] is not None) == wanted
        if wanted:
            assert torch.equal(ours[dim].ends, twins[dim].ends)
            assert_same_bits(ours[dim].scales, twins[dim].scales)
            assert_same_fp8(ours[dim].data, twins[dim].data)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_groups_are_padded_with_zeros_to_positive_multiples_of_16(sizes):
    values = torch.randint(1, 9, (sum(sizes), 16), device=DEVICE).bfloat16()  # Exact in e4m3.
    _, layout = QUANTIZE_GROUPS.launcher(GroupedRows(values, ends_of(sizes)), False, True, None)
    padded = layout.ends.diff(prepend=layout.ends.new_zeros(1)).tolist()
    assert all(size > 0 and size % 16 == 0 for size in padded)
    groups = layout.data.split(padded, dim=1)
    for codes, scales, rows in zip(
        groups, layout.scales.split(16), values.split(sizes), strict=True
    ):
        found = codes.float().t() * scales
        assert torch.equal(found[found.any(dim=1)], rows.float())


@needs_torchao
def test_bytes_and_scales_equal_torchaos():
    values = matrix(random.Random(0), (208, 144), "outliers")
    ends = ends_of([16, 160, 32])
    plain, transposed = QUANTIZE_GROUPS.launcher(GroupedRows(values, ends), True, True, None)

    codes, inverses = torchao_quantized(values, torch.float8_e4m3fn, rowwise=True)
    assert_same_fp8(plain.data, codes)
    assert_same_bits(plain.scales, inverses.flatten())
    try:
        theirs = pytest.importorskip("torchao.prototype.moe_training.utils")
    except ValueError as error:  # Triton 3.9 refuses a kernel of torchao 0.18's.
        pytest.skip(f"torchao's code for experts cannot be imported: {error}")
    codes, scales = theirs.torch_to_float8_per_group_colwise(
        values.cpu(), ends.cpu(), round_scales_to_power_of_2=True
    )
    columns = [*range(16), *range(32, 192), *range(208, 240)]
    assert_same_fp8(transposed.data.cpu()[:, columns], codes.t())
    assert_same_bits(transposed.scales.cpu(), scales.reciprocal())
