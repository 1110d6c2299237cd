"""Checks, at the first step, that what tensor parallelism left plain is the same on its ranks."""

import weakref

import torch
import torch.distributed as dist

from tsharded._compat import _dtensor
from tsharded.params.param import as_real
from tsharded.runtime.runtime import Runtime

# Kernels that add with atomics differ by far less, and a share of the heads by far more.
_TOLERANCE = 0.02

_unchecked: list[weakref.ref[Runtime]] = []  # In an order that the ranks share.


def expect_step(runtime: Runtime) -> None:
    if runtime.mesh.tensor is not None and not runtime.mesh.tensor.is_trivial:
        _unchecked.append(weakref.ref(runtime))


def before_step(params: list[torch.Tensor]) -> None:
    held = set(map(id, params)) if _unchecked else ()
    for reference in list(_unchecked):
        runtime = reference()
        if runtime is None:
            _unchecked.remove(reference)
        elif any(id(master) in held for unit in runtime.units for master in unit.masters):
            _check(runtime)
            _unchecked.remove(reference)


def _check(runtime: Runtime) -> None:
    mesh, paths, sums = runtime.mesh, [], []
    assert mesh.tensor is not None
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
    # The last is the likeliest cause, since backward spreads a difference to the layers before.
    if path := next(
        (p for p, odd in reversed(list(zip(paths, differs, strict=True))) if odd), None
    ):
        raise RuntimeError(
            f"'{path}' has different gradients on the ranks of tensor parallelism, so its copies "
            "would drift apart. Give those ranks the same batch and dropout. If it sees only a "
            "part of the tokens or heads, give it SequenceParallel(sequence_dim=that dimension, "
            "use_local_output=True) in the plan."
        )
