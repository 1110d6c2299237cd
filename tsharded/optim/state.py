"""A parameter's AdamW state: checks it, creates it, and converts it between formats."""

import math
from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor
from tsharded.comm.mesh import own_rows
from tsharded.shards.origin import origin
from tsharded_kernels.optim.adamw_low_bit import recode
from tsharded_kernels.optim.moments_8bit import GROUP
from tsharded_kernels.optim.operands import CORRECTION, MOMENTS, StateFormat, state_shape, width_of

State = Mapping[str, Any]  # Of one parameter.

# The names and dtypes of the moments, in fp32 and in 8 bits.
_FLOATS = StateFormat().dtypes()
_CODES = StateFormat(coded=True).dtypes()

_DEVICE = attrgetter("device")
_DTYPE = attrgetter("dtype")
_SHAPE = attrgetter("shape")


def name_of(param: torch.Tensor) -> str:
    source = origin(param)
    return f"'{source.path}'" if source else f"a parameter of shape {list(param.shape)}"


def first_element(param: torch.Tensor) -> int:
    """Return the index of this rank's first element in the whole parameter."""
    mesh, placements = _dtensor.split_of(param)
    if not placements or not placements[-1].is_shard(0):
        return 0
    rows = own_rows(len(param), mesh.get_coordinate()[-1], mesh.size(-1))
    return rows.start * width_of(param.shape)


def format_of(param: torch.Tensor, in_8_bits: bool) -> StateFormat:
    """Choose the format of a parameter's state.

    A group of 8-bit codes along a row shares one scale. So where tensor parallelism has split the
    rows, the state is in 8 bits only if no group would be split.
    """
    mesh, placements = _dtensor.split_of(param)
    for index, placement in enumerate(placements):
        if in_8_bits and placement.is_shard() and not placement.is_shard(0):
            in_8_bits = param.ndim == 2 and param.shape[1] % (GROUP.value * mesh.size(index)) == 0
    return StateFormat.of(param.shape, param.dtype, in_8_bits)


def holds_codes(state: State) -> bool:
    """Whether the moments in `state` are in 8 bits."""
    return _CODES.keys() <= state.keys()


class LocalParts(NamedTuple):
    """This rank's tensors for some parameters, as the kernels take them."""

    shards: list[torch.Tensor]
    steps: list[torch.Tensor]
    columns: dict[str, list[torch.Tensor]]  # By the name of the state.


def parts_that_fit(
    params: list[torch.Tensor], states: Sequence[State], form: StateFormat
) -> LocalParts | None:
    """Return the parts of `params` and their `states`, if the kernels can take them as they are.

    They cannot before the first step, nor after a user has moved, converted or replaced some state.
    This runs for every parameter in every step, so its loops are all `map`s.
    """
    shards = _local_parts(params, torch.bfloat16 if form.corrected else torch.float32)
    steps = _local_parts([state.get("step") for state in states], torch.float32)
    if shards is None or steps is None:
        return None
    devices = set(map(_DEVICE, shards)) | set(map(_DEVICE, steps))
    shard_shapes = list(map(_SHAPE, shards))
    columns = {}
    for name, dtype in form.dtypes().items():
        parts = _local_parts([state.get(name) for state in states], dtype)
        shapes = shard_shapes if name in MOMENTS else map(state_shape, repeat(name), shard_shapes)
        if parts is None or list(map(_SHAPE, parts)) != list(shapes):
            return None
        devices.update(map(_DEVICE, parts))
        columns[name] = parts
    return LocalParts(shards, steps, columns) if len(devices) == 1 else None


def _local_parts(values: Sequence[Any], dtype: torch.dtype) -> list[torch.Tensor] | None:
    """Return this rank's part of each value, if all are contiguous tensors of `dtype`."""
    classes = set(map(type, values))
    if not all(issubclass(cls, torch.Tensor) for cls in classes):
        return None
    all_sharded = all(issubclass(cls, DTensor) for cls in classes)
    parts = list(map(_dtensor.shard_in if all_sharded else _dtensor.local, values))
    are_dense = set(map(_DTYPE, parts)) == {dtype} and all(map(torch.Tensor.is_contiguous, parts))
    return parts if are_dense else None


def conformed(param: torch.Tensor, state: State, in_8_bits: bool) -> dict[str, Any]:
    """Return `state` as the kernels need it, or a new state if it is empty.

    Tensors that fit already are not copied.
    """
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
    """Check the shape of a state tensor, and bring it to the device and dtype that it needs."""
    shard = _dtensor.local(param)
    given = _dtensor.local(value)
    shape = state_shape(name, shard.shape)
    if given.shape != shape:
        raise ValueError(
            f"this rank's {name} of {name_of(param)} has shape {list(given.shape)}, not "
            f"{list(shape)}. Load state from other ranks with tsharded.load."
        )
    tensor = given.to(shard.device, _dtype(param, name)).contiguous()
    return value if tensor is given else _split_like(param, name, tensor)


def _split_like(param: torch.Tensor, name: str, local: torch.Tensor) -> torch.Tensor:
    """Wrap this rank's part of a state tensor as a DTensor that is sharded like `param`."""
    mesh, placements = _dtensor.split_of(param)
    if mesh is None:
        return local
    shape = torch.Size(state_shape(name, param.shape))
    stride = tuple(math.prod(max(1, n) for n in shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)
