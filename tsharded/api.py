"""`shard`, and what asks about a sharded model or changes how it runs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tsharded._compat import _dtensor
from tsharded.comm import allocator
from tsharded.comm.mesh import ShardMesh
from tsharded.config.options import Options, Precision, as_precision, as_seconds
from tsharded.fp8 import convert
from tsharded.fp8.select import Fp8Selection, choose
from tsharded.hooks import lazy_gather
from tsharded.hooks import recompute as recomputing
from tsharded.hooks.compile import Compiles, sees_through_wrappers
from tsharded.hooks.module import ModuleState, lend, runtimes_in, state_of, states_in
from tsharded.hooks.regions import watch_copies
from tsharded.hooks.structure import StructureCheck
from tsharded.hosts.startup import find_mesh
from tsharded.hybrid.runtime import HybridRuntime
from tsharded.interop import transformer_engine
from tsharded.interop._transformers import declared_ties
from tsharded.monitor.out_of_memory import while_sharding
from tsharded.offload.cpu_mesh import on_host
from tsharded.offload.runtime import OffloadRuntime
from tsharded.optim import tp_check
from tsharded.optim.registry import note_optimizers_as_they_step
from tsharded.optim.step_checks import guard_optimizers
from tsharded.optim.step_hook import watch_other_optimizers
from tsharded.params import validate
from tsharded.params.buffers import share_buffers
from tsharded.params.keep_fp32 import Fp32Params, choose_kept
from tsharded.params.moved_buffers import MovedBuffers
from tsharded.params.param import ShardedParam
from tsharded.params.partition import ParamUse, Partition, partition
from tsharded.params.tensor_parallel import check_ties, mesh_of
from tsharded.precision.casts import DTYPES, has_statistics
from tsharded.precision.function_mode import MixedDtypeMode
from tsharded.pretrained.load import Pretrained
from tsharded.runtime.layout import go_direct
from tsharded.runtime.runtime import Runtime
from tsharded.runtime.unit import Unit
from tsharded.shards.origin import Origin

M = TypeVar("M", bound=nn.Module)


@sees_through_wrappers
def shard(
    model: M,
    *,
    precision: str | Precision | Any = "bf16",
    units: Literal["auto"] | Iterable[nn.Module | type[nn.Module]] = "auto",
    mesh: DeviceMesh | None = None,
    reshard: bool = True,
    transport: str = "auto",
    kernels: str = "auto",
    weights: str | os.PathLike[str] | None = None,
    recompute: bool = False,
    offload: bool = False,
    timeout: float | timedelta | None = None,
) -> M:
    """Split `model` across the ranks, in place, and return it. Every rank must call this.

    All ranks start from rank 0's values. Build the optimizer afterwards.

    Args:
        precision: The compute format: "bf16", "fp32", "fp16", "fp8", "fp8-rowwise",
            "fp8-blockwise", a `Precision`, or one of Transformer Engine's recipes.
        units: What is gathered and freed together: "auto" for the model's repeated blocks, or a
            list of modules or module classes. All other parameters belong to the root.
        mesh: The ranks to shard over. With two dimensions, the first replicates. By default all
            ranks, in the process group that exists or else in a new one.
        reshard: Whether to free weights between forward and backward (ZeRO-3) or not (ZeRO-2).
        transport: How bytes travel: "packed" in one buffer for each unit, "direct" for every
            parameter whose rows divide evenly, or "auto" for the large ones within one node.
        kernels: "triton", their PyTorch twins ("torch"), or "auto" for Triton on a GPU.
        weights: A folder or a hub name with safetensors files, to fill a model that was built on
            the meta device as `from_pretrained` would. Each rank reads only its own rows.
        recompute: Whether each unit runs its forward again in backward, to keep no activations.
        offload: Whether masters, their gradients and optimizer state live in host memory, and the
            optimizer runs there.
        timeout: How many seconds a rank waits for the others before all get an error. It holds for
            every model on these ranks. By default 30 s less than the process group's own.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"tsharded.shard takes a module, not {type(model).__name__}.")
    if not isinstance(weights, str | os.PathLike | None):
        raise TypeError(
            f"weights takes a folder or a hub name, not {type(weights).__name__}. For a state "
            "dict, use tsharded.load_full_state_dict."
        )
    options = Options(
        as_precision(precision),
        reshard,
        transport,
        kernels,
        weights is not None,
        recompute,
        offload,
    )
    seconds = as_seconds(timeout)
    if isinstance(units, Iterator):
        units = list(units)
    shard_mesh = find_mesh(model, mesh, mesh_of(model))
    plan, kept, fp8 = _plan_together(model, units, options, shard_mesh)
    home = on_host(shard_mesh) if offload else shard_mesh
    pretrained = None if weights is None else Pretrained(model, weights, shard_mesh)
    if pretrained is not None:
        pretrained.adapt_model()
        plan, kept, fp8 = _plan_together(
            model, units, options, shard_mesh
        )  # Its ties may have changed.
    if shard_mesh.tensor is not None:
        check_ties(model, declared_ties(model))

    one_node = shard_mesh.shard.on_one_node()

    # No values have been changed so far, so a refused model is still whole.
    allocator.expand_segments(shard_mesh.device)
    lazy_gather.prepare(plan.ends)
    with torch.inference_mode(False), torch.no_grad(), while_sharding(model, options):
        built = {
            module: _build_unit(
                index, plan.paths[module], claims, kept, options, shard_mesh, home, one_node
            )
            for index, (module, claims) in enumerate(plan.units.items())
        }
        share_buffers(model, shard_mesh)
    transformer_engine.adopt(model)
    listeners = convert.apply(fp8, list(built.values()), options.kernels, shard_mesh)
    if (moved_buffers := MovedBuffers(model, shard_mesh)).needed:
        listeners = [*listeners, moved_buffers]
    runtime = _runtime_type(options, shard_mesh)(
        list(built.values()), options, shard_mesh, listeners
    )
    runtime.tagger.introduce(seconds)
    for module in plan.ends:
        lazy_gather.connect(module, runtime, built[module])
    if recompute:
        recomputing.apply(model, plan)
    checks = StructureCheck(model), Compiles(model)
    mixed = MixedDtypeMode(DTYPES[options.precision.compute])
    for module, path in plan.paths.items():
        if has_statistics(module) or next(module.parameters(), None) is not None:
            needs = [built[unit] for unit in plan.needs[module]]
            ModuleState(module, path, needs, runtime, *checks, mixed)
    validate.guard_conversions(model)
    guard_optimizers()
    note_optimizers_as_they_step()
    tp_check.expect_step(runtime)
    watch_other_optimizers()
    watch_copies()
    if pretrained is not None:
        with while_sharding(model, options):
            pretrained.fill()
    if shard_mesh.device.type == "cuda":
        # Whole weights that were on the GPU leave segments of their own sizes, which cannot merge.
        torch.cuda.empty_cache()
    return model


