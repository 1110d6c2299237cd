"""A small training run with one of each awkward thing, and ways to compare two of them."""

import copy
import os
import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import tsharded
from tests.models import WIDTH, generator, loss_of
from tests.pool import DEVICE
from tests.ranks import on_first
from tsharded.checkpoint.json_codec import replace


class Awkward(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)])
        self.blocks[1].weight = self.blocks[0].weight
        self.late = nn.Linear(WIDTH, 1, bias=False)  # Its one row leaves other shards empty.
        self.gain = nn.Parameter(torch.rand(()))
        self.frozen = nn.Parameter(torch.rand(WIDTH).bfloat16(), requires_grad=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        self.calls += 1
        for block in self.blocks:
            x = self.dropout(torch.tanh(block(x))) * self.gain + self.frozen
        return x + self.late(x) if self.calls > 2 else x


def in_groups(model):
    vectors = [param for param in model.parameters() if param.ndim < 2]
    matrices = [param for param in model.parameters() if param.ndim == 2]
    return [{"params": matrices}, {"params": vectors, "lr": 0.02}]


class Run:
    """Any number of ranks that divides six sees the same global batches."""

    def __init__(self, optimizer=tsharded.AdamW, model=None, mesh=None):
        model = Awkward() if model is None else model
        units = list(model.blocks)
        group = DeviceMesh.from_group(dist.group.WORLD, DEVICE) if mesh is None else mesh
        self.model = tsharded.shard(model, precision="fp32", units=units, mesh=group)
        self.optimizer = optimizer(in_groups(self.model), lr=0.01)
        self.rank = group.get_local_rank()
        self.world = group.size()

    def train(self, steps, noise=False):
        for step in steps:
            x = torch.randn(6, WIDTH, generator=generator(step, 0)).chunk(self.world)[self.rank]
            if noise:
                x = x + random.gauss(0, 1) + np.random.randn() + torch.randn(())
            loss_of(self.model(x.to(DEVICE))).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def save(self, path, **options):
        return tsharded.save(path, self.model, self.optimizer, **options)

    def load(self, path):
        return tsharded.load(path, self.model, self.optimizer)

    def state(self, whole=False):
        """A copy of everything, with this rank's shards or with whole tensors."""

        def plain(tensor):
            if isinstance(tensor, DTensor):
                tensor = tensor.full_tensor() if whole else tensor.to_local()
            return tensor.detach().cpu().clone()

        optimizer = self.optimizer.state_dict()
        state = {"model": dict(self.model.state_dict()), "optimizer": optimizer["state"]}
        return replace(state, torch.Tensor, plain), copy.deepcopy(optimizer["param_groups"])


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=tolerance)
    assert actual[1] == expected[1]


def mesh_of(*ranks):
    """None on the other ranks, which must call this too."""
    group = dist.new_group(list(ranks))
    return DeviceMesh.from_group(group, DEVICE) if dist.get_rank() in ranks else None


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws():
    on_device = torch.rand((), device=DEVICE).item()
    return random.random(), np.random.rand(), torch.rand(()).item(), on_device


def names_in(folder):
    return on_first(lambda: {file.name for file in folder.iterdir()})


@contextmanager
def refused(run, kind, message):
    """The error comes on this rank too, and changes neither `run` nor the random state."""
    before, generator = run.state(), torch.get_rng_state()
    with pytest.raises(kind, match=message):
        yield
    assert_same(run.state(), before)
    assert torch.equal(torch.get_rng_state(), generator)


class Trap:
    """Unpickling it creates a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
