"""`recompute=True` against training that keeps its activations."""

import copy
import gc
import weakref
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tsharded
from perf.memory import Live
from tests.fp8.support import needs_fp8
from tests.models import WIDTH, Block, Stack, build, loss_of, rows, task_loss
from tests.pairs import slow
from tests.parity import Pair, assert_close, plain_step, sharded, whole
from tests.pool import DEVICE
from tsharded.runtime.all_gather import AllGatherWork

pytestmark = pytest.mark.ranks(2)


def gathers(step):
    step()  # The first step has no prefetch.
    with mock.patch.object(
        AllGatherWork, "launch", autospec=True, side_effect=AllGatherWork.launch
    ) as gather:
        step()
    return gather.call_count


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("name", ["llama", "t5", *slow("gpt2", "vit", "whisper")])
def test_architectures_train_as_unsharded(name):
    pair = Pair(build(name), units="auto", recompute=True)
    pair.train(lambda model, batch: task_loss(name, model, *batch).backward(), steps=2)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp8", marks=needs_fp8)])
def test_dropout_and_low_precision_give_the_same_bits(precision):
    results = []
    for recompute in (False, True):
        model = build("gpt2", hidden=512)
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.3
        tsharded.shard(model, precision=precision, recompute=recompute)
        loss = task_loss("gpt2", model, 0, 0)
        model.eval()  # Too late to matter.
        loss.backward()
        results.append(gradients(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Sandwich(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = Block(), Block(), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(self.second(self.first(x)))


@pytest.mark.each_value
@pytest.mark.both_transports
@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("units", [[Sandwich], [Sandwich, Block]], ids=["flat", "nested"])
def test_each_block_runs_twice_with_no_extra_gather(units, reshard):
    counts = []
    for recompute in (False, True):
        options = {"units": units, "reshard": reshard, "recompute": recompute}
        pair = Pair(Stack(Sandwich(), Sandwich()), **options).train()
        runs = mock.Mock(return_value=None)
        pair.model.blocks[0].first.up.register_forward_hook(runs)
        counts.append(gathers(lambda: loss_of(pair.model(rows())).backward()))  # noqa: B023
        assert runs.call_count == 2 * (1 + recompute)
    assert counts[0] == counts[1]


def test_only_the_blocks_inputs_are_kept_also_of_blocks_too_small_to_be_units():
    model = sharded(Stack(*(Block(hidden=99) for _ in range(8))), units="auto", recompute=True)
    x = torch.randn(1000, WIDTH, device=DEVICE)
    with Live() as live:
        output = model(x)
        assert 9 * x.nbytes < live.bytes() < 13 * x.nbytes  # One hidden layer is 14 of these.
    loss_of(output).backward()


@pytest.mark.cuda
def test_running_statistics_move_once_and_spectral_norms_start_from_the_same_vector():
    def block():
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
        return nn.Sequential(linear, nn.BatchNorm1d(WIDTH), nn.Tanh())

    reference = Stack(block(), block()).to(DEVICE)
    model = sharded(copy.deepcopy(reference), recompute=True)
    for each in (model, reference):
        (loss_of(each(rows(0))) + loss_of(each(rows(1)))).backward()
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
    for name, grad in gradients(model).items():
        assert_close(grad, reference.get_parameter(name).grad, name)


def test_a_cache_is_kept_only_if_asked_for_and_is_filled_once():
    pair = Pair(build("llama"), units="auto", recompute=True)
    tokens = torch.arange(3, 12, device=DEVICE)[None]
    assert pair.model(tokens).past_key_values is None

    def in_two_parts(model, batch):
        cache = model(tokens[:, :4], use_cache=True).past_key_values
        model(tokens[:, 4:], past_key_values=cache, labels=tokens[:, 4:]).loss.backward()
        assert cache.get_seq_length() == 9

    pair.train(in_two_parts, steps=1)
    ours, theirs = (model.eval().generate(tokens, max_new_tokens=3) for model in pair.models)
    assert torch.equal(ours, theirs)


class Noting(Block):
    def forward(self, x, notes):
        notes.append(x.square().mean() * (1 + len(notes)))
        return super().forward(x) * self.norm.weight


def test_a_loss_from_the_side_and_second_order_gradients():
    def step(model, batch):
        notes = []
        output = model(x := batch.x.requires_grad_(), call=lambda block, x: block(x, notes))
        notes[-1].backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss_of(output), x, create_graph=True)
        slope.square().sum().backward()
        assert len(notes) == 2

    Pair(Stack(Noting(), Noting()), recompute=True).train(step, steps=2)


def test_a_forward_without_backward_leaves_nothing():
    model, notes = sharded(Stack(Noting(), Noting()), recompute=True), []
    gc.disable()
    try:
        model(rows(), call=lambda block, x: block(x, notes))
        note = weakref.ref(notes[0].untyped_storage())
        notes = None
        assert note() is None
    finally:
        gc.enable()


def test_a_copy_recomputes_too():
    pair = Pair(Stack(), recompute=True)
    pair.model = copy.deepcopy(pair.model)
    pair.backward(plain_step)
    pair.check_gradients()


def test_what_cannot_be_recomputed_is_named():
    block = nn.Sequential(nn.ELU(inplace=True), nn.Linear(WIDTH, WIDTH))
    with pytest.raises(RuntimeError, match=r"'blocks\.0' changed an input"):
        sharded(Stack(block), recompute=True)(rows())
    with pytest.warns(UserWarning, match="found no blocks"):
        sharded(nn.Linear(3, 3), recompute=True)


@pytest.mark.parametrize("how", ["recompute", "checkpoint", "reentrant"])
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp8", marks=needs_fp8)])
def test_a_forward_inside_gathered_is_rerun_as_it_was_after_the_block(how, precision):
    def call(block, x):
        return block(x) if how == "recompute" else checkpoint(block, x, use_reentrant=how[0] == "r")

    torch.manual_seed(0)
    model = Stack(Block(16, 32), Block(16, 32), width=16)
    plain = sharded(copy.deepcopy(model), precision="bf16")
    sharded(model, precision=precision, recompute=how == "recompute")
    with tsharded.gathered(model):
        loss = loss_of(model(rows(width=16), call=call))
    loss.backward()
    loss_of(plain(rows(width=16))).backward()
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=0, atol=0)


def test_a_rerun_inside_a_rerun_of_a_forward_inside_gathered():
    def step(model, batch):
        with tsharded.gathered(model) if model is pair.model else nullcontext():
            output = model(batch.x, call=partial(checkpoint, use_reentrant=True))
        loss_of(output).backward()

    pair = Pair(Stack(), units=[Block, nn.LayerNorm], recompute=True)
    pair.train(step, steps=2)


def test_a_graph_that_only_one_rank_still_holds_does_not_change_its_gathers():
    kept = []

    def step(model, batch):
        unused = model(batch.x)
        kept.append(unused if batch.rank == 0 else None)
        del unused
        loss = loss_of(model(batch.x))
        for _ in range(2):
            gc.collect()
            loss.backward(retain_graph=True)

    pair = Pair(Stack(Sandwich()), units=[Sandwich, Block], reshard=False, recompute=True)
    pair.train(step, steps=1)
