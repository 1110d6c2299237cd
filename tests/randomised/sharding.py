"""Turns a case into a call of `shard`."""

from contextlib import ExitStack
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tsharded
from tests.randomised.trees import Group, Mlp, Odd, Optional, Penalised, Statistics, Timed
from tests.scale.layouts import mesh_for
from tsharded.config.options import FP8_FORMATS
from tsharded.params import auto_units
from tsharded.runtime import layout


class Place(NamedTuple):
    """Where this rank stands."""

    mesh: DeviceMesh | None
    tensor: DeviceMesh | None
    batch: int  # Ranks that split the same tensors have the same batch.


def place_of(case):
    source, shards, sizes = case.random("mesh"), case.world, {"replicas": 1, "tensor": 1}
    for name in sorted(sizes, reverse=True):
        if name in case.mesh:
            divisors = [size for size in range(1, shards + 1) if shards % size == 0]
            sizes[name] = source.choice(divisors + divisors[1:] + [2] * 3 * (shards == 4))
            shards //= sizes[name]
    return _place(case.mesh, sizes["replicas"], shards, sizes["tensor"])


@cache
def _place(kind, replicas, shards, tensor):
    if kind == "default":
        return Place(None, None, dist.get_rank())
    mesh = mesh_for(1, replicas, shards, tensor)
    data = mesh["replica", "shard"] if "replicas" in kind else mesh["shard"]
    return Place(data, mesh["tp"] if "tensor" in kind else None, dist.get_rank() // tensor)


def this_rank_alone():
    return _place("1-D", dist.get_world_size(), 1, 1).mesh


def precision_of(case):
    fields = {"fp8_exclude": ["*.down"], "fp8_include": ["head"]}
    if (case.master, case.cast_inputs, case.fp8_layers) == ("fp32", True, "default"):
        return case.precision
    return tsharded.Precision(
        compute=case.compute,
        master=case.master,
        cast_inputs=case.cast_inputs,
        fp8=FP8_FORMATS.get(case.precision),
        **{name: value for name, value in fields.items() if name == case.fp8_layers},
    )


def shard(case, model, weights=None):
    place, source = place_of(case), case.random("units")
    if place.tensor is not None:
        _split(model, place.tensor)
    # Bring the sizes at which "auto" changes its mind down to those of these models.
    thresholds = [
        (auto_units, "MIN_ELEMENTS", source.choice([1, 1, 500])),
        (auto_units, "MAX_ELEMENTS", source.choice([200, 1 << 30])),
        (auto_units, "VOCABULARY_ELEMENTS", source.choice([1, 1, 1 << 22])),
        (layout, "DIRECT_ELEMENTS", 700),
    ]
    with ExitStack() as stack:
        for threshold in thresholds:
            stack.enter_context(patch.object(*threshold))
        return tsharded.shard(
            model,
            precision=precision_of(case),
            units=_units(case.units, model, source),
            mesh=place.mesh,
            reshard=case.reshard,
            transport=case.transport,
            kernels=case.kernels,
            weights=weights,
            recompute=case.recompute,
            offload=case.offload,
        )


def _units(kind, model, source):
    if kind == "classes":
        present = {type(module) for module in model.modules()}
        kinds = (Mlp, Odd, Statistics, Optional, Timed, Penalised, Group)
        classes = [kind for kind in kinds if kind in present]
        return source.sample(classes, source.randint(1, len(classes)))
    called_by_all = [
        module
        for path, module in model.named_modules()
        if path and "expert" not in path and not isinstance(module, nn.ModuleList)
    ]
    some = [module for module in called_by_all if source.random() < 0.4]
    return {"auto": "auto", "some": some, "all": called_by_all, "none": []}[kind]


def _split(model, mesh):
    """Every MLP that divides evenly. torch would part tied weights, so those stay whole."""
    held = [id(param) for module in model.modules() for param in module.parameters(False)]
    for mlp in [module for module in model.modules() if isinstance(module, Mlp)]:
        tied = any(held.count(id(p)) > 1 for p in (*mlp.up.parameters(), *mlp.down.parameters()))
        if not tied and mlp.up.out_features % mesh.size() == 0:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(mlp, mesh, plan, src_data_rank=None)
