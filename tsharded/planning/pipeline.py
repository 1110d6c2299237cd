"""Rehearses the two ends of a pipeline under the 1F1B schedule, and puts them together."""

from typing import NamedTuple

from tsharded.planning.gpus import GpuSpec
from tsharded.planning.sim.simulator import Estimate, RunConfig, Simulator


class Pipeline(NamedTuple):
    first: Simulator
    last: Simulator

    @property
    def gpu(self) -> GpuSpec:
        return self.first.gpu

    def __call__(self, config: RunConfig) -> Estimate:
        estimates = self.first(config, in_flight=config.stages), self.last(config)
        fullest = max(estimates, key=lambda estimate: estimate.needed_bytes)
        slowest = max(estimate.totals for estimate in estimates)
        # Each stage idles for as many microbatches as there are other stages.
        seconds = slowest.seconds * (config.parts + config.stages - 1) / config.parts
        end = "first" if fullest is estimates[0] else "last"
        note = f"Units and memory are those of the {end} of {config.stages} stages, under 1F1B."
        return fullest._replace(
            totals=slowest._replace(seconds=seconds), notes=[*fullest.notes, note]
        )
