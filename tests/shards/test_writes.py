"""A write to a weight or a gradient has the effect that it has unsharded, or is refused."""

import copy
import io
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import tsharded
from tests.fp8 import support as fp8
from tests.models import WIDTH, Block, Stack, loss_of, rows
from tests.parity import Pair, assert_close, sharded, whole
from tests.pool import DEVICE
from tsharded._compat import _collectives

pytestmark = pytest.mark.ranks(3)


def like(tensor, seed=0):
    """Small fp32 values that are the same on every rank."""
    values = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
    return values.to(DEVICE) * 1e-3


def some(count=WIDTH):
    return (torch.arange(count) % 3 == 1).to(DEVICE)


def at(*indices):
    return torch.tensor(indices, device=DEVICE)


def scale_rows(tensor):
    tensor[2:6] *= 0.999


def add_by_mask(tensor):
    tensor[some()] += 1e-4


def assign_data(tensor):
    tensor.data = tensor.data * 0.999 + 1e-4


def edit_a_copy(tensor):
    new = tensor.data.clone()
    new[1:5] = 0.123
    new += like(tensor)
    tensor.data.copy_(new)


def perturb_and_restore(tensor):
    backup = tensor.clone()
    tensor.add_(1)
    tensor.copy_(backup)


EDITS = {
    "all": lambda t: t.mul_(0.999),
    "rows": lambda t: t[1:6].zero_(),
    "rows of data": lambda t: t.data[4].fill_(0.123),
    "data of rows": lambda t: t[4].data.add_(1e-4),
    "element": lambda t: t.detach()[5, 2].fill_(0.123),
    "view of a view": lambda t: t.t()[1:3, 2:][0].mul_(0.999),
    "column": lambda t: t[:, 1].add_(like(t)[0]),
    "diagonal": lambda t: t.fill_diagonal_(0.123),
    "triangle": lambda t: t.tril_(),
    "slice assignment": lambda t: t.__setitem__(slice(2, 5), like(t)[:3]),
    "index assignment": lambda t: t.__setitem__(at(0, 6), 0.123),
    "mask assignment": lambda t: t.__setitem__(like(t) > 0, 0.123),
    "row from another rank": lambda t: t.__setitem__(0, t[6]),
    "index_add": lambda t: t.index_add_(0, at(6, 1), like(t)[:2]),
    "masked_fill": lambda t: t.masked_fill_(some()[:, None], 0.123),
    "row mask": lambda t: t.mul_(some()[:, None]),
    "plain tensor": lambda t: t.copy_(like(t)),
    "out": lambda t: torch.add(t.data, like(t), out=t.data),
    "foreach": lambda t: torch._foreach_add_([t.data], [like(t)]),
    "foreach on rows": lambda t: torch._foreach_mul_([t.data[2:5]], 0.999),
    "init": lambda t: nn.init.constant_(t[3], 0.123),
    **{
        edit.__name__: edit
        for edit in (scale_rows, add_by_mask, assign_data, edit_a_copy, perturb_and_restore)
    },
}


@pytest.mark.cuda
@pytest.mark.parametrize("place", ["master", "gradient", "gathered"])
@torch.no_grad()
def test_an_edit_is_as_exact_as_the_master(place):
    model = sharded(nn.Linear(WIDTH, WIDTH), precision="bf16")
    with torch.enable_grad():
        loss_of(model(rows(0, dist.get_rank()))).backward()

    def read():
        return model.weight.grad if place == "gradient" else model.weight

    for name, edit in EDITS.items():
        read().copy_(1000 * like(read(), seed=1))
        edit(expected := 1000 * like(read(), seed=1))
        with tsharded.gathered(model) if place == "gathered" else nullcontext():
            edit(read())
            if place == "gathered":
                assert read().dtype == torch.bfloat16
                assert_close(read().float(), expected, name, tolerance=0.03)
        assert_close(whole(read()), expected, name, tolerance=1e-6)


def test_a_view_shows_its_own_edit_and_a_rank_may_have_no_rows():
    model = sharded(nn.Linear(WIDTH, 2))
    expected = whole(model.weight)
    for weight in (model.weight.data, expected):
        (row := weight[1]).mul_(2).add_(like(row))
        weight.mul_(some())
    assert_close(whole(model.weight), expected)
    (row := model.weight.data[0]).fill_(3)
    assert whole(row).tolist() == [3] * WIDTH


