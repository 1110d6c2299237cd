"""Rehearses the two ends of a pipeline under the 1F1B schedule, and puts them together."""

from typing import NamedTuple

from tsharded.planning.cards import Card
from tsharded.planning.rehearsal import Outcome, Rehearsal, Setup


class Pipeline(NamedTuple):
    first: Rehearsal
    last: Rehearsal

    @property
    def card(self) -> Card:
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
