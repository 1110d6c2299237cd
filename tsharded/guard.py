"""Checks that turn what would be a hang or silently wrong training into an error."""

import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tsharded import _dynamo, _torch, agreement, tensor_check
from tsharded.compiled import refuse_compiled_step
from tsharded.config import Options
from tsharded.crowd import Crowd
from tsharded.master import Master
from tsharded.origin import origin
from tsharded.param import REPLACED
from tsharded.partition import Partition
from tsharded.runtime import Runtime
from tsharded.tensor_parallel import Split

# Before sharding


def check_shardable(model: nn.Module) -> None:
    starts: dict[tuple[int, int], str] = {}
    for path, param in model.named_parameters():
        if isinstance(param, nn.UninitializedParameter):
            raise ValueError(f"'{path}' has no shape yet. Run one forward before tsharded.shard().")
        if isinstance(param, Master):
            raise ValueError(
                f"'{path}' is already sharded. Call tsharded.shard() once, on the whole model, and "
                "use no other sharding on it."
            )
        if param.requires_grad and hasattr(param, REPLACED):
            raise ValueError(
                f"'{path}' is also '{getattr(param, REPLACED)}' of a model that is already "
                "sharded, and the two would train apart. Put both in one module, and shard that."
            )
        part = _torch.local(param) if Split.of(param) else param
        if not _torch.is_plain(part):
            raise ValueError(
                f"'{path}' is a {type(param).__name__} with layout {param.layout}, which cannot be "
                "split by rows. Make it a dense nn.Parameter, or a buffer."
            )
        if part.numel() and not part.is_meta:
            start = (_torch.storage_id(part), int(part.storage_offset()))
            if (other := starts.setdefault(start, path)) != path:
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


def describe(model: nn.Module, plan: Partition, options: Options, fp8: list[str]) -> list[str]:
    """All that must be the same on every rank for the collectives to match."""
    compute, cast_inputs = options.precision.compute, options.precision.cast_inputs
    lines = [f"precision {compute=}, {cast_inputs=}", *fp8]
    lines += [f"reshard={options.reshard}", f"transport={options.transport!r}"]
    lines += [f"master={options.precision.master!r}", f"recompute={options.recompute}"]
    lines += [f"offload={options.offload}"]
    lines += ["weights to load" if options.has_weights else "no weights to load"]
    for unit, claims in plan.units.items():
        owner = f"unit '{plan.paths[unit]}'" if plan.paths[unit] else "the root unit"
        for claim in claims:
            state = "trainable" if claim.tensor.requires_grad else "frozen"
            tied = f", tied {len(claim.places)} ways" if len(claim.places) > 1 else ""
            lines.append(f"{state} parameter {_tensor(claim.path, claim.tensor)}{tied} in {owner}")
    return lines + [f"buffer {_tensor(path, buffer)}" for path, buffer in model.named_buffers()]


def _tensor(path: str, tensor: torch.Tensor) -> str:
    meta = " on the meta device" if tensor.is_meta else ""
    split = f" split as {each.placement}" if (each := Split.of(tensor)) else ""
    return f"'{path}' ({tensor.dtype}, shape {list(tensor.shape)}){split}{meta}"


def check_agreement(ranks: Crowd, description: list[str], error: Exception | None) -> None:
    """Raise on every rank if one has an `error`, or if their descriptions differ."""
    digest = hashlib.sha256("\n".join(description).encode()).digest()
    reports = ranks.exchange((digest, None if error is None else str(error)))
    if error is not None:
        raise error
    for rank, (_, message) in enumerate(reports):
        if message is not None:
            raise ValueError(f"rank {rank} cannot shard its model: {message}")
    odd = next((rank for rank, report in enumerate(reports) if report != reports[0]), None)
    if odd is None:
        return
    descriptions = ranks.exchange(description if ranks.rank in (0, odd) else [])
    pairs = itertools.zip_longest(descriptions[0], descriptions[odd], fillvalue="nothing more")
    first, other = next(pair for pair in pairs if pair[0] != pair[1])
    raise ValueError(
        f"the ranks hold different models or options: where rank 0 has {first}, rank {odd} has "
        f"{other}. Build the same model on every rank, and give tsharded.shard() the same options."
    )


