"""What a rank holds, counted in bytes of live storage."""

import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch

import tsharded
from perf.memory import Live
from tests.models import Block, Stack, loss_of, rows
from tests.pairs import slow
from tests.parity import Pair, sharded
from tsharded._compat import _collectives, _tensors

pytestmark = [pytest.mark.both_transports, pytest.mark.each_value]

WIDTH, HIDDEN, DEPTH = 96, 384, 8
BLOCK = sum(param.numel() for param in Block(WIDTH, HIDDEN).parameters())


def deep(depth=DEPTH):
    return Stack(*(Block(WIDTH, HIDDEN) for _ in range(depth)), width=WIDTH)


def held(tensors):
    storages = [tensor.to_local().untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.ranks(1, 2, 3)
def test_a_rank_holds_its_share_of_weights_gradients_and_state(world):
    model = sharded(deep(), precision="bf16")
    optimizer = tsharded.AdamW(model.parameters())
    loss_of(model(rows(width=WIDTH))).backward()
    optimizer.step()
    params = list(model.parameters())
    share = pytest.approx(4 * sum(param.numel() for param in params) / world, rel=0.03)
    assert held(param.detach() for param in params) == share
    assert held(param.grad for param in params) == share
    assert held(optimizer.state[param]["exp_avg"] for param in params) == share
    assert held(optimizer.state[param]["exp_avg_sq"] for param in params) == share


@pytest.mark.usefixtures("one_rank_of_eight")
@pytest.mark.parametrize(("reshard", "blocks"), [(True, 0), (False, DEPTH)])
def test_gathered_weights_are_freed(reshard, blocks):
    model, seen = sharded(deep(), precision="bf16", reshard=reshard), []
    for block in model.blocks:
        block.up.register_forward_pre_hook(lambda module, _: seen.append(module.weight))
    loss = loss_of(model(rows(width=WIDTH)))
    assert sum(weight.untyped_storage().nbytes() > 0 for weight in seen) == blocks
    loss.backward()
    assert [weight.untyped_storage().nbytes() for weight in seen] == [0] * DEPTH


@pytest.mark.cuda
@pytest.mark.usefixtures("one_rank_of_eight")
def test_the_peak_is_the_gradient_shards_and_a_few_blocks():
    model = sharded(deep(), precision="bf16")
    loss_of(model(rows(width=WIDTH))).backward()  # The second step prefetches.
    model.zero_grad()
    with Live() as live:
        loss_of(model(rows(width=WIDTH))).backward()
    masters = held(param.detach() for param in model.parameters())
    # In bytes a parameter: weights, two gather buffers, gradients and the fp32 reduce buffer.
    in_flight = (2 + 2 * 2 + 2 + 4) * BLOCK
    assert masters + 4 * BLOCK < live.peak < 2 * masters + in_flight


@pytest.mark.usefixtures("one_rank_of_eight")
def test_all_reductions_of_a_backward_arrive_in_one_buffer(transport):
    model = sharded(Stack(Block(WIDTH, 64), Block(WIDTH, HIDDEN), width=WIDTH), units=[Block])
    sizes, storages = [], set()

    def exchange(received, *rest, original=_collectives.all_to_all_each):
        for storage in (tensor.untyped_storage() for tensor in received[:1]):
            storages.add(storage)
            sizes.append(storage.nbytes())
        return original(received, *rest)

    with mock.patch.object(_collectives, "all_to_all_each", exchange):
        loss_of(model(rows(width=WIDTH))).backward()
    assert (len(sizes) > 1) == (transport == "direct")
    assert sizes == sorted(sizes)  # The smaller block comes after the larger.
    assert [storage.nbytes() for storage in storages] == [0] * (transport == "direct")


@pytest.mark.usefixtures("one_rank_of_eight")
@pytest.mark.parametrize("reshard", [True, False])
def test_nothing_grows_from_step_to_step(reshard):
    model = sharded(deep(3), precision="bf16", reshard=reshard)
    optimizer, x, sizes = tsharded.AdamW(model.parameters()), rows(width=WIDTH), []
    gc.collect()
    gc.disable()  # Memory must not wait for the cycle collector.
    try:
        with Live() as live:
            for _ in range(5):
                model(x)  # A forward with no backward.
                with torch.no_grad():
                    model(x)
                loss_of(model(x)).backward()
                optimizer.step()
                optimizer.zero_grad()
                sizes.append(live.bytes())
    finally:
        gc.enable()
    assert len(set(sizes[1:])) == 1
    assert sizes[-1] <= 3.01 * held(param.detach() for param in model.parameters())


@pytest.mark.usefixtures("one_rank_of_eight")
def test_state_and_shards_that_are_dropped_give_up_their_memory():
    model = sharded(deep())
    optimizer, param = tsharded.AdamW(model.parameters()), model.blocks[0].up.weight
    for _ in range(2):
        loss_of(model(rows(width=WIDTH))).backward()
        optimizer.step()
        optimizer.zero_grad()
    dropped = [weakref.ref(t._local_tensor) for t in (optimizer.state[param]["exp_avg"], param)]
    optimizer.state.clear()
    model.to("meta")
    del optimizer, param
    gc.collect()
    assert [reference() for reference in dropped] == [None, None]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("failing", [0, 9, 15, 21, *slow(3, 6, 12, 18)])
def test_running_out_of_memory_for_weights_or_gradients_loses_nothing(failing):
    def restore(storage, original=_tensors.ResizableStorage.restore):
        if next(calls) == failing:
            raise torch.OutOfMemoryError
        original(storage)

    with mock.patch.object(_tensors.ResizableStorage, "restore", restore):
        calls = itertools.repeat(None)
        pair = Pair(Stack(), kernels="triton")
        kept = loss_of(pair.model(rows()))
        kept.backward()
        calls = itertools.count()
        with pytest.raises(torch.OutOfMemoryError):
            loss_of(pair.model(rows())).backward()
        pair.model.zero_grad()
        pair.train(steps=1)
