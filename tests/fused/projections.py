"""Blocks whose three layers have one input, and run as one `Projection` or each by itself."""

import torch
import torch.distributed as dist
from torch import nn

import tsharded
from tests.models import generator
from tests.pool import DEVICE
from tsharded.fused.projection import Projection, project, stack
from tsharded.hooks.module import runtimes_in
from tsharded_kernels.registry import select_kernels

INPUTS = 48
WIDTHS = (384, 128, 48)  # On 3 ranks the second cannot go direct, and the others can.


class Heads(nn.Module):
    def __init__(self, widths=WIDTHS, bias=(True, True, True)):
        super().__init__()
        # They are registered in another order than they are stacked in.
        self.k = nn.Linear(INPUTS, widths[1], bias[1])
        self.q = nn.Linear(INPUTS, widths[0], bias[0])
        self.v = nn.Linear(INPUTS, widths[2], bias[2])
        self.k.weight.data *= 3
        self.joint = True

    @property
    def layers(self):
        return [self.q, self.k, self.v]

    def forward(self, x):
        if not self.joint:
            return torch.cat([layer(x) for layer in self.layers], dim=-1)
        return project(x, Projection.of(self.layers, select_kernels("auto", x.device)))


class Model(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x, call=lambda block, x: block(x)):
        return call(self.block, x)


def units_of(model):
    (runtime,) = runtimes_in(model, "units_of")
    return runtime.units


def sharded_model(block, precision, stacked=True, **options):
    if isinstance(precision, str) and precision.startswith("fp8"):
        precision = tsharded.Precision(fp8=precision[4:] or "tensorwise", fp8_include="block")
    model = Model(block).to(DEVICE)
    tsharded.shard(model, precision=precision, units=[block], fuse=False, **options)
    if stacked:
        stack(block.layers, units_of(model))
    return model


def batch(outputs, dtype=torch.bfloat16, rank=None, tokens=5):
    """An input, and a gradient for the output."""
    source = generator(0, dist.get_rank() if rank is None else rank)
    x = torch.randn(2, tokens, INPUTS, generator=source).to(DEVICE, dtype)
    return x.requires_grad_(), torch.randn(2, tokens, outputs, generator=source).to(DEVICE, dtype)


def results(model, x, grad, **arguments):
    """The output and all gradients of one step, by name."""
    model.zero_grad()
    x.grad = None
    output = model(x, **arguments)
    output.backward(grad)
    found = {"output": output.detach(), "x": x.grad}
    for name, param in model.block.named_parameters():
        found[name] = None if param.grad is None else param.grad.full_tensor()
    return found
