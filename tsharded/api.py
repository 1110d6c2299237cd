"""`shard`, which puts a sharded model together. It is the only place that knows every feature."""

import os
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tsharded._compat import _dtensor
from tsharded.checkpoint.assign import allow_assign
from tsharded.comm import allocator, subgroups
from tsharded.comm.mesh import ShardMesh
from tsharded.config.compatibility import check_context_parallel, check_group_size, check_offload
from tsharded.config.options import (
    Kernels,
    Options,
    Precision,
    PrecisionName,
    Transport,
    as_precision,
    as_seconds,
)
from tsharded.config.recipes import TeRecipe
from tsharded.context_parallel import blocks as splitting
from tsharded.context_parallel import select as split_blocks
from tsharded.context_parallel.neighbours import Neighbours
from tsharded.expert_parallel import select as dealt_experts
from tsharded.expert_parallel import units as dealing
from tsharded.expert_parallel.select import DealtLayer
from tsharded.fp8 import convert
from tsharded.fp8.select import Fp8Selection, choose
from tsharded.fused import block as fusing
from tsharded.fused.loss import models as fused_losses
from tsharded.hooks import lazy_gather
from tsharded.hooks import recompute as recomputing
from tsharded.hooks.compile import CompileState, sees_through_wrappers
from tsharded.hooks.module import ModelState, ModuleState, runtimes_in, state_of
from tsharded.hooks.regions import watch_copies
from tsharded.hooks.structure import StructureCheck
from tsharded.hosts.startup import find_mesh
from tsharded.hsdp import ReplicaAllReduce
from tsharded.interop import transformer_engine
from tsharded.interop._transformers import declared_ties
from tsharded.monitor.counters import Counters
from tsharded.monitor.out_of_memory import OutOfMemoryAdvice, while_sharding
from tsharded.monitor.profiler import ProfilerRanges
from tsharded.nf4 import format as nf4_format
from tsharded.nf4 import select as nf4_select
from tsharded.nf4.encoding import Nf4Encoding
from tsharded.offload.cpu_mesh import on_host
from tsharded.offload.transfers import Download, Upload
from tsharded.optim import tp_check
from tsharded.optim.step_hook import watch_optimizers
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
from tsharded.runtime.all_gather import AllGather
from tsharded.runtime.layout import go_direct
from tsharded.runtime.reduce_scatter import ReduceScatter
from tsharded.runtime.runtime import Runtime
from tsharded.runtime.transfer import GatherTransfer, GradTransfer
from tsharded.runtime.unit import Unit
from tsharded.shards.origin import Origin

M = TypeVar("M", bound=nn.Module)


