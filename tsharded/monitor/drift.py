"""Finds masters that should be the same on several ranks, and are not."""

import torch
import torch.distributed as dist

from tsharded._compat import _dtensor
from tsharded.params.param import as_real
from tsharded.runtime.runtime import Runtime
from tsharded.shards.encoded import stored_in

_CHUNK = 2**20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def drifted(runtime: Runtime) -> list[str]:
    """Name the masters whose bits differ from other ranks' copies. Every rank must call this."""
    params = [param for unit in runtime.units for param in unit.params]
    paths = []
    for dim, axis in enumerate(runtime.mesh.axes):
        copied = [p for p in params if _dtensor.split_of(p.master)[1][dim].is_replicate()]
        if copied and not axis.is_trivial:
            sums = _checksums([stored_in(param.master) for param in copied], axis.device)
            extremes = torch.stack([sums, ~sums])  # One MAX then finds the least too.
            dist.all_reduce(extremes, dist.ReduceOp.MAX, axis.group)
            differ = (extremes[0] != ~extremes[1]).tolist()
            paths += [param.path for param, apart in zip(copied, differ, strict=True) if apart]
    return paths


def _checksums(shards: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Each element's bits have a random odd weight, or errors of opposite sign would cancel."""
    flats = [as_real(shard).detach().reshape(-1) for shard in shards]
    size = min(_CHUNK, max(map(len, flats)))
    seeded = torch.Generator().manual_seed(0)
    weights = torch.randint(2**62, (size,), generator=seeded, device="cpu").to(device) | 1
    sums = torch.zeros(len(flats), dtype=torch.int64, device=device)
    for index, flat in enumerate(flats):
        for chunk in flat.view(_INTEGERS[flat.itemsize]).split(_CHUNK):
            sums[index].mul_(3).add_((chunk.to(device) * weights[: len(chunk)]).sum())
    return sums
