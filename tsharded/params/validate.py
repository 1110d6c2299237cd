"""Checks that turn what would be a hang or silently wrong training into an error."""

import itertools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from tsharded._compat import _dtensor, _modules, _tensors
from tsharded._compat.foreign import foreign_classes
from tsharded.comm.mesh import ShardMesh
from tsharded.config.options import Options
from tsharded.hosts.group import HostGroup
from tsharded.params.param import REPLACED
from tsharded.params.partition import Partition
from tsharded.params.tensor_parallel import TPSpec
from tsharded.shards.master import MasterTensor
from tsharded.shards.origin import origin


def check_shardable(model: nn.Module) -> None:
    """Refuse parameters and layers that sharding would break."""
    starts: dict[tuple[int, int], str] = {}  # Paths, by storage and offset.
    for path, param in model.named_parameters():
        if isinstance(param, nn.UninitializedParameter):
            raise ValueError(f"'{path}' has no shape yet. Run one forward before tsharded.shard().")
        if isinstance(param, MasterTensor):
            raise ValueError(
                f"'{path}' is already sharded. Call tsharded.shard() once, on the whole model, and "
                "use no other sharding on it."
            )
        if param.requires_grad and hasattr(param, REPLACED):
            raise ValueError(
                f"'{path}' is also '{getattr(param, REPLACED)}' of a model that is already "
                "sharded, and the two would train apart. Put both in one module, and shard that."
            )
        if foreign_classes(param, "bitsandbytes"):
            raise ValueError(
                f"'{path}' was quantized by bitsandbytes, so it cannot be split by rows. Load the "
                "model without a quantization_config, and pass Precision(frozen='nf4') to shard."
            )
        part = _dtensor.local(param) if TPSpec.of(param) else param
        if not _tensors.is_plain(part):
            raise ValueError(
                f"'{path}' is a {type(param).__name__} with layout {param.layout}, which cannot be "
                "split by rows. Make it a dense nn.Parameter, or a buffer."
            )
        if part.numel() and not part.is_meta:
            start = (_tensors.storage_id(part), int(part.storage_offset()))
            other = starts.setdefault(start, path)
            if other != path:
                raise ValueError(
                    f"'{other}' and '{path}' are two parameters on the same memory, and sharding "
                    "would part them. Tie them by assigning one Parameter object to both."
                )
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"'{path}' has max_norm, which would rewrite different rows on each rank. Remove "
                "it, and renormalise the weight after each step instead."
            )


def describe(model: nn.Module, partition: Partition, options: Options, fp8: list[str]) -> list[str]:
    """List, in words, all that must be the same on every rank for the collectives to match."""
    compute = options.precision.compute
    cast_inputs = options.precision.cast_inputs
    lines = [f"precision {compute=}, {cast_inputs=}", *fp8]
    lines += [f"reshard={options.reshard}", f"transport={options.transport!r}"]
    lines += [f"master={options.precision.master!r}", f"recompute={options.recompute}"]
    lines += [
        f"offload={options.offload}",
        f"fuse={options.fuse}",
        f"fuse_loss={options.fuse_loss}",
        f"expert_parallel={options.expert_parallel}",
        f"context_parallel={options.context_parallel}",
    ]
    lines += ["weights to load" if options.has_weights else "no weights to load"]
    for unit, uses in partition.units.items():
        owner = f"unit '{partition.paths[unit]}'" if partition.paths[unit] else "the root unit"
        for use in uses:
            state = "trainable" if use.tensor.requires_grad else "frozen"
            tied = f", tied {len(use.places)} ways" if len(use.places) > 1 else ""
            lines.append(
                f"{state} parameter {_describe_tensor(use.path, use.tensor)}{tied} in {owner}"
            )
    return lines + [
        f"buffer {_describe_tensor(path, buffer)}" for path, buffer in model.named_buffers()
    ]


def _describe_tensor(path: str, tensor: torch.Tensor) -> str:
    meta = " on the meta device" if tensor.is_meta else ""
    spec = TPSpec.of(tensor)
    split = f" split as {spec.placement}" if spec else ""
    return f"'{path}' ({tensor.dtype}, shape {list(tensor.shape)}){split}{meta}"


def check_agreement(mesh: ShardMesh, description: list[str], error: Exception | None) -> None:
    """Raise on every rank if one has an `error`, or if their descriptions differ."""

    def description_or_error() -> list[str]:
        if error is not None:
            raise error
        return description

    hosts = HostGroup(mesh, reword=_cannot_shard)
    hosts.assert_same(description_or_error, _models_differ)


def _cannot_shard(rank: int, error: Exception) -> ValueError:
    return ValueError(f"rank {rank} cannot shard its model: {error}")


def _models_differ(first_lines: list[str], rank: int, other_lines: list[str]) -> ValueError:
    pairs = itertools.zip_longest(first_lines, other_lines, fillvalue="nothing more")
    first, other = next(pair for pair in pairs if pair[0] != pair[1])
    return ValueError(
        f"the ranks hold different models or options: where rank 0 has {first}, rank {rank} has "
        f"{other}. Build the same model on every rank, and give tsharded.shard() the same options."
    )


def guard_conversions(model: nn.Module) -> None:
    """Make `module.to(dtype)`, `half()` and the like raise, as they would round the masters."""
    for module in model.modules():
        if next(module.parameters(), None) is not None:
            vars(module)[_modules.CONVERT_METHOD] = MethodType(_apply, module)


def _apply(module: nn.Module, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run torch's `Module._apply`, unless `fn` would change the dtype of a master.

    This function must have torch's name, because a pickled module finds its bound methods by name.
    """
    tried = set()
    for param in module.parameters():
        source = origin(param)
        if source is not None and param.dtype not in tried:
            tried.add(param.dtype)
            dtype = fn(torch.empty(0, dtype=param.dtype, device=param.device)).dtype
            if dtype != param.dtype:
                raise RuntimeError(
                    f"cannot convert '{source.path}' from {param.dtype} to {dtype} once it "
                    "is sharded. Choose the compute dtype with tsharded.shard(precision=...), or "
                    "convert the model before tsharded.shard(). Nothing has been changed."
                )
    return getattr(type(module), _modules.CONVERT_METHOD)(module, fn, *args, **kwargs)
