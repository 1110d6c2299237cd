"""`stats` beside independent counts."""

import copy
import json
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tsharded
from perf.traffic import Traffic
from tests.models import Block, Stack, loss_of, rows
from tests.parity import sharded
from tests.pool import DEVICE
from tests.scale.layouts import Layout, Run, make_model, mesh_for
from tsharded.monitor import counters
from tsharded.optim.skipped_steps import SkippedSteps
from tsharded_kernels.optim import grad_norm


def step(model, optimizer, **options):
    loss_of(model(rows(rank=dist.get_rank()), **options)).backward()
    optimizer.step()
    optimizer.zero_grad()


def replicas():
    return mesh_for(1, 2, 2, 1)["replica", "shard"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [tsharded.AdamW, torch.optim.AdamW])
def test_memory_is_counted_by_kind(kind):
    model = Stack(Block(8, 64), Block(8, 64), width=8)
    model.register_buffer("table", torch.zeros(5000))
    size = 4 * sum(param.numel() for param in model.parameters())
    model = sharded(model, reshard=False)
    other = sharded(Stack())
    step(other, stranger := kind(other.parameters()))
    optimizer, tensors = kind(model.parameters()), len(list(model.parameters()))

    def held():
        memory = json.loads(json.dumps(tsharded.stats(model)))["memory_bytes"]
        assert 20_000 <= memory.pop("buffers") < 22_000
        return list(memory.values())

    assert held() == [size // 2, 0, 0, 0]
    loss = loss_of(model(rows(width=8)))
    assert held() == [size // 2, 0, 0, size]
    loss.backward()
    optimizer.step()
    shards, gradients, state, gathered = held()
    assert (shards, state, gathered) == (size // 2, size + 4 * tensors, 0)
    assert gradients == pytest.approx(size // 2, rel=0.1)  # They lie in padded buffers.
    with tsharded.no_sync(model):
        loss_of(model(rows(width=8))).backward()
    assert held()[1] == gradients + size
    assert stranger.state


@pytest.mark.ranks(3)
@pytest.mark.both_transports
def test_bytes_sent_are_those_of_the_collectives():
    model = sharded(Stack(Block(12, 48), Block(12, 48), width=12), precision="bf16")
    for _ in range(2):
        with Traffic() as traffic:
            loss_of(model(rows(width=12))).backward()
        assert tsharded.stats(model)["bytes_sent"] == pytest.approx(traffic.sent)
    assert tsharded.stats(model)["bytes_sent"] == 0


@pytest.mark.ranks(4)
def test_the_replicas_average_counts_and_a_slow_replica_is_found():
    model = sharded(Stack(), mesh=replicas())
    optimizer = tsharded.AdamW(model.parameters())
    step(model, optimizer)
    tsharded.stats(model)
    with tsharded.no_sync(model, replicas_only=True):
        loss_of(model(rows())).backward()
    within = tsharded.stats(model)["bytes_sent"]
    with mock.patch.object(dist, "all_reduce", side_effect=dist.all_reduce) as all_reduce:
        loss_of(model(rows())).backward()
    across = sum(call.args[0].nbytes for call in all_reduce.call_args_list)
    assert tsharded.stats(model)["bytes_sent"] == within + across > within

    # Ranks 0 and 1 never wait for a gather, but they do for the other group.
    waits = [{"reduce": 5}, {"reduce": 5}, {"gather": 5}, {"gather": 1}]
    seconds = {"gather": 0, "reduce": 0} | waits[dist.get_rank()]
    with mock.patch.object(counters.HostClock, "take", return_value=seconds):
        assert tsharded.stats(model)["slowest_rank"] == 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("slow", [0, 1])
def test_the_rank_that_keeps_the_other_waiting_is_the_slowest(slow):
    def call(block, x):
        if dist.get_rank() == slow:
            threading.Event().wait(0.15)
        return block(x)

    model = sharded(Stack())
    optimizer = tsharded.AdamW(model.parameters())
    for _ in range(2):
        step(model, optimizer)
    tsharded.stats(model)
    step(model, optimizer, call=call)
    stats = tsharded.stats(model)
    assert stats["slowest_rank"] == slow
    assert 0 < stats["gather_wait_seconds"] < stats["seconds"]
    assert tsharded.stats(model)["slowest_rank"] is None


def test_the_device_clock_never_waits_and_keeps_few_events():
    events = []

    def event(enable_timing):
        events.append(mock.Mock(**{"elapsed_time.return_value": 2.0, "query.return_value": True}))
        return events[-1]

    cuda = mock.Mock(Event=event, is_current_stream_capturing=lambda: False)
    with mock.patch.object(torch, "cuda", cuda), mock.patch.object(counters, "_PENDING", 2):
        clock = counters.DeviceClock(torch.device("cuda", 0))
        assert (clock.running, clock.take(), clock.running) == (False, None, True)
        for _ in range(5):
            with clock.timing("gather"):
                pass
        assert not any(each.synchronize.called for each in events)
        assert sum(each.elapsed_time.called for each in events) == 3
        assert clock.take() == {"gather": pytest.approx(0.01)}


def poison(layer):
    """On the last rank, for one backward: its bias gets a gradient that is not finite."""

    def hook(module, inputs, output):
        handle.remove()
        factor = torch.nan if dist.get_rank() == dist.get_world_size() - 1 else 1
        nothing = module.bias[-1:] * 0
        nothing.register_hook(lambda grad: grad * factor)
        return output + nothing

    handle = layer.register_forward_hook(hook)


@pytest.mark.ranks(2)
def test_a_nan_on_one_rank_is_skipped_by_all_and_traced_to_its_parameter():
    model = sharded(Stack(Block(), Block()))
    optimizer = tsharded.AdamW(model.parameters())

    def seen():
        stats = tsharded.stats(model)
        return stats["skipped_steps"], stats["non_finite"]

    assert seen() == (0, [])
    before = tsharded.full_state_dict(model)
    poison(model.blocks[0].down)
    step(model, optimizer)
    torch.testing.assert_close(tsharded.full_state_dict(model), before, rtol=0, atol=0)
    step(model, optimizer)
    assert seen() == (1, ["blocks.0.down.bias"])
    step(model, optimizer, order=[1])  # Other parameters have gradients now.
    assert seen() == (1, ["blocks.0.down.bias"])
    poison(model.blocks[1].up)
    step(model, optimizer, order=[1])
    step(model, optimizer)
    assert seen() == (2, ["blocks.1.up.bias"])


def test_the_kernels_blocks_lead_to_their_tensor():
    device = torch.empty(0, device=DEVICE).device
    block = grad_norm.KERNEL.tiling_on(device).block
    grads = [torch.ones(size, device=device) for size in (block + 1, 0, block + 2, 3)]
    grads[2][-1] = torch.inf
    trail, skips = [], SkippedSteps()
    skip = grad_norm.sum_squares(grads, device, trail).isinf()
    skips.note(skip, [(grads, grads)], trail)
    assert skips.read() == (1, [f"(unsharded, of shape [{block + 2}])"])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("master", ["fp32", "bf16"])
def test_replicas_that_differ_in_their_last_bits_are_named_on_every_rank(master):
    model = sharded(Stack(), mesh=replicas(), precision=tsharded.Precision(master=master))
    step(model, tsharded.AdamW(model.parameters()))
    assert tsharded.stats(model)["drifted"] == []
    if dist.get_rank() == 3:
        bits = model.blocks[1].up.weight.detach().to_local().view(-1).view(torch.int16)
        bits[0] += 1
        bits[2] -= 1  # A plain sum would not change.
    assert tsharded.stats(model)["drifted"] == ["blocks.1.up.weight"]


@pytest.mark.ranks(4)
def test_what_tensor_parallelism_replicates_is_compared_too():
    (model,) = Run(Layout(1, 1, 2, 2), make_model()).parts
    assert tsharded.stats(model)["drifted"] == []
    name, param = next((n, p) for n, p in model.named_parameters() if "norm" in n)
    if dist.get_rank() == 0:
        param.detach().to_local().add_(1)
    assert tsharded.stats(model)["drifted"] == [name]


@pytest.mark.ranks(2)
def test_profiler_ranges_name_the_modules_and_exist_only_under_a_profiler():
    model = copy.deepcopy(sharded(Stack()))
    with mock.patch("tsharded.monitor.profiler.record_function", None):
        loss_of(model(rows())).backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss_of(model(rows())).backward()
    names = {event.name for event in profile.events()}
    for what in ("forward", "gather", "wait_for_gather", "reduce"):
        assert {f"tsharded::{what} {path}" for path in ("(root)", "blocks.2")} <= names


@pytest.mark.ranks(1)
def test_what_it_cannot_describe_is_refused():
    with pytest.raises(ValueError, match="not sharded"):
        tsharded.stats(Stack().to(DEVICE))
    with pytest.raises(ValueError, match="several sharded models"):
        tsharded.stats(torch.nn.ModuleList([sharded(Stack()), sharded(Stack())]))
    model = sharded(Stack())
    with pytest.raises(RuntimeError, match="inside a forward"):
        model(rows(), call=lambda *_: tsharded.stats(model))
