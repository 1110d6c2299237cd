"""`linear_cross_entropy`, against `F.cross_entropy` on the logits of an unsharded model."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import tsharded
from tests.fp8.support import needs_fp8
from tests.fused.losses import CHUNK, small_chunks, watching_logits
from tests.models import Block, generator
from tests.pairs import slow
from tests.parity import Batch, Pair, assert_close, assert_shard_close, whole
from tests.pool import DEVICE
from tsharded import linear_cross_entropy
from tsharded.hooks.module import state_of
from tsharded.params import auto_units

WIDTH = 16
VOCABULARY = 37


class Model(nn.Module):
    """Sharded, it uses the fused loss, and otherwise torch's."""

    def __init__(self, tied=False, bias=True, vocabulary=VOCABULARY, width=WIDTH):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.5)
        self.blocks = nn.ModuleList([Block(width, 24), Block(width, 24)])
        self.head = nn.Linear(width, vocabulary, bias=bias)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, labels=None, **options):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden if labels is None else self.loss(hidden, labels, **options)

    def loss(self, hidden, labels, **options):
        function = linear_cross_entropy if state_of(self) else plain
        return function(hidden, self.head, labels, **options)


def plain(hidden, head, labels, scale=1.0, softcap=None, **options):
    logits = head(hidden).float() * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(logits.transpose(1, 2), labels, **options)


def data(batch, ignore_index=-100):
    """Ranks have different numbers of tokens."""
    shape = (2, 2, 6 + batch.rank)
    tokens, labels = torch.randint(VOCABULARY, shape, generator=generator(*batch)).to(DEVICE)
    labels[0, :2] = ignore_index
    return tokens, labels


def pair_of(model, **options):
    is_tied = model.head.weight is model.embedding.weight
    return Pair(model, units=[Block] if is_tied else [Block, model.head], **options)


def compare(pair, loss_of):
    """Check the losses and every gradient. Returns what was seen of the sharded model's logits."""
    seen = []

    def step(model, batch):
        with watching_logits(VOCABULARY) as shapes:
            loss = loss_of(model, batch)
            weights = torch.linspace(-1, 2, loss.numel(), device=DEVICE).view(loss.shape)
            (0.1 * loss * weights).sum().backward()
        seen.append(shapes)
        return loss.detach()

    ours, theirs = pair.backward(step)
    torch.testing.assert_close(ours, theirs[dist.get_rank()], equal_nan=True, rtol=1e-5, atol=1e-5)
    pair.check_gradients()
    pair.step()
    return seen[0]


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("reduction", "tied", "inside", "options"),
    [
        ("mean", False, True, {"softcap": 2.0, "scale": 1.5}),
        ("mean", True, False, {"ignore_index": 3}),
        ("sum", True, True, {"scale": 0.25}),
        ("none", False, False, {"softcap": 3.0}),
        ("none", True, True, {}),
    ],
)
def test_the_loss_and_gradients_are_torchs_without_all_logits(reduction, tied, inside, options):
    def loss_of(model, batch):
        tokens, labels = data(batch, options.get("ignore_index", -100))
        if inside:
            return model(tokens, labels, reduction=reduction, **options)
        return model.loss(model(tokens), labels, reduction=reduction, **options)

    pair = pair_of(Model(tied))
    for _ in range(2):
        seen = compare(pair, loss_of)
        assert seen.tokens == CHUNK
        assert seen.matmuls == 3 * (4 if reduction == "none" else 3)  # There are three chunks.


