"""Every way of using autograd gives the gradients of the unsharded model."""

import contextlib
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import tsharded
from tests.hooks.autograd_uses import USES
from tests.models import WIDTH, Block, Stack, loss_of, rows
from tests.parity import Pair, assert_close, mean_over_ranks, plain_step, sharded, whole
from tests.pool import DEVICE

pytestmark = [pytest.mark.ranks(3), pytest.mark.both_transports, pytest.mark.each_value]


either_reshard = pytest.mark.parametrize("reshard", [True, False])


@pytest.mark.pairwise
@either_reshard
@pytest.mark.parametrize("use", USES)
def test_use(use, reshard):
    Pair(Stack(), reshard=reshard).train(USES[use])


class Recomputing(Block):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        hidden = checkpoint(lambda x: self.up(self.norm(x)), x, use_reentrant=self.reentrant)
        return x + self.down(hidden.tanh())


@either_reshard
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_inside_a_unit(reentrant, reshard):
    Pair(Stack(Recomputing(reentrant), Recomputing(reentrant)), reshard=reshard).train()


@either_reshard
def test_units_inside_units(reshard):
    model = Stack()
    units = [*model.blocks, model.blocks[0].up, model.blocks[1].norm, model.head]
    Pair(model, units=units, reshard=reshard).train()


def test_an_auxiliary_loss_left_on_a_module():
    class Penalised(Block):
        def forward(self, x):
            output = super().forward(x)
            self.penalty = (self.up.weight * self.up.weight).mean()
            return output

    def step(model, batch):
        (loss_of(model(batch.x)) + model.blocks[-1].penalty).backward()

    Pair(Stack(Block(), Penalised())).train(step)


def test_a_unit_that_returns_its_weight():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(9, WIDTH))

        def forward(self, x):
            return self.table[: len(x)]

    def step(model, batch):
        loss_of(model(batch.x, call=lambda block, x: x * block(x))).backward()

    Pair(Stack(Table(), Block())).train(step)


@pytest.mark.cuda
def test_parameters_that_only_some_ranks_use():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.choice = nn.ModuleList(Block() for _ in range(3)), None

        def forward(self, x):
            return x.sin() if self.choice is None else self.experts[self.choice](x)

    def step(model, batch):
        model.blocks[1].choice = [None, 0, batch.step % 2][batch.rank % 3]
        plain_step(model, batch)

    Pair(Stack(Block(), Routed(), Block())).train(step)


@either_reshard
def test_freezing_and_unfreezing_between_steps(reshard):
    def step(model, batch):
        for index, part in enumerate([model.stem, *model.blocks, model.blocks[0].up]):
            part.requires_grad_((index + batch.step) % 3 == 0)
        plain_step(model, batch)

    model = Stack()
    model.blocks[1].requires_grad_(False)
    Pair(model, reshard=reshard).train(step, steps=4)


def test_autograd_grad_gives_mean_gradients_and_leaves_grad_alone():
    def gradients(model, batch):
        return torch.autograd.grad(loss_of(model(batch.x)), list(model.parameters()))

    pair = Pair(Stack())
    ours, theirs = pair.backward(gradients)
    for mine, *others in zip(ours, *theirs, strict=True):
        assert_close(whole(mine), torch.stack(others).mean(0))
    assert all(param.grad is None for param in pair.model.parameters())


def test_second_order_gradients_of_the_parameters(world):
    def penalise(model, loss):
        grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        wholes = [grad.full_tensor() if model is pair.model else grad for grad in grads]
        sum(grad.square().sum() for grad in wholes).backward()

    pair = Pair(Stack())
    penalise(pair.model, loss_of(pair.model(rows(0, dist.get_rank()))))
    losses = [loss_of(pair.reference(rows(0, rank))) for rank in range(world)]
    penalise(pair.reference, sum(losses) / world)
    pair.check_gradients()


@pytest.mark.parametrize("retained", [False, True])
def test_a_checkpoint_around_units_that_a_second_order_backward_is_done_with(retained):
    def step(model, batch):
        x = batch.x.requires_grad_()
        output = model(x, [0, 0, 1], call=partial(checkpoint, use_reentrant=False))
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        loss = loss_of(output) + slope.square().mean()
        if retained:
            loss.backward(retain_graph=True)
        loss.backward()

    Pair(Stack(), units=[nn.Linear, nn.LayerNorm]).train(step)


def test_hooks_on_parameters_see_reduced_gradients():
    model, seen = Stack(), []
    model.blocks[1].up.weight.register_hook(lambda grad: grad * 3)
    pair = Pair(model)
    pair.reference.blocks[1].up.weight.register_hook(lambda grad: grad * 3)
    model.head.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    pair.backward()
    pair.check_gradients()
    assert len(seen) == 1
    assert_close(whole(seen[0]), pair.reference.head.weight.grad)


