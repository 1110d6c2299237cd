"""Decides which unit owns each parameter. It changes nothing in the model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from tsharded._compat import _modules
from tsharded.params.auto_units import (
    all_blocks,
    find_blocks,
    find_embedding_and_head,
    find_parts,
    outermost,
)
from tsharded.params.param import Place
from tsharded.params.skipped import find_skipped, too_large_for_root


@dataclass
class ParamUse:
    """A parameter, and every place that holds it. With more than one place, it is tied."""

    path: str
    places: list[Place] = field(default_factory=list)
    # The units that contain all of the places, root first. The last one owns the parameter.
    owners: list[nn.Module] = field(default_factory=list)

    @property
    def tensor(self) -> nn.Parameter:
        module, name = self.places[0]
        return _modules.own_parameters(module)[name]


@dataclass(frozen=True)
class Partition:
    """How a model is divided into units."""

    paths: dict[nn.Module, str]  # Of every module.
    units: dict[nn.Module, list[ParamUse]]  # Only those that own parameters.
    needs: dict[nn.Module, list[nn.Module]]  # The units that a call to a module computes with.
    blocks: list[nn.Module]  # What `recompute` runs again. None is inside another.
    # The embedding and the head, if they are units. Code often reads their weights without calling
    # them, so a read gathers them too.
    embedding_and_head: list[nn.Module]


class Stacks(NamedTuple):
    """The parameters of a layer of experts that expert parallelism deals out."""

    params: list[nn.Parameter]
    readers: list[nn.Module]  # Adapters around the layer, which read them before they call it.


def partition(
    model: nn.Module, units: object, dealt: Mapping[nn.Module, Stacks] | None = None
) -> Partition:
    """Divide `model` by the `units` argument of `shard`.

    Each module in `dealt` becomes a unit of its stacks, and of nothing else.
    """
    dealt = dealt or {}
    paths = {module: path for path, module in model.named_modules()}
    if isinstance(units, str) and units == "auto":
        blocks = all_blocks(model)
        chosen, embedding_and_head = _auto_units(model)
    else:
        chosen = {model, *_listed(model, units, paths)}
        blocks = outermost([unit for unit in paths if unit in chosen and unit is not model])
        embedding_and_head = []

    chosen.update(dealt)
    uses = _find_uses(model, chosen)
    for module, stacks in dealt.items():
        _keep_only_stacks(module, stacks, uses)
    owned: dict[nn.Module, list[ParamUse]] = {module: [] for module in paths if module in chosen}
    for use in uses.values():
        owned[use.owners[-1]].append(use)
    needs = _find_needs(model, list(owned), uses)
    for module, stacks in dealt.items():
        for reader in stacks.readers:
            needs[reader] = [*needs[reader], module]
    return Partition(
        paths=paths,
        units={unit: its_uses for unit, its_uses in owned.items() if its_uses},
        needs=needs,
        blocks=[block for block in blocks if _has_parameters(block)],
        embedding_and_head=embedding_and_head,
    )


def _auto_units(model: nn.Module) -> tuple[set[nn.Module], list[nn.Module]]:
    """Return all units for `units="auto"`, and of those the embedding and the head."""
    large = find_blocks(model)
    skipped = find_skipped(model)  # See Note [Skipped modules] in params/skipped.py.
    if too_large_for_root(skipped):
        skipped = set()
    embedding_and_head = [
        layer for layer in find_embedding_and_head(model, large) if layer not in skipped
    ]
    large = [block for block in large if block not in skipped]
    parts = [part for block in large for part in find_parts(block)]
    return {model, *large, *embedding_and_head, *parts}, embedding_and_head


def _find_uses(model: nn.Module, units: set[nn.Module]) -> dict[int, ParamUse]:
    """Find where each parameter is held. The keys are the parameters' ids."""
    uses: dict[int, ParamUse] = {}

    def visit(module: nn.Module, prefix: str, units_above: list[nn.Module]) -> None:
        if module in units:
            units_above = [*units_above, module]
        for name, tensor in _modules.own_parameters(module).items():
            if tensor is not None:
                use = uses.setdefault(id(tensor), ParamUse(prefix + name, owners=units_above))
                use.owners = [unit for unit in use.owners if unit in units_above]
                if (module, name) not in use.places:
                    use.places.append((module, name))
        for name, child in module.named_children():
            visit(child, f"{prefix}{name}.", units_above)

    visit(model, "", [])
    return uses


def _keep_only_stacks(module: nn.Module, stacks: Stacks, uses: dict[int, ParamUse]) -> None:
    """Hand the other parameters of a layer of experts to the unit around it."""
    stacked = set(map(id, stacks.params))
    for key in map(id, module.parameters()):
        use = uses[key]
        if module not in use.owners and key in stacked:
            raise ValueError(
                f"expert_parallel cannot deal out '{use.path}', which is tied to a parameter "
                "outside its layer. Leave the option out."
            )
        if module in use.owners:
            use.owners = use.owners[: use.owners.index(module) + (key in stacked)]


def _find_needs(
    model: nn.Module, units: list[nn.Module], uses: dict[int, ParamUse]
) -> dict[nn.Module, list[nn.Module]]:
    """Find the units that a call of each module must gather, in the order of `units`."""
    order = {unit: index for index, unit in enumerate(units)}
    needs: dict[nn.Module, list[nn.Module]] = {}

    def visit(module: nn.Module) -> list[nn.Module]:
        if module not in needs:
            needed = {uses[id(param)].owners[-1] for param in module.parameters(recurse=False)}
            for child in module.children():
                # A child that is a unit gathers its own weights when it is called. What it shares
                # with other units belongs to a unit above, which `module` gathers for it.
                below = set(child.modules()) if child in order else set()
                needed.update(unit for unit in visit(child) if unit not in below)
            needs[module] = sorted(needed, key=order.__getitem__)
        return needs[module]

    visit(model)
    return needs


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _listed(model: nn.Module, units: object, paths: dict[nn.Module, str]) -> list[nn.Module]:
    """Return the modules that the user's list of `units` names."""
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


def _describe(unit: object) -> str:
    if isinstance(unit, type):
        return f"the class {unit.__name__}"
    return f"a {type(unit).__name__}" if isinstance(unit, nn.Module) else repr(unit)