# Before a conversion


def guard_conversions(model: nn.Module) -> None:
    for module in model.modules():
        if next(module.parameters(), None) is not None:
            vars(module)[_torch.CONVERT_METHOD] = MethodType(_apply, module)


def _apply(module: nn.Module, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands before `module.to(dtype)` and its kin, which would round the masters for good.

    It has torch's name for that method, by which a module that is pickled finds it again.
    """
    tried = set()
    for param in module.parameters():
        if (source := origin(param)) is not None and param.dtype not in tried:
            tried.add(param.dtype)
            dtype = fn(torch.empty(0, dtype=param.dtype, device=param.device)).dtype
            if dtype != param.dtype:
                raise RuntimeError(
                    f"cannot convert '{source.path}' from {param.dtype} to {dtype} once it "
                    "is sharded. Choose the compute dtype with tsharded.shard(precision=...), or "
                    "convert the model before tsharded.shard(). Nothing has been changed."
                )
    return getattr(type(module), _torch.CONVERT_METHOD)(module, fn, *args, **kwargs)


# Before a forward


class Structure:
    """Notices a parameter that is added after sharding, which nothing would reduce."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._remember()

    def _remember(self) -> None:
        modules = list(self._model.modules())
        self._children = [_torch.own_children(module) for module in modules]
        self._parameters = [_torch.own_parameters(module) for module in modules]
        self._gaps = [(own, name) for own in self._parameters for name in own if own[name] is None]
        self._seen = list(map(dict, self._children)), list(map(len, self._parameters))

    def check(self) -> bool:
        """Returns whether the model's modules may have changed."""
        same = (self._children, list(map(len, self._parameters))) == self._seen
        if same and all(own.get(name) is None for own, name in self._gaps):
            return False
        for path, param in self._model.named_parameters():
            if origin(param) is None:
                raise RuntimeError(
                    f"'{path}' was added after tsharded.shard(), so its gradient would not be "
                    "averaged over the ranks. Add adapters and heads first, then shard the model."
                )
        self._remember()
        return True


# Before an optimizer's step

_watched: weakref.WeakSet[Runtime] = weakref.WeakSet()


def watch_steps(runtime: Runtime) -> None:
    """`runtime` has been in `no_sync` or `gathered`, and a step may come too early."""
    _watched.add(runtime)


@cache
def guard_optimizers() -> None:
    register_optimizer_step_pre_hook(refuse_compiled_step)
    register_optimizer_step_pre_hook(_before_step)


@_dynamo.skip_all  # Another model's optimizer may be compiled.
def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for param in params:
        if type(param) is not Master and (path := vars(param).get(REPLACED)) is not None:
            raise RuntimeError(
                f"this optimizer holds '{path}' as it was before sharding, which is no longer in "
                "the model. Build the optimizer after tsharded.shard()."
            )
    check_gradients_complete(params)
    with _torch.no_torch_function():
        agreement.before_step(param for param in params if type(param) is Master)
        tensor_check.before_step(params)
        # Neither kernels nor foreach operators on DTensors tell autograd of their writes.
        stepped = [param for param in params if type(param) is Master and param.grad is not None]
        torch.autograd.graph.increment_version(stepped)


def check_gradients_complete(params: Iterable[torch.Tensor]) -> None:
    if not _watched:
        return
    held = {id(param) for param in params}
    for runtime in _watched:
        for param in (param for unit in runtime.lent for param in unit.params):
            if id(param.master) in held:
                raise RuntimeError(
                    f"'{param.path}' is gathered, and its gathered copy would miss this step. Step "
                    "and clip after the `with tsharded.gathered(...)` block."
                )
        for param in runtime.unreduced():
            if id(param.master) in held:
                raise RuntimeError(
                    f"the gradient of '{param.path}' has not been reduced. Run the last backward "
                    "of a step outside `tsharded.no_sync`."
                )
