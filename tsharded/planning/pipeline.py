"""Rehearses the two ends of a pipeline under the 1F1B schedule, and puts them together."""

from typing import NamedTuple

from tsharded.planning.gpus import GpuSpec
from tsharded.planning.sim.simulator import Outcome, Setup, Simulator


class Pipeline(NamedTuple):
    first: Simulator
    last: Simulator

    @property
    def card(self) -> GpuSpec:
        return self.first.card

    def __call__(self, setup: Setup) -> Outcome:
        outcomes = self.first(setup, in_flight=setup.stages), self.last(setup)
        fullest = max(outcomes, key=lambda outcome: outcome.needed_bytes)
        slowest = max(outcome.totals for outcome in outcomes)
        # Each stage idles for as many microbatches as there are other stages.
        seconds = slowest.seconds * (setup.parts + setup.stages - 1) / setup.parts
        end = "first" if fullest is outcomes[0] else "last"
        note = f"Units and memory are those of the {end} of {setup.stages} stages, under 1F1B."
        return fullest._replace(
            totals=slowest._replace(seconds=seconds), notes=[*fullest.notes, note]
        )