def _runtime_type(options: Options, mesh: ShardMesh) -> type[Runtime]:
    if options.offload:
        return OffloadRuntime
    return HybridRuntime if mesh.replicate and mesh.replicate.size > 1 else Runtime


def _plan_together(
    model: nn.Module, units: object, options: Options, mesh: ShardMesh
) -> tuple[Partition, Fp32Params, Fp8Selection]:
    try:
        for path, module in model.named_modules():
            if state_of(module):
                raise ValueError(
                    f"{repr(path) if path else 'this model'} is already sharded. Call "
                    "tsharded.shard() once, on the whole model; `units` chooses its parts."
                )
        transformer_engine.check_modules(
            model
        )  # First: it knows why TE's tensor classes are there.
        validate.check_shardable(model)
        plan = partition(model, units)
        if not plan.units:
            raise ValueError(f"this {type(model).__name__} has no parameters to shard.")
        if options.recompute:
            recomputing.check(plan)
        kept = choose_kept(model, plan, options.precision)
        fp8 = choose(model, plan, options.precision, kept, mesh.device)
    except (TypeError, ValueError) as error:
        validate.check_agreement(mesh, [], error)  # The other ranks must not be left waiting.
        raise
    formats = [*fp8.describe(), *kept.describe()]
    validate.check_agreement(mesh, validate.describe(model, plan, options, formats), None)
    return plan, kept, fp8


def _build_unit(
    index: int,
    path: str,
    claims: list[ParamUse],
    kept: Fp32Params,
    options: Options,
    mesh: ShardMesh,
    home: ShardMesh,
    one_node: bool,
) -> Unit:
    shapes, params = [_dtensor.local(claim.tensor).shape for claim in claims], []
    ways = go_direct(shapes, mesh.shard.size, options.transport, one_node)
    # These are the optimizer's kernels. On the host, Triton would be its interpreter.
    kernels = "torch" if options.offload else options.kernels
    for claim, direct in zip(claims, ways, strict=True):
        dtypes = kept.dtypes_of(claim, options.precision)
        params.append(
            ShardedParam(claim.places, Origin(claim.path, kernels), dtypes, direct, mesh, home)
        )
    return Unit(index, path, params, mesh.shard.size)


@contextmanager
def no_sync(model: nn.Module, *, replicas_only: bool = False) -> Iterator[None]:
    """Add up whole fp32 gradients on each rank, at 4 bytes a parameter, instead of reducing them.

    The first backward outside this block reduces the sum.

    Args:
        replicas_only: Reduce as usual, and put off only the average over a mesh's replicas. That
            takes no memory, and does nothing if there are none.
    """
    switch = "averaging" if replicas_only else "syncing"
    before = {runtime: getattr(runtime, switch) for runtime in runtimes_in(model, "no_sync")}
    for runtime in before:
        setattr(runtime, switch, False)
        runtime.may_be_stepped_early = True
    try:
        yield
    finally:
        for runtime, value in before.items():
            setattr(runtime, switch, value)


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Make the weights of `module` and all below it whole, in the compute dtype, on every rank.

    They meet tensors of other dtypes as in a forward, and gradients flow to the sharded parameters.
    An edit is also made to the masters, in their own precision. Each rank keeps those to its own
    rows, so make the same edit on all.
    """
    entries = states_in(module, "gathered")
    with ExitStack() as stack:
        for runtime in runtimes_in(module, "gathered"):
            for listener in runtime.before_forward:
                if isinstance(listener, MovedBuffers) and not runtime.depth:
                    listener.before_gathered(module)
            units = {unit for entry in entries if entry.runtime is runtime for unit in entry.needs}
            stack.enter_context(lend(runtime, sorted(units, key=lambda unit: unit.index)))
        stack.enter_context(entries[0].converting())
        yield


def bf16_layers(model: nn.Module) -> dict[str, str]:
    """The paths of the linear layers that fp8 left in bf16, each with the reason."""
    runtimes = runtimes_in(model, "bf16_layers")
    if all(runtime.options.precision.fp8 is None for runtime in runtimes):
        raise ValueError("this model was sharded without fp8, so none of its layers is in fp8.")
    return convert.reasons_in(model)
