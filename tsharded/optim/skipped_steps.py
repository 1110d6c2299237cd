"""Counts the steps that `AdamW` skips, and keeps what shows whose gradient was not finite.

The norm's kernel leaves a sum for each block of each gradient. The device keeps those of a skipped
step, so no gradient is read twice and the host never has to know whether a step was skipped.
"""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from tsharded._compat import _tensors
from tsharded.shards.origin import origin
from tsharded_kernels.optim.grad_norm import Squares

Batches = Sequence[tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]]  # Parameters, gradients.


class _Stretch:
    """Steps in a row in which the same parameters had gradients."""

    def __init__(self, batches: Batches, trail: list[Squares], device: torch.device) -> None:
        paths = {id(g): _path(p) for batch in batches for p, g in zip(*batch, strict=True)}
        self._paths = [[paths[id(grad)] for grad in each.grads] for each in trail]
        self._lengths = [each.lengths() for each in trail]
        self._sums = [torch.zeros_like(each.sums) for each in trail]
        self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        self._copied: Any = None

    def fits(self, trail: list[Squares]) -> bool:
        return [each.sums.shape for each in trail] == [kept.shape for kept in self._sums]

    def note(self, skip: torch.Tensor, trail: list[Squares]) -> None:
        self.skipped += skip.to(self.skipped.device)
        for kept, each in zip(self._sums, trail, strict=True):
            torch.where(skip.to(kept.device), each.sums, kept, out=kept)

    def end(self) -> None:
        """Have the count sent to the host, to be read once it is there."""
        if self.skipped.is_cuda:
            stream = torch.cuda.current_stream(self.skipped.device)
            self.skipped = self.skipped.to("cpu", non_blocking=True)
            self._copied = stream.record_event()

    def is_readable(self) -> bool:
        return self._copied is None or self._copied.query()

    def count(self) -> int:
        if self._copied is not None:
            self._copied.synchronize()
        has_value = _tensors.has_values(self.skipped)  # A dry run's has none.
        return int(self.skipped) if has_value else 0

    def culprits(self) -> list[str]:
        found = []
        for paths, lengths, sums in zip(self._paths, self._lengths, self._sums, strict=True):
            parts = zip(paths, sums.isfinite().cpu().split(lengths), strict=True)
            found += [path for path, finite in parts if not finite.all()]
        return found


class Skips:
    def __init__(self) -> None:
        self._params: list[int] = []  # Their ids. torch will not swap a weakly referred tensor.
        self._open: list[_Stretch] = []  # The last goes on. The others' counts are on their way.
        self._last_bad: list[_Stretch] = []  # Of those that have been read, one at most.
        self._earlier = 0  # The skips in the rest.

    def note(self, skip: torch.Tensor, batches: Batches, trail: list[Squares]) -> None:
        params = [id(param) for batch, _ in batches for param in batch]
        with torch.inference_mode(False):
            if not (self._open and self._params == params and self._open[-1].fits(trail)):
                self._end_stretch()
                self._params = params
                self._open.append(_Stretch(batches, trail, skip.device))
        self._open[-1].note(skip, trail)

    def read(self) -> tuple[int, list[str]]:
        """The count, and the culprits of the last skip on this rank. It waits for the device."""
        bad = [stretch for stretch in (*self._last_bad, *self._open) if stretch.count()]
        return self._earlier + _total(bad), bad[-1].culprits() if bad else []

    def _end_stretch(self) -> None:
        if self._open:
            self._open[-1].end()
        while self._open and self._open[0].is_readable():
            if (stretch := self._open.pop(0)).count():
                self._earlier += _total(self._last_bad)
                self._last_bad = [stretch]


def _path(param: torch.Tensor) -> str:
    source = origin(param)
    return source.path if source else f"(unsharded, of shape {list(param.shape)})"


def _total(stretches: Iterable[_Stretch]) -> int:
    return sum(stretch.count() for stretch in stretches)


_skips: WeakKeyDictionary[Optimizer, Skips] = WeakKeyDictionary()


def skips_of(optimizer: Optimizer) -> Skips:
    if optimizer not in _skips:
        _skips[optimizer] = Skips()
    return _skips[optimizer]
