"""`plan`: checks its arguments, runs the simulation, and gathers the result."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from torch import nn

from tsharded.config.compatibility import (
    check_context_parallel,
    check_frozen,
    check_group_size,
    check_offload,
)
from tsharded.config.options import Precision, PrecisionName, Transport, as_precision, check_choice
from tsharded.config.recipes import TeRecipe
from tsharded.interop.adapters import base_of
from tsharded.planning.gpus import GIB, GpuSpec, find_gpu
from tsharded.planning.hf_models import build_model
from tsharded.planning.model_parallel import (
    PipelineSimulator,
    first_and_last_stage,
    tensor_parallel_part,
)
from tsharded.planning.result import Plan
from tsharded.planning.search import Search
from tsharded.planning.sim.simulator import RunConfig, Simulator, leaving_no_trace
from tsharded.precision.casts import DTYPES
from tsharded.pytree import find_tensors


def plan(
    model: Any,
    *,
    world_size: int,
    replicas: int = 1,
    tensor: int = 1,
    stages: int = 1,
    gpu: str = "h100",
    seq_len: int | None = None,
    batch_size: int | None = None,
    accumulate: int = 1,
    inputs: Any = None,
    state: str = "fp32",
    precision: PrecisionName | Precision | TeRecipe | None = None,
    units: Literal["auto"] | Iterable[nn.Module | type[nn.Module]] = "auto",
    reshard: bool = True,
    transport: Transport = "auto",
    recompute: bool = False,
    offload: bool = False,
    fuse: bool = True,
    fuse_loss: bool = False,
    expert_parallel: int = 1,
    context_parallel: int = 1,
) -> Plan:
    """Predict the memory, traffic and time of a training step, with no weights and no GPU.

    The result prints as a table. The options from `precision` on are those of `shard`.

    Args:
        model: A module that is not sharded, which is left as it is. Or a transformers config, or
            a folder, config.json or hub name to read one from.
        world_size: The number of GPUs, eight to a node.
        replicas: The groups that each shard the whole model.
        tensor: The ranks of tensor parallelism, by the plan in a transformers config.
        stages: The stages of a pipeline, which has `accumulate` microbatches. The ranks that these
            three leave of `world_size` shard the weights.
        gpu: A GPU's name, or figures such as "memory=24,tflops=121,bandwidth=300", or both.
        seq_len: The tokens in a sequence.
        batch_size: The sequences in a step, over all GPUs together. By default one for each.
        accumulate: The number of microbatches in which each GPU takes its sequences.
        inputs: In place of `seq_len` and `batch_size`: what one GPU passes to one forward, as a
            tensor, a tuple of arguments or a dict of keywords.
        state: The format of the optimizer's state, as for `AdamW`.
        precision: By default "bf16", or "fp16" on a GPU that has no bf16.
        fuse_loss: It changes nothing for a model that has no language head.
        expert_parallel: Every expert is taken to get as many tokens as any other.
        context_parallel: Neighbours that share a sequence count as one GPU in `batch_size`.
    """
    spec = find_gpu(gpu)
    precision = as_precision(spec.precision if precision is None else precision)
    spec.check(precision)
    check_choice("state", state, ("fp32", "8bit"))
    _check_count("world_size", world_size, most=1 << 20)
    _check_count("accumulate", accumulate)
    _check_count("replicas", replicas)
    _check_count("tensor", tensor)
    _check_count("stages", stages)
    _check_count("expert_parallel", expert_parallel)
    _check_count("context_parallel", context_parallel)
    if seq_len is not None:
        _check_count("seq_len", seq_len)
    if batch_size is not None:
        _check_count("batch_size", batch_size)
    if world_size % (replicas * tensor * stages):
        raise ValueError(
            f"{replicas} replicas x {tensor} tensor-parallel ranks x {stages} stages does not "
            f"divide {world_size} GPUs."
        )
    shard_size = world_size // (replicas * tensor * stages)
    check_group_size("expert_parallel", expert_parallel, shard_size)
    check_group_size("context_parallel", context_parallel, shard_size)
    if tensor > 1 and expert_parallel > 1:
        raise ValueError(
            "`tensor` splits the experts too, so it does not go with expert_parallel. Choose one."
        )
    if tensor * stages > 1:
        check_context_parallel(context_parallel, "tensor or pipeline parallelism")
    check_offload(offload, tensor_parallel=tensor > 1)
    check_frozen(precision.frozen, tensor_parallel=tensor > 1)
    if tensor * stages > 1 and (inputs is not None or not isinstance(units, str)):
        raise ValueError("with `tensor` or `stages`, leave out `inputs` and `units`.")
    if inputs is not None:
        if (seq_len, batch_size) != (None, None):
            raise ValueError("`inputs` has its own sizes, so leave out seq_len and batch_size.")
        sequences = next((len(each) for each in find_tensors(inputs) if each.ndim), 1)
        batch_size = max(1, sequences) * accumulate * world_size // context_parallel
    config = RunConfig(
        world_size=world_size,
        batch_size=batch_size or world_size // (tensor * stages * context_parallel),
        accumulate=accumulate,
        precision=precision,
        state=state,
        options={
            "reshard": reshard,
            "transport": transport,
            "recompute": recompute,
            "offload": offload,
            "fuse": fuse,
            "fuse_loss": fuse_loss,
            "expert_parallel": expert_parallel,
            "context_parallel": context_parallel,
        },
        replicas=replicas,
        tensor=tensor,
        stages=stages,
    )
    if isinstance(units, Iterator):
        units = list(units)

    with leaving_no_trace():
        module = build_model(model)
        simulator = _simulator_for(module, config, units, spec, seq_len, inputs)
        estimate = simulator.simulate(config)
        fits = spec.holds(estimate.needed_bytes)
        alternatives = []
        if not fits:
            search = Search(simulator, config, estimate, can_resize_batch=inputs is None)
            alternatives = search.alternatives()

    notes = estimate.notes
    if not fits and not alternatives:
        notes = ["No option or number of GPUs helps. Try shorter rows or smaller units.", *notes]
    totals = estimate.totals
    exposed_share = 0.0
    if totals.communication_seconds:
        exposed_share = min(1.0, totals.exposed_seconds / totals.communication_seconds)
    return Plan(
        model=type(base_of(module)).__name__,
        parameters=sum(param.numel() for param in module.parameters()),
        gpu=spec.name,
        world_size=world_size,
        batch_size=config.batch_size,
        seq_len=seq_len,
        units=estimate.units,
        memory={str(kind): size for kind, size in estimate.memory.items()},
        peak_bytes=estimate.peak_bytes,
        reserve=estimate.reserve,
        reserve_bytes=estimate.reserve_bytes,
        capacity_bytes=int(spec.memory * GIB),
        fits=fits,
        host_bytes=estimate.host_bytes,
        sent_bytes=round(totals.sent_bytes),
        step_seconds=totals.seconds,
        exposed_share=exposed_share,
        alternatives=alternatives,
        notes=notes,
    )


def _check_count(name: str, value: object, most: int = 1 << 30) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"{name}={value!r} is not a whole number from 1 to {most:,}.")


def _simulator_for(
    module: nn.Module, config: RunConfig, units: Any, gpu: GpuSpec, seq_len: int | None, inputs: Any
) -> Simulator | PipelineSimulator:
    """A simulator of what one rank holds of `module`."""
    if config.tensor > 1:
        module = tensor_parallel_part(module, config.tensor)
    if config.stages == 1:
        return Simulator(module, units, config.precision, gpu, seq_len, inputs)
    first, last = first_and_last_stage(module, config.stages, DTYPES[config.precision.compute])
    return PipelineSimulator(
        Simulator(first, units, config.precision, gpu, seq_len, inputs),
        Simulator(last, units, config.precision, gpu, seq_len, inputs),
    )
