"""Trains a sharded model beside its unsharded copy, which sees every rank's batch."""

import copy
import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import tsharded
from tests.models import loss_of, rows
from tests.pool import DEVICE


class Batch(NamedTuple):
    step: int
    rank: int

    @property
    def x(self):
        return rows(self.step, self.rank)


def plain_step(model, batch):
    loss_of(model(batch.x)).backward()


def sharded(model, **options):
    """`model` in fp32, with its `blocks` as the units, unless `options` say otherwise."""
    defaults = {"precision": "fp32", "units": list(getattr(model, "blocks", []))}
    return tsharded.shard(model.to(DEVICE), **defaults | options)


def assert_close(actual, expected, name="", tolerance=1e-5):
    torch.testing.assert_close(
        actual.cpu(), expected.cpu(), rtol=0, atol=tolerance, msg=lambda text: f"{name}: {text}"
    )


def mean_over_ranks(value):
    total = value.detach().float().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def whole(tensor):
    """By torch's own means, apart from complex numbers, which gloo cannot gather."""
    if tensor.is_complex():
        return torch.complex(whole(tensor.real), whole(tensor.imag))
    return tensor.detach().full_tensor()


def assert_shard_close(sharded, expected, name):
    """Compares this rank's part of a sharded tensor, if that is rows, and otherwise all of it."""
    mesh = sharded.device_mesh
    if sharded.placements != (Shard(0),) or sharded.ndim == 0:
        assert_close(whole(sharded), expected, name)
        return
    assert sharded.shape == expected.shape, name
    count = math.ceil(len(expected) / mesh.size())
    first = count * mesh.get_local_rank()
    assert_close(sharded.to_local(), expected[first : first + count], name)


class Pair:
    def __init__(self, model, optimizer=None, **options):
        self.reference = copy.deepcopy(model.to(DEVICE))
        self.model = sharded(model, **options)
        optimizer = optimizer or (lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.5))
        self.optimizers = [optimizer(list(model.parameters())) for model in self.models]
        self.steps = 0

    @property
    def models(self):
        return self.model, self.reference

    def backward(self, function=plain_step):
        """Run `function(model, batch)` on both. Returns its results: ours, and each rank's."""
        world = dist.get_world_size()
        ours = function(self.model, Batch(self.steps, dist.get_rank()))
        theirs = [function(self.reference, Batch(self.steps, rank)) for rank in range(world)]
        for param in self.reference.parameters():
            if param.grad is not None:
                param.grad = param.grad.to_dense() / world
        return ours, theirs

    def backward_on_own_batch(self, function):
        """As `backward`, but the copy sees only this rank's batch, and its gradients are averaged.

        That is cheaper for a large model. All ranks must use the same parameters, and the model
        must keep no running statistics. Returns the two results.
        """
        batch = Batch(self.steps, dist.get_rank())
        results = [function(model, batch) for model in self.models]
        grads = [param.grad for param in self.reference.parameters() if param.grad is not None]
        means = mean_over_ranks(torch.cat([grad.flatten() for grad in grads]))
        for grad, mean in zip(grads, means.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(mean.view(grad.shape))
        return results

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.steps += 1

    def train(self, function=plain_step, steps=3):
        for _ in range(steps):
            self.backward(function)
            self.check_gradients()
            self.step()
        self.check_weights()
        return self

    def check_gradients(self):
        ours, theirs = (dict(model.named_parameters()) for model in self.models)
        assert any(param.grad is not None for param in theirs.values())
        for name, param in theirs.items():
            assert (ours[name].grad is None) == (param.grad is None), name
            if param.grad is not None:
                assert_shard_close(ours[name].grad, param.grad, f"gradient of {name}")

    def check_weights(self, tolerance=1e-5):
        state = tsharded.full_state_dict(self.model)
        assert list(state) == list(self.reference.state_dict())
        for name, param in self.reference.named_parameters():
            assert_close(state[name], param.detach(), name, tolerance)
