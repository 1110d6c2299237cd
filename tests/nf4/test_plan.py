"""Plans of QLoRA."""

import json

import pytest
import torch

import tsharded
from perf.llamas import llama
from tests.nf4.support import NF4_BF16, lora
from tsharded.cli.main import main

pytestmark = pytest.mark.cpu


def planned(folder, capsys, *flags):
    config = llama("70B")
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    run = ["--gpus", "2", "--gpu", "l40s", "--seq-len", "4096", "--lora", "16", "--recompute"]
    main(["plan", str(folder), *run, *flags])
    return capsys.readouterr().out


def test_qlora_of_70b_fits_on_two_48_gb_gpus(tmp_path, capsys):
    plan = json.loads(planned(tmp_path, capsys, "--frozen", "nf4", "--json"))
    assert plan["fits"]
    base = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    adapters = plan["parameters"] - 70_553_706_496
    others = 70_553_706_496 - base
    assert plan["memory"]["shards"] == (0.5625 * base + 2 * others + 4 * adapters) / 2
    assert plan["memory"]["optimizer"] == pytest.approx(8 * adapters / 2, rel=1e-3)
    assert plan["sent_bytes"] < 2 * (0.6 * base + 2 * others + 4 * adapters) / 2


@pytest.mark.slow
def test_a_frozen_base_that_does_not_fit_is_offered_4_bits(tmp_path, capsys):
    assert "\n--frozen nf4  " in planned(tmp_path, capsys)


@pytest.mark.ranks(1, 2)
def test_the_shards_and_the_bytes_sent_are_those_of_a_real_run(world):
    model = lora()
    plan = tsharded.plan(model, world_size=world, seq_len=9, precision=NF4_BF16)
    tokens = torch.ones(1, 9, dtype=torch.long)
    tsharded.shard(model, precision=NF4_BF16)(input_ids=tokens, labels=tokens).loss.backward()
    stats = tsharded.stats(model)
    assert stats["memory_bytes"]["shards"] == pytest.approx(plan.memory["shards"], rel=0.02)
    assert stats["bytes_sent"] == pytest.approx(plan.sent_bytes, rel=1e-3)


def test_a_plan_refuses_what_shard_would(tmp_path):
    with pytest.raises(SystemExit, match=r"--frozen nf4 needs frozen weights\. Add --lora"):
        main(["plan", str(tmp_path), "--frozen", "nf4"])
    with pytest.raises(ValueError, match="which tensor parallelism has split"):
        tsharded.plan(lora(), world_size=2, tensor=2, seq_len=9, precision=NF4_BF16)
