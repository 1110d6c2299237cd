"""Finds the weights that a transformers model's constructor makes fp32 whatever the dtype.

`from_pretrained(dtype=torch.bfloat16)` leaves those in fp32, as it does HunYuan's router and
Zamba's `A_log`, though the model declares nothing. In a model that was built in fp32 they look like
any other weight, so the only way to tell is to build it once more, in bf16 on the meta device.
"""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tsharded._compat import _autograd
from tsharded.interop import _transformers

# The paths of those weights, by the model's class and config. They are cached because
# `tsharded.plan` shards one model many times.
_paths: dict[tuple[type, str], frozenset[str]] = {}


def built_in_fp32(module: nn.Module) -> Iterator[torch.Tensor]:
    """Yield the parameters that are built in fp32, of every transformers model in `module`."""
    # A user's subclass may do anything in its constructor, so only the models inside it are built.
    if not (_transformers.is_model(module) and type(module).__module__.startswith("transformers.")):
        for child in module.children():
            yield from built_in_fp32(child)
        return
    paths = _paths_in(module)
    for path, tensor in module.named_parameters(remove_duplicate=False):
        # peft puts this name before the weight of a layer that it adapts.
        if path.replace(".base_layer.", ".") in paths:
            yield tensor


def _paths_in(model: Any) -> frozenset[str]:
    try:
        key = type(model), model.config.to_json_string(use_diff=False)
        if key not in _paths:
            params = _build_in_bf16(model).named_parameters(remove_duplicate=False)
            _paths[key] = frozenset(path for path, each in params if each.dtype == torch.float32)
    except Exception:
        # The model cannot be built from its config alone. Then `from_pretrained` cannot load it in
        # bf16 either, and there is no behaviour to match.
        return frozenset()
    return _paths[key]


def _build_in_bf16(model: Any) -> nn.Module:
    default = torch.get_default_dtype()
    with (
        _autograd.no_dispatch_modes(),
        torch.device("meta"),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),  # The user has seen them once.
    ):
        torch.set_default_dtype(torch.bfloat16)
        try:
            return type(model)(_in_bf16(copy.deepcopy(model.config)))
        finally:
            torch.set_default_dtype(default)


def _in_bf16(config: Any) -> Any:
    """Set bf16 in `config` and its sub-configs. A vision tower, for one, goes by its own."""
    config.dtype = torch.bfloat16
    for name in config.sub_configs:
        sub_config = getattr(config, name, None)
        if sub_config is not None:
            _in_bf16(sub_config)
    return config
