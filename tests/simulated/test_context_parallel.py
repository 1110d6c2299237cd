"""Context parallelism on simulated GPUs: the host never waits, and 131,072 tokens fit."""

import json
from functools import partial

import fakegpu
import pytest
import torch.nn.functional as F

from tests.fused import families
from tests.programs import output_of
from tsharded.cli.train.packed_attention import call_with_rows
from tsharded.fused.loss.models import call_for_loss


@pytest.mark.ranks(2)
def test_a_steady_step_copies_nothing_to_or_from_the_host():
    model = families.sharded(families.build(), context_parallel=2, recompute=True)
    tokens = families.tokens(shape=(2, 23))

    def loss_of(output):
        return F.cross_entropy(output.logits.flatten(0, 1).float(), tokens.flatten())

    for _ in range(3):
        before = fakegpu.counts()
        call_with_rows(partial(call_for_loss, model, loss_of), tokens, None).backward()
    after = fakegpu.counts()
    assert [after[name] - before[name] for name in ("sync", "h2d", "d2h")] == [0, 0, 0]


@pytest.mark.slow
def test_llama_3_8b_trains_on_131072_tokens_in_the_memory_that_is_planned(tmp_path):
    arguments = ["-m", "perf.plan_reserve", "--out", tmp_path, "--steps", 2]
    output_of(*arguments, "--runs", "8B, 131,072 shared tokens", FAKE_DRY="1", FAKE_MIB="81559")
    (row,) = json.loads((tmp_path / "plan-reserve-simulated-gpu.json").read_text())["rows"]
    assert row["planned peak GiB"] == pytest.approx(row["simulated allocated GiB"], rel=0.01)
    assert row["with NCCL and the context, GiB"] < 40
