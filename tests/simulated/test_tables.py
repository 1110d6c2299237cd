"""From its third step on, training copies nothing to the device and never waits for it."""

import pytest
import torch

import tsharded
from perf.fake_ranks import fake_group
from tests.fp8.support import WIDTH, in_fp8
from tests.models import Block, Stack, loss_of
from tsharded_kernels import launch, multi_tensor


@pytest.fixture(autouse=True)
def idle_kernels(monkeypatch):
    """Tables are uploaded before this call. Other tests run the kernels, which is slow here."""
    monkeypatch.setattr(launch.Kernel, "run_compiled", lambda *_: None)


def occupy_free_memory():
    """While the result lives, the allocator cannot repeat an address that is free now."""
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    sizes = [min(block["size"], 1 << 20) for block in blocks if block["state"] == "inactive"]
    return [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sorted(sizes)]


def small_model(precision, **options):
    model = Stack(Block(WIDTH, 128), Block(WIDTH, 128), width=WIDTH)
    return in_fp8(model, precision, **options)


@pytest.mark.parametrize(
    ("precision", "state", "world"),
    [
        ("bf16", "fp32", 8),
        ("fp8", "fp32", 1),
        (tsharded.Precision(master="bf16"), "8bit", 8),
        ("fp8", "fp32", 8),
        ("fp8-rowwise", "8bit", 8),
        ("fp8-blockwise", "fp32", 8),
    ],
    ids=lambda value: "bf16 masters" if isinstance(value, tsharded.Precision) else None,
)
@pytest.mark.both_transports
def test_a_steady_step_uploads_nothing(precision, state, world):
    import fakegpu

    with fake_group(world):
        model = small_model(precision)
        optimizer = tsharded.AdamW(model.parameters(), max_grad_norm=1.0, state=state)
        occupied = []
        addresses = set()
        counts = []
        for step in range(4):
            for microbatch in range(2):
                tokens = 5 + 40 * step + microbatch
                loss_of(model(torch.ones(tokens, WIDTH, device="cuda"))).backward()
            addresses.add(model.blocks[0].up.weight.grad.to_local().data_ptr())
            tsharded.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            occupied.append(occupy_free_memory())
            counts.append({key: fakegpu.counts()[key] for key in ("h2d", "hostalloc", "sync")})
    assert len(addresses) == 4
    assert counts[3] == counts[1]


@pytest.mark.usefixtures("one_rank_of_eight")
def test_the_copies_of_offloaded_shards_need_no_new_table():
    """Offload copies to the device in every step, so this counts the tables themselves."""
    model = small_model("fp8", offload=True)
    occupied = []
    uploads = []
    for _ in range(3):
        loss_of(model(torch.ones(5, WIDTH, device="cuda"))).backward()
        model.zero_grad()
        occupied.append(occupy_free_memory())
        uploads.append(multi_tensor._uploaded.cache_info().misses)
    assert uploads[2] == uploads[1]
