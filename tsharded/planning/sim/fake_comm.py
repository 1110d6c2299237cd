"""The other ranks, the streams and the network, as the runtime sees them in a simulation."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from tsharded._compat import _dispatch
from tsharded.comm.mesh import MeshAxis, ShardMesh
from tsharded.comm.streams import COMPUTE, Launch
from tsharded.planning.cost_model import GPUS_PER_NODE, collective_cost
from tsharded.planning.sim.dispatch_mode import META, SimulatedDevice
from tsharded.planning.sim.timeline import Communication, Event, Kind


class FakeStreams:
    """Puts the events and waits of the schedule's actions on the timeline."""

    def __init__(self, device: SimulatedDevice) -> None:
        self._device = device
        self._timeline = device.timeline

    def mark(self) -> Event:
        return self._timeline.record_event(COMPUTE)

    def launch(self, stream: str, start: Launch) -> Event:
        self._device.stream = stream
        start(False)
        self._device.stream = COMPUTE
        return self._timeline.record_event(stream)

    def wait(self, stream: str, event: Event) -> None:
        self._timeline.wait_event(stream, event)


class FakeProcessGroup:
    """Has the methods of a process group that a step calls, and records each one's cost.

    It is not registered with `torch.distributed`, so it cannot disturb the caller's real groups.
    """

    supports_coalescing = True

    def __init__(self, size: int, stride: int = 1) -> None:
        self._size = size
        self.stride = stride  # Its ranks are this many GPUs apart.
        # While collectives are being coalesced: their bytes so far, by whether they use a ring.
        self._coalesced: Counter[bool] | None = None

    @property
    def _device(self) -> SimulatedDevice:
        """The device of the simulation that is running now.

        A group cannot keep its own. DTensor's caches hand a later simulation the mesh of an earlier
        one, whose collectives would then go on the wrong timeline.
        """
        return _dispatch.dispatch_mode(SimulatedDevice)

    def size(self) -> int:
        return self._size

    def _get_backend(self, device: torch.device) -> "FakeProcessGroup":
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = Counter()

    def _end_coalescing(self, device: torch.device) -> None:
        """Record the coalesced collectives. Those of one kind share their latency."""
        coalesced = self._coalesced or Counter()
        self._coalesced = None
        for in_ring, size in coalesced.items():
            self._send(size, in_ring)

    def all_gather_single(self, full: torch.Tensor, *_: Any) -> None:
        self.all_gather_single_coalesced([full])

    _allgather_base = all_gather_single

    def all_gather_single_coalesced(self, fulls: list[torch.Tensor], *_: Any) -> None:
        self._device.label(fulls, Kind.GATHERED)  # Until a kernel unflattens one.
        self._send(sum(full.nbytes for full in fulls))

    def reduce_scatter_single(self, shard: torch.Tensor, full: torch.Tensor, *_: Any) -> None:
        self._device.label([shard, full], Kind.BUFFERS)
        self._send(full.nbytes)

    def all_to_all_single(
        self, received: torch.Tensor, sent: torch.Tensor, splits: list[int], *_: Any
    ) -> None:
        if not splits:  # Gradients go in even parts. Tokens go by `splits`, and are activations.
            self._device.label([received], Kind.BUFFERS)
            self._device.label([sent], Kind.GRADIENTS)
        self._send(sent.nbytes, in_ring=False)

    def allreduce(self, tensors: list[torch.Tensor], *_: Any) -> None:
        for _half in ("reduce-scatter", "all-gather"):
            self._send(sum(tensor.nbytes for tensor in tensors))

    def _send(self, size: int, in_ring: bool = True) -> None:
        if self._coalesced is not None:
            self._coalesced[in_ring] += size
            return
        cost = collective_cost(self._device.gpu, self._size, self.stride, size, in_ring)
        self._device.timeline.records.append(Communication(self._device.stream, *cost))


@dataclass(frozen=True)
class FakeMeshAxis(MeshAxis):
    """An axis as its first rank sees it. That rank has the largest shard of each weight."""

    streams: FakeStreams

    def on_one_node(self) -> bool:
        return self.size * cast(FakeProcessGroup, self.group).stride <= GPUS_PER_NODE

    @property
    def is_trivial(self) -> bool:
        return True

    def new_streams(self) -> FakeStreams:
        return self.streams

    def new_subgroup(self, places: range) -> "FakeMeshAxis":
        stride = cast(FakeProcessGroup, self.group).stride * places.step
        mesh = _dispatch.LoneMesh(FakeProcessGroup(len(places), stride))
        return replace(self, device_mesh=mesh, size=len(places))


def fake_mesh(
    device: SimulatedDevice, shards: int, stride: int = 1, replicas: int = 1
) -> ShardMesh:
    """The mesh of the first rank. The ranks that shard are `stride` GPUs apart."""

    def axis(size: int, axis_stride: int) -> FakeMeshAxis:
        return FakeMeshAxis(
            _dispatch.LoneMesh(FakeProcessGroup(size, axis_stride)),
            META,
            0,
            size,
            FakeStreams(device),
        )

    replicate = axis(replicas, stride * shards) if replicas > 1 else None
    return ShardMesh(axis(shards, stride), replicate=replicate)
