"""Copies a run's records to TensorBoard."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any


class TensorBoardLogger:
    def __init__(self, folder: Path, step: int) -> None:
        """What an earlier start logged after `step` is dropped."""
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=step + 1)

    def write(self, step: int, values: dict[str, Any]) -> None:
        for name, value in _numbers(values, ""):
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


def _numbers(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, value