@sees_through_wrappers
def shard(
    model: M,
    *,
    precision: PrecisionName | Precision | TeRecipe = "bf16",
    units: Literal["auto"] | Iterable[nn.Module | type[nn.Module]] = "auto",
    mesh: DeviceMesh | None = None,
    reshard: bool = True,
    transport: Transport = "auto",
    kernels: Kernels = "auto",
    weights: str | os.PathLike[str] | None = None,
    recompute: bool = False,
    offload: bool = False,
    fuse: bool = True,
    fuse_loss: bool = False,
    expert_parallel: int = 1,
    context_parallel: int = 1,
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
        fuse: Whether transformer blocks that tsharded recognises run on its fused kernels, in
            16-bit and fp8 compute. With False, the model's own code runs.
        fuse_loss: Whether a language model of transformers that is given `labels` computes its loss
            without ever holding all logits. It then returns `logits=None`.
        expert_parallel: How many neighbouring ranks share out each layer's experts, and send each
            other tokens in place of weights. Every rank still has its own batch.
        context_parallel: How many neighbouring ranks share each sequence. Each of them passes the
            same batch, computes a part of its tokens, and gets the whole loss.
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
        precision=as_precision(precision),
        reshard=reshard,
        transport=transport,
        kernels=kernels,
        has_weights=weights is not None,
        recompute=recompute,
        offload=offload,
        fuse=fuse,
        fuse_loss=fuse_loss,
        expert_parallel=expert_parallel,
        context_parallel=context_parallel,
    )
    seconds = as_seconds(timeout)
    if isinstance(units, Iterator):
        units = list(units)

    # First decide everything. No value changes here, so a model that is refused is still whole.
    shard_mesh = find_mesh(model, mesh, mesh_of(model))
    check_offload(offload, tensor_parallel=shard_mesh.tensor is not None)
    check_group_size("expert_parallel", expert_parallel, shard_mesh.shard.size)
    check_group_size("context_parallel", context_parallel, shard_mesh.shard.size)
    if shard_mesh.tensor is not None:
        check_context_parallel(context_parallel, "tensor parallelism")
    choices = _choose_together(model, units, options, shard_mesh)
    master_mesh = on_host(shard_mesh) if offload else shard_mesh
    pretrained = None if weights is None else Pretrained(model, weights, shard_mesh)
    if pretrained is not None:
        pretrained.adapt_model()
        choices = _choose_together(model, units, options, shard_mesh)  # Ties may have changed.
    if shard_mesh.tensor is not None:
        check_ties(model, declared_ties(model))

    allocator.expand_segments(shard_mesh.device)
    built = _build_units(model, choices, options, shard_mesh, master_mesh)
    nf4_format.apply(list(built.values()))
    if choices.dealt:
        built |= _deal_units(built, choices, options, shard_mesh)
    transformer_engine.adopt(model)

    # Each of these puts its own `forward` in front of what a module has so far. So fp8's and
    # the fused ones are innermost, recomputation reruns those, and weights are gathered around all.
    listeners = convert.apply(choices.fp8, list(built.values()), options.kernels, shard_mesh)
    fusing.apply(choices.fusion, list(built.values()), options, shard_mesh)
    dealing.apply(choices.dealt, built)
    if recompute:
        recomputing.apply(model, choices.partition)
    runtime = _start_runtime(model, built, options, shard_mesh, listeners)
    runtime.tagger.introduce(seconds)
    _hook_modules(model, choices.partition, built, runtime)
    if fuse_loss:
        fused_losses.apply(model)
    if choices.split:
        axis = subgroups.neighbours(shard_mesh.shard, context_parallel)
        splitting.apply(model, choices.split, Neighbours(axis, runtime))

    validate.guard_conversions(model)
    allow_assign(model)
    watch_optimizers()
    tp_check.expect_step(runtime)
    watch_copies()
    if pretrained is not None:
        with while_sharding(model, options, shard_mesh):
            pretrained.fill()
    if shard_mesh.device.type == "cuda":
        # Whole weights that were on the GPU leave segments of their own sizes, which cannot merge.
        torch.cuda.empty_cache()
    return model


class _Choices(NamedTuple):
    partition: Partition
    fp32: Fp32Params
    nf4: dict[str, Nf4Encoding]  # By the paths of the weights.
    fp8: Fp8Selection
    fusion: fusing.Fusion
    dealt: dict[nn.Module, DealtLayer]
    split: split_blocks.Backbones


def _choose_together(
    model: nn.Module, units: object, options: Options, mesh: ShardMesh
) -> _Choices:
    """Check the model, choose its units and formats, and make sure that all ranks chose alike."""
    try:
        for path, module in model.named_modules():
            if state_of(module):
                raise ValueError(
                    f"{repr(path) if path else 'this model'} is already sharded. Call "
                    "tsharded.shard() once, on the whole model; `units` chooses its parts."
                )
        # This check comes first, because it can say why TE's tensor classes are in the model.
        transformer_engine.check_modules(model)
        validate.check_shardable(model)
        dealt = dealt_experts.choose(model, options.expert_parallel, mesh.shard.size)
        parts = partition(model, units, {module: each.stacks for module, each in dealt.items()})
        if not parts.units:
            raise ValueError(f"this {type(model).__name__} has no parameters to shard.")
        if options.recompute:
            recomputing.check(parts)
        if options.fuse_loss:
            fused_losses.check_has_head(model)
        fp32 = choose_kept(model, parts, options.precision)
        nf4 = nf4_select.choose(parts, options.precision, fp32)
        fusion = fusing.choose(model, parts, options, mesh)
        fp8 = choose(model, parts, options.precision, fp32, nf4, mesh.device, fusion.experts)
        split = split_blocks.choose(model, options.context_parallel)
    except (TypeError, ValueError) as error:
        validate.check_agreement(mesh, [], error)  # The other ranks must not be left waiting.
        raise
    formats = [*fp8.describe(), *fp32.describe(), *(f"'{path}' in nf4" for path in nf4)]
    description = [*validate.describe(model, parts, options, formats), *fusion.describe()]
    validate.check_agreement(mesh, description, None)
    return _Choices(parts, fp32, nf4, fp8, fusion, dealt, split)


def _transfers(
    options: Options, mesh: ShardMesh
) -> tuple[list[GatherTransfer], list[GradTransfer]]:
    """Return the gather chain and the reduce chain for units on `mesh`."""
    single_rank = mesh.shard.size == 1
    gather: list[GatherTransfer] = [AllGather(single_rank)]
    reduce: list[GradTransfer] = [ReduceScatter(single_rank)]
    if mesh.replicate is not None and mesh.replicate.size > 1:
        reduce.append(ReplicaAllReduce())
    if options.offload:
        gather.insert(0, Upload())
        reduce.append(Download())
    return gather, reduce


