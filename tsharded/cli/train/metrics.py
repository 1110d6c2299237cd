"""Shows a run's progress, and records it in metrics.jsonl."""

import json
import math
import os
import resource
from array import array
from importlib.util import find_spec
from typing import Any

import torch
from tqdm import tqdm

from tsharded.cli.errors import say, writing
from tsharded.cli.train.prepare import PreparedRun
from tsharded.cli.train.tensorboard_log import TensorBoardLogger
from tsharded.desync import report_progress


class MetricsLogger:
    """Only rank 0 calls its methods."""

    def __init__(self, run: PreparedRun, device: torch.device) -> None:
        self._run, self._path, self._device = run, run.dir.metrics, device
        self._board: TensorBoardLogger | None = None
        self._bar: tqdm[Any] | None = None
        self._losses = array("d")
        self._last: dict[str, Any] = {}
        self._last_start = 0

    def open(self, step: int, steps: int) -> dict[str, Any]:
        """Cut the file back to `step`, and return that step's record if it is there."""
        self.close()
        self._losses, self._last = array("d"), {}
        with writing(self._path), self._path.open("a+b") as file:
            start = end = file.seek(0)
            for line in file:
                if record := _parse(line):
                    if record["step"] > step:
                        break
                    self._remember(record, start)
                    end = start + len(line)
                start += len(line)
                report_progress()
            file.truncate(end)
        if self._run.options.tensorboard:
            with writing(self._run.dir.tensorboard):
                self._board = TensorBoardLogger(self._run.dir.tensorboard, step)
        self._bar = tqdm(initial=step, total=steps, unit="step", dynamic_ncols=True)
        return self._last if self._last.get("step") == step else {}

    def step(
        self, step: int, values: dict[str, float], tokens_per_second: float, stats: Any
    ) -> None:
        memory = self._peak_memory()
        costs = {"tokens_per_second": round(tokens_per_second, 1), "peak_memory_bytes": memory}
        self._write({"step": step} | _finite(values) | costs | ({"stats": stats} if stats else {}))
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
        """Makes sure that a checkpoint's steps outlast a power cut, as it does."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._board is not None:
            self._board.close()

    def draw(self, title: str, rollbacks: list[int]) -> None:
        """A picture that cannot be made is no reason for a run to fail."""
        path = self._run.dir.picture
        if not self._losses:
            return
        if find_spec("matplotlib") is None:
            return say(f"{path} needs matplotlib. Install it with `pip install matplotlib`.")
        from tsharded.cli.train.plot import draw

        try:
            with self._path.open("rb") as file:
                draw(path, title, filter(None, map(_parse, file)), rollbacks)
        except OSError as error:
            say(f"Cannot write {path}: {error.strerror}.")

    def summary(self) -> str:
        count = max(1, len(self._losses) // 4)
        first, last = (sum(part) / count for part in (self._losses[:count], self._losses[-count:]))
        steps = "step" if count == 1 else f"{count} steps"
        text = f"Loss: {first:.3f} over the first {steps}, {last:.3f} over the last."
        if (held_out := self._last.get("eval_loss")) is not None:
            text += f" Held-out loss: {held_out:.3f}."
        return text

    def _write(self, record: dict[str, Any]) -> None:
        with writing(self._path), self._path.open("ab") as file:
            self._remember(record, file.tell())
            file.write(json.dumps(record).encode() + b"\n")
        if self._board is not None:
            with writing(self._run.dir.tensorboard):
                self._board.write(record["step"], {k: v for k, v in record.items() if k != "step"})

    def _remember(self, record: dict[str, Any], start: int) -> None:
        self._last, self._last_start = record, start
        self._losses.append(math.nan if record["loss"] is None else record["loss"])

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _finite(values: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
        whole = isinstance(record["step"], int) and isinstance(record["loss"], float | int | None)
    except (ValueError, TypeError, KeyError):
        return None
    return record if whole and line.endswith(b"\n") else None
