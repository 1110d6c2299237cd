"""Marks a sharded tensor with the parameter that it belongs to, and makes errors that name it."""

from typing import Any, NamedTuple

import torch

from tsharded._compat import _tensors
from tsharded.shards.operation import Operation

ORIGIN = "_tsharded_origin"
# Set on a `.grad` under `no_sync`: a weak reference to the unreduced sum that is kept for it.
UNREDUCED = "_tsharded_unreduced"


class Origin(NamedTuple):
    """The parameter that a master, a gradient or a tensor made from them belongs to."""

    path: str
    kernels: str  # The `kernels` option that the optimizer uses for it.


def origin(tensor: torch.Tensor) -> Origin | None:
    return vars(tensor).get(ORIGIN)


def path_of(tensor: torch.Tensor) -> str:
    return vars(tensor)[ORIGIN].path


def unreduced_sum_of(grad: torch.Tensor) -> Any:
    """Return the unreduced sum that `no_sync` keeps for `grad`, or None.

    Zeroing `grad` in place discards the sum, and shows as a new version of `grad`.
    """
    reference = vars(grad).get(UNREDUCED)
    kept = None if reference is None else reference()
    if kept is None or _tensors.version(kept.stand_in) != kept.version:
        return None
    return kept


def unreduced_error(tensor: torch.Tensor) -> RuntimeError:
    return RuntimeError(
        f"the gradient of '{path_of(tensor)}' has not been reduced, so a write would miss a part "
        "of it. Write after the last backward, which runs outside `tsharded.no_sync`, or discard "
        "the gradient with zero_grad()."
    )


def mixing_error(source: torch.Tensor) -> RuntimeError:
    return RuntimeError(
        f"'{path_of(source)}' is sharded here, so it cannot be combined with a plain tensor. A "
        "weight is whole only while its module runs. Put this code inside "
        "`with tsharded.gathered(module):`, on every rank, and read the weight there. To resize "
        "or replace a weight, do that before tsharded.shard()."
    )


def unsupported_error(source: torch.Tensor, operation: Operation) -> RuntimeError:
    return RuntimeError(
        f"'{path_of(source)}' is sharded here, and DTensor cannot run `{operation.kind.name}` on "
        "its shards. Call .full_tensor() first, or read the weight inside "
        "`with tsharded.gathered(module):`, on every rank. To resize or replace a weight, do that "
        "before tsharded.shard()."
    )


def reshaping_error(path: str) -> ValueError:
    return ValueError(
        f"cannot give '{path}' or its gradient another shape, dtype or memory once it is "
        "sharded. Change it before tsharded.shard()."
    )
