"""The same training step under each runtime: forward, backward, clipping and AdamW."""

import importlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import tsharded
from tsharded.cli.train.attention import use_flash_attention_3

Step = Callable[[torch.Tensor], torch.Tensor]  # From tokens to the loss.
Contender = Callable[[Any], Step]  # Takes over a Llama.

LR, MAX_NORM = 1e-4, 1.0


def _backward(model: Any, tokens: torch.Tensor, context: Any = nullcontext) -> torch.Tensor:
    with context():
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss.detach()


def bare(model: Any) -> Step:
    """The model's own work: unsharded, in bf16, with no optimizer."""
    for param in model.parameters():
        param.data = param.data.bfloat16()

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = _backward(model, tokens)
        model.zero_grad()
        return loss

    return step


def ours(model: Any, compiled: bool = False, flash_3: bool = False, **options: Any) -> Step:
    if flash_3 and not use_flash_attention_3(model.config, model.device):
        raise RuntimeError("FlashAttention 3 is installed, but cannot run with this GPU and torch")
    if compiled:
        _compile_blocks(model)
    tsharded.shard(model, units=model.model.layers, mesh=mesh_for(model), **options)
    optimizer = tsharded.AdamW(model.parameters(), lr=LR, max_grad_norm=MAX_NORM)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = _backward(model, tokens)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def runtime_alone(model: Any, **options: Any) -> Step:
    """Our step on the model's own code, so that it differs from the others only in the runtime."""
    return ours(model, fuse=False, **options)


def fsdp2(model: Any, fp8: str | None = None, compiled: bool = False, liger: bool = False) -> Step:
    """As torchtitan sets it up. `fp8` is "torchao" or "TE", each with tensorwise scales."""
    context, after = nullcontext, lambda: None
    if liger:
        use_liger(model)
    if fp8 == "torchao":
        ao = importlib.import_module("torchao.float8")
        config = ao.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
        ao.convert_to_float8_training(model.model.layers, config=config)
        after = partial(ao.precompute_float8_dynamic_scale_for_fsdp, model)
    elif fp8 == "TE":
        context = _use_te(model.model.layers)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    mesh = mesh_for(model)
    if compiled:
        _compile_blocks(model)
    for block in model.model.layers:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, lr=LR, fused=True)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = _backward(model, tokens, context)
        nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        after()
        return loss

    return step


def use_liger(model: Any) -> None:
    """Its norms, SwiGLU, RoPE and loss. It patches transformers for the whole process."""
    patches = importlib.import_module("liger_kernel.transformers")
    patches.apply_liger_kernel_to_llama(
        model=model, fused_linear_cross_entropy=hasattr(model, "lm_head")
    )


def _compile_blocks(model: Any) -> None:
    for block in model.model.layers:  # On a CPU, only the tracing is of interest.
        block.compile(backend="inductor" if model.device.type == "cuda" else "aot_eager")


def _use_te(blocks: nn.Module) -> Any:
    te = importlib.import_module("transformer_engine.pytorch")
    recipes = importlib.import_module("transformer_engine.common.recipe")
    for parent in list(blocks.modules()):
        for name, old in parent.named_children():
            if isinstance(old, nn.Linear):
                new = te.Linear(old.in_features, old.out_features, bias=False)
                new.weight.data.copy_(old.weight.data)
                setattr(parent, name, new)
    return partial(te.autocast, recipe=recipes.Float8CurrentScaling())


def mesh_for(model: Any) -> DeviceMesh:
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, model.device.type)
