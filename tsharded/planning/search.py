"""Finds the cheapest changes with which a run fits. Each that it names has been rehearsed."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

from tsharded.config.compatibility import allows_offload
from tsharded.planning.cost_model import NODE
from tsharded.planning.pipeline import Pipeline
from tsharded.planning.result import Alternative
from tsharded.planning.sim.simulator import Estimate, RunConfig, Simulator
from tsharded.planning.sim.timeline import Kind

MOST_GPUS = 1 << 14
SHOWN = 4  # On the same GPUs.

Changes = dict[str, Any]


class Search:
    def __init__(
        self, simulate: Simulator | Pipeline, config: RunConfig, estimate: Estimate, splits: bool
    ) -> None:
        """`estimate` is that of `config`. `splits` says whether a batch can be made smaller."""
        self._simulate, self._config, self._splits = simulate, config, splits
        self._estimates = {frozenset[Any](): estimate}

    def alternatives(self) -> list[Alternative]:
        """Those on the fewest GPUs come first, and among them the fastest."""
        savers = self._savers()
        smallest = {"accumulate": self._config.rows} if self._can_split() else {}
        found: list[Changes] = []
        if self._fits(_merged(savers) | smallest) or self._fits(_merged(savers)):
            for count in range(len(savers) + 1):
                for chosen in combinations(savers, count):
                    changes = _merged(chosen)
                    # More savers are only worth their time if they spare a split of the batch.
                    simpler = [each for each in found if _without_split(each) <= changes.items()]
                    if any("accumulate" not in each for each in simpler):
                        continue
                    if self._fits(changes):
                        found.append(changes)
                    elif smallest and not simpler and self._fits(changes | smallest):
                        found.append(self._largest_parts(changes))
        found = sorted(found, key=self._cost)[:SHOWN]
        on_gpus = [saver for saver in savers if "offload" not in saver]
        # With offload alone to choose from, it is worth knowing how few GPUs would do without.
        lean = [] if any("offload" not in each for each in found) else [_merged(on_gpus) | smallest]
        for changes in ({}, *lean):
            found += [more for more in self._more_gpus(changes) if more not in found]
        return [self._alternative(changes) for changes in sorted(found, key=self._cost)]

    def _alternative(self, changes: Changes) -> Alternative:
        estimate = self._estimate(changes)
        return Alternative(
            changes, estimate.peak_bytes, estimate.totals.seconds, estimate.reserve_bytes
        )

    def _savers(self) -> list[Changes]:
        config = self._config
        small: Changes = {} if config.state == "8bit" else {"state": "8bit"}
        if config.precision.master != "bf16" and config.precision.compute == "bf16":
            small["master"] = "bf16"
        wanted = {
            "recompute": True,
            "reshard": True,
            "offload": allows_offload(tensor_parallel=config.tensor > 1),
        }
        flags = [{name: value} for name, value in wanted.items() if config.options[name] != value]
        return [*flags, small] if small else flags

    def _can_split(self) -> bool:
        return self._splits and self._config.parts < self._config.rows

    def _largest_parts(self, changes: Changes) -> Changes:
        """Parts of one row fit. Memory grows about in line with the rows, which gives a guess."""
        rows, gpu = self._config.rows, self._simulate.gpu
        now, low = -(-rows // self._config.parts), self._needs(changes | {"accumulate": rows})
        slope = (self._needs(changes) - low) / (now - 1)
        size = next(n for n in range(now - 1, 0, -1) if gpu.holds(low + slope * (n - 1)))
        while not self._fits(split := changes | {"accumulate": -(-rows // size)}):
            size //= 2
        return split

    def _more_gpus(self, changes: Changes) -> Iterator[Changes]:
        """The fewest, by doubling."""
        gpu, world, last = self._simulate.gpu, self._config.world_size, changes
        layout = self._config.replicas * self._config.tensor * self._config.stages
        while (world := layout << (world // layout).bit_length()) <= MOST_GPUS:
            memory, then = self._estimate(last).memory, self._changed(last)
            state = (memory[Kind.SHARDS] + memory[Kind.OPTIMIZER]) * then.world_size // world
            if not gpu.holds(state):  # It has no chance, so it is not worth a rehearsal.
                continue
            before, last = self._peak(last), self._spread(changes, world)
            if self._fits(last):
                yield last
                return
            # Once the rows and the transport stay the same, only the shards shrink any further.
            settled = then.world_size > NODE and (then.rows == 1 or not self._splits)
            shards = (before - self._peak(last)) * then.world_size // (world - then.world_size)
            if settled and not gpu.holds(self._needs(last) - shards):
                return

    def _spread(self, changes: Changes, world: int) -> Changes:
        """The batch stays as it is, until each GPU has only one row."""
        readers = replace(self._config, world_size=world).readers
        result, rows = changes | {"world_size": world}, -(-self._config.batch_size // readers)
        if self._splits and readers > self._config.batch_size:
            result["batch_size"] = readers
        if result.pop("accumulate", None) and rows > self._config.accumulate:
            result["accumulate"] = rows
        return result

    def _cost(self, changes: Changes) -> tuple[int, float]:
        return self._changed(changes).world_size, self._estimate(changes).totals.seconds

    def _fits(self, changes: Changes) -> bool:
        return self._simulate.gpu.holds(self._needs(changes))

    def _needs(self, changes: Changes) -> int:
        return self._estimate(changes).needed_bytes

    def _peak(self, changes: Changes) -> int:
        return self._estimate(changes).peak_bytes

    def _estimate(self, changes: Changes) -> Estimate:
        if (key := frozenset(changes.items())) not in self._estimates:
            self._estimates[key] = self._simulate(self._changed(changes))
        return self._estimates[key]

    def _changed(self, changes: Changes) -> RunConfig:
        config, own = self._config, dict(changes)
        precision = replace(config.precision, master=own.pop("master", config.precision.master))
        options = {name: own.pop(name, value) for name, value in config.options.items()}
        if not self._splits:  # Each GPU keeps the inputs that were given.
            own["batch_size"] = config.rows * own.get("world_size", config.world_size)
        return replace(config, precision=precision, options=options, **own)


def _merged(savers: Any) -> Changes:
    return {name: value for saver in savers for name, value in saver.items()}


def _without_split(changes: Changes) -> set[tuple[str, Any]]:
    return {item for item in changes.items() if item[0] != "accumulate"}
