"""Random training programs, as data, and how any model runs their forwards and backwards."""

from contextlib import nullcontext, suppress
from typing import NamedTuple

import torch

import tsharded
from tests.models import generator, loss_of
from tests.pool import DEVICE
from tests.randomised import writes
from tests.randomised.trees import Group, PlannedError, Way, gathered
from tests.randomised.writes import Write
from tsharded.hooks.module import state_of

ROWS = 6


class Forward(NamedTuple):
    number: int  # Seeds its batch and its dropout.
    way: Way
    purpose: str  # "loss", "penalty" for second order, "dropped", "no_grad" or "inference_mode".
    alone: bool  # The first block of its way is called from outside the model.
    lent: bool  # It runs inside `gathered`.


class Microbatch(NamedTuple):
    forwards: tuple[Forward, ...]
    backward: str  # Of the losses' "sum", of "each" in turn, or of their sum "twice".
    sync: str  # "always", "no_sync" or "replicas_only".


class Step(NamedTuple):
    frozen: frozenset[str]
    weight_write: Write | None  # Before the step.
    gradient_write: Write | None  # In its backwards, or after them.
    evaluation: Forward | None
    microbatches: tuple[Microbatch, ...]
    clip: str | None  # By "torch", "tsharded" or the "optimizer".
    set_to_none: bool
    reloads: bool  # A checkpoint then takes the run to a new model and optimizer.


class Program(NamedTuple):
    frozen: frozenset[str]  # When the model is sharded.
    input_grad: bool
    steps: tuple[Step, ...]


def write(case, model):
    source = case.random("program")
    names, short = [name for name, _ in model.named_parameters()], case.kernels == "triton"
    input_grad = source.random() < 0.6

    def chance(probability):
        return source.random() < probability

    def pick(**weights):
        return source.choices(list(weights), list(weights.values()))[0]

    def freeze():
        share, prefix = source.choice([0, 0, 0.3, 0.8]), source.choice(["-", "-", "blocks.0", "e"])
        frozen = {name for name in names if chance(share) or name.startswith(prefix)}
        if not input_grad:  # The loss needs something to have a gradient for.
            head = next(n for n, p in model.named_parameters() if p is model.head.weight)
            frozen.discard(head)
        return frozenset(frozen)

    def order():
        count = len(model.blocks)
        return tuple(source.choices(range(count), k=source.randint(1, 1 if short else count + 1)))

    usual = tuple(range(len(model.blocks)))
    groups = [block for block in model.blocks if isinstance(block, Group)]
    uneven_groups = any(group.gain is not None and not group.for_all for group in groups)

    def forward(purpose, whole=False):
        # Reading a unit's weight takes `gathered`. An fp8 weight would be read as it was rounded.
        may_read = case.units not in ("some", "all") and case.fp8_layers != "fp8_include"
        way = Way(
            order=usual if chance(0.5) else order(),
            checkpoint=source.choice([None, None, None, "plain", "reentrant"]),
            depth=source.choice([0, 0, 1]),
            head=pick(called=4, read=may_read, gathered=1),
            # Ranks must agree on which activations need a gradient.
            takers=tuple(chance(0.5) for _ in range(4)) if input_grad else (chance(0.7),) * 4,
            fails=purpose == "dropped" and chance(0.4),
        )
        if uneven_groups and (way.checkpoint, way.depth) == ("plain", 0):
            # The ranks would start the rerun at different units, which is an error.
            way = way._replace(takers=way.takers[:1] * 4)
        # torch has no second order through these two.
        twice = input_grad and way.checkpoint != "reentrant" and not case.has_tensor_parallelism
        purpose = "penalty" if purpose == "loss" and twice and chance(0.1) else purpose
        alone = not whole and chance(0.15)
        return Forward(source.randrange(1 << 20), way, purpose, alone, lent=chance(0.08))

    def microbatch(last):
        forwards = [forward("loss", whole=last)]
        while not short and chance(0.2):
            extra = forward(pick(loss=4, dropped=2, no_grad=1, inference_mode=1))
            forwards.insert(source.randint(0, len(forwards)), extra)
        sync = "always" if last else pick(always=1, no_sync=2, replicas_only=1)
        return Microbatch(tuple(forwards), pick(sum=6, each=3, twice=not short), sync)

    def maybe_write(places):
        write = writes.draw(source, names, places, case.has_tensor_parallelism)
        return write if chance(0.3) else None

    def step(frozen, last):
        count = 1 if short else source.choices([1, 2, 3], [14, 5, 1])[0]
        clip = pick(torch=not case.has_tensor_parallelism, tsharded=7, optimizer=9)
        return Step(
            frozen,
            weight_write=maybe_write(writes.TO_WEIGHTS),
            gradient_write=maybe_write(writes.TO_GRADIENTS),
            evaluation=forward(pick(no_grad=1, inference_mode=1)) if chance(0.15) else None,
            microbatches=tuple(microbatch(index == count - 1) for index in range(count)),
            clip=None if clip == "optimizer" and case.optimizer == "SGD" else clip,
            set_to_none=chance(0.93),
            reloads=not last and chance(0.04),
        )

    steps, count = [], 1 if short else source.choices([2, 3], [9, 1])[0]
    first = frozen = freeze()
    for index in range(count):
        frozen = freeze() if chance(0.25) else frozen
        steps.append(step(frozen, last=index == count - 1))
    return Program(first, input_grad, tuple(steps))


