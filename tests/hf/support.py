"""Trainers on tiny models, in ranks that look as if torchrun had started them."""

import gc
import importlib
import os
from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

import tsharded
from tests.models import VOCABULARY, build
from tests.pool import DEVICE

BATCH = 12  # Global: 1, 2 and 3 ranks can each take it in two microbatches.


@cache
def _import_once():
    """Trainer collects garbage at each `train`, which need not walk through these libraries."""
    for name in ("peft", "tsharded.hf"):
        importlib.import_module(name)
    gc.collect()
    gc.freeze()


@contextmanager
def launched(alone=False):
    """torchrun's environment; or with `alone` none, so that accelerate sees a single process."""
    from accelerate.state import AcceleratorState, GradientState

    _import_once()
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    gpu = torch.cuda.current_device() if DEVICE == "cuda" else -1
    if gpu >= 0:  # accelerate gives the local rank to DDP and to barriers as a GPU's index.
        local_world = min(dist.get_world_size(), torch.cuda.device_count())
        variables |= {"LOCAL_RANK": str(gpu), "LOCAL_WORLD_SIZE": str(local_world)}
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", **({} if alone else variables)):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            if gpu >= 0:
                torch.cuda.set_device(gpu)


def texts(count, seed=0):
    """Of 2 to 11 tokens, so that no two microbatches weigh the same."""
    source = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 12, (count,), generator=source).tolist()
    return [{"input_ids": torch.randint(3, VOCABULARY, (n,), generator=source)} for n in lengths]


def collate(examples):
    rows = [example["input_ids"] for example in examples]
    tokens = pad_sequence([*rows, torch.zeros(11).long()], batch_first=True)[:-1]
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def with_lora(model, **options):
    import peft

    config = {"task_type": "CAUSAL_LM", "r": 3, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**config))


def arguments(folder, kind=None, **options):
    import transformers

    world = int(os.environ.get("WORLD_SIZE", 1))
    accumulation = options.get("gradient_accumulation_steps", 2 if world > 1 else 1)
    defaults = {
        "per_device_train_batch_size": BATCH // world // accumulation,
        "per_device_eval_batch_size": 6 // world,
        "gradient_accumulation_steps": accumulation,
        "max_steps": 4,
        "learning_rate": 3e-3,
        "weight_decay": 0.1,
        "data_seed": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": DEVICE == "cpu",
    }
    args = (kind or transformers.TrainingArguments)(str(folder), **defaults | options)
    args._n_gpu = min(args.n_gpu, 1)
    return args


def trainer_for(model, args, kind=None, **options):
    """`kind` is ours by default. Three steps make an epoch."""
    import transformers

    if kind is None:
        from tsharded.hf import Trainer as kind
    data = {"train_dataset": texts(3 * BATCH), "eval_dataset": texts(11, seed=1)}
    trainer = kind(model, args, collate, **data | options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def sharded_llama(precision="fp32", **options):
    return tsharded.shard(build("llama"), precision=precision, **options)


def logged(trainer, key):
    return torch.tensor([line[key] for line in trainer.state.log_history if key in line])


def assert_same_logs(ours, theirs, keys=("loss", "grad_norm"), tolerance=2e-5):
    for key in keys:
        assert len(logged(theirs, key))
        torch.testing.assert_close(logged(ours, key), logged(theirs, key), rtol=tolerance, atol=0)
