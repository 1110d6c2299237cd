"""Format 1 stays readable. Never write `format-1/` again: a new format gets a new folder."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import tsharded
from tests.checkpoint.runs import draws, seed_all
from tests.parity import sharded

FIXTURE = Path(__file__).parent / "format-1"
WEIGHT = torch.arange(6.0).view(3, 2)
EXTRA = {"step": 1, "best": (float("inf"), Counter({2: 1})), 3: [np.float32(0.5), torch.ones(2)]}


def start():
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    model.register_buffer("count", torch.tensor(0))
    return sharded(model), tsharded.AdamW(model.parameters())


def write_fixture(path):
    """How it was made, on two ranks."""
    model, optimizer = start()
    state = {"0.weight": WEIGHT, "1.bias": torch.ones(3), "count": torch.tensor(7)}
    tsharded.load_full_state_dict(model, state)
    optimizer.param_groups[0].update(lr=0.25, betas=(0.5, 0.75), eps=0.0, weight_decay=0.0)
    model[0].weight.grad = model[0].weight.detach() + 1
    optimizer.step()
    seed_all(100 + dist.get_rank())
    tsharded.save(path, model, optimizer, extra=EXTRA)


@pytest.mark.ranks(2, 3)
def test_format_1_loads_whole(world):
    model, optimizer = start()
    assert repr(tsharded.load(FIXTURE, model, optimizer)) == repr(EXTRA)
    if world == 2:
        loaded = draws()[:3]
        seed_all(100 + dist.get_rank())
        assert loaded == draws()[:3]

    weights = dict.fromkeys(["0.weight", "1.weight"], WEIGHT - 0.25)
    expected = weights | {"1.bias": torch.ones(3), "count": torch.tensor(7)}
    torch.testing.assert_close(dict(tsharded.full_state_dict(model)), expected)
    assert list(optimizer.state) == [model[0].weight]
    state = optimizer.state[model[0].weight]
    assert state["step"] == 1
    assert torch.equal(state["exp_avg"].full_tensor().cpu(), (WEIGHT + 1) / 2)
    assert torch.equal(state["exp_avg_sq"].full_tensor().cpu(), (WEIGHT + 1) ** 2 / 4)
    group = optimizer.param_groups[0]
    assert (group["lr"], group["betas"], group["weight_decay"]) == (0.25, (0.5, 0.75), 0.0)


@pytest.mark.cpu
@pytest.mark.usefixtures("one_rank_of_eight")
def test_a_dry_run_as_one_rank_of_a_fake_group(tmp_path):
    first, second = (tsharded.shard(nn.Linear(3, 16)) for _ in range(2))
    tsharded.save(tmp_path, first, extra=1, background=True).result()
    assert tsharded.load(tmp_path, second) == 1
    assert torch.equal(second.weight.to_local(), first.weight.to_local())
