"""Finds the runs of like blocks in a model. A rehearsal runs a few of each, and repeats those."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from tsharded._compat._autograd import running_backward
from tsharded._compat._modules import own_buffers, own_parameters
from tsharded.fp8.select import Fp8Selection
from tsharded.params.keep_fp32 import Fp32Params
from tsharded.params.partition import Partition
from tsharded.planning.sim.constants import tensors_in
from tsharded.planning.sim.timeline import Communication, MemoryChange, Timeline, Work
from tsharded.pytree import find_tensors

LONGEST_PERIOD = 12


class Irregular(Exception):
    """Blocks that look alike did not run alike, so none may be skipped."""


class RepeatedBlocks(NamedTuple):
    """Blocks whose kinds repeat with a `period`.

    The first few blocks and the last few differ in what is prefetched and reduced beside them. Two
    periods between them run too, and must agree. The second stands for all that are `skipped`.
    """

    period: int
    marked: list[nn.Module]  # The block before the two periods, and the last of each.
    repeated: list[nn.Module]
    last: nn.Module  # Of those that run.
    skipped: list[nn.Module]

    @property
    def times(self) -> int:
        return len(self.skipped) // self.period


def find_repeated_blocks(
    module: nn.Module, partition: Partition, kept: Fp32Params, fp8: Fp8Selection, ahead: int
) -> Iterator[RepeatedBlocks]:
    """`ahead` is the number of units by which the runtime works ahead of compute."""
    children, gone = list(module.children()), set()
    if isinstance(module, nn.ModuleList | nn.Sequential) and len(children) == len(module):
        numbers: dict[Hashable, int] = {}
        kinds = [numbers.setdefault(_kind(c, partition, kept, fp8), len(numbers)) for c in children]
        for start, period, end in _stretches(kinds, 0, 2 * ahead + 1):
            rest = children[start + ahead : end]
            last = 2 * period + ahead
            marked, skipped = rest[: 2 * period + 1 : period], rest[last + 1 :]
            # Leaving a block out must change no unit outside it.
            if all(set(partition.needs[block]) <= set(block.modules()) for block in skipped):
                yield RepeatedBlocks(
                    period, marked, rest[period + 1 : 2 * period + 1], rest[last], skipped
                )
                gone.update(children[start:end])
    for child in children:
        if child not in gone:
            yield from find_repeated_blocks(child, partition, kept, fp8, ahead)


def _stretches(kinds: Sequence[int], offset: int, margin: int) -> list[tuple[int, int, int]]:
    """The start, period and end of each that is longer than two periods and the `margin`."""
    most, best = 0, (0, 0, 0)
    for period in range(1, LONGEST_PERIOD + 1):
        start, needed = 0, 2 * period + margin
        for end in range(period, len(kinds) + 1):
            if end == len(kinds) or kinds[end] != kinds[end - period]:
                if (count := (end - start - needed) // period * period) > most:
                    most, best = count, (start, period, start + needed + count)
                start = end - period + 1
    if not most:
        return []
    start, period, end = best
    before = _stretches(kinds[:start], offset, margin)
    after = _stretches(kinds[end:], offset + end, margin)
    return [*before, (offset + start, period, offset + end), *after]


def _kind(block: nn.Module, partition: Partition, kept: Fp32Params, fp8: Fp8Selection) -> Hashable:
    parts: list[Hashable] = []
    for module in block.modules():
        tensors = [*own_parameters(module).values(), *own_buffers(module).values()]
        parts += [(t.shape, t.dtype, t.requires_grad) for t in tensors if t is not None]
        # A layer's own number, and a rate of dropout that grows with it, change no shape.
        settings = [
            (name, bool(value) if type(value) is float else value)
            for name, value in vars(module).items()
            if type(value) in (bool, int, float, str) and not name.endswith(_NUMBERS)
        ]
        claims = partition.units.get(module, ())
        role = tuple(claim.path in kept.declared for claim in claims), module in fp8.layers
        parts.append((type(module), role, *settings))
    return tuple(parts)


_NUMBERS = ("idx", "index", "_id", "layer_number", "layer_num")


class Skipped(nn.Module):
    """Takes a block's place, and returns what the last real block did."""

    def __init__(self, block: nn.Module, output: list[Any], is_last: bool) -> None:
        super().__init__()
        vars(self).update(_block=block, _output=output, _is_last=is_last)

    def __getattr__(self, name: str) -> Any:
        """Its parent may ask for a setting, such as the kind of attention."""
        value = getattr(vars(self)["_block"], name) if not name.startswith("_") else self
        if isinstance(value, nn.Module) or callable(value) or find_tensors(value):
            raise AttributeError(name)
        return value

    def forward(self, *_: Any, **__: Any) -> Any:
        if not self._output:
            raise Irregular
        return self._output.pop() if self._is_last else self._output[0]


class BlockBoundaries:
    """Where on the tape each pass went by the marked blocks of one run."""

    def __init__(self, run: RepeatedBlocks, output: list[Any], timeline: Timeline) -> None:
        """`run` is of the copy that is rehearsed, and `output` is what its `Skipped` return."""
        self._run, self._output, self._timeline = run, output, timeline
        self._places: dict[bool, list[tuple[nn.Module, int]]] = {False: [], True: []}
        self._gaps: list[int] = []
        for block in run.marked:
            block.register_forward_hook(self._ended)
        run.last.register_forward_hook(self._last_ended)
        for block in run.skipped[0], run.skipped[-1]:
            block.register_forward_hook(lambda *_: self._gaps.append(len(timeline.records)))

    def _ended(self, block: nn.Module, args: Any, output: Any) -> None:
        if running_backward() is None:
            self._note(False, block)
        # A reentrant checkpoint makes the graph only when it runs the block again.
        tensor = next(
            (t for t in tensors_in(output) or find_tensors(output) if t.requires_grad), None
        )
        if tensor is not None:
            tensor.register_hook(lambda _: self._note(True, block))

    def _note(self, in_backward: bool, block: nn.Module) -> None:
        self._places[in_backward].append((block, len(self._timeline.records)))

    def _last_ended(self, block: nn.Module, args: Any, output: Any) -> None:
        if running_backward() is None:
            self._output[:] = [output]

    def extend(self) -> None:
        """After a backward: have the tape repeat a period for each that was skipped."""
        marked, records = self._run.marked, self._timeline.records
        gaps = zip(self._gaps[::2], self._gaps[1::2], strict=False)
        # Work between the blocks would be counted twice.
        if any(type(record) is Work for start, end in gaps for record in records[start:end]):
            raise Irregular
        if len(self._gaps) * 3 != len(self._places[False]) * 2:
            raise Irregular
        for in_backward, places in self._places.items():
            for at in range(0, len(places), 3):
                blocks, ends = zip(*places[at : at + 3], strict=True)
                if list(blocks) != (marked[::-1] if in_backward else marked):
                    raise Irregular
                if _effect(records[ends[0] : ends[1]]) != _effect(records[ends[1] : ends[2]]):
                    raise Irregular
                self._timeline.repeat(ends[0], ends[1], ends[2], self._run.times)
        self._places = {False: [], True: []}
        self._gaps.clear()


def _effect(records: Sequence[Any]) -> tuple[list[int], list[Any]]:
    growth = sorted(record.by for record in records if type(record) is MemoryChange)
    return growth, [record for record in records if type(record) in (Work, Communication)]
