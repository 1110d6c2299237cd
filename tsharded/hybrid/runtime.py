"""Carries out the averages over the replicas."""

from collections import defaultdict
from typing import Any

import torch

from tsharded._compat import _dtensor
from tsharded.hybrid.average import Average
from tsharded.hybrid.schedule import HybridSchedule
from tsharded.params.param import ShardedParam
from tsharded.runtime.reduce_scatter import Grads, Reduction, placed_grad
from tsharded.runtime.runtime import Runtime
from tsharded.runtime.schedule import Action
from tsharded.runtime.unit import Unit


class HybridRuntime(Runtime):
    _schedule_type = HybridSchedule
    _schedule: HybridSchedule

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # By unit, the parameters whose `.grad` differs between the replicas.
        self._apart: dict[int, dict[ShardedParam, None]] = defaultdict(dict)
        self._taken: Reduction | None = None  # Just delivered, but not into `.grad`.
        self._in_flight: Average | None = None

    def unreduced(self) -> list[ShardedParam]:
        apart = (param for params in self._apart.values() for param in params)
        return super().unreduced() + [param for param in apart if param.master.grad is not None]

    def finish_gradients(self, succeeded: bool) -> None:
        if not succeeded and self._in_flight is not None:
            self._in_flight.hand_over = lambda *_: None  # `.grad` could have been reset by now.
        super().finish_gradients(succeeded)
        if succeeded and self.syncing and self.averaging:
            for unit in sorted(self._apart):  # Those that this backward did not reach.
                self._run(self._schedule.average(unit))
            self._run(self._schedule.gradients_needed())

    def _start_reduction(
        self, unit: Unit, grads: Grads, backlog: bool, accumulate: bool
    ) -> Reduction:
        self._schedule.averages_next = self.averaging or not accumulate
        return super()._start_reduction(unit, grads, backlog, accumulate)

    def _deliver(self, action: Action, following: Reduction | None) -> None:
        reduction = self._reduction
        assert reduction is not None
        super()._deliver(action, following)
        self._taken = None if reduction.accumulate else reduction
        if reduction.accumulate:
            self._apart[action.unit].update(dict.fromkeys(reduction.params))

    def _pack_shards(self, action: Action, _: Any) -> None:
        assert self.mesh.replicate is not None
        taken, self._taken = self._taken, None
        if taken is None:
            params = self._apart.pop(action.unit)
            grads = {p: None if p.master.grad is None else placed_grad(p.master) for p in params}
        else:
            grads = {param: taken.shards.get(param) for param in taken.params}

        self.tagger.announce_average(self.units[action.unit], tuple(grads))

        def hand_over(param: ShardedParam, shard: torch.Tensor) -> None:
            grad = _dtensor.distribute_like(shard, param.master)
            if taken is None:
                param.master.grad = grad
            else:
                taken.shards[param] = grad

        shards = {p: None if grad is None else _dtensor.local(grad) for p, grad in grads.items()}
        self._in_flight = Average(shards, hand_over, self.mesh.replicate)
        self.meter.averaged += self._in_flight.pack(self._kernels)
        self._events[action[:2]] = self._streams.mark()

    def _average(self, action: Action, _: Any) -> None:
        assert self._in_flight is not None
        self._events[action[:2]] = self._streams.launch(action.stream, self._in_flight.reduce)

    def _unpack_shards(self, action: Action, _: Any) -> None:
        assert self._in_flight is not None
        self._in_flight.unpack()
        self._in_flight = None

    def _abandon(self) -> None:
        super()._abandon()
        if self._in_flight is not None:
            for unit in self.units:
                if left := [param for param in unit.params if param in self._in_flight.shards]:
                    self._apart[unit.index].update(dict.fromkeys(left))
        self._in_flight = self._taken = None
