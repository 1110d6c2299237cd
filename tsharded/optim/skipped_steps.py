"""Counts the steps that `AdamW` skips, and finds the parameters whose gradients were not finite.

The norm's kernel leaves a sum of squares for each block of each gradient. The device keeps those of
the last skipped step. So no gradient is read twice, and a step never waits to learn whether it was
skipped.
"""

from collections.abc import Sequence

import torch

from tsharded._compat import _tensors
from tsharded.shards.origin import origin
from tsharded_kernels.optim.grad_norm import Squares

Batches = Sequence[tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]]  # Parameters, gradients.


class _Series:
    """Consecutive steps in which the same parameters had gradients, so that their sums line up."""

    def __init__(self, batches: Batches, squares: list[Squares], device: torch.device) -> None:
        paths = {
            id(grad): _path(param)
            for params, grads in batches
            for param, grad in zip(params, grads, strict=True)
        }
        # These three have one item for each launch of the norm's kernel.
        self._paths = [[paths[id(grad)] for grad in launch.grads] for launch in squares]
        self._lengths = [launch.lengths() for launch in squares]
        self._sums = [torch.zeros_like(launch.sums) for launch in squares]
        self._skipped = torch.zeros((), dtype=torch.int64, device=device)
        self._copied: torch.Event | None = None

    def fits(self, squares: list[Squares]) -> bool:
        return [launch.sums.shape for launch in squares] == [kept.shape for kept in self._sums]

    def note(self, skip: torch.Tensor, squares: list[Squares]) -> None:
        """Count a step, and keep its sums, if the flag `skip` on the device is set."""
        self._skipped += skip.to(self._skipped.device)
        for kept, launch in zip(self._sums, squares, strict=True):
            torch.where(skip.to(kept.device), launch.sums, kept, out=kept)

    def end(self) -> None:
        """Start to copy the count to the host, without waiting for it."""
        if self._skipped.is_cuda:
            stream = torch.cuda.current_stream(self._skipped.device)
            self._skipped = self._skipped.to("cpu", non_blocking=True)
            self._copied = stream.record_event()

    def is_readable(self) -> bool:
        """After `end`, whether `count` would return without waiting."""
        return self._copied is None or self._copied.query()

    def count(self) -> int:
        if self._copied is not None:
            self._copied.synchronize()
        # A dry run on fake tensors has no count.
        return int(self._skipped) if _tensors.has_values(self._skipped) else 0

    def non_finite(self) -> list[str]:
        """List the parameters whose gradients were not finite in the last skipped step."""
        found = []
        for paths, lengths, sums in zip(self._paths, self._lengths, self._sums, strict=True):
            parts = zip(paths, sums.isfinite().cpu().split(lengths), strict=True)
            found += [path for path, finite in parts if not finite.all()]
        return found


class SkippedSteps:
    """One optimizer's record of skipped steps."""

    def __init__(self) -> None:
        # Those of the current series. They are ids because `torch.utils.swap_tensors`, which
        # replaces a master's shard, refuses a tensor that has a weak reference.
        self._param_ids: list[int] = []
        # The last of these is the current series. The others' counts are on their way to the host.
        self._unread: list[_Series] = []
        self._last_with_skips: _Series | None = None  # Among those that have been read.
        self._count_read = 0  # The skips in all that have been read.

    def note(self, skip: torch.Tensor, batches: Batches, squares: list[Squares]) -> None:
        """Record a step. `skip` is its flag on the device, and `squares` come from its norm."""
        param_ids = [id(param) for params, _ in batches for param in params]
        continues = self._unread and self._param_ids == param_ids and self._unread[-1].fits(squares)
        if not continues:
            with torch.inference_mode(False):
                self._end_series()
                self._param_ids = param_ids
                self._unread.append(_Series(batches, squares, skip.device))
        self._unread[-1].note(skip, squares)

    def read(self) -> tuple[int, list[str]]:
        """Return the count, and this rank's non-finite parameters in the last skipped step.

        This waits for the device.
        """
        total = self._count_read
        last = self._last_with_skips
        for series in self._unread:
            count = series.count()
            if count:
                total += count
                last = series
        return total, [] if last is None else last.non_finite()

    def _end_series(self) -> None:
        """End the current series, and read the counts that have reached the host."""
        if self._unread:
            self._unread[-1].end()
        while self._unread and self._unread[0].is_readable():
            series = self._unread.pop(0)
            count = series.count()
            if count:
                self._count_read += count
                self._last_with_skips = series


def _path(param: torch.Tensor) -> str:
    source = origin(param)
    return source.path if source else f"(unsharded, of shape {list(param.shape)})"
