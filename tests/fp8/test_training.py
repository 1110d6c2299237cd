"""Whole models in fp8: the promises of `shard` still hold."""

import copy
import gc
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tsharded
from perf.memory import Live
from tests.fp8.references import rounded_weight, with_rowwise_layers
from tests.fp8.support import RECIPES, WIDTH, error, in_fp8, needs_fp8, recipes_with_only, stack
from tests.hooks.autograd_uses import USES
from tests.models import Block, Stack, build, loss_of, rows, task_loss
from tests.parity import Batch, Pair, mean_over_ranks, whole
from tests.pool import DEVICE

pytestmark = [needs_fp8, pytest.mark.ranks(2), pytest.mark.both_transports, pytest.mark.each_value]


def gradients(model):
    grads = [param.grad for param in model.parameters() if param.grad is not None]
    return torch.cat([(g if type(g) is torch.Tensor else whole(g)).flatten() for g in grads])


def assert_each_gradient_is_near_fp32s(pair, limit):
    """Compares each tensor on its own, so that a wrong bias does not hide behind the weights."""
    ours = dict(pair.model.named_parameters())
    theirs = {name: param.grad for name, param in pair.reference.named_parameters()}
    largest = max(grad.norm() for grad in theirs.values() if grad is not None)
    errors = {}
    for name, expected in theirs.items():
        assert (ours[name].grad is None) == (expected is None), name
        if expected is None:
            continue
        actual = whole(ours[name].grad)
        if expected.norm() < 1e-6 * largest:  # Zero but for rounding, as for the keys' bias.
            assert actual.norm() < 1e-3 * largest, name
        else:
            errors[name] = error(actual, expected)
    assert {name: value for name, value in errors.items() if not value < limit} == {}


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "vit", "whisper"])
@pytest.mark.parametrize("precision", RECIPES)
def test_architectures_match_fp32_within_fp8_error(precision, name):
    pair = Pair(build(name, hidden=416), precision=precision, units="auto")
    heads = {"lm_head", "classifier", "proj_out"}
    assert len(kept := set(tsharded.bf16_layers(pair.model))) == 1
    assert kept < heads

    def step(model, batch):
        loss = task_loss(name, model, *batch)
        loss.backward()
        return loss.item()

    ours, theirs = pair.backward(step)
    assert ours == pytest.approx(theirs[dist.get_rank()], rel=0.02)
    assert 0.01 < error(*map(gradients, pair.models)) < (0.25 if name == "t5" else 0.12)
    # The tokens' terms nearly cancel in some biases of Whisper's cross-attention: 23% is left.
    assert_each_gradient_is_near_fp32s(pair, {"t5": 0.35, "whisper": 0.3}.get(name, 0.2))


class WideBatch(Batch):
    @property
    def x(self):
        return rows(self.step, self.rank, WIDTH)


@pytest.mark.cuda
@pytest.mark.skipif(DEVICE == "cpu", reason="`test_layers.py` compares the interpreted kernels")
@pytest.mark.parametrize("precision", RECIPES)
def test_compiled_kernels_give_their_twins_gradients(precision):
    original = Stack(Block(WIDTH, 144), width=WIDTH)
    pair = Pair(copy.deepcopy(original), precision=precision, kernels="triton")
    pair.backward(lambda model, batch: loss_of(model(WideBatch(*batch).x)).backward())
    assert 0.01 < error(*map(gradients, pair.models)) < 0.15

    twin = in_fp8(original, precision, kernels="torch")
    loss_of(twin(rows(0, dist.get_rank(), WIDTH))).backward()
    for ours, theirs in zip(pair.model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.grad.to_local(), theirs.grad.to_local())


class Bf16Batch(WideBatch):
    @property
    def x(self):
        return super().x.bfloat16()


