"""Trainer's checkpoints: what they hold, and resuming from them."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tsharded
from tests.hf.support import arguments, launched, logged, sharded_llama, trainer_for, with_lora
from tests.models import build
from tests.parity import assert_close
from tests.pool import DEVICE
from tests.ranks import on_first

TOKENS = torch.tensor([[4, 5, 6]], device=DEVICE)


def train(folder, model=None, resume=None, extra=None, **options):
    options = {"save_strategy": "steps", "save_steps": 2} | options
    with launched():
        model = sharded_llama() if model is None else model
        trainer = trainer_for(model, arguments(folder, **options), **extra or {})
        trainer.train(resume_from_checkpoint=resume)
    return trainer


def assert_same_weights(first, second):
    for (name, one), other in zip(first.items(), second.values(), strict=True):
        assert torch.equal(one, other), name


def with_dropout(kind):
    model = build("llama")
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.2
    model = with_lora(model, lora_dropout=0.2) if kind == "lora" else model
    return tsharded.shard(model, precision="fp16" if kind == "fp16" else "fp32")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "step"),
    [pytest.param("fp32", 2, marks=pytest.mark.slow), ("fp32", 3), ("lora", 2), ("fp16", 2)],
)
def test_resuming_is_bit_for_bit(tmp_path, kind, step):
    """Step 3 ends an epoch, which Trainer resumes from by another path."""
    options = {"save_steps": step, "fp16": kind == "fp16", "warmup_steps": 2}
    whole = train(tmp_path / "whole", with_dropout(kind), **options)
    checkpoint = str(tmp_path / "whole" / f"checkpoint-{step}")
    resumed = train(tmp_path / "resumed", with_dropout(kind), checkpoint, **options)
    for key in ("loss", "grad_norm", "learning_rate"):
        assert torch.equal(logged(resumed, key), logged(whole, key))
    assert_same_weights(*(tsharded.full_state_dict(run.model) for run in (resumed, whole)))
    if kind == "fp16":
        assert resumed.accelerator.scaler.state_dict() == whole.accelerator.scaler.state_dict()


@pytest.mark.ranks(2)
def test_a_scheduler_that_follows_a_metric_resumes(tmp_path):
    options = {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}
    options |= {"lr_scheduler_kwargs": {"patience": 1, "threshold": 0.5}}
    options |= {"eval_strategy": "steps", "eval_steps": 1}
    whole = train(tmp_path / "a", **options)
    resumed = train(tmp_path / "b", resume=str(tmp_path / "a/checkpoint-2"), **options)
    rates = logged(whole, "learning_rate")
    assert rates[3] < rates[2]
    assert torch.equal(logged(resumed, "learning_rate"), rates)


def train_and_record(folder, resume=None):
    trainer = train(folder, resume=resume, max_steps=5)
    if dist.get_rank() == 0:
        torch.save(logged(trainer, "loss"), folder / "losses.pt")


def test_resuming_on_another_number_of_ranks(tmp_path, run_on):
    run_on(2, train_and_record, folder=tmp_path / "2")
    for world in (1, 3):
        checkpoint = str(tmp_path / "2" / "checkpoint-2")
        run_on(world, train_and_record, folder=tmp_path / str(world), resume=checkpoint)
        losses = [torch.load(tmp_path / str(n) / "losses.pt") for n in (world, 2)]
        assert_close(*losses)


@pytest.mark.ranks(2)
def test_old_checkpoints_go_and_from_pretrained_opens_the_rest(tmp_path):
    import transformers

    trainer = train(tmp_path, save_steps=1, save_total_limit=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-3", "checkpoint-4"]
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_same_weights(opened.state_dict(), tsharded.full_state_dict(trainer.model))


@pytest.mark.ranks(2)
def test_save_model_writes_the_adapter_and_the_tokenizer(tmp_path, tokenizer):
    import peft
    import transformers

    model = tsharded.shard(with_lora(build("llama")), precision="fp32")
    with launched():
        trainer = trainer_for(model, arguments(tmp_path, max_steps=2), processing_class=tokenizer)
        trainer.train()
        trainer.save_model(tmp_path / "final")
    opened = peft.PeftModel.from_pretrained(build("llama"), tmp_path / "final")
    assert_close(opened(input_ids=TOKENS).logits, model(input_ids=TOKENS).logits)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "final")("hi") == tokenizer("hi")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_is_loaded_at_the_end_with_all_its_bits(tmp_path, save_only_model):
    model, states = tsharded.shard(build("llama").bfloat16(), precision="fp32"), []

    def metrics(_):
        states.append(tsharded.full_state_dict(model))
        return {"score": [1, 3, 2][len(states) - 1]}

    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "max_steps": 3}
    every = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
    extra = {"compute_metrics": metrics}
    train(tmp_path, model, extra=extra, save_only_model=save_only_model, **best, **every)
    assert_same_weights(tsharded.full_state_dict(model), states[1])
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]


@pytest.mark.ranks(2)
def test_resuming_passes_over_a_save_that_failed_on_one_rank(tmp_path):
    import transformers

    save = transformers.TrainerState.save_to_json

    def fills_the_disk(state, path):
        if state.global_step == 4:
            Path(path).write_text("{")
            raise OSError("No space left on device")
        save(state, path)

    with pytest.raises(ValueError, match="no whole checkpoint"):
        train(tmp_path, resume=True)
    with (
        mock.patch.object(transformers.TrainerState, "save_to_json", fills_the_disk),
        pytest.raises(OSError, match="No space left"),
    ):
        train(tmp_path, failed := sharded_llama(), save_total_limit=1)
    resumed = train(tmp_path, resume=True)
    assert resumed.state.global_step == 4
    assert_same_weights(*map(tsharded.full_state_dict, (resumed.model, failed)))


@pytest.mark.ranks(2)
def test_what_cannot_be_resumed_exactly_says_so(tmp_path):
    train(tmp_path, max_steps=2)
    checkpoint = tmp_path / "checkpoint-2"
    with pytest.warns(UserWarning, match="global batch of 12"):
        train(tmp_path / "b", resume=str(checkpoint), max_steps=3, per_device_train_batch_size=1)
    with pytest.raises(FileNotFoundError, match="checkpoint-9"):
        train(tmp_path, resume=str(tmp_path / "checkpoint-9"))
    on_first(lambda: shutil.rmtree(checkpoint / "sharded"))
    with pytest.raises(ValueError, match="by another Trainer"):
        train(tmp_path, resume=str(checkpoint))


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.ranks(2)
def test_a_strangers_checkpoint_runs_no_code(tmp_path):
    train(tmp_path, sharded_llama("fp16"), max_steps=2, fp16=True)
    checkpoint, trace = tmp_path / "checkpoint-2", tmp_path / "trace"

    def resume_with(*names):
        on_first(lambda: [torch.save(Payload(trace), checkpoint / name) for name in names])
        train(tmp_path / "b", sharded_llama("fp16"), str(checkpoint), max_steps=3, fp16=True)

    resume_with("training_args.bin", "optimizer.pt", "scheduler.pt", "pytorch_model.bin")
    for name in ("rng_state_1.pth", "scaler.pt"):
        with pytest.raises(Exception, match="Weights only load failed"):
            resume_with(name)
    assert not trace.exists()
