"""Turns the chosen layers of a sharded model into fp8 layers."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache

from torch import nn

from tsharded.comm.mesh import ShardMesh
from tsharded.config.options import Kernels
from tsharded.config.recipes import ROWWISE
from tsharded.fp8.activations import ActivationQuantizer
from tsharded.fp8.format import Fp8Format
from tsharded.fp8.linear import Fp8Forward
from tsharded.fp8.select import Fp8Selection, weight_names
from tsharded.fp8.tensor_parallel import TensorParallelForward
from tsharded.fp8.weight_scales import ExpertScaleSpec, WeightScales, WeightScaleSpec
from tsharded.params.linear_layers import conv1d_class
from tsharded.params.param import ShardedParam
from tsharded.runtime.unit import Unit
from tsharded_kernels.registry import select_kernels

_REASON = "_tsharded_bf16_reason"  # The attribute in which a layer keeps why it is not in fp8.


def apply(
    selection: Fp8Selection, units: Sequence[Unit], kernels: Kernels, mesh: ShardMesh
) -> list[Callable[[str], None]]:
    """Give the selected layers an fp8 forward, and have their weights all-gathered in fp8.

    Return what the runtime must call as each outermost forward starts.
    """
    if selection.recipe is None:
        return []
    for layer, reason in selection.reasons.items():
        vars(layer)[_REASON] = reason
    if mesh.shard.rank == 0 and not (selection.layers or selection.experts):
        warnings.warn(
            "no layer of this model can be in fp8, so tsharded keeps it in bf16. "
            "tsharded.bf16_layers(model) gives the reasons.",
            stacklevel=4,
        )
    elif mesh.shard.rank == 0 and mesh.device.type == "cpu":
        _say_that_a_cpu_is_slow()

    quantizer = ActivationQuantizer(selection.recipe, select_kernels(kernels, mesh.device))
    params = {place: param for unit in units for param in unit.params for place in param.places}
    specs = {}
    for layer in selection.layers:
        param = params[layer, "weight"]
        inputs_first = conv1d_class(layer) is not None
        specs[param] = WeightScaleSpec(param, quantizer, inputs_first, mesh)
        if param.split is None:
            vars(layer)["forward"] = Fp8Forward(layer, quantizer)
        else:
            vars(layer)["forward"] = TensorParallelForward(layer, quantizer, param.split)
    scales = WeightScales(list(specs.values()), quantizer.scaling, mesh)
    formats = dict.fromkeys(specs, Fp8Format(specs, scales))
    for unit in units:
        unit.set_formats(formats)
    listeners: list[Callable[[str], None]] = [scales.forward_starts, quantizer.forward_starts]
    if selection.experts:
        listeners.append(_convert_experts(selection.experts, quantizer, units, mesh))
    return listeners


def _convert_experts(
    modules: Collection[nn.Module],
    of_layers: ActivationQuantizer,
    units: Sequence[Unit],
    mesh: ShardMesh,
) -> Callable[[str], None]:
    """Have the weights of experts all-gathered in fp8, which their fused forward then follows."""
    recipe = replace(ROWWISE, fast_accumulation=of_layers.recipe.fast_accumulation)
    quantizer = ActivationQuantizer(recipe, of_layers.kernels)
    places = {(module, name) for module in modules for name in weight_names(module)}
    specs: dict[ShardedParam, WeightScaleSpec] = {}
    for unit in units:
        for param in unit.params:
            if param.places[0] in places:
                inputs_first = bool(param.places[0][0].is_transposed)
                specs[param] = ExpertScaleSpec(param, quantizer, inputs_first, unit.mesh)
    scales = WeightScales(list(specs.values()), quantizer.scaling, mesh)
    formats = dict.fromkeys(specs, Fp8Format(specs, scales))
    for unit in units:
        unit.set_formats(formats)
    return scales.forward_starts


def reasons_in(model: nn.Module) -> dict[str, str]:
    """Return the paths of the layers that were left in bf16, each with the reason."""
    return {path: vars(m)[_REASON] for path, m in model.named_modules() if _REASON in vars(m)}


@cache  # Once in a process.
def _say_that_a_cpu_is_slow() -> None:
    warnings.warn("fp8 on a CPU is for checking the numerics, not for speed.", stacklevel=5)
