"""Decides which unit owns each parameter. It changes nothing in the model."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from tsharded._compat import _modules
from tsharded.params.auto_units import all_blocks, find_blocks, find_ends, find_parts, outermost
from tsharded.params.param import Place
from tsharded.params.skipped import find_skipped, too_large_for_root


@dataclass
class ParamUse:
    """A parameter, by every place that holds it. More than one place makes it tied."""

    path: str
    places: list[Place] = field(default_factory=list)
    owners: list[nn.Module] = field(default_factory=list)  # Units above all places, root first.

    @property
    def tensor(self) -> nn.Parameter:
        module, name = self.places[0]
        return _modules.own_parameters(module)[name]


@dataclass(frozen=True)
class Partition:
    paths: dict[nn.Module, str]  # Of every module.
    units: dict[nn.Module, list[ParamUse]]  # Only those that own parameters.
    needs: dict[nn.Module, list[nn.Module]]  # The units that a call to a module computes with.
    blocks: list[nn.Module]  # What `recompute` runs again. None is inside another.
    ends: list[nn.Module]  # The units that are gathered also when their weights are just read.


def partition(model: nn.Module, units: Any) -> Partition:
    paths = {module: path for path, module in model.named_modules()}
    if isinstance(units, str) and units == "auto":
        blocks, large = all_blocks(model), find_blocks(model)
        skipped = find_skipped(model)  # See Note [Skipped modules].
        if too_large_for_root(skipped):
            skipped = set()
        ends = [end for end in find_ends(model, large) if end not in skipped]
        large = [block for block in large if block not in skipped]
        chosen = {model, *large, *ends, *(part for block in large for part in find_parts(block))}
    else:
        chosen = {model, *_listed(model, units, paths)}
        blocks, ends = outermost([m for m in paths if m in chosen and m is not model]), []

    claims: dict[int, ParamUse] = {}

    def claim(module: nn.Module, prefix: str, above: list[nn.Module]) -> None:
        if module in chosen:
            above = [*above, module]
        for name, tensor in _modules.own_parameters(module).items():
            if tensor is not None:
                found = claims.setdefault(id(tensor), ParamUse(prefix + name, owners=above))
                found.owners = [unit for unit in found.owners if unit in above]
                if (module, name) not in found.places:
                    found.places.append((module, name))
        for name, child in module.named_children():
            claim(child, f"{prefix}{name}.", above)

    claim(model, "", [])
    owned: dict[nn.Module, list[ParamUse]] = {module: [] for module in paths if module in chosen}
    for found in claims.values():
        owned[found.owners[-1]].append(found)

    order = {unit: index for index, unit in enumerate(owned)}
    needs: dict[nn.Module, list[nn.Module]] = {}

    def need(module: nn.Module) -> list[nn.Module]:
        if module not in needs:
            found = {claims[id(p)].owners[-1] for p in module.parameters(recurse=False)}
            for child in module.children():
                # A unit below gathers its own weights, but not those it shares with others.
                below = set(child.modules()) if child in chosen else set()
                found.update(unit for unit in need(child) if unit not in below)
            needs[module] = sorted(found, key=order.__getitem__)
        return needs[module]

    need(model)
    owners = {unit: found for unit, found in owned.items() if found}
    return Partition(
        paths, owners, needs, [block for block in blocks if _has_parameters(block)], ends
    )


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _listed(model: nn.Module, units: Any, paths: dict[nn.Module, str]) -> list[nn.Module]:
    if isinstance(units, str) or not isinstance(units, Iterable):
        raise ValueError(
            f"units={_describe(units)} is not supported. Use 'auto', or a list of the model's "
            "modules or of their classes."
        )
    chosen = []
    for unit in units.values() if isinstance(units, nn.ModuleDict) else units:
        if isinstance(unit, type) and issubclass(unit, nn.Module):
            matches = [module for module in paths if isinstance(module, unit)]
        elif isinstance(unit, nn.Module):
            matches = [unit] if unit in paths else []
        else:
            raise TypeError(f"units holds {unit!r}, which is neither a module nor a module class.")
        if not matches:
            raise ValueError(
                f"units holds {_describe(unit)}, which is not in the model. List modules of the "
                "model that is being sharded, or their classes."
            )
        chosen += matches
    for module in chosen:
        if module is not model and type(module).forward is nn.Module.forward:
            raise ValueError(
                f"units holds '{paths[module]}', a {type(module).__name__}, which has no forward "
                "and so is never called. List the modules inside it instead."
            )
    return chosen


def _describe(unit: Any) -> str:
    if isinstance(unit, type):
        return f"the class {unit.__name__}"
    return f"a {type(unit).__name__}" if isinstance(unit, nn.Module) else repr(unit)
