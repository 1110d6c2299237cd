"""The runtime's real actions are ordered, overlap with compute, and are bounded."""

import pytest
import torch

import tsharded
from tests.hooks.autograd_uses import USES
from tests.models import Block, Stack, loss_of, rows
from tests.parity import Batch, plain_step, sharded
from tests.pool import DEVICE
from tests.runtime.ordering import (
    most_in_flight,
    order_of,
    races,
    recording,
    streams_with_needed_waits,
    work_in,
)

pytestmark = [pytest.mark.usefixtures("one_rank_of_eight"), pytest.mark.both_transports]


def held_back(model, batch):
    with tsharded.no_sync(model):
        plain_step(model, batch)
    loss_of(model(batch.x, [0, 1])).backward()


def interrupted(model, batch):
    def fail(*_):
        raise torch.OutOfMemoryError

    plain_step(model, batch)
    with model.blocks[1].register_forward_hook(fail), pytest.raises(torch.OutOfMemoryError):
        model(batch.x)
    with model.blocks[1].register_full_backward_hook(fail), pytest.raises(torch.OutOfMemoryError):
        plain_step(model, batch)
    plain_step(model, batch)


SCENARIOS = {"plain": plain_step, "held_back": held_back, "interrupted": interrupted} | USES


def trace_of(step, reshard=True, steps=3):
    model = sharded(Stack(), reshard=reshard)
    with recording(model) as trace:
        for index in range(steps):
            step(model, Batch(index, 0))
    return trace


@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("name", SCENARIOS)
def test_no_streams_race_and_little_is_in_flight(name, reshard):
    trace = trace_of(SCENARIOS[name], reshard)
    assert {step.stream for step in trace} == {"compute", "gather", "reduce"}
    assert races(trace) == []
    assert most_in_flight(trace, "gather") <= 2
    assert most_in_flight(trace, "reduce") == 1


@pytest.mark.parametrize("name", ["plain", "held_back", "order_changes_and_repeats"])
def test_deleting_a_wait_is_caught_unless_the_others_imply_it(name):
    assert streams_with_needed_waits(trace_of(SCENARIOS[name])) == {"compute", "gather", "reduce"}


def test_from_the_second_step_each_gather_starts_a_unit_early():
    model = sharded(Stack())
    plain_step(model, Batch(0, 0))
    with recording(model) as trace:
        plain_step(model, Batch(1, 0))
    order = order_of(trace, G="launch gather", U="finish gather")
    # The root, unit 0, stays gathered until backward.
    assert order == "G0 G1 U0 G2 U1 G3 U2 U3 " + "G3 G2 U3 G1 U2 U1"


def test_a_reduction_runs_beside_the_next_units_backward():
    order = order_of(trace_of(plain_step, steps=1), R="launch reduce", D="finish reduce", F="free")
    assert order == "F1 F2 F3 " + "F3 R3 F2 D3 R2 F1 D2 R1 F0 D1 R0 D0"


@pytest.mark.parametrize(
    ("name", "reshard", "gathers"),
    [
        ("plain", True, 7),
        ("plain", False, 4),
        ("checkpointed_blocks_saving", True, 7),
        ("checkpointed_blocks_reentrant", True, 7),
    ],
)
def test_no_unit_is_gathered_more_often_than_it_must_be(name, reshard, gathers):
    assert len(work_in(trace_of(SCENARIOS[name], reshard), "launch gather")) == 3 * gathers


def test_a_frozen_unit_sends_no_gradients():
    model = sharded(Stack(Block(), Block().requires_grad_(False)))
    with recording(model) as trace:
        loss_of(model(rows())).backward()
    assert order_of(trace, R="launch reduce") == "R1 R0"


def deferring(model, batch):
    with tsharded.no_sync(model, replicas_only=True):
        plain_step(model, batch)
    loss_of(model(batch.x, [0, 0, 1])).backward()


@pytest.mark.parametrize("step", [plain_step, deferring, interrupted])
def test_the_replicas_average_is_ordered_and_runs_beside_the_next_units_backward(step):
    model = sharded(Stack(), mesh=torch.distributed.init_device_mesh(DEVICE, (2, 4)))
    with recording(model) as trace:
        for index in range(2):
            step(model, Batch(index, 0))
    assert races(trace) == []
    assert "average" in streams_with_needed_waits(trace)
    assert most_in_flight(trace, "average") == 1
    if step is plain_step:
        order = order_of(trace, A="launch average", E="finish average", R="launch reduce")
        assert order.endswith("R3 A3 R2 E3 A2 R1 E2 A1 R0 E1 A0 E0")
