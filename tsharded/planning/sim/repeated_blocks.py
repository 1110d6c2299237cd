"""Finds a model's repeated blocks, so that a simulation needs to run only a few of them.

Note [Skipped blocks]
Simulating 80 equal blocks would take 10 times as long as simulating 8, and teach nothing more. So
a stack of blocks whose kinds repeat with a period, usually of one block, is cut short:

    | lead-in | first period | second period | lead-out | skipped ...

The lead-in and the lead-out are as long as the prefetch reaches, since other units than blocks are
all-gathered and reduced beside them. The two periods must leave equal records on the timeline. The
second then stands for all the skipped ones: a replay repeats its records, and counts its shards and
optimizer state that many more times. If the periods differ, the whole model is simulated.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from tsharded._compat._autograd import running_backward
from tsharded._compat._modules import own_buffers, own_parameters
from tsharded.context_parallel.split_tensor import SplitTensor
from tsharded.fp8.select import Fp8Selection
from tsharded.params.keep_fp32 import Fp32Params
from tsharded.params.partition import Partition
from tsharded.planning.sim.constants import tensors_in
from tsharded.planning.sim.timeline import Communication, MemoryChange, Record, Timeline, Work
from tsharded.pytree import find_tensors, map_tensors

LONGEST_PERIOD = 12

# Attributes with these endings hold a layer's own number, which changes no shape.
_LAYER_NUMBERS = ("idx", "index", "_id", "layer_number", "layer_num")


class Irregular(Exception):
    """Blocks that look alike did not run alike, so none may be skipped."""


class RepeatedBlocks(NamedTuple):
    """One stack of blocks that is cut short. See Note [Skipped blocks]."""

    period: int
    boundaries: list[nn.Module]  # The block before the two periods, and the last block of each.
    second_period: list[nn.Module]
    last_simulated: nn.Module
    skipped: list[nn.Module]

    @property
    def skipped_periods(self) -> int:
        return len(self.skipped) // self.period


class _Stretch(NamedTuple):
    """The children of a container from `start` to `end`, whose kinds repeat with `period`."""

    start: int
    period: int
    end: int


def find_repeated_blocks(
    module: nn.Module, partition: Partition, fp32: Fp32Params, fp8: Fp8Selection, prefetch: int
) -> Iterator[RepeatedBlocks]:
    """Yield the stacks of blocks in `module` that can be cut short.

    `prefetch` is the number of units by which the runtime works ahead of compute.
    """
    children = list(module.children())
    covered = set()
    # `children` has a module only once, even if the container holds it in several places.
    if isinstance(module, nn.ModuleList | nn.Sequential) and len(children) == len(module):
        numbers: dict[Hashable, int] = {}
        kinds = [numbers.setdefault(_kind(c, partition, fp32, fp8), len(numbers)) for c in children]
        for start, period, end in _stretches(kinds, offset=0, margin=2 * prefetch + 1):
            before = start + prefetch  # The block before the two periods.
            end_of_first = before + period
            end_of_second = end_of_first + period
            last_simulated = end_of_second + prefetch
            skipped = children[last_simulated + 1 : end]
            # Leaving a block out must change no unit outside it.
            if all(set(partition.needs[block]) <= set(block.modules()) for block in skipped):
                yield RepeatedBlocks(
                    period,
                    boundaries=[children[before], children[end_of_first], children[end_of_second]],
                    second_period=children[end_of_first + 1 : end_of_second + 1],
                    last_simulated=children[last_simulated],
                    skipped=skipped,
                )
                covered.update(children[start:end])
    for child in children:
        if child not in covered:
            yield from find_repeated_blocks(child, partition, fp32, fp8, prefetch)


def _stretches(kinds: Sequence[int], offset: int, margin: int) -> list[_Stretch]:
    """Find the periodic stretches of `kinds` that are longer than two periods and the `margin`.

    It takes the one that lets the most blocks be skipped, and then searches on both sides of it.
    `offset` is the index of `kinds[0]` in its container.
    """
    best = None
    most_skipped = 0
    for period in range(1, LONGEST_PERIOD + 1):
        simulated = 2 * period + margin
        start = 0
        for end in range(period, len(kinds) + 1):
            if end < len(kinds) and kinds[end] == kinds[end - period]:
                continue
            skipped = (end - start - simulated) // period * period
            if skipped > most_skipped:
                most_skipped = skipped
                best = _Stretch(start, period, start + simulated + skipped)
            start = end - period + 1
    if best is None:
        return []
    return [
        *_stretches(kinds[: best.start], offset, margin),
        _Stretch(offset + best.start, best.period, offset + best.end),
        *_stretches(kinds[best.end :], offset + best.end, margin),
    ]


def _kind(block: nn.Module, partition: Partition, fp32: Fp32Params, fp8: Fp8Selection) -> Hashable:
    """A key that is equal for blocks which can be expected to run alike."""
    parts: list[Hashable] = []
    for module in block.modules():
        tensors = [*own_parameters(module).values(), *own_buffers(module).values()]
        parts += [(t.shape, t.dtype, t.requires_grad) for t in tensors if t is not None]
        # A rate of dropout may grow from layer to layer. It only matters whether it is zero.
        settings = [
            (name, bool(value) if type(value) is float else value)
            for name, value in vars(module).items()
            if type(value) in (bool, int, float, str) and not name.endswith(_LAYER_NUMBERS)
        ]
        in_fp32 = tuple(use.path in fp32.declared for use in partition.units.get(module, ()))
        in_fp8 = module in fp8.layers or module in fp8.experts
        parts.append((type(module), in_fp32, in_fp8, *settings))
    return tuple(parts)


class SkippedBlock(nn.Module):
    """Takes a block's place, and returns what the last simulated block returned."""

    def __init__(self, block: nn.Module, last_output: list[Any], is_last: bool) -> None:
        """`last_output` has at most one item, which `BlockBoundaries` puts there."""
        super().__init__()
        # Plain assignment would make `block` a child, whose parameters would then be sharded.
        vars(self).update(stands_for=block, _last_output=last_output, _is_last=is_last)

    def __getattr__(self, name: str) -> Any:
        """Give the block's plain settings. Its parent may ask for the kind of attention."""
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(vars(self)["stands_for"], name)
        if isinstance(value, nn.Module) or callable(value) or find_tensors(value):
            raise AttributeError(name)
        return value

    def forward(self, hidden: Any = None, *_: Any, **__: Any) -> Any:
        if not self._last_output:
            raise Irregular
        # If the last one left it in the list, it would never be freed.
        output = self._last_output.pop() if self._is_last else self._last_output[0]
        if (
            type(hidden) is SplitTensor
        ):  # The hook that took `output` saw only a share of the tokens.
            return map_tensors(
                lambda part: hidden if part.shape == hidden.part.shape else part, output
            )
        return output


