"""What torch's real allocator reserves, and whether a plan foresees it."""

import json
import os
import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from tests.programs import output_of
from tsharded._compat import _tensors
from tsharded.comm import allocator
from tsharded.planning.sim.heap import MIB, Heap


def test_a_plan_foresees_the_reserve_and_70b_needs_at_most_74_gib(tmp_path):
    arguments = ["-m", "perf.plan_reserve", "--out", tmp_path, "--steps", 2]
    runs = ["70B", "8B, fp8, recompute, 4 x 8,192 tokens"]
    output_of(*arguments, "--runs", *runs, FAKE_DRY="1", FAKE_MIB="81559")
    (result,) = tmp_path.iterdir()
    rows = json.loads(result.read_text())["rows"]
    for row in rows:
        assert row["planned reserved GiB"] == pytest.approx(row["simulated reserved GiB"], rel=0.03)
    assert rows[0]["with NCCL and the context, GiB"] <= 74
    assert rows[1]["with NCCL and the context, GiB"] < 36


@pytest.mark.slow
def test_qlora_of_70b_runs_within_a_48_gb_gpu(tmp_path):
    arguments = ["-m", "perf.plan_reserve", "--out", tmp_path, "--steps", 2]
    output_of(*arguments, "--runs", "70B, QLoRA on two L40S", FAKE_DRY="1", FAKE_MIB="46068")
    (result,) = tmp_path.iterdir()
    (row,) = json.loads(result.read_text())["rows"]
    assert row["planned reserved GiB"] == pytest.approx(row["simulated reserved GiB"], rel=0.03)
    assert row["with NCCL and the context, GiB"] < 33


def test_the_model_of_the_heap_reserves_what_the_allocator_does():
    allocator.expand_segments(torch.device("cuda", torch.cuda.current_device()))
    heap, draws, held = Heap(), random.Random(0), []
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):  # Each stream has pools of its own.
        for _ in range(400):
            if len(held) > draws.randrange(12):
                heap.free(held.pop(draws.randrange(len(held)))[0])
            else:
                size = draws.randrange(1, draws.choice([MIB, 24 * MIB]))
                held.append((heap.allocate(size), torch.UntypedStorage(size, device="cuda")))
            assert torch.cuda.memory_reserved() - before == heap.reserved


def test_freed_segments_give_their_addresses_back():
    """Each takes 90 GiB of them, of which a simulated device has enough for about 90."""
    allocator.expand_segments(torch.device("cuda", torch.cuda.current_device()))
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        for index in range(200):
            assert torch.full((1,), index, device="cuda").item() == index
            torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("circumstance", "settings", "expands"),
    [
        (nullcontext(), "", True),
        (nullcontext(), "max_split_size_mb:512", False),
        (mock.patch.dict(os.environ, PYTORCH_ALLOC_CONF="expandable_segments:False"), "", False),
        (mock.patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:512"), "", False),
        (mock.patch("ctypes.CDLL", side_effect=OSError), "", False),
        (mock.patch("platform.release", return_value="6.6-microsoft-standard-WSL2"), "", False),
    ],
    ids=["default", "set in Python", "variable", "older variable", "no NVML", "WSL"],
)
def test_segments_expand_unless_the_user_chose_or_they_would_fail(circumstance, settings, expands):
    before = _tensors.allocator_settings()
    _tensors.configure_allocator(settings)
    try:
        with circumstance:
            allocator.expand_segments(torch.device("cuda", 0))
        assert _tensors.allocator_settings() == (
            "expandable_segments:True" if expands else settings
        )
    finally:
        _tensors.configure_allocator(before)