@pytest.mark.parametrize("inside", [False, True])
def test_a_random_edit_is_drawn_once(inside):
    model = sharded(nn.Linear(WIDTH, WIDTH), precision="bf16")
    expected = whole(model.weight)
    torch.manual_seed(1)
    nn.init.normal_(expected[2:])
    torch.manual_seed(1)
    with tsharded.gathered(model) if inside else nullcontext():
        nn.init.normal_(model.weight.data[2:])
    assert torch.equal(whole(model.weight), expected)


def test_hooks_mask_and_edit_gradients():
    def by_rows(grad):
        grad = grad.clone()
        grad[:4] = 0
        return grad

    def first_row(param):
        param.grad[0].zero_()

    pair = Pair(Stack())
    for model in pair.models:
        model.stem.weight.register_hook(lambda grad: some()[:, None] * grad)
        model.stem.bias.register_hook(lambda grad: torch.where(some(), grad, 0))
        model.blocks[0].down.weight.register_hook(by_rows)
        model.blocks[1].down.bias.register_hook(lambda _: torch.zeros(WIDTH, device=DEVICE))
        model.head.weight.register_post_accumulate_grad_hook(first_row)
    pair.train(steps=2)


def test_gradients_meet_plain_tensors():
    pair = Pair(Stack())
    pair.backward()
    totals = []
    for model in pair.models:
        totals.append(total := like(model.stem.weight))
        total += model.stem.weight.grad.square()
        model.stem.bias.grad = like(model.stem.bias)
        model.head.weight.grad = model.head.weight.grad * some()
    assert_close(*totals)
    pair.check_gradients()


def test_an_edit_of_a_gradient_that_no_sync_holds_is_refused():
    pair = Pair(Stack())
    with tsharded.no_sync(pair.model):
        loss_of(pair.model(rows())).backward()
    weight = pair.model.stem.weight
    for name in ("all", "rows", "foreach"):
        with pytest.raises(RuntimeError, match=r"'stem\.weight' has not been reduced"):
            EDITS[name](weight.grad)
    for param in pair.model.parameters():
        param.grad.data.zero_()
    pair.train(steps=1)


def test_a_backup_from_an_earlier_block_restores_all_bits():
    model = sharded(nn.Linear(WIDTH, WIDTH), precision="bf16")
    expected = whole(model.weight)
    with tsharded.gathered(model):
        backup = model.weight.data.clone()
        model.weight.data.add_(1)
        torch.save(model.state_dict(), file := io.BytesIO())
    assert b"tsharded" not in file.getvalue()
    assert type(backup) is torch.Tensor
    with tsharded.gathered(model):
        model.weight.data = backup
    assert torch.equal(whole(model.weight), expected)


def test_a_write_to_a_master_shows_in_its_gathered_weight():
    model = sharded(nn.Linear(WIDTH, WIDTH), precision="bf16")
    master, expected = model.weight, 2 * whole(model.weight)
    with tsharded.gathered(model):
        shown = model.weight.data
        master.data.mul_(2)
        assert torch.equal(shown, expected.bfloat16())
    assert torch.equal(whole(master), expected)


def test_writes_that_cannot_be_replayed_are_refused():
    model = sharded(nn.Linear(WIDTH, WIDTH), precision="bf16")
    expected = whole(model.weight)
    with (
        pytest.raises(RuntimeError, match=r"'weight' is gathered in torch\.bfloat16.*`\.data`"),
        tsharded.gathered(model),
        torch.no_grad(),
    ):
        torch._foreach_mul_([kept := model.weight], 0.999)
    with pytest.raises(RuntimeError, match="'weight' is no longer gathered"):
        kept.data.zero_()
    assert torch.equal(whole(model.weight), expected)


AVERAGES = {
    "in place": lambda old, new, m: [t.mul_(m).add_(s, alpha=1 - m) for t, s in zip(old, new)],  # noqa: B905
    "foreach": lambda old, new, m: torch._foreach_lerp_([t.data for t in old], new, 1 - m),
    "formula": lambda old, new, m: [
        setattr(t, "data", t.data * m + s.data * (1 - m)) for t, s in zip(old, new, strict=True)
    ],
}


