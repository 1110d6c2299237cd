"""transformers' models train as they do unsharded, and as they do under FSDP2."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import tsharded
from tests.models import ARCHITECTURES, build, task_loss
from tests.pairs import slow
from tests.parity import Pair, assert_close, mean_over_ranks, whole
from tests.pool import DEVICE
from tsharded.params.auto_units import find_blocks

pytestmark = [pytest.mark.both_transports, pytest.mark.each_value]

# `make test` trains all five under SGD, and elsewhere one decoder and one encoder-decoder.
LLAMA_AND_T5 = [name if name in ("llama", "t5") else slow(name)[0] for name in ARCHITECTURES]


def task_step(name, model, batch):
    loss = task_loss(name, model, *batch)
    loss.backward()
    return loss.detach()


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_ten_steps_of_sgd_give_the_unsharded_weights(name):
    pair = Pair(build(name), partial(torch.optim.SGD, lr=0.03), units="auto")
    for _ in range(10):
        pair.backward_on_own_batch(partial(task_step, name))
        pair.step()
    pair.check_weights()
    start = build(name).parameters()
    moves = [(a - b).abs().max() for a, b in zip(start, pair.reference.parameters(), strict=True)]
    assert max(moves) > 5e-3  # Far beyond the tolerance.


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("name", LLAMA_AND_T5)
def test_ten_steps_of_adamw_give_the_unsharded_losses(name):
    pair = Pair(build(name), units="auto")
    pair.optimizers = [
        tsharded.AdamW(pair.model.parameters(), lr=3e-4, max_grad_norm=1.0),
        torch.optim.AdamW(pair.reference.parameters(), lr=3e-4),
    ]
    for step in range(10):
        ours, theirs = pair.backward_on_own_batch(partial(task_step, name))
        assert_close(ours, theirs, f"loss {step}")
        torch.nn.utils.clip_grad_norm_(pair.reference.parameters(), 1.0)
        pair.step()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", LLAMA_AND_T5)
def test_bf16_matches_fsdp2_with_fp32_reduction(name, world):
    ours = build(name)
    theirs = copy.deepcopy(ours)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    mesh = init_device_mesh(DEVICE, (world,))
    for module in [*find_blocks(theirs), theirs]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    tsharded.shard(ours, fuse=False)

    # Once a master differs in its last bit, bf16 can round it the other way, and the runs part.
    # So each step's gradients are compared from the same masters.
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.02)
    # FSDP2 regroups the bf16 sum of the decoder's gradients for the encoder; GPU kernels may too.
    same_order = name not in ("t5", "whisper") and DEVICE == "cpu"
    for step in range(4):
        losses = [task_step(name, model, (step, dist.get_rank())) for model in (ours, theirs)]
        assert_close(*losses, f"loss {step}", tolerance=1e-6)
        optimizer.step()
        for (path, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
            assert (mine.grad is None) == (other.grad is None), path
            if mine.grad is not None:
                tolerance = 1e-6 + (
                    0 if same_order else 2**-5 * whole(other.grad).abs().max().item()
                )
                assert_close(mine.grad.to_local(), other.grad.to_local(), path, tolerance)
            mine.detach().to_local().copy_(other.detach().to_local())
        ours.zero_grad()
        optimizer.zero_grad()


@pytest.mark.ranks(2)
@pytest.mark.skipif(DEVICE == "cuda", reason="attention's backward may sum in any order on a GPU")
def test_bf16_gradients_are_those_of_an_unsharded_bf16_model():
    model, narrow = tsharded.shard(build("t5"), fuse=False), build("t5").bfloat16()
    for each in (model, narrow):
        task_step("t5", each, (0, dist.get_rank()))
    for ours, theirs in zip(model.parameters(), narrow.parameters(), strict=True):
        expected = mean_over_ranks(theirs.grad)
        # The embedding has three uses, whose gradients we add in fp32 and the bf16 model does not.
        tolerance = 2**-7 * expected.abs().max().item() if ours is model.shared.weight else 0
        assert_close(whole(ours.grad), expected, tolerance=tolerance)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resnet_trains_with_its_statistics_in_fp32(precision):
    model = tsharded.shard(build("resnet"), precision=precision)
    optimizer = tsharded.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(8):
        losses.append(mean_over_ranks(task_step("resnet", model, (0, dist.get_rank()))))
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2
    means = [buffer for name, buffer in model.named_buffers() if name.endswith("running_mean")]
    assert {(mean.dtype, bool(mean.any())) for mean in means} == {(torch.float32, True)}


@pytest.mark.ranks(2)
def test_a_resnet_in_fp32_gets_the_unsharded_gradients():
    Pair(build("resnet"), units="auto").train(partial(task_step, "resnet"), steps=1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_of_transformers(reentrant):
    model = build("llama")
    pair = Pair(model, units="auto")
    for model in pair.models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    pair.train(partial(task_step, "llama"), steps=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_generate_when_ranks_want_different_lengths(name):
    pair = Pair(build(name).eval(), units="auto")
    prompt = torch.tensor([[5, 6, 7 + dist.get_rank()]], device=DEVICE)
    options = {"max_new_tokens": 2 + 3 * dist.get_rank(), "do_sample": False}
    ours = pair.model.generate(prompt, **options)
    assert torch.equal(ours, pair.reference.generate(prompt, **options))
    pair.train(partial(task_step, name), steps=1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("precision", ["bf16", *slow("fp32", "fp16")])
def test_the_kernels_train_as_their_twins_do(precision):
    results = []
    for kernels in ("triton", "torch"):
        model = build("llama", layers=1)  # Triton's interpreter takes its time over each tensor.
        # A fused kernel may round an activation the other way than its twin, which 1e-6 would show.
        options = {"precision": precision, "kernels": kernels, "fuse": False}
        tsharded.shard(model, units=model.model.layers, **options)
        optimizer = tsharded.AdamW(model.parameters(), max_grad_norm=0.5)
        loss = task_step("llama", model, (0, dist.get_rank()))
        optimizer.step()
        grads, weights = ([whole(t) for t in tensors] for tensors in _grads_and_weights(model))
        results.append([loss, optimizer.grad_norm, *grads, *weights])
    for ours, twin in zip(*results, strict=True):
        assert_close(ours, twin, tolerance=1e-6)


def _grads_and_weights(model):
    return [param.grad for param in model.parameters()], list(model.parameters())
