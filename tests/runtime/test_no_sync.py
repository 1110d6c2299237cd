import contextlib

import pytest
import torch

import tsharded
from tests.models import Stack, loss_of, rows
from tests.parity import Pair, sharded

pytestmark = [pytest.mark.ranks(3), pytest.mark.both_transports, pytest.mark.each_value]


def accumulate(pair, orders):
    def step(model, batch):
        for index, order in enumerate(orders):
            holds_back = model is pair.model and index < len(orders) - 1
            with tsharded.no_sync(model) if holds_back else contextlib.nullcontext():
                loss_of(model(batch.x + index, order)).backward()

    return step


@pytest.mark.cuda
@pytest.mark.parametrize("reshard", [True, False])
def test_microbatches_add_up(reshard):
    pair = Pair(Stack(), reshard=reshard)
    pair.train(accumulate(pair, [None] * 3))


def test_a_unit_that_the_last_microbatch_skips_is_still_reduced():
    pair = Pair(Stack())
    pair.train(accumulate(pair, [[0, 1], [1], [0]]))


def test_nothing_is_reduced_inside():
    model = sharded(Stack())
    with tsharded.no_sync(model):
        loss_of(model(rows())).backward()
    assert not any(param.grad.to_local().any() for param in model.parameters())


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_discards_what_was_held_back(set_to_none):
    pair = Pair(Stack())
    with tsharded.no_sync(pair.model):
        loss_of(pair.model(rows() + 5)).backward()
    pair.model.zero_grad(set_to_none)
    pair.train()


def test_a_step_or_a_clip_before_the_reduction_is_refused():
    model = sharded(Stack())
    with tsharded.no_sync(model):
        loss_of(model(rows())).backward()
    with pytest.raises(RuntimeError, match="has not been reduced"):
        torch.optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match="has not been reduced"):
        tsharded.clip_grad_norm_(model, 1.0)
