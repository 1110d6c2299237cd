"""The schedule, with an average over the replicas after each reduction. Plain Python."""

from tsharded.runtime.schedule import Action, Actions, Schedule, Stream, Verb


class HybridSchedule(Schedule):
    """Keeps at most one average in flight, beside the next unit's reduction."""

    def __init__(self, single_rank: bool) -> None:
        super().__init__(single_rank)
        self.averages_next = True  # Whether the next reduction is followed by its average.
        self._follows = True  # The same, of the reduction in flight.
        self._averaging: int | None = None

    def gradients_needed(self) -> Actions:
        return super().gradients_needed() + self._finish_average()

    def average(self, unit: int) -> Actions:
        actions = self._finish_average()
        self._averaging = unit
        return (
            *actions,
            Action(Verb.PACK_SHARDS, unit),
            Action(Verb.WAIT, unit, Stream.REPLICAS, after=Verb.PACK_SHARDS),
            Action(Verb.AVERAGE, unit, Stream.REPLICAS),
        )

    def _start_reducing(self, unit: int) -> Actions:
        self._follows = self.averages_next
        return super()._start_reducing(unit)

    def _finish_reducing(self) -> Actions:
        if (unit := self._reducing) is None:
            return ()
        # An average that ended later would overwrite what this delivers, if it is the same unit's.
        actions = self._finish_average() + super()._finish_reducing()
        return actions + self.average(unit) if self._follows else actions

    def _finish_average(self) -> Actions:
        unit, self._averaging = self._averaging, None
        if unit is None:
            return ()
        return Action(Verb.WAIT, unit, after=Verb.AVERAGE), Action(Verb.UNPACK_SHARDS, unit)
