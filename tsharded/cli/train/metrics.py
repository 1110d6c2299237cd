"""Shows a run's progress, and records it in metrics.jsonl, TensorBoard and Weights & Biases."""

import json
import math
import os
import resource
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from tsharded.cli.errors import say, writing
from tsharded.cli.train.prepare import PreparedRun
from tsharded.cli.train.wandb_logger import WandbLogger
from tsharded.desync import report_progress


class MetricsLogger:
    """Writes one line of JSON, a *record*, for each step. Only rank 0 calls its methods."""

    def __init__(self, run: PreparedRun, device: torch.device) -> None:
        self._run = run
        self._path = run.dir.metrics
        self._device = device
        self._tensorboard: TensorBoardLogger | None = None
        self._wandb: WandbLogger | None = None
        self._bar: tqdm[Any] | None = None
        self._losses = array("d")
        self._last: dict[str, Any] = {}  # The last record.
        self._last_start = 0  # Its offset in the file.

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Wrap the whole run, on every rank. Slow uploads must not hold up the last save."""
        failed = True
        try:
            yield
            failed = False
        finally:
            if self._wandb is not None:
                self._wandb.finish(failed)

    def open(self, step: int, steps: int) -> dict[str, Any]:
        """Cut the file back to `step`, and return that step's record if it is there."""
        self.close()
        self._losses = array("d")
        self._last = {}
        with writing(self._path), self._path.open("a+b") as file:
            start = end = file.seek(0)
            for line in file:
                record = _parse(line)
                if record is not None:
                    if record["step"] > step:
                        break
                    self._remember(record, start)
                    end = start + len(line)
                start += len(line)
                report_progress()
            file.truncate(end)
        if self._run.options.tensorboard:
            with writing(self._run.dir.tensorboard):
                self._tensorboard = TensorBoardLogger(self._run.dir.tensorboard, step)
        if self._run.options.wandb is not None and self._wandb is None:
            self._wandb = WandbLogger(self._run.options, self._run.dir.path)
        self._bar = tqdm(initial=step, total=steps, unit="step", dynamic_ncols=True)
        return self._last if self._last.get("step") == step else {}

    def step(
        self,
        step: int,
        values: dict[str, float],
        tokens_per_second: float,
        stats: Mapping[str, Any] | None,
    ) -> None:
        """Write the step's record, and advance the progress bar."""
        memory = self._peak_memory()
        record: dict[str, Any] = {
            "step": step,
            **_finite(values),
            "tokens_per_second": round(tokens_per_second, 1),
            "peak_memory_bytes": memory,
        }
        if stats:
            record["stats"] = stats
        self._write(record)
        status = f"loss {values['loss']:.3f}, {tokens_per_second:,.0f} tokens/s"
        assert self._bar is not None
        self._bar.set_postfix_str(f"{status}, {memory / 2**30:.1f} GiB", refresh=False)
        self._bar.update()

    def amend(self, values: dict[str, float]) -> None:
        """Add to the last record."""
        self._losses.pop()
        with writing(self._path):
            os.truncate(self._path, self._last_start)
        self._write(self._last | _finite(values))

    def sync(self) -> None:
        """Flush the file to disk, so that no power cut leaves a checkpoint without its records."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._tensorboard is not None:
            self._tensorboard.close()

    def draw(self, title: str, rollbacks: list[int]) -> None:
        """Plot the records. A plot that cannot be made is no reason for a run to fail."""
        path = self._run.dir.picture
        if not self._losses:
            return
        if find_spec("matplotlib") is None:
            say(f"{path} needs matplotlib. Install it with `pip install matplotlib`.")
            return
        from tsharded.cli.train.plot import draw

        try:
            with self._path.open("rb") as file:
                draw(path, title, filter(None, map(_parse, file)), rollbacks)
        except OSError as error:
            say(f"Cannot write {path}: {error.strerror}.")

    def summary(self) -> str:
        """Compare the mean losses of the run's first and last quarter."""
        count = max(1, len(self._losses) // 4)
        first = sum(self._losses[:count]) / count
        last = sum(self._losses[-count:]) / count
        steps = "step" if count == 1 else f"{count} steps"
        text = f"Loss: {first:.3f} over the first {steps}, {last:.3f} over the last."
        held_out = self._last.get("eval_loss")
        if held_out is not None:
            text += f" Held-out loss: {held_out:.3f}."
        return text

    def _write(self, record: dict[str, Any]) -> None:
        with writing(self._path), self._path.open("ab") as file:
            self._remember(record, file.tell())
            file.write(json.dumps(record).encode() + b"\n")
        if self._tensorboard is not None:
            with writing(self._run.dir.tensorboard):
                self._tensorboard.write(record)
        if self._wandb is not None:
            self._wandb.write(dict(_numbers(record, prefix="")))

    def _remember(self, record: dict[str, Any], start: int) -> None:
        self._last = record
        self._last_start = start
        self._losses.append(math.nan if record["loss"] is None else record["loss"])

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class TensorBoardLogger:
    def __init__(self, folder: Path, step: int) -> None:
        """Log into `folder`, and drop what an earlier start logged there after `step`."""
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=step + 1)

    def write(self, record: dict[str, Any]) -> None:
        for name, value in _numbers(record, prefix=""):
            if name != "step":
                self._writer.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self._writer.close()


def _numbers(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    """The numbers in nested dicts, each with a name such as "stats/memory_bytes/shards"."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, value


def _finite(values: dict[str, float]) -> dict[str, float | None]:
    """`values` with None in place of NaN and infinity, which JSON lacks."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _parse(line: bytes) -> dict[str, Any] | None:
    """The line's record, or None if it is not one, as when a kill has cut it short."""
    try:
        record = json.loads(line)
        whole = isinstance(record["step"], int) and isinstance(record["loss"], float | int | None)
    except (ValueError, TypeError, KeyError):
        return None
    return record if whole and line.endswith(b"\n") else None
