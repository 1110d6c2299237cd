"""`plan`."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from torch import nn

from tsharded.config.compatibility import check_offload
from tsharded.config.options import Precision, PrecisionName, Transport, as_precision, check_choice
from tsharded.config.recipes import TeRecipe
from tsharded.planning.gpus import GIB, find_gpu
from tsharded.planning.hf_models import as_module
from tsharded.planning.model_parallel import end_stages, tensor_part
from tsharded.planning.pipeline import Pipeline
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
) -> Plan:
    """Predict the memory, traffic and time of a training step, with no weights and no GPU.

    The result prints as a table. The options from `precision` on are those of `shard`.

    Args:
        model: A module that is not sharded, which is left as it is. Or a transformers config, or
            a folder, config.json or hub name to read one from.
        world_size: The number of GPUs, eight to a node.
        replicas: The groups that each shard the whole model.
        tensor: The ranks of tensor parallelism, by the plan in a transformers config.
        stages: Those of a pipeline, which has `accumulate` microbatches. What these three leave
            of `world_size` shards.
        gpu: A card's name, or figures such as "memory=24,tflops=121,bandwidth=300", or both.
        seq_len: The tokens in a row.
        batch_size: The rows in a step, over all GPUs together. By default one for each.
        accumulate: The number of parts in which each GPU takes its rows.
        inputs: In place of `seq_len` and `batch_size`: what one GPU passes to one forward, as a
            tensor, a tuple of arguments or a dict of keywords.
        state: That of `AdamW`.
        precision: By default "bf16", or "fp16" on a card that has no bf16.
    """
    spec = find_gpu(gpu)
    precision = as_precision(spec.precision if precision is None else precision)
    spec.check(precision)
    check_choice("state", state, ("fp32", "8bit"))
    counts = {"world_size": world_size, "accumulate": accumulate}
    counts |= (layout := {"replicas": replicas, "tensor": tensor, "stages": stages})
    given = {"seq_len": seq_len, "batch_size": batch_size}
    for name, value in (counts | {k: v for k, v in given.items() if v is not None}).items():
        most = 1 << (20 if name == "world_size" else 30)
        if type(value) is not int or not 1 <= value <= most:
            raise ValueError(f"{name}={value!r} is not a whole number from 1 to {most:,}.")
    if world_size % (replicas * tensor * stages):
        raise ValueError(
            f"{replicas} replicas x {tensor} tensor-parallel ranks x {stages} stages does not "
            f"divide {world_size} GPUs."
        )
    check_offload(offload, tensor_parallel=tensor > 1)
    if tensor * stages > 1 and (inputs is not None or not isinstance(units, str)):
        raise ValueError("with `tensor` or `stages`, leave out `inputs` and `units`.")
    if inputs is not None:
        if (seq_len, batch_size) != (None, None):
            raise ValueError("`inputs` has its own sizes, so leave out seq_len and batch_size.")
        rows = next((len(each) for each in find_tensors(inputs) if each.ndim), 1)
        batch_size = max(1, rows) * accumulate * world_size
    options = {
        "reshard": reshard,
        "transport": transport,
        "recompute": recompute,
        "offload": offload,
    }
    config = RunConfig(
        world_size,
        batch_size or world_size // (tensor * stages),
        accumulate,
        precision,
        state,
        options,
        **layout,
    )

    with leaving_no_trace():
        module = as_module(model)
        units = list(units) if isinstance(units, Iterator) else units
        part = tensor_part(module, tensor) if tensor > 1 else module
        parts = end_stages(part, stages, DTYPES[precision.compute]) if stages > 1 else [part]
        ends = [Simulator(part, units, precision, spec, seq_len, inputs) for part in parts]
        simulate = Pipeline(*ends) if stages > 1 else ends[0]
        estimate = simulate(config)
        fits = spec.holds(estimate.needed_bytes)
        alternatives = []
        notes = estimate.notes
        if not fits:
            alternatives = Search(simulate, config, estimate, inputs is None).alternatives()
            if not alternatives:
                notes = ["No option or number of GPUs helps. Try shorter rows or smaller units."]
                notes += estimate.notes

    seconds, waiting, sending, sent = estimate.totals
    return Plan(
        model=type(module).__name__,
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
        sent_bytes=round(sent),
        step_seconds=seconds,
        exposed_share=min(1.0, waiting / sending) if sending else 0.0,
        alternatives=alternatives,
        notes=notes,
    )
