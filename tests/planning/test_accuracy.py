"""A plan's memory, against real runs and against a simulation of every block."""

from dataclasses import asdict
from unittest import mock

import pytest
import torch.distributed as dist
import transformers

import tsharded
from perf import dry_run, plan_memory
from perf.fake_ranks import fake_group
from perf.llamas import llama
from perf.traffic import Traffic
from tsharded.planning.sim import simulator
from tsharded.planning.sim.timeline import Timeline

pytestmark = pytest.mark.cpu


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "layers", "label"),
    [
        ("llama", 2, "offload"),
        ("gpt2", 6, "fp8, recompute"),  # Deep enough for the plan to skip a block.
        ("vit", 2, "bf16"),
        pytest.param("llama", 6, "offload", marks=pytest.mark.slow),
        pytest.param("vit", 6, "small optimizer", marks=pytest.mark.slow),
    ],
)
def test_the_peak_is_that_of_a_real_run(name, layers, label, world):
    options = plan_memory.OPTIONS[label]
    peak = plan_memory.tracked(name, layers, **options)
    if dist.get_rank() == 0:  # Beside a real group, which the next test goes on using.
        plan = plan_memory.planned(plan_memory.build(name, layers), world, options)
        assert plan.peak_bytes == pytest.approx(peak, rel=0.02)


def gemma():
    """Its layers alternate between two kinds of attention."""
    sizes = {"hidden_size": 64, "intermediate_size": 512, "head_dim": 16, "vocab_size": 512}
    return transformers.Gemma2Config(**sizes, num_hidden_layers=11, sliding_window=16)


@pytest.mark.parametrize(
    ("build", "label"),
    [
        (lambda: plan_memory.build("llama", 9), "all savers"),
        pytest.param(lambda: plan_memory.build("t5", 7), "direct", marks=pytest.mark.slow),
        (gemma, "recompute"),
    ],
)
def test_skipping_blocks_changes_no_figure(build, label):
    model, options = build(), plan_memory.OPTIONS[label]
    with mock.patch.object(
        Timeline, "repeat", autospec=True, side_effect=Timeline.repeat
    ) as repeat:
        short = asdict(plan_memory.planned(model, 8, options))
    assert repeat.called
    with mock.patch.object(simulator, "find_repeated_blocks", lambda *_: []):  # noqa: PT008
        whole = asdict(plan_memory.planned(model, 8, options))
    for name in ("step_seconds", "exposed_share", "sent_bytes"):
        assert short.pop(name) == pytest.approx(whole.pop(name), rel=1e-3)
    assert short == whole


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"recompute": True, "transport": "packed"}, marks=pytest.mark.slow)],
)
def test_skipping_blocks_changes_no_reserve(options):
    """At this size, it matters which block's tensor a repeated record frees."""
    config = llama("8B")
    config.num_hidden_layers = 10
    short = tsharded.plan(config, world_size=8, seq_len=4096, **options)
    with mock.patch.object(simulator, "find_repeated_blocks", lambda *_: []):  # noqa: PT008
        whole = tsharded.plan(config, world_size=8, seq_len=4096, **options)
    assert short.reserve == whole.reserve


def test_the_bytes_sent_are_those_of_a_real_step():
    model = plan_memory.build("llama").train()
    plan = plan_memory.planned(model, 8, {"transport": "direct"})
    tokens = model.dummy_inputs["input_ids"]
    with fake_group(8):
        optimizer = tsharded.AdamW(tsharded.shard(model, transport="direct").parameters())
        with Traffic() as traffic:
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
    assert plan.sent_bytes == pytest.approx(traffic.sent, rel=1e-3)


def test_the_dry_run_agrees_with_a_plan():
    config = plan_memory.build("llama", 1).config
    config.update({"hidden_size": 1024, "head_dim": 256, "intermediate_size": 4096})
    plan = tsharded.plan(config, world_size=8, seq_len=64, state="8bit", **dry_run.OPTIONS)
    assert dry_run.tracked_peak(config, 64) == pytest.approx(plan.peak_bytes, rel=0.02)