class Distilled(nn.Module):
    def __init__(self, average, momentum):
        super().__init__()
        self.student, self.teacher = Stack(Block()), Stack(Block()).requires_grad_(False)
        self.average, self.momentum = average, momentum

    def forward(self, x):
        guess = self.student(x)
        with torch.no_grad():
            old, new = list(self.teacher.parameters()), list(self.student.parameters())
            AVERAGES[self.average](old, new, self.momentum)
            return guess, self.teacher(x)


@pytest.mark.parametrize(
    ("average", "momentum", "options"),
    [
        *((average, 0.999, {}) for average in AVERAGES),
        ("in place", 0.5, {}),
        pytest.param("foreach", 0.5, {"offload": True}, marks=pytest.mark.cuda),
    ],
)
def test_a_forward_moves_a_teacher(average, momentum, options):
    pair = Pair(Distilled(average, momentum), precision="bf16", units=[Block], **options)
    for step in range(3):  # All but the first prefetch the teacher's block before it moves.
        ours, theirs = (model(rows(step))[1].float() for model in pair.models)
        assert_close(ours, theirs, tolerance=0.02)
    pair.check_weights(tolerance=1e-6)


def test_recompute_makes_a_write_once():
    class Decaying(Block):
        def forward(self, x):
            self.up.weight.data.mul_(0.9)
            return super().forward(x)

    pair = Pair(Stack(Decaying(), Block()), recompute=True)
    for model in pair.models:
        loss_of(model(rows())).backward()
    pair.check_gradients()
    pair.check_weights()


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.neg_())


class Shift(nn.Module):
    def __init__(self, add):
        super().__init__()
        self.offset, self.add = nn.Parameter(torch.randn(6, 16)), add

    def forward(self, x):
        return self.add(x, self.offset)


def sent_by(function):
    """The gradients that `function` sends directly, as they are when it has ended."""
    with mock.patch.object(
        _collectives, "all_to_all_each", wraps=_collectives.all_to_all_each
    ) as send:
        function()
    return [tensor for call in send.call_args_list for tensor in call.args[1][:-1]]


@pytest.mark.parametrize("shift", ["add", "view", "inside"])
def test_a_backward_that_works_in_place_changes_no_other_gradient(shift):
    add = {
        "add": torch.add,
        "view": lambda x, offset: torch.add(x, offset.view(-1).view(6, 16)),
        "inside": lambda x, offset: Reverse.apply(x) + offset,
    }[shift]
    model = sharded(Shift(add), transport="direct")
    x = like(model.offset).requires_grad_()
    given = x if shift == "inside" else Reverse.apply(x)
    (sent,) = sent_by((model(given) * x.detach()).sum().backward)
    assert torch.equal(sent, x)


def test_the_usual_gradients_are_sent_without_a_copy():
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.randn(48, 48) for _ in range(4))

        def forward(self, x):
            first, second, *others = self.weights
            for weight in self.weights:
                weight.register_hook(lambda grad: made.append(grad.data_ptr()))
            x = nn.functional.linear(x * first, second)
            return nn.functional.linear(x, torch.cat(others))

    model, made = sharded(Joined(), transport="direct"), []
    sent = sent_by(model(torch.ones(48, 48, device=DEVICE)).sum().backward)
    assert sorted(tensor.data_ptr() for tensor in sent) == sorted(made)


class Terms(nn.Module):
    """The gradient of its weight is 256 + 1 + 1 + 1 + 1, which bf16 cannot add up in that order."""

    def __init__(self, tied):
        super().__init__()
        self.weight, self.tied = nn.Parameter(torch.ones(3)), tied
        for index in range(4 * tied):
            setattr(self, f"tied{index}", self.weight)

    def forward(self, x, factors=(1, 1, 1, 1, 256), reentrant=False):
        def term(x, factor):
            return x * self.weight * factor

        if reentrant:
            return sum(
                checkpoint(term, x, factor, use_reentrant=True).float() for factor in factors
            )
        return sum(term(x, factor).float() for factor in factors)


