"""Marks masters with their pipeline stage, for gradient norms and checkpoints that span stages."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from tsharded.comm.mesh import MeshAxis

_STAGE = "_tsharded_stage"
_FOLLOWER = "_tsharded_follower"


@dataclass(frozen=True)
class Stage:
    """One stage of a pipeline of `count` stages."""

    index: int
    count: int
    axis: MeshAxis  # The pipeline's ranks that have the same position in their own stages' meshes.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stage":
        return self

    def mark(self, masters: Iterable[torch.Tensor]) -> None:
        for master in masters:
            vars(master)[_STAGE] = self
            vars(master).pop(_FOLLOWER, None)  # An earlier pipeline may have set it.


def mark_follower(master: torch.Tensor) -> None:
    vars(master)[_FOLLOWER] = True


def is_follower(param: torch.Tensor) -> bool:
    """Whether `param` is a copy of a tied weight, whose gradient an earlier stage has too."""
    return _FOLLOWER in vars(param)


def stage_of(param: torch.Tensor) -> Stage | None:
    return vars(param).get(_STAGE)


def pipeline_of(params: list[torch.Tensor], caller: str) -> MeshAxis | None:
    """Return the pipeline axis of `params`, or None if they are in no pipeline.

    They must cover all the stages that this rank runs. The error for that names `caller`.
    """
    first = stage_of(params[0]) if params else None
    if first is None:
        return None
    given = {stage.index for stage in map(stage_of, params) if stage is not None}
    own = first.count // first.axis.size
    if len(given) < own:
        raise ValueError(
            f"{caller} got {len(given)} of this rank's {own} pipeline stages, and would miss the "
            "others. Give it all of them together."
        )
    return first.axis
