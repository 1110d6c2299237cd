"""Decides which weights are gathered in fp32 whatever the compute dtype. It changes nothing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from tsharded._compat.foreign import foreign_classes, te_class_names
from tsharded.config.options import Precision
from tsharded.config.selection import modules_named, shown
from tsharded.params.built_in_fp32 import built_in_fp32
from tsharded.params.param import Dtypes
from tsharded.params.partition import ParamUse, Partition
from tsharded.precision.casts import DTYPES, has_statistics
from tsharded.precision.operands import FLOATS

_WIDE = (torch.float32, torch.float64)
_NORM = re.compile(r"Norm(?!al)")
_NORM_PARAMS = ("weight", "bias", "scale", "gamma", "beta", "g", "b")
_MATMUL_WEIGHT = re.compile(r"(.*_)?(weight|proj)(_.*)?")
_LAYERS = (
    nn.RNNBase,
    nn.RNNCellBase,
    nn.MultiheadAttention,
    nn.utils.parametrize.ParametrizationList,
)


@dataclass(frozen=True)
class Fp32Params:
    """The paths of the parameters that are gathered in fp32."""

    # Asked for by the model or by `keep_fp32`. No matmul rounds them either.
    declared: frozenset[str]
    # Frozen tables, such as rotary frequencies. Like any fp32 data, a matmul may round them.
    frozen: frozenset[str]
    # The declared ones, and under fp32 compute those in `keep_fp32`. None may be quantized.
    named: frozenset[str]

    def describe(self) -> list[str]:
        return [f"'{path}' in fp32" for path in sorted(self.declared | self.frozen)]

    def dtypes_of(self, use: ParamUse, precision: Precision) -> Dtypes:
        if use.path in self.declared:
            return Dtypes(torch.float32, torch.float32, kept=True)
        if any(has_statistics(module) for module, _ in use.places):
            return Dtypes(torch.float32, torch.float32)
        compute = torch.float32 if use.path in self.frozen else DTYPES[precision.compute]
        return Dtypes(compute, DTYPES[precision.master])


def choose_kept(model: nn.Module, partition: Partition, precision: Precision) -> Fp32Params:
    """Choose the parameters of `model` that stay in fp32 under `precision`."""
    named = {id(tensor) for tensor in _named_by_user(model, partition, precision)}
    if precision.compute == "fp32":
        every_use = (use for unit in partition.units.values() for use in unit)
        by_user = frozenset(use.path for use in every_use if id(use.tensor) in named)
        return Fp32Params(frozenset(), frozenset(), by_user)
    for module in partition.paths:
        named.update(map(id, _declared_by(module, precision.compute)))
    named.update(map(id, built_in_fp32(model)))
    uses = [use for unit in partition.units.values() for use in unit if use.tensor.dtype in FLOATS]
    arrives_in_16_bits = any(use.tensor.itemsize == 2 for use in uses)

    declared = set()
    frozen = set()
    for use in uses:
        is_table = use.tensor.dtype in _WIDE and not any(
            _is_layer_weight(module, name, use.tensor) for module, name in use.places
        )
        # `from_pretrained` leaves in fp32 what the model's constructor made so, as Mamba's `A_log`.
        left_in_fp32 = arrives_in_16_bits and foreign_classes(use.places[0][0], "transformers")
        if id(use.tensor) in named or (is_table and left_in_fp32):
            declared.add(use.path)
        # With cast_inputs=False nothing converts operands, so a 16-bit layer would refuse an
        # activation that was computed from an fp32 table.
        elif is_table and not use.tensor.requires_grad and precision.cast_inputs:
            frozen.add(use.path)
    return Fp32Params(frozenset(declared), frozenset(frozen), frozenset(declared))


def _named_by_user(
    model: nn.Module, partition: Partition, precision: Precision
) -> Iterator[torch.Tensor]:
    for selector in precision.keep_fp32:
        modules = modules_named("keep_fp32", selector, partition.paths)
        found = [tensor for module in modules for tensor in module.parameters()]
        if isinstance(selector, str):
            everywhere = model.named_parameters(remove_duplicate=False)
            found += [tensor for path, tensor in everywhere if fnmatchcase(path, selector)]
        if not found:
            raise ValueError(
                f"keep_fp32 holds {shown(selector)}, which matches no parameter of the model. A "
                "pattern must match a whole path of named_modules() or named_parameters(), as "
                "'*.gate' does."
            )
        yield from found


def _declared_by(module: nn.Module, compute: str) -> Iterator[torch.Tensor]:
    """Yield the parameters below `module` that its library's `from_pretrained` leaves in fp32."""
    names = _declaration(module, "_keep_in_fp32_modules_strict")
    # transformers applies the other list only to fp16, whose range is what those modules exceed.
    if compute == "fp16" or not foreign_classes(module, "transformers"):
        names += _declaration(module, "_keep_in_fp32_modules")
    if not names:
        return
    by_whole_names = foreign_classes(module, "diffusers")
    for path, tensor in module.named_parameters(remove_duplicate=False):
        # peft puts this name before the weight of a layer that it adapts.
        path = path.replace(".base_layer.", ".")
        if by_whole_names:
            matches = not set(names).isdisjoint(path.split("."))
        else:
            matches = any(re.search(name.replace("*", ".*"), path) for name in names)
        if matches:
            yield tensor


def _declaration(module: nn.Module, attribute: str) -> list[str]:
    """Read a list of names from the module or its class.

    With `getattr`, a PeftModel would answer for the model inside it, whose paths are different.
    """
    names = vars(module).get(attribute, getattr(type(module), attribute, None))
    return [names] if isinstance(names, str) else list(names or ())


def _is_layer_weight(module: nn.Module, name: str, tensor: torch.Tensor) -> bool:
    """Whether `tensor` is the weight or bias of a matmul, an embedding or a norm, and so no table.

    A matmul's weight that this misses costs only bandwidth: the matmul rounds it all the same.
    """
    if isinstance(module, _LAYERS) or te_class_names(module):
        return True
    if any(_NORM.search(base.__name__) for base in type(module).__mro__):
        return name in _NORM_PARAMS
    if "bias" in name.split("_"):
        # A routing bias, such as `e_score_correction_bias`, has no weight of the same name.
        weight = None
        if name == "bias":
            weight = getattr(module, "weight", None)
        elif name.endswith("proj_bias"):
            weight = getattr(module, name.removesuffix("_bias"), None)
        return isinstance(weight, torch.Tensor) and weight.ndim > 1
    return tensor.ndim > 1 and bool(
        _MATMUL_WEIGHT.fullmatch(name) or "Expert" in type(module).__name__
    )
