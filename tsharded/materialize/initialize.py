"""First values for a model that was sharded on the meta device."""

from collections.abc import Sequence

import torch
from torch import nn

from tsharded.checkpoint.state_dict import ShardedStateDict
from tsharded.comm.mesh import ShardMesh
from tsharded.desync import report_progress, slow_work_then_barrier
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
    mesh = ShardedStateDict(model, "initialize").mesh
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
    """`tensors` are masters and buffers of `model`. After an error, none has changed."""
    wanted = set(map(id, tensors))
    units = [unit for runtime in runtimes_in(model, "initialize") for unit in runtime.units]
    params = [[param for param in unit.params if id(param.master) in wanted] for unit in units]
    buffers = [buffer for buffer in model.buffers() if id(buffer) in wanted]
    groups = [[param.master for param in members] for members in params]
    seed = mesh.all_gather_object(int(torch.randint(1 << 62, (), device="cpu")))[0]

    shards: dict[ShardedParam, torch.Tensor] = {}
    filled = buffer_values(model, buffers, mesh.device, seed, init)
    turns = Initializer(model, mesh.device, init).values(groups, seed)
    for members, values in zip(params, turns, strict=True):
        shards |= {
            p: values[id(p.master)][p.global_slices].to(p.storage_device, copy=True)
            for p in members
        }
        values.clear()
        report_progress()
    replace_buffers(model, filled)
    while shards:
        param, shard = shards.popitem()
        param.replace_shard(shard)
