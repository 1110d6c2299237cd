"""Finds the cheapest changes with which a run fits. Each that it names has been simulated."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations
from typing import Any

from tsharded.config.compatibility import allows_offload, allows_quantized_base
from tsharded.planning.cost_model import GPUS_PER_NODE
from tsharded.planning.model_parallel import PipelineSimulator
from tsharded.planning.result import PRECISION_FIELDS, Alternative
from tsharded.planning.sim.simulator import Estimate, RunConfig, Simulator
from tsharded.planning.sim.timeline import Kind

_MAX_GPUS = 1 << 14
_MAX_ON_SAME_GPUS = 4  # Alternatives shown.
_ROUNDING = ("frozen", "master", "state")  # Savers that change what is computed.

Changes = dict[str, Any]  # As in `Alternative.changes`.


class Search:
    """A *saver* is a change of options that saves memory, such as `{"recompute": True}`."""

    def __init__(
        self,
        simulator: Simulator | PipelineSimulator,
        config: RunConfig,
        estimate: Estimate,
        can_resize_batch: bool,
    ) -> None:
        """Start from `config` and its `estimate`. A batch given as `inputs` cannot be resized."""
        self._simulator = simulator
        self._gpu = simulator.gpu
        self._config = config
        self._can_resize_batch = can_resize_batch
        self._estimates: dict[frozenset[tuple[str, Any]], Estimate] = {frozenset(): estimate}

    def alternatives(self) -> list[Alternative]:
        """The runs that fit: those on the fewest GPUs first, and among them the fastest."""
        savers = self._savers()
        found = sorted(self._on_same_gpus(savers), key=self._cost)[:_MAX_ON_SAME_GPUS]

        starting_points: list[Changes] = [{}]
        if all("offload" in changes for changes in found):
            found += self._with_shared_sequences(savers)
            # With offload alone to choose from, it is worth knowing how few GPUs would do without.
            without_offload = _merged(saver for saver in savers if "offload" not in saver)
            starting_points.append(without_offload | self._smallest_microbatches())
        for changes in starting_points:
            on_more_gpus = self._on_more_gpus(changes)
            if on_more_gpus is not None and on_more_gpus not in found:
                found.append(on_more_gpus)
        return [self._alternative(changes) for changes in sorted(found, key=self._cost)]

    def _alternative(self, changes: Changes) -> Alternative:
        estimate = self._estimate(changes)
        return Alternative(
            changes, estimate.peak_bytes, estimate.totals.seconds, estimate.reserve_bytes
        )

    def _savers(self) -> list[Changes]:
        """The savers that the run does not use yet."""
        config = self._config
        wanted = {
            "recompute": True,
            "reshard": True,
            "offload": allows_offload(tensor_parallel=config.tensor > 1),
        }
        savers: list[Changes] = [
            {name: value} for name, value in wanted.items() if config.options[name] != value
        ]
        if not config.options["fuse_loss"] and self._estimate({}).memory[Kind.LOGITS]:
            savers.append({"fuse_loss": True})
        if (
            config.precision.frozen is None
            and self._simulator.can_quantize
            and allows_quantized_base(tensor_parallel=config.tensor > 1)
        ):
            savers.append({"frozen": "nf4"})
        if config.expert_parallel == 1 and self._is_only_sharded:
            assert isinstance(self._simulator, Simulator)
            # Tokens are best exchanged within a node.
            size = self._simulator.largest_expert_parallel(config.shard_size, GPUS_PER_NODE)
            if size > 1:
                savers.append({"expert_parallel": size})
        low_bit: Changes = {}
        if config.state != "8bit":
            low_bit["state"] = "8bit"
        if config.precision.master != "bf16" and config.precision.compute == "bf16":
            low_bit["master"] = "bf16"
        if low_bit:
            savers.append(low_bit)
        return savers

    @property
    def _is_only_sharded(self) -> bool:
        return self._config.tensor * self._config.stages == 1

    def _with_shared_sequences(self, savers: list[Changes]) -> list[Changes]:
        """The least context parallelism that fits without offload, if there is any."""
        config = self._config
        if not (self._can_resize_batch and self._is_only_sharded):
            return []
        ranks = config.shard_size
        sizes = [
            size for size in range(config.context_parallel + 1, ranks + 1) if ranks % size == 0
        ]

        def sharing(size: int, changes: Changes) -> Changes:
            """`changes` with that many neighbours, who take one sequence at a time."""
            changes = changes | {"context_parallel": size}
            sequences = self._changed(changes).local_batch_size
            return changes | ({"accumulate": sequences} if sequences > config.accumulate else {})

        on_gpus = [saver for saver in savers if "offload" not in saver]
        exact = [saver for saver in on_gpus if saver.keys().isdisjoint(_ROUNDING)]
        try:
            for changes in (_merged(exact), _merged(on_gpus)):
                if sizes and self._fits(sharing(sizes[-1], changes)):
                    return [next(filter(self._fits, (sharing(size, changes) for size in sizes)))]
        except ValueError:  # This model's sequences cannot be split.
            pass
        return []

    def _smallest_microbatches(self) -> Changes:
        """The change to microbatches of one sequence. It is empty if they cannot get smaller."""
        config = self._config
        if self._can_resize_batch and config.microbatches < config.local_batch_size:
            return {"accumulate": config.local_batch_size}
        return {}

    def _on_same_gpus(self, savers: list[Changes]) -> list[Changes]:
        """The smallest sets of savers that fit, with smaller microbatches where they need them."""
        smallest = self._smallest_microbatches()
        if not (self._fits(_merged(savers) | smallest) or self._fits(_merged(savers))):
            return []
        found: list[Changes] = []
        for count in range(len(savers) + 1):
            for chosen in combinations(savers, count):
                changes = _merged(chosen)
                # If some of these savers fit already, more are only worth their time if they
                # spare the smaller microbatches.
                subsets = [each for each in found if _savers_in(each) <= changes.items()]
                if any("accumulate" not in each for each in subsets):
                    continue
                if self._fits(changes):
                    found.append(changes)
                elif smallest and not subsets and self._fits(changes | smallest):
                    found.append(self._with_largest_microbatches(changes))
        return found

    def _with_largest_microbatches(self, changes: Changes) -> Changes:
        """Add the least accumulation that fits. Microbatches of one sequence must be known to fit.

        Memory grows about in line with the size of a microbatch, which gives a first guess.
        """
        sequences = self._config.local_batch_size
        present_size = self._config.microbatch_size
        for_one = self._needs(changes | {"accumulate": sequences})
        for_each_more = (self._needs(changes) - for_one) / (present_size - 1)
        size = present_size - 1
        while not self._gpu.holds(for_one + for_each_more * (size - 1)):
            size -= 1
        while True:
            candidate = changes | {"accumulate": math.ceil(sequences / size)}
            if self._fits(candidate):
                return candidate
            size //= 2

    def _on_more_gpus(self, changes: Changes) -> Changes | None:
        """Double the ranks that shard until the run fits. Returns None if it never does."""
        config = self._config
        other_axes = config.replicas * config.tensor * config.stages
        shard_size = 1 << config.shard_size.bit_length()  # The next power of two.
        shard_size = math.lcm(
            shard_size, config.context_parallel, self._changed(changes).expert_parallel
        )
        latest = changes  # The last that was simulated.
        while other_axes * shard_size <= _MAX_GPUS:
            world_size = other_axes * shard_size
            shard_size *= 2
            before = self._estimate(latest)
            config_before = self._changed(latest)
            world_before = config_before.world_size
            state = before.memory[Kind.SHARDS] + before.memory[Kind.OPTIMIZER]
            if not self._gpu.holds(state * world_before // world_size):
                continue  # The shards and their state alone are too large, so spare the simulation.
            latest = self._with_world_size(changes, world_size)
            if self._fits(latest):
                return latest
            # Once the microbatch and the transport stay the same, more GPUs shrink only the shards.
            # Give up if the run would not fit even with none.
            batch_is_fixed = config_before.local_batch_size == 1 or not self._can_resize_batch
            if world_before > GPUS_PER_NODE and batch_is_fixed:
                saved = before.peak_bytes - self._estimate(latest).peak_bytes
                still_sharded = saved * world_before // (world_size - world_before)
                if not self._gpu.holds(self._needs(latest) - still_sharded):
                    return None
        return None

    def _with_world_size(self, changes: Changes, world_size: int) -> Changes:
        """Spread the same batch over more GPUs. It grows only to give each GPU one sequence."""
        larger = replace(self._config, world_size=world_size)
        result = changes | {"world_size": world_size}
        if self._can_resize_batch and larger.data_parallel_size > larger.batch_size:
            result["batch_size"] = larger.data_parallel_size
        wants_smallest_microbatches = result.pop("accumulate", None) is not None
        if wants_smallest_microbatches and larger.local_batch_size > larger.accumulate:
            result["accumulate"] = larger.local_batch_size
        return result

    def _cost(self, changes: Changes) -> tuple[int, float]:
        return self._changed(changes).world_size, self._estimate(changes).totals.seconds

    def _fits(self, changes: Changes) -> bool:
        return self._gpu.holds(self._needs(changes))

    def _needs(self, changes: Changes) -> int:
        return self._estimate(changes).needed_bytes

    def _estimate(self, changes: Changes) -> Estimate:
        key = frozenset(changes.items())
        if key not in self._estimates:
            self._estimates[key] = self._simulator.simulate(self._changed(changes))
        return self._estimates[key]

    def _changed(self, changes: Changes) -> RunConfig:
        """The run's config with `changes` applied."""
        config = self._config
        fields = dict(changes)
        formats = {name: fields.pop(name) for name in PRECISION_FIELDS if name in fields}
        precision = replace(config.precision, **formats)
        options = {name: fields.pop(name, value) for name, value in config.options.items()}
        if not self._can_resize_batch:  # Each GPU keeps the inputs that were given.
            world_size = fields.get("world_size", config.world_size)
            fields["batch_size"] = config.local_batch_size * world_size // config.context_parallel
        return replace(config, precision=precision, options=options, **fields)


def _merged(savers: Iterable[Changes]) -> Changes:
    return {name: value for saver in savers for name, value in saver.items()}


def _savers_in(changes: Changes) -> set[tuple[str, Any]]:
    return {(name, value) for name, value in changes.items() if name != "accumulate"}
