"""What is particular to the direct transport. All else is in tests marked `both_transports`."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tsharded
from perf.memory import Live
from tests.models import Block, Stack, loss_of, rows
from tests.pairs import slow
from tests.parity import Pair, assert_close, sharded, whole
from tests.pool import DEVICE
from tsharded._compat import _collectives, _dtensor, _tensors
from tsharded.fp8.weight import fp8_data_of
from tsharded.hooks.module import state_of
from tsharded.runtime.layout import go_direct


@pytest.mark.parametrize(
    ("shape", "transport", "one_node", "expected"),
    [
        ((1024, 1024), "auto", True, True),
        ((1024, 1024), "auto", False, False),
        ((1024, 1023), "auto", True, False),
        ((1024, 1024), "packed", True, False),
        ((8, 16), "direct", False, True),
        ((8, 15), "direct", True, False),
        ((1028, 1024), "direct", True, False),
        ((), "direct", True, False),
        ((8, 0), "direct", True, False),
    ],
)
def test_what_goes_direct_on_eight_ranks(shape, transport, one_node, expected):
    assert go_direct([shape], 8, transport, one_node) == [expected]


def test_a_few_small_parameters_go_direct_if_that_leaves_no_buffer():
    large, small, odd = (1024, 1024), (1024,), (1001,)
    assert go_direct([large, small], 8, "auto", True) == [True, True]
    assert go_direct([large, small, odd], 8, "auto", True) == [True, False, False]
    assert go_direct([large, *[small] * 5], 8, "auto", True) == [True, *[False] * 5]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("nodes", [1, 2])
def test_auto_packs_across_nodes(nodes):
    with mock.patch("socket.gethostname", return_value=f"node-{dist.get_rank() % nodes}"):
        layer = tsharded.shard(nn.Linear(1024, 1024))
    params = state_of(layer).runtime.units[0].params
    assert [param.direct for param in params] == [nodes == 1] * 2


@pytest.mark.ranks(2)
def test_ranks_with_different_transports_are_refused():
    with pytest.raises(ValueError, match="transport='packed', rank 1 has transport='direct'"):
        sharded(Stack(), transport=["packed", "direct"][dist.get_rank()])


@pytest.mark.each_value
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("precision", ["bf16", "fp8", *slow("fp16", "fp32")])
def test_gradients_are_those_of_the_packed_transport(precision):
    plain = Stack(Block(48, 96), width=48)
    models = [
        sharded(copy.deepcopy(plain), precision=precision, transport=name, kernels="triton")
        for name in ("packed", "direct")
    ]
    assert {p.direct for u in state_of(models[1]).runtime.units for p in u.params} == {True, False}
    for step in range(2):  # The second adds to the first.
        losses = [loss_of(model(rows(step, dist.get_rank(), 48))) for model in models]
        assert torch.equal(*losses)
        for loss in losses:
            loss.backward()
    for packed, direct in zip(*(model.parameters() for model in models), strict=True):
        largest = whole(packed.grad).abs().max().item()
        assert_close(whole(direct.grad), whole(packed.grad), tolerance=1e-6 * largest)


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_collectives_use_the_weights_and_autograds_own_gradients(precision):
    seen, filled = {}, []

    def gather(wholes, *args, original=_collectives.all_gather_each):
        filled.extend(wholes)
        return original(wholes, *args)

    def look(layer, args, output):
        weight = fp8_data_of(layer.weight).layouts[False] if precision == "fp8" else layer.weight
        seen["in place"] = _tensors.storage_id(weight) in map(_tensors.storage_id, filled)
        layer.weight.register_hook(lambda grad: seen.update(grad=grad.data_ptr()))

    layer = nn.Linear(32, 32, bias=False)
    layer.register_forward_hook(look)
    model = Stack(Block(32), layer, Block(32), width=32)
    sharded(model, precision=precision, transport="direct")
    for _ in range(2):  # The second step prefetches.
        with (
            mock.patch.object(_collectives, "all_gather_each", gather),
            mock.patch.object(
                _collectives, "all_to_all_each", wraps=_collectives.all_to_all_each
            ) as exchange,
        ):
            loss_of(model(rows(width=32))).backward()
        sent = {t.data_ptr(): t.dtype for call in exchange.call_args_list for t in call.args[1]}
        assert (seen["in place"], sent[seen["grad"]]) == (True, torch.bfloat16)


@pytest.mark.ranks(2)
def test_a_sparse_or_assigned_gradient():
    def step(model, batch):
        loss_of(model(torch.tensor([batch.rank, 5], device=DEVICE))).backward()

    layers = nn.Embedding(8, 16, sparse=True), nn.Linear(16, 8)
    pair = Pair(nn.Sequential(*layers), transport="direct")
    master, ones = pair.model[1].weight, torch.ones(16, 4, device=DEVICE).t()
    master.grad = _dtensor.distribute_like(ones, master)
    pair.backward(step)
    pair.reference[1].weight.grad += 1
    pair.check_gradients()


@pytest.mark.usefixtures("one_rank_of_eight")
def test_a_prefetch_that_is_not_wanted_is_freed():
    model = sharded(Stack(*(Block(64, 1024) for _ in range(3)), width=64), transport="direct")
    x = rows(width=64)
    model(x)
    with Live() as live:
        model(x, [0])
    masters = sum(param.to_local().nbytes for param in model.parameters())
    assert live.peak > 2 * 8 * 64 * 1024  # Two blocks.
    assert live.bytes() < masters + 64 * 1024
