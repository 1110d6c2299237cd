"""Our AdamW and clipping, and torch's own optimizers, clipping and GradScaler."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_tensor

import tsharded
from tests.models import Block, Stack, loss_of, rows
from tests.parity import Batch, Pair, assert_close, plain_step, sharded, whole
from tests.pool import DEVICE

pytestmark = [pytest.mark.both_transports, pytest.mark.each_value]

STOCK = {
    "adamw": partial(torch.optim.AdamW, eps=1e-4),
    "adamw foreach": partial(torch.optim.AdamW, eps=1e-4, foreach=True),
    "adamw fused": partial(torch.optim.AdamW, eps=1e-4, fused=True),
    "rmsprop": partial(torch.optim.RMSprop, eps=1e-2),
    "adagrad": partial(torch.optim.Adagrad, eps=1e-2),
}


def groups(model):
    matrices = [param for param in model.parameters() if param.ndim > 1]
    vectors = [param for param in model.parameters() if param.ndim == 1]
    return [{"params": matrices}, {"params": vectors, "lr": 3e-2, "weight_decay": 0.0}]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", STOCK)
def test_stock_optimizers(name):
    Pair(Stack(), STOCK[name]).train()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_adamw_with_groups_a_schedule_clipping_and_an_idle_block(kernels):
    pair = Pair(Stack(), kernels=kernels)
    settings = {"lr": 1e-2, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.1}
    pair.optimizers = [
        tsharded.AdamW(groups(pair.model), **settings, max_grad_norm=0.2),
        torch.optim.AdamW(groups(pair.reference), **settings),
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in pair.optimizers]
    for order in ([0, 1, 2], [0, 2], [0, 1, 2]):
        pair.backward(lambda model, batch, order=order: loss_of(model(batch.x, order)).backward())
        norm = torch.nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.2)
        pair.step()
        assert norm > 0.2
        assert_close(pair.optimizers[0].grad_norm, norm)
        for schedule in schedules:
            schedule.step()
    pair.check_weights()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("max_norm", [0.1, 1e3])
@pytest.mark.parametrize("clip", ["ours", "stock"])
def test_clipping(clip, max_norm):
    pair = Pair(Stack())
    pair.backward()
    if clip == "ours":
        norm = tsharded.clip_grad_norm_(pair.model, max_norm)
        assert type(norm) is torch.Tensor
    else:
        norm = whole(torch.nn.utils.clip_grad_norm_(pair.model.parameters(), max_norm))
    assert_close(norm, torch.nn.utils.clip_grad_norm_(pair.reference.parameters(), max_norm))
    pair.check_gradients()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_one_ranks_bad_element_makes_every_rank_skip_the_step(kernels):
    model = sharded(Stack(Block()), kernels=kernels)
    optimizer, before = tsharded.AdamW(model.parameters()), tsharded.full_state_dict(model)
    plain_step(model, Batch(0, dist.get_rank()))
    if dist.get_rank() == 1:
        model.stem.bias.grad.to_local()[0] = math.nan
    optimizer.step()
    assert optimizer.grad_norm.isnan()
    torch.testing.assert_close(tsharded.full_state_dict(model), before, rtol=0, atol=0)
    assert all(state["step"] == 0 for state in optimizer.state.values())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("optimizer", [tsharded.AdamW, torch.optim.AdamW], ids=["ours", "stock"])
def test_fp16_with_a_grad_scaler(optimizer, unscale_first):
    pair = Pair(Stack(), partial(optimizer, lr=1e-2, eps=1e-2), precision="fp16")
    scaler, scales = torch.amp.GradScaler(DEVICE, init_scale=2.0**10), []
    for step in range(4):
        # In step 1, only one rank overflows.
        boost = 1e6 if (step, dist.get_rank()) == (1, 2) else 1
        scaler.scale(boost * loss_of(pair.model(rows(step, dist.get_rank())))).backward()
        if unscale_first:
            scaler.unscale_(pair.optimizers[0])
        scaler.step(pair.optimizers[0])
        scaler.update()
        scales.append(scaler.get_scale())
        pair.model.zero_grad()
        if step != 1:
            for rank in range(3):
                (loss_of(pair.reference(rows(step, rank))) / 3).backward()
            pair.optimizers[1].step()
            pair.reference.zero_grad()
    assert scales == [1024, 512, 512, 512]
    pair.check_weights(tolerance=5e-4)  # The weights have moved by up to 3e-2.


@pytest.mark.ranks(2)
@pytest.mark.parametrize("order", [1, -1], ids=["to torch", "from torch"])
def test_state_moves_between_our_adamw_and_torchs(order):
    first, second = [tsharded.AdamW, torch.optim.AdamW][::order]
    pair = Pair(Stack())
    pair.optimizers = [
        first(pair.model.parameters(), eps=1e-4),
        torch.optim.AdamW(pair.reference.parameters(), eps=1e-4),
    ]
    pair.train(steps=2)
    state = copy.deepcopy(pair.optimizers[0].state_dict())
    pair.optimizers[0] = second(pair.model.parameters())
    pair.optimizers[0].load_state_dict(state)
    pair.train(steps=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1.0}, "lr=-1.0 is out of range"),
        ({"betas": (0.9, 1.0)}, "beta2=1.0 is out of range"),
        ({"eps": math.nan}, "eps=nan is out of range"),
        ({"max_grad_norm": 0}, "max_grad_norm=0 would erase"),
        ({"state": "4bit"}, "state='4bit' is not supported"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tsharded.AdamW(Stack().parameters(), **options)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_state_that_is_replaced_between_steps_is_used(kernels):
    def reset(optimizer):
        for state in optimizer.state.values():
            state["exp_avg"] = torch.zeros_like(state["exp_avg"])

    pair = Pair(Stack(Block()), kernels=kernels)
    kinds = (tsharded.AdamW, torch.optim.AdamW)
    models = zip(kinds, pair.models, strict=True)
    pair.optimizers = [kind(model.parameters(), lr=1e-2, eps=1e-2) for kind, model in models]
    for change in (reset, lambda optimizer: optimizer.state.clear(), reset):
        pair.train(steps=1)
        for optimizer in pair.optimizers:
            change(optimizer)


@pytest.mark.ranks(1)
def test_state_that_the_kernels_cannot_take_is_converted():
    changes = {
        "dtype": lambda state: {"exp_avg": state["exp_avg"].double()},
        "strides": lambda state: {"exp_avg_sq": state["exp_avg_sq"].t().contiguous().t()},
        "count": lambda state: {"step": int(state["step"])},
    }
    ours, theirs = (torch.nn.Parameter(torch.ones(3, 5, device=DEVICE)) for _ in range(2))
    optimizer, reference = tsharded.AdamW([ours]), torch.optim.AdamW([theirs])
    for name, change in [*changes.items(), ("last", lambda state: {})]:
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.clone()
        optimizer.step()
        reference.step()
        torch.testing.assert_close(ours, theirs, msg=name)
        optimizer.state[ours].update(change(optimizer.state[ours]))


@pytest.mark.ranks(3)
def test_muon_orthogonalises_whole_matrices():
    def muon(params):
        return torch.optim.Muon([param for param in params if param.ndim == 2], lr=0.02)

    pair = Pair(Stack(Block(hidden=11), Block(hidden=5)), muon)
    before = copy.deepcopy(pair.reference.state_dict())
    for _ in range(3):
        # A tiny batch's gradients lack full rank, and Muon would magnify the rounding in the rest.
        for ours, theirs in zip(*(model.parameters() for model in pair.models), strict=True):
            theirs.grad = torch.randn_like(theirs)
            ours.grad = distribute_tensor(theirs.grad.clone(), ours.device_mesh, ours.placements)
        pair.step()
    state = tsharded.full_state_dict(pair.model)
    for name, param in pair.reference.named_parameters():
        ours, theirs = state[name] - before[name].cpu(), (param - before[name]).cpu()
        # Its iteration is in bf16. Orthogonalising each shard alone would be off by 50% or more.
        assert (ours - theirs).norm() <= 0.05 * theirs.norm(), name
