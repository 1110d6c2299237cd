"""Decides which weights are held in NF4. It changes nothing in the model."""

from torch import nn

from tsharded.config.compatibility import check_frozen
from tsharded.config.options import Precision
from tsharded.interop.adapters import is_wrapper
from tsharded.nf4.encoding import Nf4Encoding
from tsharded.params.keep_fp32 import Fp32Params
from tsharded.params.linear_layers import (
    adapter_layers,
    conv1d_class,
    last_name,
    output_heads,
    routers,
)
from tsharded.params.param import CASTABLE
from tsharded.params.partition import ParamUse, Partition
from tsharded.params.tensor_parallel import TPSpec


def choose(partition: Partition, precision: Precision, kept: Fp32Params) -> dict[str, Nf4Encoding]:
    """Return an encoding for each weight that is to be quantized, by its path."""
    if precision.frozen is None:
        return {}
    if not _frozen_linear_weights(partition):
        raise ValueError(
            "frozen='nf4' quantizes frozen linear layers, and this model has none. Before "
            "tsharded.shard(), add LoRA adapters or call requires_grad_(False). Or leave the "
            "option out."
        )
    encodings = {}
    for use in quantizable(partition, kept):
        is_split = TPSpec.of(use.tensor) is not None
        check_frozen(precision.frozen, tensor_parallel=is_split, weight=f"'{use.path}'")
        layer, _ = use.places[0]
        inputs_first = conv1d_class(layer) is not None
        encodings[use.path] = Nf4Encoding(use.path, tuple(use.tensor.shape), inputs_first)
    return encodings


def quantizable(partition: Partition, kept: Fp32Params) -> list[ParamUse]:
    """Return the frozen weights of linear layers, except those that must stay as they are."""
    spared = _spared_layers(partition.paths)
    return [
        use
        for use in _frozen_linear_weights(partition)
        if use.path not in kept.named and spared.isdisjoint(layer for layer, _ in use.places)
    ]


def _frozen_linear_weights(partition: Partition) -> list[ParamUse]:
    """A weight that is tied to anything but a linear layer's, such as an embedding, is none."""
    found = []
    for uses in partition.units.values():
        for use in uses:
            weight = use.tensor
            is_matrix = weight.ndim == 2 and weight.numel() > 0 and weight.dtype in CASTABLE
            is_linear = all(name == "weight" and _is_linear(layer) for layer, name in use.places)
            if is_matrix and is_linear and not weight.requires_grad:
                found.append(use)
    return found


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or conv1d_class(module) is not None


def _spared_layers(paths: dict[nn.Module, str]) -> set[nn.Module]:
    """Return the layers that are small or sensitive, and all that PEFT has wrapped inside them.

    An adapter may be frozen, as the one that stands for a reference model is.
    """
    # A head is recognised by its name or its place, both of which PEFT's wrapper has taken over.
    wrappers = set(filter(is_wrapper, paths))
    wrapped = {below for each in wrappers for child in each.children() for below in child.modules()}
    unwrapped = [module for module in paths if module not in wrapped]
    layers = [module for module in unwrapped if _is_linear(module) or module in wrappers]
    spared = [*output_heads(layers, paths), *routers(paths), *adapter_layers(paths)]
    # A router that has no sibling called `experts` still has one of these names.
    spared += [module for module, path in paths.items() if last_name(path) == "router"]
    spared += [module for module in paths if type(module).__name__.endswith("Router")]
    return {below for module in spared for below in module.modules()}
