"""What ties the stages of a pipeline together: the norm of gradients, and checkpoints."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from tsharded.comm.mesh import MeshAxis

_STAGE = "_tsharded_stage"
_FOLLOWER = "_tsharded_follower"


@dataclass(frozen=True)
class Stage:
    index: int
    count: int
    axis: MeshAxis  # One from each of the pipeline's ranks, all at this place in their own meshes.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stage":
        return self

    def mark(self, masters: Iterable[torch.Tensor]) -> None:
        for master in masters:
            vars(master)[_STAGE] = self
            vars(master).pop(_FOLLOWER, None)  # In an earlier pipeline.


def mark_follower(master: torch.Tensor) -> None:
    vars(master)[_FOLLOWER] = True


def is_follower(param: torch.Tensor) -> bool:
    """Whether it is a copy of a tied weight, whose gradient an earlier stage has too."""
    return _FOLLOWER in vars(param)


def stage_of(param: torch.Tensor) -> Stage | None:
    return vars(param).get(_STAGE)


def pipeline_of(params: list[torch.Tensor], caller: str) -> MeshAxis | None:
    """The ranks of the other stages, if `params` are all that this rank has of a pipeline."""
    if not params or (first := stage_of(params[0])) is None:
        return None
    given = {stage.index for stage in map(stage_of, params) if stage is not None}
    if len(given) < (own := first.count // first.axis.size):
        raise ValueError(
            f"{caller} got {len(given)} of this rank's {own} pipeline stages, and would miss the "
            "others. Give it all of them together."
        )
    return first.axis
