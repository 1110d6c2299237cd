"""Checks at the first step that tensor-parallel ranks agree on the gradients of plain parameters.

Each of those ranks has a copy of every parameter that `parallelize_module` left alone, and nothing
averages their gradients. If the gradients differ, the copies drift apart.
"""

from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from tsharded._compat import _dtensor
from tsharded.params.param import as_real
from tsharded.runtime.runtime import Runtime

# The relative difference that is allowed. Kernels that add with atomics differ by far less. A norm
# that sees only its own rank's attention heads differs by far more.
_TOLERANCE = 0.02

# The models that have not been stepped yet. A WeakSet would not keep the order in which they were
# sharded, and all ranks must check them in the same order.
_unchecked: WeakKeyDictionary[Runtime, None] = WeakKeyDictionary()


def expect_step(runtime: Runtime) -> None:
    """Have the first step check this model, if it is tensor-parallel."""
    if runtime.mesh.tensor is not None and not runtime.mesh.tensor.is_trivial:
        _unchecked[runtime] = None


def before_step(params: list[torch.Tensor]) -> None:
    """Check each model that `params` belong to, unless it has passed before."""
    if not _unchecked:
        return
    held = set(map(id, params))
    for runtime in list(_unchecked):
        if any(id(master) in held for unit in runtime.units for master in unit.masters):
            _check(runtime)
            del _unchecked[runtime]


def _check(runtime: Runtime) -> None:
    mesh = runtime.mesh
    assert mesh.tensor is not None
    paths = []
    sums = []  # For each path, the squared norms of the difference from the mean, and of the mean.
    for param in (param for unit in runtime.units for param in unit.params):
        if param.split is None and param.master.requires_grad:
            grad = param.master.grad
            own = as_real(_dtensor.local(torch.zeros_like(param.master) if grad is None else grad))
            mean = own.float() / mesh.tensor.size
            dist.all_reduce(mean, group=mesh.tensor.group)
            paths.append(param.path)
            sums.append(torch.stack([(own - mean).square().sum(), mean.square().sum()]))
    if not sums:
        return
    totals = torch.stack(sums)
    for axis in mesh.axes:
        if axis.size > 1:
            dist.all_reduce(totals, group=axis.group)
    differs = (totals[:, 0] > _TOLERANCE**2 * totals[:, 1]).tolist()
    differing = [path for path, flag in zip(paths, differs, strict=True) if flag]
    if differing:
        # The last is the likeliest cause, since backward spreads a difference to earlier layers.
        path = differing[-1]
        raise RuntimeError(
            f"'{path}' has different gradients on the ranks of tensor parallelism, so its copies "
            "would drift apart. Give those ranks the same batch and dropout. If it sees only a "
            "part of the tokens or heads, give it SequenceParallel(sequence_dim=that dimension, "
            "use_local_output=True) in the plan."
        )