def test_a_step_between_forward_and_backward_is_an_error_as_it_is_unsharded():
    model = sharded(Stack())
    optimizer = tsharded.AdamW(model.parameters())
    loss = loss_of(model(rows()))
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@either_reshard
@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_training_goes_on_after_an_error(error, where, reshard):
    def fail(*_):
        raise error

    def hook(module, args, output):
        fail() if where == "forward" else output.register_hook(fail)

    pair = Pair(Stack(), reshard=reshard).train(steps=1)
    masters = list(pair.model.parameters())
    with pair.model.blocks[1].up.register_forward_hook(hook), pytest.raises(error):
        loss_of(pair.model(rows())).backward()
    assert all(a is b for a, b in zip(pair.model.parameters(), masters, strict=True))
    pair.model.zero_grad()
    pair.train()


def test_an_outer_autocast():
    def step(model, batch):
        with torch.autocast(DEVICE, torch.bfloat16):
            output = model(batch.x)
        assert output.dtype == torch.bfloat16
        loss_of(output).backward()
        return output

    pair = Pair(Stack())
    ours, theirs = pair.backward(step)
    assert torch.equal(ours, theirs[dist.get_rank()])
    pair.check_gradients()


def test_a_student_and_a_teacher_sharded_apart():
    student, teacher = Pair(Stack()), Pair(Stack().requires_grad_(False))

    def step(model, batch):
        judge = teacher.model if model is student.model else teacher.reference
        loss = loss_of(judge(model.blocks[0](batch.x)) - model(batch.x))
        loss.backward()
        return loss

    ours, theirs = student.backward(step)
    assert_close(mean_over_ranks(ours), torch.stack(theirs).mean().detach())
    student.check_gradients()


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.spread = (
            nn.Parameter(torch.randn(WIDTH, WIDTH)),
            nn.Parameter(torch.ones(WIDTH)),
        )

    def forward(self, x):
        return torch.distributions.Normal(x @ self.matrix / 4, self.spread)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_unit_that_returns_an_object_with_a_weight_in_it(frozen):
    def step(model, batch):
        loss_of(model(batch.x, call=lambda block, x: block(x).log_prob(x).tanh())).backward()

    Pair(Stack(Policy().requires_grad_(not frozen), Policy())).train(step)


@pytest.mark.cuda
def test_backward_stays_on_the_thread_that_numbered_the_graph_and_no_other_does():
    model = sharded(Stack())
    threads = set()

    def forward():
        x = rows().requires_grad_()
        x.register_hook(lambda _: threads.add(threading.get_ident()))
        return x, loss_of(model(x))

    x, first = forward()
    _, second = forward()
    (slope,) = torch.autograd.grad(first, x, create_graph=True)
    second.backward(retain_graph=True)
    second.backward()
    (first + slope.square().sum()).backward()
    assert threads == {threading.get_ident()}
    assert torch.autograd.is_multithreading_enabled()

    forward()  # Its graph is dropped.
    assert torch.autograd.is_multithreading_enabled()
    with torch.no_grad():
        model(rows())
    assert torch.autograd.is_multithreading_enabled()
    loss_of(checkpoint(model, x, use_reentrant=True)).backward()
    assert torch.autograd.is_multithreading_enabled()
    with torch.autograd.set_multithreading_enabled(False):
        forward()[1].backward()
        assert not torch.autograd.is_multithreading_enabled()


def test_a_recomputation_sees_the_attributes_that_a_parameter_has_now():
    class Gained(Block):
        def forward(self, x):
            def part(x):
                return (super(Gained, self).forward(x) * self.up.weight.gain).tanh()

            return checkpoint(part, x, use_reentrant=False)

    def step(model, batch):
        model.blocks[0].up.weight.gain = 1.0 + batch.step
        plain_step(model, batch)

    Pair(Stack(Gained())).train(step)


class Finished(nn.Module):
    """Returns its last block's output as it is, or with a last touch."""

    def __init__(self):
        super().__init__()
        self.blocks, self.gain = nn.ModuleList([Block(), Block()]), nn.Parameter(torch.ones(()))

    def forward(self, x, touch):
        x = self.blocks[1](self.blocks[0](x * self.gain))
        return x * self.gain if touch else x


def test_ranks_may_differ_in_what_a_unit_does_after_the_last_unit_inside_it():
    def step(model, batch):
        loss_of(model(batch.x, call=lambda block, x: block(x, batch.rank == 1))).backward()

    Pair(Stack(Finished()), units=[Finished, Block]).train(step)


class Skipped(Block):
    def forward(self, x, skip):
        return x.sin() if skip else super().forward(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_some_ranks_use_a_units_parameters_inside_gathered(reentrant):
    def step(model, batch):
        def call(block, x):
            return checkpoint(block, x, batch.rank == 1, use_reentrant=reentrant)

        with tsharded.gathered(model) if model is pair.model else contextlib.nullcontext():
            loss = loss_of(model(batch.x, call=call))
        loss.backward()

    pair = Pair(Stack(Skipped(), Skipped()))
    pair.train(step, steps=1)