@pytest.mark.ranks(2)
@pytest.mark.parametrize("frozen", ["head", "hidden"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_what_is_frozen_costs_no_matmul(frozen, reduction):
    model = Model().requires_grad_(frozen == "head")
    model.head.requires_grad_(frozen != "head")
    seen = compare(pair_of(model), lambda model, batch: model(*data(batch), reduction=reduction))
    assert seen.matmuls == 3 * (3 if reduction == "none" else 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd_only_the_logits_are_computed(mode):
    pair = pair_of(Model())
    batch = data(Batch(0, dist.get_rank()))
    with mode(), watching_logits(VOCABULARY) as seen:
        loss = pair.model(*batch)
    assert (seen.matmuls, seen.tokens) == (3, CHUNK)
    assert_close(loss, pair.reference(*batch).detach())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tokens", [0, 6])
def test_a_rank_with_nothing_to_predict_leaves_the_gradients_finite(tokens):
    def loss_of(model, batch):
        inputs, labels = data(batch)
        if batch.rank == 0:
            return model(inputs[:, :tokens], torch.full_like(labels[:, :tokens], -100))
        return model(inputs, labels)

    compare(pair_of(Model()), loss_of)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options", [{"offload": True}, *slow({"reshard": False}, {"recompute": True})]
)
def test_backward_can_run_twice(options):
    def step(model, batch):
        loss = model(*data(batch))
        loss *= 0.5  # As Trainer does.
        loss.backward(retain_graph=True)
        (3 * loss).backward()

    with small_chunks():
        pair_of(Model(), **options).train(step, steps=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("tied", "reduction"), [(False, "mean"), (True, "sum"), (False, "none")])
def test_second_order_gradients(tied, reduction):
    def loss_of(model, batch):
        tokens, labels = data(batch)
        hidden = model(tokens)
        loss = model.loss(hidden, labels, reduction=reduction, softcap=3.0).sum()
        (slope,) = torch.autograd.grad(loss, hidden, create_graph=True)
        return loss + slope.square().sum()

    compare(pair_of(Model(tied)), loss_of)


@pytest.mark.ranks(2)
def test_a_head_that_is_a_unit_is_gathered_once_and_freed_before_backward():
    sizes = {"VOCABULARY_ELEMENTS": 1, "MIN_ELEMENTS": 1}
    with mock.patch.multiple(auto_units, **sizes):
        pair = Pair(Model(), units="auto")
    state = state_of(pair.model.head)
    (unit,) = state.needs
    assert unit.path == "head"
    runtime = state.runtime

    def loss_of(model, batch):
        loss = model(*data(batch))
        assert not any(each.untyped_storage().nbytes() for each in runtime.cache.memory())
        return loss

    with mock.patch.object(runtime, "unshard", wraps=runtime.unshard) as unshard:
        compare(pair, loss_of)
    assert [call.args[0] for call in unshard.call_args_list].count(unit) == 1


def errors_against_fp32(precision, loss_scale=1.0, vocabulary=VOCABULARY, width=WIDTH):
    """Each tensor's error with the fused loss, and with torch's in the same precision."""
    reference = Model(vocabulary=vocabulary, width=width).to(DEVICE)
    tokens, labels = torch.randint(vocabulary, (2, 4, 80)).to(DEVICE)
    expected = reference(tokens, labels)
    expected.backward()
    errors = []
    for function in (linear_cross_entropy, plain):
        model = tsharded.shard(copy.deepcopy(reference), precision=precision)
        model.zero_grad()
        with mock.patch("tsharded.fused.loss.chunks.CHUNK_TOKENS", 16):
            loss = function(model(tokens), model.head, labels)
        (loss * loss_scale).backward()
        assert_close(loss.detach(), expected.detach(), tolerance=5e-3)
        grads = {name: whole(param.grad) / loss_scale for name, param in model.named_parameters()}
        exact = dict(reference.named_parameters())
        errors.append({name: (grads[name] - exact[name].grad).norm() for name in grads})
    return errors


@pytest.mark.cuda
@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("precision", "loss_scale", "vocabulary"),
    [
        ("bf16", 1.0, 301),
        ("fp16", 2.0**16, 301),
        (tsharded.Precision(keep_fp32="head"), 1.0, 301),
    ],
)
def test_16_bits_are_as_exact_over_twenty_chunks_as_one_matmul(precision, loss_scale, vocabulary):
    fused, unfused = errors_against_fp32(precision, loss_scale, vocabulary)
    for name, error in fused.items():
        assert error <= 1.25 * unfused[name], name


@needs_fp8
@pytest.mark.cuda
@pytest.mark.ranks(1)
@pytest.mark.parametrize("recipe", ["rowwise", *slow("tensorwise", "blockwise")])
def test_a_head_in_fp8_is_chunked_in_fp8(recipe):
    precision = tsharded.Precision(fp8=recipe, fp8_include="head")
    fused, unfused = errors_against_fp32(precision, vocabulary=256, width=128)
    in_bf16, _ = errors_against_fp32("bf16", vocabulary=256, width=128)
    assert fused["head.weight"] > 2 * in_bf16["head.weight"]
    for name, error in fused.items():
        assert error <= 1.25 * unfused[name], name


def test_fp16_keeps_probabilities_that_only_the_loss_scale_makes_visible():
    head = nn.Linear(1, 3, bias=False, device=DEVICE, dtype=torch.float16)
    with torch.no_grad():
        head.weight.copy_(torch.tensor([[20.0], [0.0], [20.0]]))
    hidden = torch.ones(1, 1, device=DEVICE, dtype=torch.float16)
    loss = linear_cross_entropy(hidden, head, torch.tensor([0], device=DEVICE))
    (loss * 2**16).backward()
    expected = torch.tensor([20.0, 0.0, 20.0]).softmax(0)[1].item() * 2**16
    assert head.weight.grad[1].item() == pytest.approx(expected, rel=0.01)


@pytest.mark.ranks(2)
def test_a_hook_on_the_head_is_honoured():
    pair = pair_of(Model())
    for model in pair.models:
        model.head.register_forward_hook(lambda _, __, logits: logits.square())
    compare(pair, lambda model, batch: model(*data(batch), softcap=2.0))


@pytest.mark.ranks(2)
def test_a_head_that_tensor_parallelism_splits():
    mesh = init_device_mesh(DEVICE, (1, 2), mesh_dim_names=("dp", "tp"))
    reference = Model(vocabulary=38).to(DEVICE)
    batch = data(Batch(0, 0))
    reference(*batch).backward()

    def split(**options):
        model = copy.deepcopy(reference)
        model.zero_grad()
        parallelize_module(model.head, mesh["tp"], ColwiseParallel(**options))
        return tsharded.shard(model, precision="fp32", mesh=mesh["dp"])

    for model in (split(output_layouts=Replicate()), split(use_local_output=False)):
        model(*batch).backward()
        for name, param in reference.named_parameters():
            assert_shard_close(model.get_parameter(name).grad, param.grad, name)
    with pytest.raises(ValueError, match="only this rank's part of the vocabulary"):
        split()(*batch)


@pytest.mark.ranks(1)
def test_a_step_between_forward_and_backward_is_refused():
    pair = pair_of(Model())
    hidden = torch.randn(2, 6, WIDTH, device=DEVICE, requires_grad=True)
    losses = pair.model.loss(hidden, data(Batch(0, 0))[1], reduction="none")
    with torch.no_grad():
        pair.model.head.weight.add_(1)
    with pytest.raises(RuntimeError, match=r"'head\.weight' is needed for a gradient"):
        losses.sum().backward()


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"labels": torch.tensor([0, 5])}, RuntimeError, "neither from 0 to 4"),
        ({"labels": torch.tensor([0, -1])}, RuntimeError, "ignore_index=-100"),
        ({"labels": torch.tensor([0])}, ValueError, "one label for each"),
        ({"labels": torch.zeros(2)}, TypeError, "tensor of integers"),
        ({"head": torch.zeros(5, 3)}, TypeError, "the layer itself"),
        ({"reduction": "avg"}, ValueError, "'mean', 'sum', 'none'"),
        ({"scale": torch.ones(())}, ValueError, "multiply `hidden`"),
        ({"softcap": 0}, ValueError, "above 0"),
    ],
)
def test_bad_arguments_are_named(changes, error, words):
    good = {"hidden": torch.ones(2, 3), "head": nn.Linear(3, 5), "labels": torch.tensor([0, 1])}
    with pytest.raises(error, match=words):
        linear_cross_entropy(**good | changes)
