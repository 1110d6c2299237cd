"""An all-to-all of rows that runs beside compute, in backward as in forward.

Starting and finishing are two autograd nodes. Backward meets them in the opposite order, so there
the second one starts the gradients' way back, and the first one waits for them. Whatever was
computed between the two in forward hides the exchange again.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tsharded._compat import _collectives
from tsharded.comm.mesh import MeshAxis
from tsharded.comm.streams import Handles
from tsharded.runtime.runtime import Runtime
from tsharded.runtime.transfer import Work

_STREAM = "tokens"


@dataclass(frozen=True)
class Route:
    """How many rows this rank sends to each of its neighbours, and how many it gets from each."""

    runtime: Runtime
    axis: MeshAxis
    sent: list[int]
    received: list[int]

    def back(self) -> "Route":
        return Route(self.runtime, self.axis, self.received, self.sent)


class Exchange:
    """Rows that are on their way. All neighbours must start and finish the same ones in order."""

    def __init__(self, rows: Tensor, route: Route) -> None:
        self._trip = _Trip(route)
        self._ticket = _Start.apply(rows, self._trip)

    def finish(self) -> Tensor:
        """Return the rows that have arrived, in the order of their senders."""
        return _Finish.apply(self._ticket, self._trip)


class _Trip:
    """What the two nodes of an exchange share."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.rows: AllToAll | None = None
        self.gradients: Exchange | None = None


class AllToAll(Work):
    """It holds both buffers until compute has waited for it. See Note [Streams] in schedule.py."""

    def __init__(self, rows: Tensor, route: Route) -> None:
        self._event: object = None
        self._route = route
        self._sent = rows
        to_others = sum(route.sent) - route.sent[route.axis.rank]
        self.bytes_sent = to_others * rows.shape[1] * rows.itemsize
        self.prepare()
        self._event = route.runtime.launch_beside(_STREAM, self)

    def prepare(self) -> None:
        self._sent = self._sent.detach().contiguous()
        self.received = self._sent.new_empty((sum(self._route.received), self._sent.shape[1]))

    def launch(self, async_op: bool) -> Handles:
        route = self._route
        return _collectives.all_to_all_rows(
            self.received, self._sent, route.received, route.sent, route.axis.group, async_op
        )

    def finish(self) -> None:
        event = self._event
        self._event = None
        if event is not None:
            self._route.runtime.wait_for(event)

    def __del__(self) -> None:
        # An error has come between start and finish, and the buffers are about to be freed.
        if self._event is not None and self._sent.is_cuda:
            self.finish()


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        trip.rows = AllToAll(rows, trip.route)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        gradients = ctx.trip.gradients
        ctx.trip.gradients = None
        return gradients.finish(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        work = trip.rows
        assert work is not None
        trip.rows = None
        work.finish()
        return work.received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.trip.gradients = Exchange(grad, ctx.trip.route.back())
        return grad.new_empty(0), None
