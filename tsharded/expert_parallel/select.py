"""Finds the layers of experts that can be dealt out, and refuses a model that has none."""

from typing import NamedTuple

from torch import nn

from tsharded.interop import adapters
from tsharded.interop._experts import is_experts, projections_of
from tsharded.params.dealt import Deal
from tsharded.params.partition import Stacks
from tsharded.params.tensor_parallel import TPSpec


class DealtLayer(NamedTuple):
    deal: Deal
    stacks: Stacks


def choose(model: nn.Module, neighbours: int, ranks: int) -> dict[nn.Module, DealtLayer]:
    """Return the modules of experts to deal out. `ranks` is how many shard the model."""
    if neighbours == 1:
        return {}
    layers = {}
    for path, module in model.named_modules():
        if path and is_experts(module):
            deal = Deal(vars(module)["num_experts"], ranks, neighbours)
            _check_unaltered(module, deal.experts, path)
            _check_deal(deal, path)
            params = _stacks_in(module, deal.experts, path)
            layers[module] = DealtLayer(deal, Stacks(params, _adapters_around(model, path)))
    if not layers:
        raise ValueError(
            f"expert_parallel={neighbours} found no experts to deal out in this "
            f"{type(adapters.base_of(model)).__name__}. It needs stacked experts that go through "
            "transformers' registry of expert implementations, as Mixtral's do. Leave it out."
        )
    return layers


def can_deal(model: nn.Module, neighbours: int, ranks: int) -> bool:
    try:
        return ranks % neighbours == 0 and bool(choose(model, neighbours, ranks))
    except ValueError:
        return False


def largest_size(model: nn.Module, ranks: int, most: int) -> int:
    """The largest `expert_parallel` up to `most` that `ranks` ranks can give this model."""
    return next((size for size in range(most, 1, -1) if can_deal(model, size, ranks)), 1)


def _check_unaltered(module: nn.Module, experts: int, path: str) -> None:
    """Code other than transformers' own would take this rank's experts for all there are."""
    own = dict(module.named_parameters(recurse=False))
    computed = [names.weight for names in projections_of(module) if names.weight not in own]
    tables = [name for name, each in module.named_buffers() if each.ndim and len(each) == experts]
    if "forward" in vars(module):
        cause = "its forward has been replaced. Use a hook, or replace it after shard"
    elif computed:
        cause = f"its {computed[0]} is pruned, parametrized or quantized. Leave the option out"
    elif tables:
        cause = f"its buffer {tables[0]} has a row for each expert. Leave the option out"
    else:
        return
    raise ValueError(f"expert_parallel cannot deal out '{path}', since {cause}.")


def _check_deal(deal: Deal, path: str) -> None:
    holders = -(-deal.experts // deal.shard_rows)
    if holders < deal.neighbours:
        raise ValueError(
            f"expert_parallel={deal.neighbours} would leave some ranks without an expert: the "
            f"{deal.experts} in '{path}' are held by {holders} of {deal.ranks} ranks. Choose a "
            f"divisor of {deal.ranks} that is at most {holders}."
        )


def _stacks_in(module: nn.Module, experts: int, path: str) -> list[nn.Parameter]:
    """The parameters with a row for each expert. Others, such as a shared norm, stay whole."""
    stacks = []
    for name, param in module.named_parameters():
        is_own = "." not in name
        if param.ndim >= (1 if is_own else 2) and len(param) == experts:
            if TPSpec.of(param) is not None:
                raise ValueError(
                    f"expert_parallel cannot deal out '{path}.{name}', which tensor parallelism "
                    "has split. Leave the experts out of its plan."
                )
            stacks.append(param)
    return stacks


def _adapters_around(model: nn.Module, path: str) -> list[nn.Module]:
    """PEFT wraps a module once for each stack that it adapts."""
    wrappers = []
    while path.endswith(".base_layer"):
        path = path.removesuffix(".base_layer")
        wrappers.append(model.get_submodule(path))
    return wrappers
