"""A model with bf16 masters and 8-bit moments, and its training."""

import torch
import torch.distributed as dist
from torch import nn

import tsharded
from tests.models import Block, Stack, loss_of, rows
from tests.parity import Batch, sharded, whole

WIDTH = 20  # Long enough for codes, and not a whole group.


def network():
    torch.manual_seed(0)
    model = Stack(Block(WIDTH, 48), Block(WIDTH, 37), width=WIDTH)
    model.gain = nn.Parameter(torch.tensor(1.0))
    model.register_forward_hook(lambda module, _, output: output * module.gain)
    return model.bfloat16().float()


def precision(master="bf16", compute="fp32"):
    return tsharded.Precision(master=master, compute=compute)


def small(master="bf16", state="8bit", **options):
    model = sharded(network(), precision=precision(master), **options)
    return model, tsharded.AdamW(model.parameters(), lr=1e-2, state=state, max_grad_norm=0.5)


def backward(model, batch):
    loss_of(model(rows(*batch, width=WIDTH))).backward()


def train(model, optimizer, steps):
    for step in steps:
        backward(model, Batch(step, dist.get_rank()))
        optimizer.step()
        optimizer.zero_grad()


def everything(model, optimizer):
    tensors = {}
    for path, param in model.named_parameters():
        for name, value in {"master": param, **optimizer.state[param]}.items():
            tensors[path, name] = value.clone() if name == "step" else whole(value).clone()
    return tensors


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
