"""One small model under any mix of replicas, shards, tensor parallelism and pipeline stages."""

import copy
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import tsharded
from tests.models import generator
from tests.pool import DEVICE
from tsharded.pipelining import PipelineStage

VOCABULARY, LAYERS, MICROBATCHES, MAX_NORM = 13, 4, 4, 0.2


class Layout(NamedTuple):
    stages: int = 1
    replicas: int = 1
    shards: int = 1
    tensor: int = 1
    schedule: str = "Schedule1F1B"
    sequence: bool = False  # Sequence parallelism.


class Layer(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm, self.unused = nn.LayerNorm(width), nn.Parameter(torch.tensor(0.7))
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))

    def reset_parameters(self):
        nn.init.constant_(self.unused, 0.7)


class Model(nn.Module):
    """A stage is this model with its other parts removed, so every name stays the same."""

    def __init__(self, width=7, hidden=18):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleDict({str(i): Layer(width, hidden) for i in range(LAYERS)})
        self.norm, self.head = nn.BatchNorm1d(width), nn.Linear(width, VOCABULARY)
        self.norm.eval()

    def forward(self, x):
        x = x if self.embedding is None else self.embedding(x)
        for layer in self.layers.values():
            x = layer(x)
        return x if self.head is None else self.head(self.norm(x.flatten(0, 1)).view_as(x))


def make_model(*sizes):
    torch.manual_seed(0)
    return Model(*sizes).to(DEVICE)


def batch(step, index):
    tokens = torch.randint(VOCABULARY, (2, MICROBATCHES, 4), generator=generator(step, index))
    return tokens.to(DEVICE)


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


@cache
def mesh_for(*sizes):
    return init_device_mesh(DEVICE, sizes, mesh_dim_names=("pp", "replica", "shard", "tp"))


def cut(model, index, count):
    stage = copy.deepcopy(model)
    for name in list(stage.layers):
        if int(name) * count // LAYERS != index:
            del stage.layers[name]
    if index > 0:
        stage.embedding = None
    if index < count - 1:
        stage.norm = stage.head = None
    return stage


def split(stage, mesh, sequence):
    tokens = Shard(1) if sequence else Replicate()
    plan = {
        "layers.*.up": ColwiseParallel(input_layouts=tokens),
        "layers.*.down": RowwiseParallel(output_layouts=tokens),
    }
    if sequence:
        plan["layers.*.norm"] = SequenceParallel()
        first, *_, last = stage.layers
        whole = {"input_layouts": Replicate(), "desired_input_layouts": tokens}
        plan[f"layers.{first}"] = PrepareModuleInput(**whole, use_local_output=True)
        plan[f"layers.{last}"] = PrepareModuleOutput(
            output_layouts=tokens, desired_output_layouts=Replicate()
        )
    parallelize_module(stage, mesh, plan)


class Run:
    """This rank's part of training under `layout`."""

    def __init__(self, layout, model, optimizer=None, tied=None, **options):
        self.layout, self.steps, self.schedule = layout, 0, None
        mesh = mesh_for(*layout[:4])
        count = layout.stages * (2 if "Interleaved" in layout.schedule else 1)
        indices = range(mesh["pp"].get_local_rank(), count, layout.stages)
        self.parts = [cut(model, index, count) for index in indices]
        data = mesh["replica", "shard"] if layout.replicas > 1 else mesh["shard"]
        self.index = mesh["replica"].get_local_rank() * layout.shards
        self.index += mesh["shard"].get_local_rank()
        for part in self.parts:
            if layout.tensor > 1:
                split(part, mesh["tp"], layout.sequence)
            tsharded.shard(part, mesh=data, units=[Layer], **{"precision": "fp32"} | options)
        if count > 1:
            group, device = mesh.get_group("pp"), torch.empty(0, device=DEVICE).device
            stages = [
                PipelineStage(part, index, count, device, group=group, tied=tied)
                for part, index in zip(self.parts, indices, strict=True)
            ]
            kind = getattr(pipelining, layout.schedule)
            self.schedule = kind(stages if stages[1:] else stages[0], MICROBATCHES, loss_of)
        self.params = [param for part in self.parts for param in part.parameters()]
        self.optimizer = (optimizer or sgd)(self.params)

    def backward(self):
        """The loss, on the ranks that have one."""
        tokens, targets = batch(self.steps, self.index)
        if self.schedule is None:
            (loss := loss_of(self.parts[0](tokens), targets)).backward()
            return loss.item()
        inputs = [] if self.parts[0].embedding is None else [tokens]
        if self.parts[-1].head is None:
            return self.schedule.step(*inputs)
        self.schedule.step(*inputs, target=targets, losses=(losses := []))
        return torch.stack(losses).mean().item()

    def step(self):
        loss = self.backward()
        norm = None
        if not isinstance(self.optimizer, tsharded.AdamW):
            norm = tsharded.clip_grad_norm_(self.params, MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        return loss, (self.optimizer.grad_norm if norm is None else norm).item()

    def state(self):
        return {k: v for part in self.parts for k, v in tsharded.full_state_dict(part).items()}


def sgd(params):
    return torch.optim.SGD(params, lr=0.5, momentum=0.5)


def reference_step(model, optimizer, step, batches):
    losses = [loss_of(model(x), y) for x, y in (batch(step, index) for index in range(batches))]
    torch.stack(losses).mean().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return [loss.item() for loss in losses], norm.item()
