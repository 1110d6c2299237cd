"""One parameter's AdamW state: made, or brought into a format from any other."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor
from tsharded.comm.mesh import own_rows
from tsharded.shards.origin import origin
from tsharded_kernels.optim.adamw_low_bit import recode
from tsharded_kernels.optim.moments_8bit import GROUP
from tsharded_kernels.optim.operands import CORRECTION, MOMENTS, StateFormat, state_shape, width_of

_FLOATS, _CODES = StateFormat().dtypes(), StateFormat(coded=True).dtypes()


def name_of(param: torch.Tensor) -> str:
    source = origin(param)
    return f"'{source.path}'" if source else f"a parameter of shape {list(param.shape)}"


def first_element(param: torch.Tensor) -> int:
    """The index of this rank's first element in the whole parameter."""
    mesh, placements = _dtensor.split_of(param)
    if not placements or not placements[-1].is_shard(0):
        return 0
    rows = own_rows(len(param), mesh.get_coordinate()[-1], mesh.size(-1))
    return rows.start * width_of(param.shape)


def format_of(param: torch.Tensor, in_8_bits: bool) -> StateFormat:
    """Rows that tensor parallelism has split are in 8 bits only if no group of codes is split."""
    mesh, placements = _dtensor.split_of(param)
    for index, placement in enumerate(placements):
        if in_8_bits and placement.is_shard() and not placement.is_shard(0):
            in_8_bits = param.ndim == 2 and param.shape[1] % (GROUP.value * mesh.size(index)) == 0
    return StateFormat.of(param.shape, param.dtype, in_8_bits)


def holds_codes(state: Mapping[str, Any]) -> bool:
    return _CODES.keys() <= state.keys()


def conformed(param: torch.Tensor, state: Mapping[str, Any], in_8_bits: bool) -> dict[str, Any]:
    """`state` as the kernels need it, or a new one if it is empty. What fits is not copied."""
    shard = _dtensor.local(param)
    form = format_of(param, in_8_bits)
    wanted = form.dtypes()
    held = _CODES if holds_codes(state) else _FLOATS
    if state and not {"step", *held} <= state.keys():
        raise ValueError(
            f"the state of {name_of(param)} is not AdamW's: it has only {sorted(state)}. Load it "
            "into the kind of optimizer that saved it."
        )

    names = [name for name in (*held, CORRECTION) if name in state]
    tensors = {name: _checked(param, name, state[name]) for name in names}
    made = {
        name: shard.new_zeros(state_shape(name, shard.shape), dtype=_dtype(param, name))
        for name in wanted
        if name not in tensors
    }
    if state and form.coded != (held is _CODES):
        recode({name: _dtensor.local(tensors[name]) for name in held}, made)
    tensors |= {name: _split_like(param, name, tensor) for name, tensor in made.items()}

    others = {name: value for name, value in state.items() if name not in names}
    # Loading a state dict may leave the count on the host.
    step = torch.as_tensor(state.get("step", 0), dtype=torch.float32, device=shard.device)
    return others | {"step": step} | {name: tensors[name] for name in wanted}


def _dtype(param: torch.Tensor, name: str) -> torch.dtype:
    if name in MOMENTS:
        return torch.complex64 if param.is_complex() else torch.float32
    return StateFormat(corrected=True, coded=True).dtypes()[name]


def _checked(param: torch.Tensor, name: str, value: torch.Tensor) -> torch.Tensor:
    shard, given = _dtensor.local(param), _dtensor.local(value)
    if given.shape != (shape := state_shape(name, shard.shape)):
        raise ValueError(
            f"this rank's {name} of {name_of(param)} has shape {list(given.shape)}, not "
            f"{list(shape)}. Load state from other ranks with tsharded.load."
        )
    tensor = given.to(shard.device, _dtype(param, name)).contiguous()
    return value if tensor is given else _split_like(param, name, tensor)


def _split_like(param: torch.Tensor, name: str, local: torch.Tensor) -> torch.Tensor:
    mesh, placements = _dtensor.split_of(param)
    if mesh is None:
        return local
    shape = torch.Size(state_shape(name, param.shape))
    stride = tuple(math.prod(max(1, n) for n in shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)