@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("name", USES)
def test_every_use_of_autograd(name, reshard):
    """The reference rounds as fp8 does. Against fp32, a tensor here would be 10% off or more."""
    masters = stack()
    model = in_fp8(copy.deepcopy(masters), "fp8-rowwise", reshard=reshard)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    # On a CPU most are equal, but the reference adds up several gradients in bf16. A GPU's forward
    # accumulates in fewer bits, after which the two models round some values differently.
    limit = 0.02 if DEVICE == "cpu" else 0.2
    for step in range(2):
        masters.load_state_dict({path: whole(param) for path, param in model.named_parameters()})
        reference = with_rowwise_layers(masters, keep="head")
        for each in (model, reference):
            USES[name](each, Bf16Batch(step, dist.get_rank()))
        errors = {}
        for path, theirs in reference.named_parameters():
            ours = model.get_parameter(path)
            assert (ours.grad is None) == (theirs.grad is None), path
            if theirs.grad is not None:
                errors[path] = error(whole(ours.grad), mean_over_ranks(theirs.grad))
        assert {path: value for path, value in errors.items() if not value < limit} == {}
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("precision", RECIPES)
def test_second_order_gradients_of_one_layer(precision):
    def second_order(layer):
        x = rows(width=WIDTH).bfloat16().to(layer.bias.dtype).requires_grad_()
        total = (layer(x) * rows(1, width=WIDTH)).sum()
        for_x, for_weight = torch.autograd.grad(total, (x, layer.weight), create_graph=True)
        for_weight = for_weight if type(for_weight) is torch.Tensor else for_weight.full_tensor()
        (for_x.square().sum() + for_weight.square().sum()).backward()
        return x.grad, gradients(layer)[: WIDTH * WIDTH]

    layer = nn.Linear(WIDTH, WIDTH).to(DEVICE)
    expected = second_order(copy.deepcopy(layer))
    assert max(map(error, second_order(in_fp8(layer, precision)), expected)) < 0.05


@pytest.mark.parametrize(
    ("how", "tokens"),
    [
        ("reentrant", 64),
        ("saving", 64),
        ("saving", 150),
        ("selective", 150),
        ("on_cpu", 150),
        ("kept", 64),
    ],
)
@pytest.mark.parametrize("precision", RECIPES)
def test_what_is_saved_or_recomputed_changes_no_bit(precision, tokens, how):
    def call(block, x):
        if how == "selective":
            keep = [torch.ops.aten._scaled_mm.default]
            contexts = partial(create_selective_checkpoint_contexts, keep)
            return checkpoint(block, x, use_reentrant=False, context_fn=contexts)
        if how == "on_cpu":
            with torch.autograd.graph.save_on_cpu(pin_memory=True):
                return block(x)
        return block(x) if how == "kept" else checkpoint(block, x, use_reentrant=how == "reentrant")

    plain, other = stack(), stack()
    other.load_state_dict(plain.state_dict())
    in_fp8(plain, precision), in_fp8(other, precision, reshard=how != "kept")
    x = torch.randn(tokens, WIDTH, device=DEVICE)
    for _ in range(2):
        loss_of(plain(x)).backward()
        loss_of(other(x, call=call)).backward()
    assert torch.equal(gradients(plain), gradients(other))


