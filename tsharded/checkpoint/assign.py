"""Lets `load_state_dict(assign=True)` fill a sharded model, as loaders of meta models expect.

torch would put the given tensors in the masters' places, where no unit would gather them. So a hook
writes their rows into the masters first, and leaves torch to assign each master to itself.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor, _modules
from tsharded.checkpoint.state_dict import keep_own_rows
from tsharded.hooks.module import ModuleState, state_of
from tsharded.interop.slots import slots_of
from tsharded.materialize.buffers import compute_buffers
from tsharded.params.param import ShardedParam


def allow_assign(model: nn.Module) -> None:
    """Hook each module of a sharded `model` that holds parameters, and the model itself."""
    for module in model.modules():
        if state_of(module) and (module is model or _modules.own_parameters(module)):
            module.register_load_state_dict_pre_hook(_before_load)


def _before_load(
    module: nn.Module, given: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    state = state_of(module)
    if state is None or not metadata.get("assign_to_params_buffers"):
        return
    if not state.path:
        _prepare_buffers(state, given, prefix)
    params = {id(param.master): param for unit in state.needs for param in unit.whole.params}
    for name, master in _modules.own_parameters(module).items():
        value = given.get(prefix + name)
        # torch itself reports a value that is missing or misshapen.
        if id(master) in params and isinstance(value, torch.Tensor) and value.shape == master.shape:
            _write_rows(params[id(master)], value)
            given[prefix + name] = master


def _prepare_buffers(root: ModuleState, given: dict[str, Any], prefix: str) -> None:
    """Compute the buffers that no state dict holds, and move the given ones to the device."""
    device = root.runtime.mesh.device
    compute_buffers(root.module, device)
    for key, slot in slots_of(root.module).items():
        value = given.get(prefix + key)
        if not slot.is_parameter and isinstance(value, torch.Tensor) and not value.is_meta:
            given[prefix + key] = value.to(device)


@torch.no_grad()
def _write_rows(param: ShardedParam, value: torch.Tensor) -> None:
    """Give the master this rank's rows of `value`, which is whole or a DTensor."""
    master = param.master
    if value.is_meta:
        if master.is_meta:
            return
        raise ValueError(
            f"the value given for '{param.path}' is on the meta device, and would take the place "
            "of real weights. Leave it out, and pass strict=False."
        )
    if isinstance(value, DTensor) and _dtensor.split_of(value) != _dtensor.split_of(master):
        value = value.full_tensor()
    if not isinstance(value, DTensor):
        values = {param.path: value}
        keep_own_rows(values, {param.path: param}, param.storage_device)
        master.copy_(values[param.path])
    elif master.is_meta:
        param.replace_shard(_dtensor.local(value))
    else:
        master.copy_(value)