class Player(NamedTuple):
    """Runs one batch's share of a program on `model`, which may be sharded or not."""

    model: torch.nn.Module
    dtype: torch.dtype  # Of the inputs.
    batch: int
    input_grad: bool
    casts_itself: bool = True

    def forward(self, forward):
        """The input, and unless the forward failed, the output with the penalties added."""
        model, source = self.model, generator(forward.number, self.batch)
        x = torch.randn(ROWS, model.embedding.embedding_dim, generator=source)
        x = x.to(DEVICE, self.dtype).requires_grad_(self.input_grad)
        tokens = torch.randint(model.embedding.num_embeddings, (ROWS,), generator=source)
        times = (500 + 500 * torch.rand(ROWS, generator=source)).to(DEVICE)
        way = forward.way._replace(
            batch=self.batch, times=times, penalties=[times], casts_itself=self.casts_itself
        )
        modes = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}
        # `torch.manual_seed` takes a stack trace for each kind of device that is not in use.
        for dropout in (torch.default_generator, *torch.cuda.default_generators):
            dropout.manual_seed(source.initial_seed())
        with (
            suppress(PlannedError),
            modes.get(forward.purpose, nullcontext)(),
            gathered(model) if forward.lent else nullcontext(),
        ):
            if forward.alone:
                output = model.blocks[way.order[0]](x, way)
            else:
                output = model(x, way, tokens=tokens.to(DEVICE))
            return x, output + sum(way.penalties[1:]) / 8
        return x, None

    def microbatch(self, microbatch):
        """The outputs, and the gradients of the inputs."""
        quiet = microbatch.sync != "always" and state_of(self.model)
        only = microbatch.sync == "replicas_only"
        with tsharded.no_sync(self.model, replicas_only=only) if quiet else nullcontext():
            runs, losses = [], []
            for forward in microbatch.forwards:
                runs.append(run := self.forward(forward))
                if forward.purpose in ("loss", "penalty") and run[1].requires_grad:
                    losses.append(loss_of(run[1]))
                if forward.purpose == "penalty":
                    (slope,) = torch.autograd.grad(losses[-1], run[0], create_graph=True)
                    losses[-1] = losses[-1] + slope.float().square().sum()
            if losses and microbatch.backward == "twice":
                sum(losses).backward(retain_graph=True)
            for loss in losses if microbatch.backward == "each" or not losses else [sum(losses)]:
                loss.backward()
        return [y for _, y in runs if y is not None], [
            x.grad for x, _ in runs if x.grad is not None
        ]
