"""A run's folder: what is in it, and the lock that keeps a second run out."""

import errno
import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tsharded.cli.errors import UserError, say, writing

FORMAT = 1
LOCK_PATIENCE = 5.0  # Seconds. The ranks of a launcher that was just killed need a moment to end.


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
        """Those that have a checkpoint, oldest first."""
        names = (path.name for path in self.checkpoints.glob("step-*"))
        return sorted(int(name[5:]) for name in names if re.fullmatch("step-(0|[1-9][0-9]*)", name))

    def has_work(self) -> bool:
        """Whether it holds more than a run leaves before its first step."""
        ours = {self.scratch, self._lock, self._record}
        if self._record.exists() and self.metrics.exists() and not self.metrics.stat().st_size:
            ours.add(self.metrics)
        return any(entry not in ours for entry in self.path.iterdir())

    def read_record(self) -> dict[str, Any]:
        """The run's `settings`, and the step whose model was `exported`, or 0."""
        try:
            record = json.loads(self._record.read_bytes())
            if record["format"] != FORMAT:
                raise UserError(f"{self._record} is from a newer tsharded. Upgrade to resume it.")
            return {"settings": dict(record["settings"]), "exported": int(record["exported"])}
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UserError(
                f"{self._record} is damaged ({error}). Restore it, or choose another --out."
            ) from error

    def write_record(self, settings: dict[str, Any], exported: int) -> None:
        self._write(self._record, {"format": FORMAT, "settings": settings, "exported": exported})

    def was_started_by(self, launchers: Sequence[str]) -> bool:
        """Whether the run's last start was by one of them."""
        with suppress(UserError):
            return any(
                one in launchers for one in self.read_record()["settings"].get("launchers", ())
            )
        return False

    def read_rollbacks(self) -> list[dict[str, Any]]:
        if not self._rollbacks.exists():
            return []
        try:
            rollbacks = json.loads(self._rollbacks.read_bytes())
            return [
                each | {"to": int(each["to"]), "skipped": [int(each["skipped"][i]) for i in (0, 1)]}
                for each in rollbacks
            ]
        except (OSError, ValueError, TypeError, LookupError) as error:
            raise UserError(
                f"{self._rollbacks} is damaged ({error}). Restore it, or remove it to skip nothing."
            ) from error

    def write_rollbacks(self, rollbacks: list[dict[str, Any]]) -> None:
        self._write(self._rollbacks, rollbacks)

    def remove_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _write(self, path: Path, record: Any) -> None:
        partial = self.scratch / path.name
        with writing(path):
            self.scratch.mkdir(exist_ok=True)
            with partial.open("w", encoding="utf-8") as file:
                file.write(json.dumps(record, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Keep other runs out. If this one takes no step, it leaves nothing behind."""
        try:
            existed = self.path.exists()
            if existed and not self._lock.exists():
                self._check(resume)  # Puts no lock into somebody else's folder.
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock.open("a+b")
        except OSError as error:
            raise UserError(
                f"cannot use {self.path}: {error.strerror}. Choose another --out."
            ) from error
        with lock:
            self._take(lock, fcntl.LOCK_EX)
            self._check(resume)
            self._take(lock, fcntl.LOCK_SH)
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
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            yield

    def _check(self, resume: bool) -> None:
        if self.path.is_dir() and not self.has_work():
            return
        if not self._record.exists():
            and_so = ", and it holds no run that can be resumed" if resume else ""
            raise UserError(
                f"{self.path} exists and is not an empty folder{and_so}. Choose another --out."
            )
        if not resume:
            raise UserError(
                f"{self.path} holds another run. Add --resume to continue it, or choose another "
                "--out."
            )

    def _take(self, lock: IO[bytes], kind: int) -> None:
        deadline = time.monotonic() + LOCK_PATIENCE
        while time.monotonic() < deadline:
            try:
                fcntl.flock(lock, kind | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    time.sleep(0.05)
                    continue
                if kind == fcntl.LOCK_EX:
                    say(f"{self.path} cannot be locked ({error.strerror}). Start no second run.")
                return
            if os.fstat(lock.fileno()).st_nlink:  # Its last holder may have removed it.
                return
            break
        raise UserError(
            f"another run is using {self.path}. Wait for it to end, or choose another --out."
        )

    def _clear_if_unused(self, existed: bool) -> None:
        if self.has_work():
            return
        self.remove_scratch()
        for file in (self.metrics, self._record, self._lock):
            file.unlink(missing_ok=True)
        if not existed:
            self.path.rmdir()
