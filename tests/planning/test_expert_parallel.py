"""Plans in which neighbouring GPUs share out the experts, and the search for either kind."""

from dataclasses import asdict
from unittest import mock

import pytest
import transformers

import tsharded
from perf.llamas import llama
from perf.shapes import QWEN3_30B
from tsharded.planning.sim import simulator
from tsharded.planning.sim.timeline import Timeline

pytestmark = pytest.mark.cpu


def test_qwen3_30b_sends_under_a_quarter_and_its_tokens_are_counted():
    config = QWEN3_30B.config(layers=48, vocabulary=151936)
    options = {"world_size": 8, "seq_len": 2048, "fuse_loss": True, "gpu": "h200"}
    plain, dealt = (tsharded.plan(config, expert_parallel=size, **options) for size in (1, 8))
    assert dealt.sent_bytes < plain.sent_bytes / 4
    # In each layer, weights go twice and gradients once. Tokens go there and back, twice.
    weights = 3 * 128 * 3 * 2048 * 768 * 2
    tokens = 4 * 2048 * 8 * 2048 * 2
    saved = 48 * (weights - tokens) * 7 / 8
    assert plain.sent_bytes - dealt.sent_bytes == pytest.approx(saved, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 8])
def test_skipping_blocks_changes_no_figure(size):
    config = QWEN3_30B.config(layers=10)
    options = {"world_size": 8, "seq_len": 1001, "expert_parallel": size}
    with mock.patch.object(
        Timeline, "repeat", autospec=True, side_effect=Timeline.repeat
    ) as repeat:
        short = asdict(tsharded.plan(config, **options))
    assert repeat.called
    with mock.patch.object(simulator, "find_repeated_blocks", return_value=[]):
        whole = asdict(tsharded.plan(config, **options))
    for name in ("step_seconds", "exposed_share", "sent_bytes"):
        assert short.pop(name) == pytest.approx(whole.pop(name), rel=1e-3)
    assert short == whole


@pytest.mark.slow
def test_the_search_deals_out_experts_that_are_too_large_to_gather():
    config = transformers.MixtralConfig(num_hidden_layers=2, vocab_size=256)
    plan = tsharded.plan(config, world_size=8, seq_len=128, gpu="h100,memory=14", fuse_loss=True)
    assert not plan.fits
    assert {"expert_parallel": 8} in [each.changes for each in plan.alternatives]


@pytest.mark.slow
def test_the_search_shares_sequences_that_one_gpu_cannot_hold():
    options = {"world_size": 8, "seq_len": 262_144, "recompute": True, "fuse_loss": True}
    first, *_ = tsharded.plan(llama("8B"), **options).alternatives
    size = first.changes["context_parallel"]
    assert first.changes == {"context_parallel": size, "accumulate": size}
    assert tsharded.plan(llama("8B"), batch_size=8, **options, **first.changes).fits
    assert not tsharded.plan(llama("8B"), **options, context_parallel=size // 2).fits


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"replicas": 4}, "does not divide the 2"), ({"tensor": 2}, "Choose one"), ({}, "no experts")],
)
def test_layouts_that_cannot_be_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        tsharded.plan(llama("8B"), world_size=8, seq_len=64, expert_parallel=4, **options)