@pytest.mark.parametrize("uses", ["calls", "microbatches", "no_sync", "reentrant", "tied"])
def test_gradients_are_summed_in_fp32(uses):
    if uses == "tied" and torch.__version__ < "2.14":
        return  # It cannot be told what to sum in.
    model = sharded(Terms(uses == "tied"), precision="bf16")
    x = torch.ones(3, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    if uses == "calls":
        sum(model(x, [factor]) for factor in (1, 1, 1, 1, 256)).sum().backward()
    elif uses in ("reentrant", "tied"):
        model(x, reentrant=uses == "reentrant").sum().backward()
    else:
        for index, factor in enumerate((256, 1, 1, 1, 1)):
            with tsharded.no_sync(model) if uses == "no_sync" and index < 4 else nullcontext():
                model(x, [factor]).sum().backward()
    assert_close(whole(model.weight.grad), torch.full((3,), 260.0), tolerance=1e-3)


def test_a_conversion_is_refused_before_it_changes_anything():
    model = Stack(nn.BatchNorm1d(WIDTH, affine=False), Block())
    pair = Pair(model, units=[Block])
    for convert in (
        model.bfloat16,
        model.blocks.half,
        copy.deepcopy(model).double,
        lambda: nn.Sequential(model).to(DEVICE, torch.bfloat16),
    ):
        with pytest.raises(RuntimeError, match=r"cannot convert '.*weight'.*precision="):
            convert()
    assert model.blocks[0].running_mean.dtype == torch.float32
    pair.check_weights(tolerance=0)


def test_a_weight_that_is_read_after_it_was_freed():
    class Leaky(Block):
        def forward(self, x):
            weight = self.up.weight
            kept[:] = weight, weight.t(), weight[1], weight.detach(), weight.data
            return super().forward(x)

    pair, kept = Pair(Stack(Block(), Leaky())), []
    loss = loss_of(pair.model(rows()))
    for tensor in kept:
        assert tensor.shape[-1] in (WIDTH, 11)
        with pytest.raises(RuntimeError, match=r"'blocks\.1\.up\.weight' was read after it was"):
            torch.cat([tensor, tensor])
    loss.backward()
    loss_of(pair.reference(rows())).backward()
    pair.check_gradients()


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.randn(size)) for size in ((8, WIDTH), WIDTH))

    def forward(self, x):
        x = x @ self.weight.t() @ self.weight[:8].view(8, WIDTH) @ self.weight.T @ self.weight
        return self.bias * (x + self.bias) * self.bias.float() + self.bias.detach()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_methods_that_watch_for_writes_compile(precision):
    torch.compiler.reset()
    model = sharded(Stack(Viewing()), precision=precision)
    expected = model(rows())
    model.blocks[0].compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(output := model(rows()), expected)
    loss_of(output).backward()

    product = torch.compile(lambda x, w: (x * w).sin(), backend="aot_eager", fullgraph=True)
    with tsharded.gathered(model):
        weight = model.stem.weight
        for view in (weight.t(), weight.data):
            assert torch.equal(product(weight, view), (weight * view).sin())


@fp8.needs_fp8
@pytest.mark.slow
def test_a_write_in_a_forward_renews_fp8_scales():
    def grow(block, x):
        block.down.weight.data.mul_(4)
        return block(x)

    pair = Pair(fp8.stack(), precision="fp8")
    for _ in range(2):  # The second forward prefetches.
        ours, theirs = (model(rows(width=fp8.WIDTH), call=grow) for model in pair.models)
        assert fp8.error(ours, theirs) < 0.2
    pair.check_weights()


class Shrinking(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.5)
        return super().forward(x)


@pytest.mark.ranks(2)
def test_a_write_through_data_in_compiled_code_is_refused():
    model = tsharded.shard(nn.Sequential(Shrinking(4, 4)).to(DEVICE), units=[Shrinking])
    before = tsharded.full_state_dict(model)["0.weight"]
    model[0].compile(backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"'0\.weight' is gathered in .* compiled code"):
        model(torch.ones(1, 4))
    assert torch.equal(tsharded.full_state_dict(model)["0.weight"], before)


@pytest.mark.ranks(2)
def test_a_hook_sees_what_no_sync_kept_for_a_unit_that_the_last_backward_misses():
    model = sharded(Stack())
    weight = model.blocks[1].up.weight
    zeros = torch.zeros(weight.shape, device=DEVICE)
    weight.register_hook(lambda grad: None if grad is None else grad * zeros + 1)
    with tsharded.no_sync(model):
        loss_of(model(rows())).backward()
    loss_of(model(rows(), order=[0, 2])).backward()
    assert torch.equal(whole(weight.grad), torch.ones(weight.shape, device=DEVICE))
