"""bf16 masters and 8-bit moments, through the runtime and through checkpoints."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh

import tsharded
from perf.memory import Live
from tests.fp8 import support
from tests.models import Block, Stack, loss_of, rows
from tests.optim.low_bit import (
    WIDTH,
    assert_same,
    backward,
    everything,
    network,
    precision,
    small,
    train,
)
from tests.parity import Batch, Pair, assert_close, plain_step, sharded, whole
from tests.pool import DEVICE


@pytest.mark.usefixtures("one_rank_of_eight")
@pytest.mark.both_transports
def test_weights_gradients_and_state_take_at_most_7_2_bytes_a_parameter():
    def run():
        model = Stack(Block(256, 512), Block(256, 520), width=256)
        sharded(model, precision=precision(compute="bf16"))
        optimizer = tsharded.AdamW(model.parameters(), state="8bit")
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(model(rows(width=256))).backward()
            optimizer.step()
        return model, optimizer

    with Live() as live:
        model, _optimizer = run()
    gc.collect()
    assert 7 < live.bytes() / sum(p.to_local().numel() for p in model.parameters()) <= 7.2


@pytest.mark.ranks(3)
@pytest.mark.both_transports
def test_gradients_are_summed_in_fp32_and_rounded_once():
    def build(master):
        torch.manual_seed(0)
        model = Stack(Block(), nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7))).bfloat16()
        return sharded(model, precision=precision(master, "bf16"))

    narrow, wide = build("bf16"), build("fp32")
    for step in range(2):  # The second adds to the first.
        for model in (narrow, wide):
            plain_step(model, Batch(step, dist.get_rank()))
        for (name, ours), theirs in zip(narrow.named_parameters(), wide.parameters(), strict=True):
            assert ours.dtype == (torch.float32 if "blocks.1.1" in name else torch.bfloat16)
            assert_same(ours.grad.to_local(), theirs.grad.to_local().to(ours.dtype))
            theirs.grad = ours.grad.float().clone()


@pytest.mark.ranks(2)
def test_the_kernels_take_the_step_that_their_twins_take():
    results = []
    for kernels in ("triton", "torch"):
        torch.manual_seed(0)
        model = sharded(nn.Linear(WIDTH, 16), precision=precision(), kernels=kernels)
        optimizer = tsharded.AdamW(model.parameters(), lr=0.1, state="8bit", max_grad_norm=0.01)
        train(model, optimizer, [0])
        results.append([tensor.to_local() for tensor in model.parameters()])
    torch.testing.assert_close(*results)


@pytest.mark.ranks(2)
def test_no_sync_keeps_its_sums_in_fp32():
    model = sharded(nn.Linear(1, 2, bias=False), precision=precision())
    with tsharded.no_sync(model):
        for value in (256, 1, 1, 1):
            model(torch.full((1,), float(value), device=DEVICE)).sum().backward()
    model(torch.ones(1, device=DEVICE)).sum().backward()
    assert whole(model.weight.grad).tolist() == [[260], [260]]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("master", "state"), [("bf16", "8bit"), ("bf16", "fp32"), ("fp32", "8bit")]
)
def test_each_combination_follows_unsharded_adamw(master, state):
    pair = Pair(network(), precision=precision(master))
    first, settings = tsharded.full_state_dict(pair.model), {"lr": 1e-2, "eps": 1e-4}
    pair.optimizers = [
        tsharded.AdamW(pair.model.parameters(), **settings, state=state, max_grad_norm=0.2),
        torch.optim.AdamW(pair.reference.parameters(), **settings),
    ]
    for _ in range(3):
        pair.backward(backward)
        norm = torch.nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.2)
        pair.step()
        assert pair.optimizers[0].grad_norm.item() == pytest.approx(norm.item(), rel=0.05)
    ours, theirs = (
        torch.cat([(state[name].cpu().float() - first[name]).flatten() for name in first])
        for state in (tsharded.full_state_dict(pair.model), pair.reference.state_dict())
    )
    assert (ours - theirs).norm() < 0.06 * theirs.norm()


@support.needs_fp8
@pytest.mark.ranks(2)
def test_it_trains_in_fp8():
    changes = []
    for master, state in [("fp32", "fp32"), ("bf16", "8bit")]:
        torch.manual_seed(0)
        model = support.stack().bfloat16()
        sharded(model, precision=tsharded.Precision(master=master, fp8="tensorwise"))
        optimizer, losses = tsharded.AdamW(model.parameters(), lr=1e-3, state=state), []
        for _ in range(4):
            losses.append(loss_of(model(rows(0, dist.get_rank(), support.WIDTH))))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        changes.append((losses[0] - losses[-1]).item())
    assert 0 < changes[1] == pytest.approx(changes[0], rel=0.1)


@pytest.mark.ranks(2)
def test_a_run_resumes_bit_for_bit(tmp_path):
    train(*(straight := small()), range(2))
    tsharded.save(tmp_path, *straight)
    tsharded.load(tmp_path, *(resumed := small()))
    for run in (straight, resumed):
        train(*run, range(2, 4))
    assert_same(everything(*resumed), everything(*straight))


@pytest.mark.ranks(3)
def test_three_ranks_load_what_two_saved_and_take_the_same_step(tmp_path):
    def step(model, optimizer):
        """The same gradients on any ranks."""
        for param in model.parameters():
            param.grad = torch.sin(param.detach().float() * 100).sign().to(param.dtype) / 64
        optimizer.step()
        return everything(model, optimizer)

    two, seen = DeviceMesh(DEVICE, [0, 1]), []
    if dist.get_rank() < 2:
        train(*(run := small(mesh=two)), range(2))
        tsharded.save(tmp_path, *run)
        run[1].max_grad_norm = None
        seen = [everything(*run), step(*run)]
    dist.barrier()
    tsharded.load(tmp_path, *(run := small()))
    run[1].max_grad_norm = None
    for actual, expected in zip([everything(*run), step(*run)], seen, strict=False):
        assert_same(actual, expected)
    gains = [None] * 3
    dist.all_gather_object(gains, run[1].state[run[0].gain]["correction"].to_local().item())
    assert len(set(gains)) == 1


@pytest.mark.ranks(2)
def test_loading_converts_between_formats():
    model, _ = small("fp32")
    train(model, stock := torch.optim.AdamW(model.parameters()), range(2))
    coded, wide = (tsharded.AdamW(model.parameters(), state=state) for state in ("8bit", "fp32"))
    coded.load_state_dict(stock.state_dict())
    assert coded.state[model.stem.weight]["exp_avg_codes"].dtype == torch.uint8
    wide.load_state_dict(coded.state_dict())
    for param in model.parameters():
        assert wide.state[param].keys() == stock.state[param].keys()
        for name in ("exp_avg", "exp_avg_sq"):
            actual, expected = (whole(each.state[param][name]) for each in (wide, stock))
            assert_close(actual, expected, name, tolerance=expected.abs().max() / 31)

    stock.load_state_dict(coded.state_dict())
    with pytest.raises(RuntimeError, match="given the 8-bit state"):
        stock.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("order", [1, -1])
def test_a_checkpoint_loads_under_other_masters(order, tmp_path):
    saver, loader = [small("fp32", "fp32"), small("bf16", "8bit")][::order]
    train(*saver, range(2))
    tsharded.save(tmp_path, *saver)
    tsharded.load(tmp_path, *loader)
    assert ("correction" in loader[1].state[loader[0].gain]) == (order == 1)
    for run in (saver, loader):
        train(*run, [2])
    assert_close(*(whole(model.stem.weight).float() for model, _ in (saver, loader)), "", 4e-3)


@pytest.mark.usefixtures("one_rank_of_eight")
def test_state_that_does_not_fit_is_refused_and_loses_nothing():
    train(*(run := small()), [0])
    model, optimizer = run
    before = dict(optimizer.state[model.gain])
    for change, message in [
        (lambda state: state.pop("exp_avg_scales"), "'stem.weight' is not AdamW's"),
        (lambda state: state.update(correction=torch.ones(5)), r"has shape \[5\], not \[3, 20\]"),
    ]:
        change((saved := copy.deepcopy(optimizer.state_dict()))["state"][1])
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
    assert all(optimizer.state[model.gain][name] is value for name, value in before.items())
    assert copy.deepcopy(optimizer)._in_8_bits


@pytest.mark.usefixtures("one_rank_of_eight")
def test_an_optimizer_that_would_lose_small_updates_is_refused():
    model, ours = small()
    train(model, ours, [0])
    before = model.stem.weight.to_local().clone()
    with pytest.raises(RuntimeError, match="has a bf16 master, so SGD would lose"):
        train(model, torch.optim.SGD(model.parameters()), [1])
    assert torch.equal(model.stem.weight.to_local(), before)
    train(model, torch.optim.SGD([{"params": model.parameters(), "kahan_sum": True}], lr=1), [1])
    assert not torch.equal(model.stem.weight.to_local(), before)


@pytest.mark.usefixtures("one_rank_of_eight")
def test_a_parameter_that_is_unfrozen_gets_a_bf16_master():
    model = network()
    model.stem.requires_grad_(False)
    sharded(model, precision=precision())
    assert model.stem.weight.dtype == torch.float32
    backward(model.requires_grad_(True), Batch(0, 0))
    assert model.stem.weight.grad.dtype == torch.bfloat16


@pytest.mark.cpu
@pytest.mark.usefixtures("one_rank_of_eight")
def test_a_step_runs_on_fake_tensors():
    mesh = DeviceMesh("cpu", list(range(8)))
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = tsharded.shard(nn.Linear(2**16, 2**16), precision=precision(), mesh=mesh)
        optimizer = tsharded.AdamW(model.parameters(), state="8bit", max_grad_norm=1.0)
        for param in model.parameters():
            param.grad = torch.empty_like(param)
        optimizer.step()
    assert optimizer.state[model.weight]["exp_avg_scales"].shape == (2**16, 2**11)


def test_fp16_is_refused_with_bf16_masters():
    with pytest.raises(ValueError, match="GradScaler"):
        precision(compute="fp16")
    with pytest.raises(ValueError, match="master='fp16' is not supported"):
        precision(master="fp16")
