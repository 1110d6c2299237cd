"""Context parallelism beside the other options of `shard`."""

import statistics

import pytest
import torch
import torch.distributed as dist

import tsharded
from tests.context_parallel.support import MIXTURES, build, learning, split_pair, text
from tests.expert_parallel.support import train_with_clipping
from tests.fp8.support import needs_fp8
from tests.fused import families
from tests.hf.support import with_lora
from tests.pairs import slow
from tests.parity import Batch
from tests.pool import DEVICE

pytestmark = pytest.mark.cuda


def _errors(results, exact):
    return {name: (results[name] - each).norm() / each.norm() for name, each in exact.items()}


@needs_fp8
@pytest.mark.ranks(4)
@pytest.mark.each_value
@pytest.mark.parametrize("precision", ["bf16", "fp8", "fp8-rowwise"])
@pytest.mark.parametrize("family", ["Llama", "mixtral", *slow("Gemma2", *MIXTURES[1:])])
@pytest.mark.parametrize("recompute", [False, True])
def test_fused_blocks_round_as_with_plain_sharding(precision, family, recompute):
    """Ranks take their own scales in fp8, so the yardstick is the distance from fp32."""
    if family in MIXTURES:
        # With scales of its own, a rank would send some tokens to other experts.
        chosen = 4 if precision == "fp8" else 2
        reference = build(family, experts=4, width=64, num_experts_per_tok=chosen)
    else:
        reference = families.build(family)
    exact = families.step(reference)
    options = {"precision": precision, "recompute": recompute}
    plain_model = families.sharded(reference, **options)
    with families.spy_on() as fused_without:
        plain = families.step(plain_model)
    model = families.sharded(reference, **options, context_parallel=4)
    with families.spy_on() as fused:
        split = families.step(model)
    assert fused.call_count == fused_without.call_count
    assert tsharded.unfused(model) == tsharded.unfused(plain_model)
    assert fused.called or family in ("deepseek_v3", "gpt_oss")  # Their attention is not fused.
    yardsticks = _errors(plain, exact)
    # Four sinks can be close by luck, so the median tensor counts too, as in tests/architectures.
    median = statistics.median(yardsticks.values())
    for name, error in _errors(split, exact).items():
        assert error <= 1.5 * max(yardsticks[name], median), name
    if precision == "bf16":
        assert max(_errors(split, plain).values()) <= 0.02


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.each_value
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize(("experts", "neighbours"), [(2, 2), (4, 2), (2, 4)])
def test_with_expert_parallelism(family, experts, neighbours):
    pair = split_pair(build(family), neighbours, expert_parallel=experts, recompute=True)
    train_with_clipping(pair, learning(neighbours, padded=True), steps=1)


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_with_replicas_and_adapters():
    mesh = dist.init_device_mesh(DEVICE, (2, 2))
    model = with_lora(build(), target_modules="all-linear")
    split_pair(model, 2, mesh=mesh, fuse_loss=True).train(learning(2, padded=True), steps=2)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_with_offload():
    pair = split_pair(build(), offload=True, fuse_loss=True)
    pair.backward(learning())
    pair.check_gradients()


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_with_a_base_in_4_bits():
    results = []
    for neighbours in (1, 2):
        model = with_lora(families.build(), target_modules="all-linear")
        precision = tsharded.Precision(compute="fp32", frozen="nf4")
        tsharded.shard(model, precision=precision, context_parallel=neighbours)
        results.append(families.step(model))
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


@pytest.mark.ranks(2)
def test_stats_count_the_exchanged_bytes():
    sent = []
    for neighbours in (1, 2):
        model = split_pair(build(), neighbours).model
        tsharded.stats(model)
        with torch.no_grad():
            model(**text(Batch(0, 0), 2, length=12))
        sent.append(tsharded.stats(model)["bytes_sent"])
    own_tokens = 2 * 6
    half_of_the_heads = (32 + 16 + 16 + 32) // 2  # Of q, k, v and the output.
    checksum = 16
    assert sent[1] - sent[0] == 4 * own_tokens * (2 * half_of_the_heads + 32) + checksum
