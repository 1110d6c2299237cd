"""The TRL options that cannot work on a sharded model, each with what to do instead."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from tsharded._compat import _modules
from tsharded._compat._dynamo import inside_wrapper
from tsharded.config.recipes import as_recipe
from tsharded.fp8.linear import Fp8Forward
from tsharded.hf.trainer import check_shard_options
from tsharded.hooks.lazy_gather import LazyParameters
from tsharded.hooks.module import runtimes_in, state_of
from tsharded.interop import adapters

_REFUSED_ARGUMENTS = {
    "activation_offloading": (
        "it would take gathered weights for activations. Use activation checkpointing, and "
        "shard_options={'offload': True} to move the masters to the host"
    ),
    "use_transformers_continuous_batching": (
        "it rounds the masters, and each rank would run its own number of forwards. Leave it out, "
        "or set use_vllm=True"
    ),
}


def check_arguments(args: Any, given: Mapping[str, Any]) -> None:
    """`given` has the arguments of the trainer's constructor."""
    for name, reason in _REFUSED_ARGUMENTS.items():
        if getattr(args, name, None):
            raise ValueError(f"{type(args).__name__}({name}=...) does not work here: {reason}.")
    for source in (given, getattr(args, "model_init_kwargs", None) or {}):
        quantization = source.get("quantization_config")
        if quantization is not None and not getattr(quantization, "dequantize", False):
            raise ValueError(
                "quantization_config makes weights that cannot be split by rows. For QLoRA, pass "
                "shard_options={'precision': tsharded.Precision(frozen='nf4')} instead."
            )


def check_own_batches(model: object, shard_options: Mapping[str, Any] | None) -> None:
    """Refuse context parallelism for GRPO, before anything is loaded."""
    state = state_of(inside_wrapper(model)) if isinstance(model, nn.Module) else None
    options = check_shard_options(shard_options) if state is None else vars(state.runtime.options)
    if options.get("context_parallel", 1) != 1:
        raise ValueError(
            "context_parallel does not work in GRPOTrainer, where each rank samples completions of "
            "its own. Leave it out."
        )


def check_takes_adapters(model: nn.Module, cause: str) -> None:
    """Refuse a sharded `model`, to which TRL is about to add an adapter for this `cause`."""
    if state_of(model) is not None:
        raise ValueError(
            f"the model is sharded already, so TRL cannot add {cause}. Remove your call of "
            "tsharded.shard, and pass its keywords to the trainer as shard_options."
        )


def check_head(model: nn.Module) -> None:
    """Refuse a sharded language model whose head TRL's chunked loss could not read.

    That loss takes the head's weight without calling the head. Given a shard, it would all-gather
    it in a way that keeps only each rank's own gradient.
    """
    head = adapters.base_of(model).get_output_embeddings()
    root = state_of(model)
    assert root is not None
    for layer in () if head is None else head.modules():
        state = state_of(layer)
        if state is None:
            continue
        if isinstance(state.hidden_forward, Fp8Forward):
            raise ValueError(
                f"fp8_include holds '{state.path}', but TRL multiplies by the head's weight "
                "itself, in 16 bits. Leave the head out."
            )
        is_gathered_when_read = isinstance(_modules.own_parameters(layer), LazyParameters)
        if not is_gathered_when_read and not set(state.needs) <= set(root.needs):
            raise ValueError(
                f"units holds '{state.path}', but TRL reads the head's weight without calling it. "
                "Leave the head out, or use units='auto'."
            )


def check_reference(reference: nn.Module, policy: nn.Module) -> None:
    """Refuse options of the user's under which the two models would compute in different ways."""
    options = runtimes_in(policy, "trl")[0].options
    if adapters.has_adapters(policy) and options.fuse and options.precision.compute != "fp32":
        raise ValueError(
            "the model has adapters, so its fused blocks would round differently than those of "
            "ref_model, which would count as a preference. Shard it with fuse=False, or leave out "
            "ref_model."
        )
    theirs, own = (_how_it_computes(model) for model in (reference, policy))
    if theirs != own:
        raise ValueError(
            f"ref_model is sharded with {theirs}, and the model with {own}, so rounding would "
            "count as a preference. Pass ref_model unsharded, and it is sharded as the model is."
        )


def _how_it_computes(model: nn.Module) -> str:
    options = runtimes_in(model, "trl")[0].options
    precision = options.precision
    fp8 = None if precision.fp8 is None else as_recipe(precision.fp8).name
    return f"compute={precision.compute!r}, {fp8=}, fuse={options.fuse}"


def check_checkpointing(model: nn.Module, args: Any) -> None:
    """See Note [Recompute in place of TRL's checkpointing] in base.py."""
    options = runtimes_in(model, "trl")[0].options
    is_on = args.gradient_checkpointing or any(
        vars(module).get("gradient_checkpointing") for module in model.modules()
    )
    if is_on and options.precision.fp8 is not None and options.fuse and not options.recompute:
        raise ValueError(
            "under transformers' activation_checkpointing, fused fp8 blocks round differently than "
            "in the reference's forward. Shard with recompute=True, which takes its place."
        )


def check_precomputing(model: nn.Module) -> None:
    fp8 = runtimes_in(model, "trl")[0].options.precision.fp8
    if fp8 is not None and as_recipe(fp8).name == "tensorwise":
        raise ValueError(
            "precompute_ref_log_probs does not go with tensorwise fp8, whose rounding depends on "
            "the whole batch: the policy would start away from its reference. Use "
            "precision='fp8-rowwise', or leave the option out."
        )
