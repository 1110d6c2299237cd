"""Random models. Every part keeps its input's shape, so parts can be called in any order.

They keep its dtype too, although a frozen gain may be in fp32.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tsharded
from tsharded.hooks.module import state_of


class Way(NamedTuple):
    """How one forward goes through the model."""

    order: tuple[int, ...]  # Of the blocks.
    checkpoint: str | None  # "reentrant" or "plain", around parts at `depth`.
    depth: int
    head: str  # "called", its weight "read", or that inside "gathered".
    takers: tuple[bool, ...]  # By batch, whether it uses the optional parameters.
    fails: bool  # After the first block.
    batch: int = 0
    times: torch.Tensor | None = None  # fp32 data that 16 bits cannot hold, one for each row.
    penalties: list | None = None  # The caller's. It starts with `times`, and parts add to it.
    casts_itself: bool = True  # Whether the model must convert fp32 data for its own weights.


class PlannedError(Exception):
    pass


def gathered(module):
    return tsharded.gathered(module) if state_of(module) else nullcontext()


def call(part, x, way, depth):
    if way.checkpoint and way.depth == depth and torch.is_grad_enabled():
        return checkpoint(part, x, way, use_reentrant=way.checkpoint == "reentrant")
    return part(x, way)


class Mlp(nn.Module):
    def __init__(self, source, width):
        super().__init__()
        hidden = source.choices([3, 12, 48, 64, 144], [2, 2, 5, 3, 1])[0]
        self.norm = nn.LayerNorm(width) if source.random() < 0.4 else nn.Identity()
        self.up = nn.Linear(width, hidden, bias=source.random() < 0.4)
        self.down = nn.Linear(hidden, width, bias=source.random() < 0.4)
        self.dropout = source.choice([0, 0, 0.25])

    def forward(self, x, way):
        return x + F.dropout(self.down(self.up(self.norm(x)).tanh()), self.dropout, self.training)


class Odd(nn.Module):
    """A parameter of an awkward shape, and one that nothing uses."""

    def __init__(self, source, width):
        super().__init__()
        shape = source.choice([(), (1,), (1, width), (0, width), (3, 2, width), (width, width)])
        weight = torch.empty(shape)
        self.weight = nn.Parameter(weight.mT if weight.ndim > 1 and shape[0] == width else weight)
        self.unused = nn.Parameter(torch.empty(source.choice([(), (2,), (12, 16)])))
        self.register_buffer("shift", torch.empty(width))

    def forward(self, x, way):
        weight = self.weight.flatten(0, -2).sum(0) if self.weight.ndim > 1 else self.weight
        return x + (x * weight + self.shift.to(x.dtype)).tanh().to(x.dtype)


class Statistics(nn.Module):
    def __init__(self, source, width):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x, way):
        return x + self.norm(x).tanh()


class Optional(nn.Module):
    """Every rank calls it, but only some use its parameters."""

    def __init__(self, source, width):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(width))
        self.expert = nn.Sequential(nn.Linear(width, width, bias=False), nn.Tanh())

    def forward(self, x, way):
        return x + (self.gain * self.expert(x)).to(x.dtype) if way.takers[way.batch] else x.sin()


class Timed(nn.Module):
    """As a diffusion model's embedding of timesteps. Rounded times would give other waves."""

    def __init__(self, source, width):
        super().__init__()
        self.mix = nn.Linear(width, width)
        self.register_buffer("rates", torch.empty(width))

    def forward(self, x, way):
        waves = (way.times[:, None] * self.rates).sin()
        return x + self.mix(waves.to(x.dtype) if way.casts_itself else waves).tanh()


class Penalised(nn.Module):
    """Leaves an auxiliary loss in the caller's list, after its output has been computed."""

    def __init__(self, source, width):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(width))
        self.reads_weight = source.random() < 0.5

    def forward(self, x, way):
        output = x + (x * self.gain).tanh().to(x.dtype)
        term = output * self.gain if self.reads_weight else output
        way.penalties.append(term.float().square().mean())
        return output


class Group(nn.Module):
    def __init__(self, source, width, parts):
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.gain = nn.Parameter(torch.empty(width)) if source.random() < 0.6 else None
        self.for_all = source.random() < 0.6

    def forward(self, x, way):
        for part in self.parts:
            x = call(part, x, way, depth=1)
            if self.gain is not None and (self.for_all or way.takers[way.batch]):
                x = x + (x.tanh() * self.gain).to(x.dtype)
        return x


class Tree(nn.Module):
    def __init__(self, source, width, blocks):
        super().__init__()
        vocabulary = source.choice([3, 48] if width % 16 else [48])
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Linear(width, vocabulary, bias=source.random() < 0.5)

    def forward(self, x, way, tokens):
        x = x + self.embedding(tokens)
        for index in way.order:
            x = call(self.blocks[index], x, way, depth=0)
            if way.fails:
                raise PlannedError
        if way.head == "called":
            return self.head(x)
        with gathered(self.head) if way.head == "gathered" else nullcontext():
            return F.linear(x, self.head.weight, self.head.bias)


def build(case, device="cpu"):
    """The case's model. Its values mean nothing yet."""
    source, made = case.random("tree"), []
    width = source.choice([16, 16, 32] if case.in_fp8 else [5, 16, 16, 32])

    def part(depth):
        if made and source.random() < 0.12:
            return source.choice(made)
        odds = {
            Mlp: 5,
            Odd: 2,
            Statistics: 1,
            Optional: 2,
            Timed: 3,
            Penalised: 3,
            Group: 3 - depth,
        }
        (kind,) = source.choices(list(odds), list(odds.values()))
        parts = [[part(depth + 2) for _ in range(source.randint(1, 2))]] if kind is Group else []
        made.append(kind(source, width, *parts))
        return made[-1]

    with torch.device(device) if device != "cpu" else nullcontext():
        others = [part(0) for _ in range(0 if case.kernels == "triton" else source.randint(1, 2))]
        blocks = [Mlp(source, width), *others]
        source.shuffle(blocks)
        model = Tree(source, width, blocks)
    _tie(model, case, source)
    return model


def _tie(model, case, source):
    if case.fp8_layers != "fp8_include" and source.random() < 0.25:
        model.head.weight = model.embedding.weight
    # Modules with statistics compute in fp32, and so would all that shared their parameters.
    apart = (model.head, *(m for m in model.modules() if isinstance(m, nn.BatchNorm1d)))
    places = [
        (module, name, param)
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
        if module not in apart
    ]
    for module, name, param in source.sample(places, source.choice([0, 0, 1, 2])):
        setattr(module, name, source.choice([p for *_, p in places if p.shape == param.shape]))


def fill(model, dtype, exact_in):
    """Give `model` random values that `exact_in` holds, with its parameters in `dtype`."""
    for param in model.parameters():
        values = torch.empty_like(param).normal_(std=0.5 / (param.shape[1:] or [1])[-1] ** 0.5)
        param.data = values.to(exact_in).to(dtype)
    for buffer in filter(torch.is_floating_point, model.buffers()):
        buffer.uniform_(0.1, 1)
    return model
