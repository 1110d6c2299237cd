"""Parameters that `parallelize_module` has split.

The runtime shards and gathers this rank's part as it would any plain parameter. Only the module
sees a DTensor, wrapped around the gathered part.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from tsharded._compat import _dtensor, _tensors
from tsharded.shards.master import MasterTensor


def mesh_of(model: nn.Module) -> DeviceMesh | None:
    """Return the one mesh that the model's parameters are split over, or None."""
    first: tuple[str, DeviceMesh] | None = None
    for path, param in model.named_parameters():
        if not isinstance(param, DTensor) or isinstance(param, MasterTensor):
            continue
        mesh, placements = _dtensor.split_of(param)
        if len(placements) != 1 or type(placements[0]) not in (Shard, Replicate):
            raise ValueError(
                f"'{path}' is already sharded, as {placements}. tsharded.shard() takes plain "
                "parameters, and those that parallelize_module has split over one dimension."
            )
        first = first or (path, mesh)
        if mesh != first[1]:
            raise ValueError(
                f"'{first[0]}' and '{path}' are split over different meshes. Use one mesh for all "
                "tensor parallelism."
            )
    return first and first[1]


def check_ties(model: nn.Module, declared: Mapping[str, str]) -> None:
    """Refuse tied weights that `parallelize_module` has untied.

    It gives a new parameter to each layer that it splits. `declared` maps the path of each weight
    that the model's config ties to the path of the other.
    """
    params = dict(model.named_parameters(remove_duplicate=False)) if declared else {}
    for follower, leader in declared.items():
        pair = [params[name] for name in (leader, follower) if name in params]
        parted = len(pair) == 2 and pair[0] is not pair[1] and any(map(TPSpec.of, pair))
        if parted and any(param.requires_grad for param in pair):
            raise ValueError(
                f"'{leader}' and '{follower}' are tied in the model's config, but "
                "parallelize_module has parted them, and they would train apart. Leave both out "
                "of the plan, or split both by the vocabulary and then call model.tie_weights(). "
                "To train them apart, build the model with tie_word_embeddings=False."
            )


@dataclass(frozen=True)
class TPSpec:
    """How tensor parallelism has split one parameter."""

    mesh: DeviceMesh
    placement: Placement
    shape: tuple[int, ...]  # Of the whole parameter.

    def __deepcopy__(self, memo: dict[int, Any]) -> "TPSpec":
        return self

    @staticmethod
    def of(param: torch.Tensor) -> "TPSpec | None":
        mesh, placements = _dtensor.split_of(param)
        return None if mesh is None else TPSpec(mesh, placements[0], tuple(param.shape))

    @property
    def dim(self) -> int | None:
        """The dimension that is split, or None if the parameter is replicated."""
        return self.placement.dim % len(self.shape) if isinstance(self.placement, Shard) else None

    def wrap(self, part: torch.Tensor) -> torch.Tensor:
        """Wrap this rank's gathered `part` as the DTensor that the module expects."""
        with _tensors.no_torch_function():
            whole = _Wrap.apply(part, self)
        vars(whole).update(vars(part))  # The master's attributes, and what makes it a parameter.
        return whole


class GatheredTPWeight(DTensor):
    """A split weight inside `gathered`, where users may edit it through `.data`.

    A compiled graph refuses this class as its input, so a compiled model gets plain DTensors.
    """

    __slots__ = ()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()  # It shares the version counter, so an edit is noticed.

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.detach().copy_(value)


class _Wrap(torch.autograd.Function):
    """`DTensor.from_local`, with a backward that sums partial gradients in at least fp32."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, split: TPSpec) -> torch.Tensor:
        ctx.split = split
        ctx.set_materialize_grads(False)
        return _dtensor.distribute(part.detach(), split.mesh, (split.placement,), split.shape)

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> Any:
        if grad is None:
            return None, None
        dtype = grad.dtype
        wanted = (ctx.split.placement,)
        if grad.placements != wanted:
            # Under sequence parallelism, a norm's gradient covers only this rank's tokens.
            wide = grad.to(torch.promote_types(dtype, torch.float32))
            grad = wide.redistribute(placements=wanted)  # type: ignore[attr-defined]
        return _dtensor.wait_for(grad.to_local()).to(dtype), None
