"""Every rank evaluates with the buffers that would be saved."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tsharded
from tests.models import WIDTH, Block, Stack, loss_of, rows
from tests.parity import assert_close, sharded
from tests.pool import DEVICE
from tsharded.comm.mesh import ShardMesh

pytestmark = pytest.mark.ranks(2)


class Centre(nn.Module):
    """Replaces its buffers, and they grow at a rate that depends on the rank."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(1, WIDTH))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, x):
        if self.training:
            self.seen = torch.cat([self.seen, x[: 1 + dist.get_rank()].detach()])
            self.cache = self.cache + dist.get_rank()
        return x - self.seen.mean(0)


def build():
    norms = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH, affine=False)
    return Stack(Block(), *norms, Centre(), Block()).to(DEVICE)


def forward(model, step=0):
    return loss_of(model(rows(step, dist.get_rank()) + 3 * dist.get_rank()))


def trained():
    model = sharded(build(), units=[Block])
    for step in range(2):
        forward(model, step).backward()
    return model


def saved_copy(model):
    """Unsharded, with the first rank's buffers, which are the ones that a checkpoint holds."""
    state = {name: param.full_tensor() for name, param in model.named_parameters()}
    buffers = [{name: each.cpu() for name, each in model.named_buffers() if "cache" not in name}]
    dist.broadcast_object_list(buffers)
    reference = build()
    reference.blocks[3].seen = buffers[0]["blocks.3.seen"].to(DEVICE)
    reference.load_state_dict(state | buffers[0])
    return reference.eval()


@pytest.mark.cuda
@pytest.mark.parametrize("how", ["plain", "inference", "copy", "gathered"])
def test_ranks_evaluate_the_model_that_would_be_saved(how):
    model = trained()
    for _ in range(2):
        expected = saved_copy(model)(rows())
        evaluated = copy.deepcopy(model) if how == "copy" else model
        contexts = {"inference": torch.inference_mode(), "gathered": tsharded.gathered(model)}
        with contexts.get(how, nullcontext()):
            assert_close(evaluated.eval()(rows()), expected)
        forward(model.train()).backward()
    assert model.blocks[3].cache.item() == 4 * dist.get_rank()


def test_statistics_that_are_frozen_partway_are_the_first_ranks():
    model = trained()
    expected = saved_copy(model).blocks[1].running_mean
    model.blocks[1].eval()
    forward(model).backward()
    assert_close(model.blocks[1].running_mean, expected, tolerance=0)


def test_one_rank_evaluates_alone():
    model = trained()
    reference, first = saved_copy(model), dist.get_rank() == 0
    if first:
        assert_close(model.blocks[2].eval()(rows()), reference.blocks[2](rows()))
        model.train()
    with tsharded.gathered(model):
        if not first:
            assert_close(model.eval()(rows()), reference(rows()))
            model.train()
    forward(model).backward()


def test_an_evaluation_between_a_forward_and_its_backward_changes_no_gradient():
    gradients = []
    for evaluates in (False, True):
        torch.manual_seed(0)
        model = trained()
        loss = forward(model)
        if evaluates:
            model.eval()(rows())
        loss.backward()
        gradients.append({name: p.grad.full_tensor() for name, p in model.named_parameters()})
    torch.testing.assert_close(*gradients)


def test_only_the_first_forward_of_an_evaluation_broadcasts():
    model, counts = trained(), []
    with mock.patch.object(
        ShardMesh, "all_gather_object", autospec=True, side_effect=ShardMesh.all_gather_object
    ) as calls:
        for training in (True, False, False, True, True):
            forward(model.train(training))
            counts.append(calls.call_count)
    assert counts == [0, 1, 1, 1, 1]
