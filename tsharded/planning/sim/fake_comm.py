"""The other ranks, the streams and the network, as the runtime sees them in a rehearsal."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, cast

import torch

from tsharded._compat import _dispatch
from tsharded.comm.mesh import MeshAxis, ShardMesh
from tsharded.comm.streams import COMPUTE, Launch
from tsharded.planning.cost_model import NODE, collective_cost
from tsharded.planning.sim.dispatch_mode import META, SimulatedDevice
from tsharded.planning.sim.timeline import Communication, Kind


class FakeStreams:
    """Puts the marks and waits of the schedule's actions on the tape."""

    def __init__(self, device: SimulatedDevice) -> None:
        self._device, self._timeline = device, device.timeline

    def mark(self) -> Any:
        return self._timeline.mark(COMPUTE)

    def launch(self, stream: str, start: Launch) -> Any:
        self._device.stream = stream
        start(False)
        self._device.stream = COMPUTE
        return self._timeline.mark(stream)

    def wait(self, stream: str, event: Any) -> None:
        self._timeline.wait(stream, event)


class FakeProcessGroup:
    """Has the methods of a process group that a step calls. torch never hears of it."""

    supports_coalescing = True

    def __init__(self, world: int, stride: int = 1) -> None:
        self._world, self.stride = world, stride
        # Inside an NCCL group: its bytes so far, by whether they go round a ring.
        self._grouped: Counter[bool] | None = None

    @property
    def _device(self) -> SimulatedDevice:
        """DTensor's caches hand later rehearsals an earlier one's mesh, and so its group."""
        return _dispatch.dispatch_mode(SimulatedDevice)

    def size(self) -> int:
        return self._world

    def _get_backend(self, device: torch.device) -> "FakeProcessGroup":
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self._grouped = Counter()

    def _end_coalescing(self, device: torch.device) -> None:
        """Collectives of one kind share their latency."""
        grouped, self._grouped = self._grouped, None
        for in_ring, size in (grouped or {}).items():
            self._send(size, in_ring)

    def all_gather_single(self, whole: torch.Tensor, *_: Any) -> None:
        self.all_gather_single_coalesced([whole])

    _allgather_base = all_gather_single

    def all_gather_single_coalesced(self, wholes: list[torch.Tensor], *_: Any) -> None:
        self._device.label(wholes, Kind.GATHERED)  # Until a kernel unflattens one.
        self._send(sum(whole.nbytes for whole in wholes))

    def reduce_scatter_single(self, part: torch.Tensor, whole: torch.Tensor, *_: Any) -> None:
        self._device.label([part, whole], Kind.BUFFERS)
        self._send(whole.nbytes)

    def all_to_all_single(self, received: torch.Tensor, sent: torch.Tensor, *_: Any) -> None:
        self._device.label([received], Kind.BUFFERS)
        self._device.label([sent], Kind.GRADIENTS)
        self._send(sent.nbytes, in_ring=False)

    def allreduce(self, tensors: list[torch.Tensor], *_: Any) -> None:
        for _half in ("reduce-scatter", "all-gather"):
            self._send(sum(tensor.nbytes for tensor in tensors))

    def _send(self, size: int, in_ring: bool = True) -> None:
        if self._grouped is not None:
            self._grouped[in_ring] += size
            return
        cost = collective_cost(self._device.gpu, self._world, self.stride, size, in_ring)
        self._device.timeline.records.append(Communication(self._device.stream, *cost))


@dataclass(frozen=True)
class FakeMeshAxis(MeshAxis):
    """The first of `world` ranks, which has the most rows."""

    modelled: FakeStreams

    def on_one_node(self) -> bool:
        return self.size * cast(FakeProcessGroup, self.group).stride <= NODE

    @property
    def is_trivial(self) -> bool:
        return True

    def new_streams(self) -> FakeStreams:
        return self.modelled


def fake_mesh(
    device: SimulatedDevice, shards: int, stride: int = 1, replicas: int = 1
) -> ShardMesh:
    """The mesh of the first rank. The ranks that shard are `stride` apart."""

    def axis(size: int, apart: int) -> FakeMeshAxis:
        return FakeMeshAxis(
            _dispatch.LoneMesh(FakeProcessGroup(size, apart)), META, 0, size, FakeStreams(device)
        )

    replicate = axis(replicas, stride * shards) if replicas > 1 else None
    return ShardMesh(axis(shards, stride), replicate=replicate)