@dataclass
class _Crossings:
    """The boundaries that forwards, or backwards, have passed, with the timeline's positions."""

    blocks: list[nn.Module] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)


class BlockBoundaries:
    """Notes where on the timeline the two periods begin and end, in each forward and backward."""

    def __init__(self, blocks: RepeatedBlocks, last_output: list[Any], timeline: Timeline) -> None:
        """Hook `blocks`, which are the meta model's. Its `SkippedBlock`s share `last_output`."""
        self._blocks = blocks
        self._last_output = last_output
        self._timeline = timeline
        self._forward = _Crossings()
        self._backward = _Crossings()
        self._gaps: list[int] = []  # Positions at the first and the last skipped block, in turn.
        for block in blocks.boundaries:
            block.register_forward_hook(self._after_boundary)
        blocks.last_simulated.register_forward_hook(self._after_last_simulated)
        for block in (blocks.skipped[0], blocks.skipped[-1]):
            block.register_forward_hook(lambda *_: self._gaps.append(timeline.position))

    def repeat_periods(self) -> None:
        """Have the timeline repeat the second period for each skipped one. Call it after backward.

        Raises:
            Irregular: The second period cannot stand for the skipped ones.
        """
        self._check_gaps()
        self._repeat(self._forward, self._blocks.boundaries)
        self._repeat(self._backward, self._blocks.boundaries[::-1])
        self._forward = _Crossings()
        self._backward = _Crossings()
        self._gaps.clear()

    def _after_boundary(self, block: nn.Module, args: Any, output: Any) -> None:
        if running_backward() is None:
            self._note(self._forward, block)
        # Also within backward: reentrant checkpointing makes the graph only when it recomputes.
        for tensor in tensors_in(output) or find_tensors(output):
            if tensor.requires_grad:
                tensor.register_hook(lambda _: self._note(self._backward, block))
                break

    def _after_last_simulated(self, block: nn.Module, args: Any, output: Any) -> None:
        if running_backward() is None:
            self._last_output[:] = [output]

    def _note(self, crossings: _Crossings, block: nn.Module) -> None:
        crossings.blocks.append(block)
        crossings.positions.append(self._timeline.position)

    def _check_gaps(self) -> None:
        # Each forward passes three boundaries, and both ends of the skipped blocks.
        if len(self._gaps) * 3 != len(self._forward.blocks) * 2:
            raise Irregular
        # Work that the parent does between its blocks would be counted twice: in the repeated
        # period, and between the skipped blocks.
        for start, end in zip(self._gaps[::2], self._gaps[1::2], strict=True):
            if any(type(record) is Work for record in self._timeline.records[start:end]):
                raise Irregular

    def _repeat(self, crossings: _Crossings, expected: list[nn.Module]) -> None:
        records = self._timeline.records
        for index in range(0, len(crossings.blocks), 3):
            if crossings.blocks[index : index + 3] != expected:
                raise Irregular
            start, middle, end = crossings.positions[index : index + 3]
            if _effect(records[start:middle]) != _effect(records[middle:end]):
                raise Irregular
            self._timeline.repeat(start, middle, end, self._blocks.skipped_periods)


def _effect(records: Sequence[Record]) -> tuple[list[int], list[Record]]:
    """What two periods must agree in: memory changes in any order, and work in order."""
    memory = sorted(record.by for record in records if type(record) is MemoryChange)
    work = [record for record in records if type(record) in (Work, Communication)]
    return memory, work
