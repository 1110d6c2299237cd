"""The Trainer options that cannot work on a sharded model, each with what to do instead."""

import os

import torch
import torch.distributed as dist
from transformers import TrainingArguments

from tsharded.config.compatibility import check_context_parallel
from tsharded.runtime.runtime import Runtime

_SHARDS_ITSELF = "tsharded does the sharding. Remove it"
_FULL_EVAL = "it would round the masters. Remove it: evaluation runs in the precision of shard()"
_REFUSED_ARGUMENTS = {
    "fsdp": _SHARDS_ITSELF,
    "deepspeed": _SHARDS_ITSELF,
    "parallelism_config": _SHARDS_ITSELF,
    "auto_find_batch_size": "a rank that runs out of memory would retry alone. Set the batch size",
    "bf16_full_eval": _FULL_EVAL,
    "fp16_full_eval": _FULL_EVAL,
    "enable_jit_checkpoint": "each rank would start saving at its own time. Use save_steps",
    "save_on_each_node": "a checkpoint needs all ranks. Save to a folder that all nodes share",
}

# These update each element by itself, so they work on shards. Trainer's other optimizers read whole
# rows and columns, or raw memory.
OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "sgd", "adagrad", "rmsprop")


def check_arguments(args: TrainingArguments) -> None:
    for name, reason in _REFUSED_ARGUMENTS.items():
        if getattr(args, name, None):
            raise ValueError(f"TrainingArguments({name}=...) does not work here: {reason}.")
    for name in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        variable = f"ACCELERATE_USE_{name}"
        if os.environ.get(variable, "").lower() == "true":
            raise ValueError(f"{variable} is set, but tsharded does the sharding. Use torchrun.")
    if args.mixed_precision == "fp8":
        raise ValueError(
            "accelerate's fp8 does not reach a sharded model. Pass precision='fp8' to "
            "tsharded.shard(), and bf16=True to TrainingArguments."
        )
    if not args.accelerator_config.even_batches:
        raise ValueError(
            "even_batches=False would give some ranks a batch more, and every forward needs all "
            "ranks. Remove it from accelerator_config."
        )
    if args.n_gpu > 1:
        raise ValueError(
            f"this one process sees {args.n_gpu} GPUs, so Trainer would use nn.DataParallel. Start "
            f"it with `torchrun --nproc-per-node {args.n_gpu}`, or set CUDA_VISIBLE_DEVICES=0."
        )
    if dist.is_initialized() and dist.get_world_size() != args.world_size:
        raise ValueError(
            f"there are {dist.get_world_size()} ranks, but Trainer counts {args.world_size} and "
            "would give them all the same data. Start the script with torchrun, and on CPUs pass "
            "TrainingArguments(use_cpu=True)."
        )


def check_model(runtime: Runtime, args: TrainingArguments, mixed_precision: str) -> None:
    mesh = runtime.mesh
    compute = runtime.options.precision.compute
    if mesh.tensor is not None:
        raise ValueError(
            "the model is split for tensor parallelism, whose ranks need one batch, but Trainer "
            "gives each its own. Train it in a loop of your own."
        )
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        check_context_parallel(
            runtime.options.context_parallel, "train_sampling_strategy='batch_rebalance'"
        )
    ranks = mesh.device_mesh.size()
    if ranks != args.world_size or mesh.device.type != args.device.type:
        raise ValueError(
            f"the model is sharded over {ranks} {mesh.device.type} ranks, but Trainer runs on "
            f"{args.world_size} {args.device.type} ranks. Shard over all of them, with a `mesh` of "
            "that device type."
        )
    if mixed_precision == "no" and compute == "fp16":
        raise ValueError(
            "the model is sharded in fp16, whose small gradients vanish without loss scaling. Pass "
            "TrainingArguments(fp16=True)."
        )
    if mixed_precision != "no" and compute not in ("fp32", mixed_precision):
        raise ValueError(
            f"the model is sharded in {compute}, but Trainer is set to {mixed_precision}. Pass "
            f"precision={mixed_precision!r} to tsharded.shard(), or {compute}=True to "
            "TrainingArguments."
        )


def check_optimizer_name(name: str) -> None:
    if name not in OPTIMIZERS:
        raise ValueError(
            f"optim={name!r} does not work on sharded parameters. Use one of "
            f"{', '.join(OPTIMIZERS)}, or give Trainer a tsharded.AdamW of your own."
        )


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    for kind in type(optimizer).__mro__:
        if kind.__name__ in ("Adafactor", "LBFGS"):
            raise ValueError(
                f"{kind.__name__} does not work on sharded parameters. Use tsharded.AdamW."
            )
