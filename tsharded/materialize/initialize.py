"""First values for a model that was sharded on the meta device."""

from collections.abc import Sequence

import torch
from torch import nn

from tsharded.comm.mesh import ShardMesh
from tsharded.desync import report_progress, slow_work_then_barrier
from tsharded.hooks.idle import idle_units
from tsharded.hooks.module import runtimes_in
from tsharded.materialize.initializer import Init, Initializer, buffer_values
from tsharded.params.buffers import replace_buffers
from tsharded.params.param import ShardedParam


def initialize(model: nn.Module, init: Init | None = None) -> None:
    """Give first values to all of a sharded model that is still on the meta device.

    It works one unit at a time, from rank 0's random state, so the values are the same on any
    number of ranks. Every rank must call this.

    Args:
        init: Called for each module, children first, after the module's own initialiser: that of
            transformers, or `reset_parameters`. It is called again for each unit below the
            module, with the other units' tensors on the meta device. Buffers are set on the CPU.
    """
    mesh, _ = idle_units(model, "initialize")
    empty = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_meta]
    if not empty:
        raise ValueError(
            "tsharded.initialize found nothing on the meta device. Build the model inside `with "
            'torch.device("meta"):`, and shard it without `weights`.'
        )
    with slow_work_then_barrier(mesh, "in tsharded.initialize"):
        give_first_values(model, empty, mesh, init)


def give_first_values(
    model: nn.Module, tensors: Sequence[torch.Tensor], mesh: ShardMesh, init: Init | None = None
) -> None:
    """Initialise `tensors`, which are masters and buffers of `model`. An error changes none."""
    wanted = set(map(id, tensors))
    units = [unit for runtime in runtimes_in(model, "initialize") for unit in runtime.units]
    params_by_unit = [[p for p in unit.params if id(p.master) in wanted] for unit in units]
    masters_by_unit = [[param.master for param in params] for params in params_by_unit]
    buffers = [buffer for buffer in model.buffers() if id(buffer) in wanted]
    own_seed = int(torch.randint(1 << 62, (), device="cpu"))
    seed = mesh.all_gather_object(own_seed)[0]

    new_buffers = buffer_values(model, buffers, mesh.device, seed, init)
    # Every rank computes each unit's full tensors, and keeps its own shards of them.
    shards: dict[ShardedParam, torch.Tensor] = {}
    values_by_unit = Initializer(model, mesh.device, init).values(masters_by_unit, seed)
    for params, values in zip(params_by_unit, values_by_unit, strict=True):
        for param in params:
            shards[param] = _own_shard(param, values[id(param.master)])
        values.clear()  # Free this unit's full tensors before the next unit's are made.
        report_progress()

    replace_buffers(model, new_buffers)
    while shards:  # `replace_shard` copies, so free each shard before the next is copied.
        param, shard = shards.popitem()
        param.replace_shard(shard)


def _own_shard(param: ShardedParam, full: torch.Tensor) -> torch.Tensor:
    return param.shard_from(full[param.source_slices]).to(param.storage_device, copy=True)
