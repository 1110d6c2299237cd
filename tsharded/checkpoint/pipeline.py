"""The stages of a pipeline as one model: those on this rank, and stand-ins for the others'."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tsharded.checkpoint.json_codec import replace
from tsharded.comm.mesh import MeshAxis

_KIND = "_tsharded_kind"


class Parts(nn.Module):
    """Several stages, each with the keys that it has in the whole model."""

    def __init__(self, stages: list[nn.Module]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)

    def state_dict(self, **options: Any) -> Any:  # type: ignore[override]
        return join(stage.state_dict(**options) for stage in self.stages)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # type: ignore[override]
        for stage in self.stages:
            own = stage.state_dict(keep_vars=True)
            own.update({key: state[key] for key in own})
            stage.load_state_dict(own)


def as_module(model: Any) -> Any:
    """Anything else is left for the caller to refuse."""
    if isinstance(model, list | tuple) and model and all(isinstance(m, nn.Module) for m in model):
        return model[0] if len(model) == 1 else Parts(list(model))
    return model


def join(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for state in states:
        if clash := next((key for key in state if key in result), None):
            raise ValueError(
                f"two pipeline stages both have '{clash}'. Give each layer the name that it has in "
                "the whole model, for instance by keeping the layers in an nn.ModuleDict."
            )
        result.update(state)
    return result


def kind_of(tensor: torch.Tensor) -> str | None:
    """Of a DTensor or its stand-in, whether it is "split" or "replicated"."""
    if isinstance(tensor, DTensor):
        return "replicated" if all(p.is_replicate() for p in tensor.placements) else "split"
    return vars(tensor).get(_KIND)


def whole_tree(tree: dict[str, Any], stages: MeshAxis) -> dict[str, Any]:
    """The "model" and "optimizer" of all stages. The others' DTensors are on the meta device."""
    made: dict[int, torch.Tensor] = {}

    def portable(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in made:
            if kind := kind_of(tensor):
                made[id(tensor)] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                vars(made[id(tensor)])[_KIND] = kind
            else:
                made[id(tensor)] = tensor.detach().cpu()
        return made[id(tensor)]

    trees = stages.all_gather_object(replace(tree, torch.Tensor, portable))
    trees[min(stages.rank, len(trees) - 1)] = tree
    whole = {name: join(each[name] for each in trees) for name in ("model", "arrival_dtypes")}
    optimizers = [each["optimizer"] for each in trees if "optimizer" in each]
    if optimizers:
        whole["optimizer"] = optimizers[0] | {
            "state": join(each["state"] for each in optimizers),
            "param_groups": _join_groups([each["param_groups"] for each in optimizers]),
        }
    return whole


def _join_groups(stages: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    lists = ("params", "param_names")

    def options(groups: list[dict[str, Any]]) -> str:
        return repr([{key: str(v) for key, v in g.items() if key not in lists} for g in groups])

    if len(set(map(options, stages))) > 1:
        raise ValueError(
            "the pipeline stages' optimizers have different parameter groups, and a checkpoint "
            "holds one set. Give all stages the same groups and options; a group may be empty."
        )
    return [
        same[0]
        | {key: [n for g in same for n in g.get(key, ())] for key in lists if key in same[0]}
        for same in zip(*stages, strict=True)
    ]
