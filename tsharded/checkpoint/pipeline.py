"""The stages of a pipeline as one model: those on this rank, and stand-ins for the others'."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tsharded.checkpoint.json_codec import replace
from tsharded.comm.mesh import MeshAxis

_KIND = "_tsharded_kind"  # An attribute of the stand-in for another stage's DTensor.
_MEMBERS = ("params", "param_names")  # The keys of a parameter group that are not options.


class LocalStages(nn.Module):
    """This rank's stages as one module, whose state dict has the keys of the whole model."""

    def __init__(self, stages: list[nn.Module]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)

    def state_dict(self, **options: Any) -> Any:  # type: ignore[override]
        return join_stages(stage.state_dict(**options) for stage in self.stages)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # type: ignore[override]
        for stage in self.stages:
            own = stage.state_dict(keep_vars=True)
            own.update({key: state[key] for key in own})
            stage.load_state_dict(own)


def as_module(model: Any) -> Any:
    """Make one module of a list of stages. Anything else is left for the caller to check."""
    if isinstance(model, list | tuple) and model and all(isinstance(m, nn.Module) for m in model):
        return model[0] if len(model) == 1 else LocalStages(list(model))
    return model


def join_stages(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the stages' dicts, which must have no key in common."""
    result: dict[str, Any] = {}
    for state in states:
        clashes = [key for key in state if key in result]
        if clashes:
            raise ValueError(
                f"two pipeline stages both have '{clashes[0]}'. Give each layer the name that it "
                "has in the whole model, for instance by keeping the layers in an nn.ModuleDict."
            )
        result.update(state)
    return result


def kind_of(tensor: torch.Tensor) -> str | None:
    """Whether a DTensor or its stand-in is "split" or "replicated". Other tensors have no kind."""
    if isinstance(tensor, DTensor):
        return "replicated" if all(p.is_replicate() for p in tensor.placements) else "split"
    return vars(tensor).get(_KIND)


def tree_of_all_stages(tree: dict[str, Any], stages: MeshAxis) -> dict[str, Any]:
    """Merge what every stage has to save, so that rank 0 can write one index for all of it.

    A DTensor of another stage, whose own ranks write it, becomes a stand-in on the meta device.
    """
    made: dict[int, torch.Tensor] = {}  # Tied tensors must stay one object.

    def portable(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in made:
            kind = kind_of(tensor)
            if kind is not None:
                made[id(tensor)] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                vars(made[id(tensor)])[_KIND] = kind
            else:
                made[id(tensor)] = tensor.detach().cpu()
        return made[id(tensor)]

    trees = stages.all_gather_object(replace(tree, torch.Tensor, portable))
    trees[0 if stages.is_trivial else stages.rank] = tree
    whole = {
        name: join_stages(each[name] for each in trees) for name in ("model", "arrival_dtypes")
    }
    optimizers = [each["optimizer"] for each in trees if "optimizer" in each]
    if optimizers:
        whole["optimizer"] = optimizers[0] | {
            "state": join_stages(each["state"] for each in optimizers),
            "param_groups": _join_groups([each["param_groups"] for each in optimizers]),
        }
    return whole


def _join_groups(stages: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Merge the stages' parameter groups: the first of each stage into one, and so on."""

    def options(groups: list[dict[str, Any]]) -> str:
        # As text, since a value may be a tensor.
        texts = []
        for group in groups:
            texts.append({key: str(value) for key, value in group.items() if key not in _MEMBERS})
        return repr(texts)

    if len(set(map(options, stages))) > 1:
        raise ValueError(
            "the pipeline stages' optimizers have different parameter groups, and a checkpoint "
            "holds one set. Give all stages the same groups and options; a group may be empty."
        )
    joined = []
    for parts in zip(*stages, strict=True):
        group = dict(parts[0])
        for key in _MEMBERS:
            if key in group:
                group[key] = [name for part in parts for name in part.get(key, ())]
        joined.append(group)
    return joined
