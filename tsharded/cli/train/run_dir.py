"""A run's folder: what is in it, and the lock that keeps a second run out."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tsharded import files
from tsharded.cli.errors import UserError, say, writing

FORMAT = 2  # Format 1 has fewer settings, and reads data in another way: see data/format_1.py.
LOCK_PATIENCE = 5.0  # Seconds. The ranks of a launcher that was just killed need a moment to end.

_CHECKPOINT_NAME = re.compile("step-(0|[1-9][0-9]*)")


@dataclass(frozen=True)
class RunDir:
    path: Path

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def diverged(self) -> Path:
        """The checkpoint of the step at which the run last failed. `--resume` never takes it."""
        return self.checkpoints / "diverged"

    @property
    def picture(self) -> Path:
        return self.path / "run.png"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def _rollbacks(self) -> Path:
        return self.path / "rollbacks.json"

    @property
    def scratch(self) -> Path:
        """Holds nothing that cannot be made again."""
        return self.path / ".scratch"

    @property
    def _record(self) -> Path:
        return self.path / "tsharded.json"

    @property
    def _lock(self) -> Path:
        return self.path / ".tsharded.lock"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def saved_steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        matches = [
            _CHECKPOINT_NAME.fullmatch(path.name) for path in self.checkpoints.glob("step-*")
        ]
        return sorted(int(match[1]) for match in matches if match)

    def has_work(self) -> bool:
        """Whether the folder holds more than a run leaves before its first step."""
        ours = {self.scratch, self._lock, self._record}
        if self._record.exists() and self.metrics.exists() and not self.metrics.stat().st_size:
            ours.add(self.metrics)
        return any(path not in ours for path in self.path.iterdir())

    def read_record(self) -> dict[str, Any]:
        """Return the run's `settings`, and the step whose model was `exported`, or 0."""
        try:
            record = json.loads(self._record.read_bytes())
            if record["format"] not in (1, FORMAT):
                raise UserError(f"{self._record} is from a newer tsharded. Upgrade to resume it.")
            return {"settings": dict(record["settings"]), "exported": int(record["exported"])}
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UserError(
                f"{self._record} is damaged ({error}). Restore it, or choose another --out."
            ) from error

    def write_record(self, settings: dict[str, Any], exported: int) -> None:
        self._write(self._record, {"format": FORMAT, "settings": settings, "exported": exported})

    def was_started_by(self, launchers: Sequence[str]) -> bool:
        """Whether one of `launchers` was the last to start this run."""
        with suppress(UserError, KeyError):  # There is no record, or it is damaged.
            last_launchers = self.read_record()["settings"]["launchers"]
            return any(launcher in launchers for launcher in last_launchers)
        return False

    def read_rollbacks(self) -> list[dict[str, Any]]:
        if not self._rollbacks.exists():
            return []
        try:
            return [_checked_rollback(each) for each in json.loads(self._rollbacks.read_bytes())]
        except (OSError, ValueError, TypeError, LookupError) as error:
            raise UserError(
                f"{self._rollbacks} is damaged ({error}). Restore it, or remove it to skip nothing."
            ) from error

    def write_rollbacks(self, rollbacks: list[dict[str, Any]]) -> None:
        self._write(self._rollbacks, rollbacks)

    def remove_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _write(self, path: Path, record: Any) -> None:
        text = json.dumps(record, indent=2) + "\n"
        with writing(path):
            self.scratch.mkdir(exist_ok=True)
            files.atomic_write(path, text.encode(), draft=self.scratch / path.name)

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Keep other runs out. If this one takes no step, it leaves nothing behind.

        The lock is exclusive while the folder is checked. It then becomes shared, so that the ranks
        can hold it too, and a second run cannot get its exclusive lock while any of them lives.
        """
        try:
            existed = self.path.exists()
            if existed and not self._lock.exists():
                self._check(resume)  # Puts no lock file into somebody else's folder.
            files.make_folder(self.path)
            lock = self._lock.open("a+b")
        except OSError as error:
            raise UserError(
                f"cannot use {self.path}: {error.strerror}. Choose another --out."
            ) from error
        with lock:
            self._take(lock, shared=False)
            self._check(resume)
            self._take(lock, shared=True)
            try:
                yield
            finally:
                with suppress(OSError):
                    self._clear_if_unused(existed)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Join the launcher's claim, so that it lasts as long as any rank does."""
        with self._lock.open("a+b") as lock:
            with suppress(OSError):
                files.lock(lock.fileno(), shared=True)
            yield

    def _check(self, resume: bool) -> None:
        """Raise unless the folder is unused, or holds a run that is to be resumed."""
        if self.path.is_dir() and not self.has_work():
            return
        if not self._record.exists():
            no_run = ", and it holds no run that can be resumed" if resume else ""
            raise UserError(
                f"{self.path} exists and is not an empty folder{no_run}. Choose another --out."
            )
        if not resume:
            raise UserError(
                f"{self.path} holds another run. Add --resume to continue it, or choose another "
                "--out."
            )

    def _take(self, lock: IO[bytes], shared: bool) -> None:
        try:
            files.lock(lock.fileno(), shared=shared, patience=LOCK_PATIENCE)
        except files.Locked:
            raise UserError(
                f"another run is using {self.path}. Wait for it to end, or choose another --out."
            ) from None
        except OSError as error:
            if not shared:  # The exclusive lock is tried first, and one warning is enough.
                say(f"{self.path} cannot be locked ({error.strerror}). Start no second run.")

    def _clear_if_unused(self, existed: bool) -> None:
        if self.has_work():
            return
        self.remove_scratch()
        for file in (self.metrics, self._record, self._lock):
            file.unlink(missing_ok=True)
        if not existed:
            self.path.rmdir()


def _checked_rollback(rollback: dict[str, Any]) -> dict[str, Any]:
    """Return a rollback's record with its steps as integers, or raise if they are not."""
    skipped = rollback["skipped"]
    return rollback | {"to": int(rollback["to"]), "skipped": [int(skipped[0]), int(skipped[1])]}
