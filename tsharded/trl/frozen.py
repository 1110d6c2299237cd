"""Shards reference and reward models, so that they compute as the policy does.

Note [Frozen after sharding]
`shard` treats frozen parameters differently: it may quantize them, or gather them in fp32. A
reference model that differed from its policy in this way would give a log-ratio other than zero
before the first step. So it is sharded as trainable as the policy is, and frozen afterwards.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from tsharded.config.options import Precision
from tsharded.config.selection import modules_named
from tsharded.expert_parallel.select import can_deal
from tsharded.hooks.module import runtimes_in
from tsharded.interop import adapters
from tsharded.trl.loading import Opened

_SELECTORS = ("keep_fp32", "fp8_exclude", "fp8_include")


def shard_reference(
    reference: Opened, policy: nn.Module, units: str | Iterable[Any], is_synced: bool
) -> None:
    """`units` are the policy's. `is_synced` says that the policy will be mixed into it."""
    model = reference.model
    options = _options_of(policy)
    paths = {module: path for path, module in adapters.base_of(policy).named_modules()}

    def counterparts(selectors: Iterable[Any]) -> list[Any]:
        return [model.get_submodule(paths[each]) if each in paths else each for each in selectors]

    precision = options["precision"]
    if is_synced and precision.frozen is not None:
        raise ValueError(
            "sync_ref_model mixes the policy into the reference, which would round 4-bit weights "
            "again each time. Leave it out, or Precision(frozen=...)."
        )
    changes: dict[str, Any] = {name: counterparts(getattr(precision, name)) for name in _SELECTORS}
    if not is_synced:
        changes["master"] = _least_master(precision)
    options["precision"] = replace(precision, **changes)
    options["units"] = units if isinstance(units, str) else counterparts(units)

    trainable = {path for path, param in policy.named_parameters() if param.requires_grad}
    for path, param in model.named_parameters():
        # A frozen weight may be held in 16 bits, and mixing would round it again each time.
        param.requires_grad_(param.is_floating_point() and (is_synced or path in trainable))
    reference.shard(model, options).requires_grad_(False)


def shard_reward_model(reward: Opened, policy: nn.Module) -> None:
    """It may have another architecture, so the policy's choices of layers hold where they match."""
    model = reward.model
    options = _options_of(policy)
    precision = options["precision"]
    paths = {module: path for path, module in model.named_modules()}

    def matching(name: str) -> list[Any]:
        return [each for each in getattr(precision, name) if modules_named(name, each, paths)]

    options["precision"] = Precision(
        compute=precision.compute,
        master=_least_master(precision),
        cast_inputs=precision.cast_inputs,
        keep_fp32=matching("keep_fp32"),
        fp8=precision.fp8,
        fp8_exclude=matching("fp8_exclude"),
    )
    if not can_deal(model, options["expert_parallel"], options["mesh"].shard.size):
        options["expert_parallel"] = 1
    reward.shard(model, options).requires_grad_(False)


def _options_of(policy: nn.Module) -> dict[str, Any]:
    runtime = runtimes_in(policy, "trl")[0]
    shared = ["precision", "reshard", "transport", "kernels", "offload", "fuse"]
    shared += ["expert_parallel", "context_parallel"]
    options: Mapping[str, Any] = vars(runtime.options)
    return {"mesh": runtime.mesh} | {name: options[name] for name in shared}


def _least_master(precision: Precision) -> Any:
    """Return "bf16" if that changes no gathered weight. fp8 is quantized from the master itself."""
    return "bf16" if precision.compute == "bf16" and precision.fp8 is None else precision.master