def _build_units(
    model: nn.Module, choices: _Choices, options: Options, mesh: ShardMesh, master_mesh: ShardMesh
) -> dict[nn.Module, Unit]:
    """Replace each parameter by its master, one unit at a time, so that whole weights can go."""
    one_node = mesh.shard.on_one_node()
    gather, reduce = _transfers(options, mesh)
    # On the host, Triton would be its interpreter.
    optimizer_kernels = "torch" if options.offload else options.kernels
    lazy_gather.prepare(choices.partition.embedding_and_head)
    built: dict[nn.Module, Unit] = {}
    with torch.inference_mode(False), torch.no_grad(), while_sharding(model, options, mesh):
        for module, uses in choices.partition.units.items():
            direct = _direct_paths(uses, choices, options, mesh.shard.size, one_node)
            params = []
            for use in uses:
                origin = Origin(use.path, optimizer_kernels)
                dtypes = choices.fp32.dtypes_of(use, options.precision)
                is_direct = use.path in direct
                encoding = choices.nf4.get(use.path)
                params.append(
                    ShardedParam(use.places, origin, dtypes, is_direct, mesh, master_mesh, encoding)
                )
            path = choices.partition.paths[module]
            built[module] = Unit(len(built), path, params, mesh, gather, reduce)
        share_buffers(model, mesh)
    return built


def _deal_units(
    built: dict[nn.Module, Unit], choices: _Choices, options: Options, mesh: ShardMesh
) -> dict[nn.Module, Unit]:
    """Make the units that the calls of dealt experts gather, in place of those in `built`."""
    one_node = mesh.shard.on_one_node()
    own_mesh = dealing.mesh_of_experts(mesh, options.expert_parallel)
    gather, reduce = _transfers(options, own_mesh)
    # The later links work on `.grad` itself, which both kinds of unit may add to.
    reduce[1:] = next(iter(built.values())).reduce[1:]
    return {
        module: dealing.dealt_unit(
            built[module], layer, own_mesh, options.transport, one_node, (gather, reduce)
        )
        for module, layer in choices.dealt.items()
    }


def _direct_paths(
    uses: list[ParamUse], choices: _Choices, options: Options, ranks: int, one_node: bool
) -> set[str]:
    """Choose which of a unit's parameters travel in their own memory."""
    if ranks > 1:  # An NF4 weight is expanded from a buffer anyway, and has no gradient.
        uses = [use for use in uses if use.path not in choices.nf4]
    shapes = [_dtensor.local(use.tensor).shape for use in uses]
    direct = go_direct(shapes, ranks, options.transport, one_node)
    return {use.path for use, is_direct in zip(uses, direct, strict=True) if is_direct}


def _start_runtime(
    model: nn.Module,
    units: dict[nn.Module, Unit],
    options: Options,
    mesh: ShardMesh,
    before_forward: list[Callable[[str], None]],
) -> Runtime:
    moved_buffers = MovedBuffers(model, mesh)
    if moved_buffers.needed:
        before_forward = [*before_forward, moved_buffers]
    observers = [Counters, ProfilerRanges, OutOfMemoryAdvice]
    return Runtime(
        [unit.whole for unit in units.values()], options, mesh, before_forward, observers
    )


def _hook_modules(
    model: nn.Module, parts: Partition, units: dict[nn.Module, Unit], runtime: Runtime
) -> None:
    for module in parts.embedding_and_head:
        lazy_gather.connect(module, runtime, units[module])
    mixed_dtypes = MixedDtypeMode(DTYPES[runtime.options.precision.compute])
    shared = ModelState(runtime, StructureCheck(model), CompileState(model), mixed_dtypes)
    for module, path in parts.paths.items():
        if has_statistics(module) or next(module.parameters(), None) is not None:
            needs = [units[owner] for owner in parts.needs[module]]
            ModuleState(module, path, needs, shared)


def bf16_layers(model: nn.Module) -> dict[str, str]:
    """The paths of the linear layers and experts that fp8 left in bf16, each with the reason."""
    runtimes = runtimes_in(model, "bf16_layers")
    if all(runtime.options.precision.fp8 is None for runtime in runtimes):
        raise ValueError("this model was sharded without fp8, so none of its layers is in fp8.")
    return convert.reasons_in(model)


def unfused(model: nn.Module) -> dict[str, str]:
    """The paths of the repeated blocks that are not fused as a whole now, each with the reason."""
    runtimes_in(model, "unfused")  # It raises for a model that is not sharded.
    return fusing.reasons_in(model)
