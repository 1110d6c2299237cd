"""A sharded model in the hands of accelerate, peft and transformers, with no tsharded.hf."""

import copy
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import tsharded
from tests.hf.support import (
    arguments,
    collate,
    launched,
    sharded_llama,
    texts,
    trainer_for,
    with_lora,
)
from tests.models import build
from tests.parity import Pair, assert_close
from tests.pool import DEVICE

pytestmark = pytest.mark.ranks(2)


def accelerate_loop(model, mixed_precision):
    from accelerate import Accelerator

    accelerator = Accelerator(
        cpu=DEVICE == "cpu", gradient_accumulation_steps=2, mixed_precision=mixed_precision
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    loader = DataLoader(texts(24), batch_size=2, collate_fn=collate)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    figures = []
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            figures.append(loss.item())
            if accelerator.sync_gradients:
                figures.append(accelerator.clip_grad_norm_(model.parameters(), 0.5).item())
            optimizer.step()
            optimizer.zero_grad()
    return torch.tensor(figures)


@pytest.mark.parametrize(("mixed", "tolerance"), [("no", 1e-5), ("bf16", 2e-2), ("fp16", 2e-2)])
def test_an_accelerate_loop_matches_ddp(mixed, tolerance):
    model, reference = sharded_llama("fp32" if mixed == "no" else mixed), build("llama")
    with launched():
        ours, theirs = (accelerate_loop(each, mixed) for each in (model, reference))
    assert len(ours) == 9
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=0)
    for name, weight in tsharded.full_state_dict(model).items():
        assert_close(weight, reference.state_dict()[name], name, tolerance / 10)


def test_accelerate_checks_the_precision_of_an_attached_sharded_model():
    from accelerate import Accelerator

    model = tsharded.shard(torch.nn.Linear(4, 4), precision="bf16")
    model.teacher = tsharded.shard(torch.nn.Linear(4, 4), precision="fp16")
    with launched(), pytest.raises(ValueError, match="sharded in fp16"):
        Accelerator(cpu=DEVICE == "cpu", mixed_precision="bf16").prepare(model)


def test_save_pretrained_is_refused_before_it_writes(tmp_path):
    model = sharded_llama()
    for module in (model, model.model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match=r"tsharded\.export"):
            module.save_pretrained(tmp_path / "no")
    assert not (tmp_path / "no").exists()
    state = tsharded.full_state_dict(model)
    if dist.get_rank() == 0:
        model.save_pretrained(tmp_path, state_dict=dict(state))
        saved = load_file(tmp_path / "model.safetensors")
        assert torch.equal(saved["model.norm.weight"], state["model.norm.weight"])


def test_peft_saves_when_all_ranks_ask_and_does_not_hang_when_one_does(tmp_path):
    model = with_lora(build("llama"))
    expected = model.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight
    tsharded.shard(model)
    if dist.get_rank() == 0:
        with (
            mock.patch("tsharded.hosts.group.RANK0_BARRIER_TIMEOUT", timedelta(seconds=0.1)),
            pytest.raises(RuntimeError, match="on every rank"),
        ):
            model.save_pretrained(tmp_path / "no")
        assert not (tmp_path / "no").exists()
    dist.barrier()
    model.save_pretrained(folder := tmp_path / str(dist.get_rank()))
    saved = load_file(folder / "adapter_model.safetensors")
    key = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"
    assert torch.equal(saved[key], expected.cpu())


@pytest.mark.parametrize("used_before", [False, True])
def test_the_stock_trainer_evaluates_but_stops_before_its_first_step(used_before, tmp_path):
    import transformers

    model = sharded_llama()
    with launched():
        if used_before:
            trainer_for(model, arguments(tmp_path, max_steps=1)).train()
        before = tsharded.full_state_dict(model)
        trainer = trainer_for(model, arguments(tmp_path), transformers.Trainer)
        assert trainer.evaluate()["eval_loss"] > 0
        with pytest.raises(RuntimeError, match=r"Import Trainer from tsharded\.hf"):
            trainer.train()
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=r"import Trainer from tsharded\.hf"):
                trainer.save_model()
            assert not list(tmp_path.iterdir())
    torch.testing.assert_close(tsharded.full_state_dict(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("safetensors", [False, True])
def test_accelerates_own_saves_are_refused_on_every_rank(safetensors, tmp_path):
    from accelerate import Accelerator

    with launched():
        accelerator = Accelerator(cpu=DEVICE == "cpu")
        model = accelerator.prepare(sharded_llama("bf16"))
        with pytest.raises(RuntimeError, match=r"save_state would write.*tsharded\.save"):
            accelerator.save_state(tmp_path, safe_serialization=safetensors)
        with pytest.raises(RuntimeError, match=r"save_model would write.*tsharded\.export"):
            accelerator.save_model(model, tmp_path, safe_serialization=safetensors)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("precision", "mixed", "fix"),
    [
        ("fp16", "no", "mixed_precision='fp16'"),
        ("fp16", "bf16", "precision='bf16' to tsharded"),
        ("bf16", "fp16", "mixed_precision='bf16'"),
        ("fp32", "bf16", "mixed_precision='no'"),
    ],
)
def test_accelerates_precision_must_not_contradict_shards(precision, mixed, fix):
    from accelerate import Accelerator

    with launched():
        accelerator = Accelerator(cpu=DEVICE == "cpu", mixed_precision=mixed)
        model = tsharded.shard(torch.nn.Linear(4, 4), precision=precision)
        model(torch.ones(4, device=DEVICE))  # One that is never prepared may have any precision.
        with pytest.raises(ValueError, match=fix):
            accelerator.prepare(model)


@pytest.mark.each_value
@pytest.mark.parametrize(("name", "lora"), [("llama", False), ("llama", True), ("t5", True)])
@pytest.mark.parametrize("beams", [1, 3])
def test_ranks_finish_generating_at_different_times(name, lora, beams):
    task = "SEQ_2_SEQ_LM" if name == "t5" else "CAUSAL_LM"
    model = with_lora(build(name), task_type=task) if lora else build(name)
    pair, rank = Pair(model.eval(), units="auto"), dist.get_rank()
    prompt = torch.tensor([[5, 6, 7, 8][: 3 + rank]], device=DEVICE)
    options = {"input_ids": prompt, "max_new_tokens": 2 + 3 * rank, "num_beams": beams}
    assert torch.equal(pair.model.generate(**options), pair.reference.generate(**options))
