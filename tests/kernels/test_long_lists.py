"""A list that takes several launches: every row must get its own addresses, and only those."""

from functools import partial

import pytest
import torch

from perf.jobs import fresh_operands
from tests.fp8.support import needs_fp8
from tests.kernels.samples import assert_same_bits, device
from tests.pool import DEVICE
from tsharded.runtime.layout import pack
from tsharded_kernels.fp8.quantize_pack import QUANTIZE_PACK
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import ScaleGranularity
from tsharded_kernels.fp8.scales import SCALES
from tsharded_kernels.fp8.shard_amax import SHARD_AMAX
from tsharded_kernels.fp8.unflatten_transposed import UNFLATTEN_TRANSPOSED
from tsharded_kernels.fp8.weight_shard import WeightShard
from tsharded_kernels.fsdp.cast_pack import CAST_PACK, CastPackSpec
from tsharded_kernels.fsdp.grad_pack import GRAD_PACK
from tsharded_kernels.fsdp.grad_sum import GRAD_SUM, GradSumSpec
from tsharded_kernels.fsdp.unflatten import UNFLATTEN
from tsharded_kernels.multi_tensor import MODEL_ROWS, UNIT_ROWS, MultiTensorKernel
from tsharded_kernels.optim.adamw import ADAMW
from tsharded_kernels.optim.adamw_low_bit import ADAMW_LOW_BIT
from tsharded_kernels.optim.grad_norm import SUM_SQUARES
from tsharded_kernels.optim.operands import Hyperparams, StateFormat
from tsharded_kernels.registry import KERNEL_SETS

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def gpu_tiling(monkeypatch):
    """The interpreter's own blocks are slow for so many small tensors."""
    monkeypatch.setattr(MultiTensorKernel, "tiling_on", lambda kernel, device: kernel.tiling)


def matrices(count, rows=2):
    """Of small integers, so that sums are exact. The second is empty."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(0 if index == 1 else rows, 16 + index % 2 * 16) for index in range(count)]
    return [torch.randint(-99, 99, s, generator=generator).to(DEVICE).float() for s in shapes]


def assert_like_the_twins(run):
    for actual, expected in zip(run(KERNEL_SETS["triton"]), run(KERNEL_SETS["torch"]), strict=True):
        assert_same_bits(actual, expected)


def buffers_for(tensors, itemsize):
    """A span and a buffer of its own for each tensor."""
    layouts = [pack(((tensor.shape, itemsize),), 1) for tensor in tensors]
    buffers = [torch.zeros(1, each.size, dtype=torch.uint8, device=DEVICE) for each in layouts]
    return [each.spans[0] for each in layouts], buffers


def test_cast_pack_and_unflatten():
    shards = matrices(UNIT_ROWS + 2)
    spans, buffers = buffers_for(shards, 2)
    wholes = [torch.zeros_like(shard, dtype=torch.bfloat16) for shard in shards]
    cast = partial(
        KERNEL_SETS["triton"][CAST_PACK], CastPackSpec([torch.bfloat16] * len(shards), spans)
    )
    cast(shards, [buffer[0] for buffer in buffers])
    KERNEL_SETS["triton"][UNFLATTEN](buffers, spans, wholes)
    for whole, shard in zip(wholes, shards, strict=True):
        assert_same_bits(whole, shard.bfloat16())
    with pytest.raises(ValueError, match=f"is for {len(shards)} tensors"):
        cast(shards[1:], [buffer[0] for buffer in buffers[1:]])


def test_gradient_pack_and_sum():
    grads = [grad.bfloat16() for grad in matrices(UNIT_ROWS + 2)]
    layout = pack(tuple((grad.shape, 4) for grad in grads), 1)

    def run(kernels):
        buffer = torch.ones(1, layout.size // 4, device=DEVICE)
        kernels[GRAD_PACK](grads, layout.spans, 0.5, buffer)
        shards = [torch.ones(grad.numel() // 2, device=DEVICE) for grad in grads]
        kernels[GRAD_SUM](
            GradSumSpec(2, 0.5), grads, shards, [index % 3 == 0 for index in range(len(grads))]
        )
        return [buffer, *shards]

    assert_like_the_twins(run)


def test_the_norm_keeps_each_tensors_terms_apart():
    grads = matrices(MODEL_ROWS + 2)
    trail = []
    KERNEL_SETS["triton"][SUM_SQUARES](grads, device(), trail)
    terms = trail[0].sums.split(trail[0].lengths())
    assert [each.sum().item() for each in terms] == [grad.square().sum().item() for grad in grads]


@pytest.mark.parametrize("form", [StateFormat(), StateFormat(corrected=True, coded=True)], ids=str)
def test_adamw_moves_each_weight_against_its_own_gradient(form):
    grads = [grad + 0.5 for grad in matrices(MODEL_ROWS + 2)]
    operands = fresh_operands([torch.zeros_like(grad) for grad in grads], grads, form)
    for target, grad in zip(operands.grads, grads, strict=True):
        target.copy_(grad)
    update = KERNEL_SETS["triton"][ADAMW_LOW_BIT] if any(form) else KERNEL_SETS["triton"][ADAMW]
    one = torch.ones((), device=DEVICE)
    update(operands, Hyperparams(1.0, 0.9, 0.999, 0.0, 0.0), one, 1 - one)
    for param, grad in zip(operands.params, grads, strict=True):
        torch.testing.assert_close(param.float(), -grad.sign())


@needs_fp8
def test_fp8_amax_pack_and_transpose():
    shards = matrices(MODEL_ROWS + 2, rows=16)
    del shards[1]  # An fp8 weight is never empty as a whole.
    few = slice(-UNIT_ROWS - 1, None)

    def run(kernels):
        scales, inverses = torch.zeros(2, len(shards), 1, 1, device=DEVICE)
        pairs = zip(shards, scales, strict=True)
        pieces = [WeightShard(shard, ScaleGranularity.TENSOR, 0, scale) for shard, scale in pairs]
        kernels[SHARD_AMAX](pieces, device())
        kernels[SCALES](scales, inverses, Scaling(torch.float8_e4m3fn, False, 1e-12))
        spans, buffers = buffers_for(shards[few], 1)
        kernels[QUANTIZE_PACK](pieces[few], spans, [buffer[0] for buffer in buffers])
        flipped = [shard.new_zeros(shard.shape[::-1], dtype=torch.uint8) for shard in shards[few]]
        kernels[UNFLATTEN_TRANSPOSED](buffers, spans, flipped)
        return [scales, *flipped]

    assert_like_the_twins(run)