def saved_by(layer, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = layer(x)
    return output, [tensor for tensor in saved if tensor.numel() >= x.numel()]


@pytest.mark.parametrize("precision", RECIPES)
def test_a_frozen_layer_saves_nothing_and_can_be_unfrozen(precision):
    layer = nn.Linear(WIDTH, 32).bfloat16().requires_grad_(False)
    expected = rounded_weight(layer.weight, precision).sum(0).expand(64, -1)
    x = torch.randn(64, WIDTH, device=DEVICE, requires_grad=True)
    output, saved = saved_by(in_fp8(layer, precision), x)
    output.sum().backward()
    assert (saved, layer.weight.grad, layer.weight.dtype) == ([], None, torch.bfloat16)
    assert error(x.grad, expected) < 0.01

    output, saved = saved_by(layer.requires_grad_(), x)
    output.sum().backward()
    assert [(tensor.dtype, tensor.numel()) for tensor in saved] == [
        (torch.float8_e4m3fn, x.numel())
    ]
    assert error(whole(layer.weight.grad), x.sum(0).expand(32, -1)) < 0.05


def test_checkpoints_are_those_of_a_bf16_run(tmp_path):
    import transformers

    original = build("gpt2", hidden=416)
    model = tsharded.shard(copy.deepcopy(original), precision="fp8")
    task_loss("gpt2", model, 0, 0).backward()
    assert [type(m) for m in model.modules()] == [type(m) for m in original.modules()]
    tsharded.export(tmp_path, model)
    exported = transformers.GPT2LMHeadModel.from_pretrained(tmp_path).state_dict()
    for state in (tsharded.full_state_dict(model), exported):
        torch.testing.assert_close(state, original.cpu().state_dict(), rtol=0, atol=0)


def test_gathered_gives_bf16_weights_and_keeps_edits():
    pair = Pair(stack(), precision="fp8")
    with tsharded.gathered(pair.model), torch.no_grad():
        assert torch.equal(pair.model.stem.weight, pair.reference.stem.weight.bfloat16())
        assert error(*(model(rows(width=WIDTH)) for model in pair.models)) < 0.02
        for model in pair.models:
            model.stem.weight[5] = 3
    pair.check_weights()
    assert error(*(model(rows(width=WIDTH)) for model in pair.models)) < 0.1


class Reader(Block):
    def forward(self, x):
        assert (self.up.weight.dtype, self.up.weight.shape) == (x.dtype, (144, WIDTH))
        return x + self.down(F.linear(x, self.up.weight).tanh())


def test_a_weight_read_without_its_layer_is_right_and_warns():
    pair = Pair(Stack(Reader(WIDTH, 144), width=WIDTH), precision="fp8-rowwise")
    with pytest.warns(UserWarning, match=r"'blocks\.0\.up\.weight' is gathered in fp8"):
        pair.backward(lambda model, batch: loss_of(model(WideBatch(*batch).x)).backward())
    ours, theirs = (model.blocks[0].up.weight.grad for model in pair.models)
    assert error(whole(ours), theirs) < 0.1


@pytest.mark.parametrize("part", [..., 0])
def test_a_forward_that_edits_an_fp8_weight_is_refused(part):
    def edit(layer, args):
        layer.weight.data[part].zero_()

    model = in_fp8(stack())
    expected = model(rows(width=WIDTH))
    with (
        model.blocks[1].up.register_forward_pre_hook(edit),
        warnings.catch_warnings(action="ignore"),
        pytest.raises(RuntimeError, match=r"'blocks\.1\.up\.weight'.*cannot edit it"),
    ):
        model(rows(width=WIDTH))
    assert torch.equal(model(rows(width=WIDTH)), expected)


def test_a_step_between_forward_and_backward_is_refused():
    model = in_fp8(Stack(nn.Linear(WIDTH, WIDTH), width=WIDTH))
    loss = loss_of(model(rows(width=WIDTH)))
    loss.backward(retain_graph=True)
    tsharded.AdamW(model.blocks.parameters()).step()
    with pytest.raises(RuntimeError, match=r"'blocks\.0\.weight'.*modified by an inplace"):
        loss.backward()


def test_copying_generating_and_autocast():
    model = tsharded.shard(build("llama", hidden=416).eval(), precision="fp8")
    tokens = torch.tensor([[5, 6, 7]], device=DEVICE)
    logits = model(tokens).logits
    assert torch.equal(copy.deepcopy(model)(tokens).logits, logits)
    with torch.inference_mode():
        generated = model.generate(tokens, max_new_tokens=2, do_sample=False)
    assert generated[0, 3] == logits[0, -1].argmax()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert error(model(tokens).logits, logits) < 0.05


@pytest.mark.parametrize("precision", recipes_with_only("fp8"))
def test_nothing_outlives_a_step_even_without_the_garbage_collector(precision):
    model, sizes = in_fp8(stack(), precision), []
    gc.disable()
    try:
        with Live() as live:
            for _ in range(3):
                loss_of(model(rows(width=WIDTH))).backward()
                with torch.no_grad():
                    model(rows(width=WIDTH))
                model.zero_grad()
                sizes.append(live.bytes())
    finally:
        gc.enable()
    # The scales stay. One gathered weight would be more.
    assert sizes[0] == sizes[2] < WIDTH * 144 + 4 * sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("precision", ["bf16", *RECIPES])
def test_an_edit_inside_gathered_counts_at_once_within_a_forward(precision):
    def run(model, lend):
        def call(block, x):
            with lend(block), torch.no_grad():
                block.down.weight.mul_(4)
            return block(x)

        return model(rows(width=WIDTH), call=call)

    pair = Pair(stack(), precision=precision)
    for _ in range(2):  # The second forward prefetches.
        assert error(run(pair.model, tsharded.gathered), run(pair.reference, nullcontext)) < 0.2


def test_a_forward_on_one_rank_between_forward_and_backward():
    pair = Pair(stack(), precision="fp8")

    def step(model, batch):
        loss = loss_of(model(WideBatch(*batch).x))
        with tsharded.gathered(model) if model is pair.model else nullcontext(), torch.no_grad():
            if batch.rank == 0:
                model(rows(width=WIDTH))
        loss.backward()

    pair.backward(step)
    assert error(*map(gradients, pair.models)) < 0.15
    assert_each_gradient_is_near_fp32s(pair, 0.2)


def test_lora_on_a_frozen_base_trains_and_generates():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, init_lora_weights=False)
    pair = Pair(
        peft.get_peft_model(build("llama", hidden=416), config), precision="fp8", units="auto"
    )
    pair.backward(lambda model, batch: task_loss("llama", model, *batch).backward())
    assert error(*map(gradients, pair.models)) < 0.15
    assert_each_gradient_is_near_fp32s(pair, 0.2)
    tokens = torch.tensor([[5, 6, 7]], device=DEVICE)
    generated = pair.model.generate(input_ids=tokens, max_new_tokens=1, do_sample=False)
    assert generated[0, 3] == pair.model(tokens).logits[0, -1].argmax()
