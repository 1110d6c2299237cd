"""Steps that all ranks take together, so that one rank's error is raised on every rank."""

import atexit
import pickle
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from tsharded import desync
from tsharded.checkpoint.errors import DamagedCheckpoint
from tsharded.comm.mesh import ShardMesh

T = TypeVar("T")

# For one piece of a background save on the slowest disk. A rank that dies is noticed at once.
_PATIENCE = timedelta(hours=2)
_ROUNDS_IN_PATIENCE = 12

_side_groups: WeakKeyDictionary[dist.ProcessGroup, Any] = WeakKeyDictionary()
atexit.register(_side_groups.clear)  # gloo's threads can abort a process that exits under them.


@dataclass(frozen=True)
class Team:
    rank: int
    exchange: Callable[[Any], list[Any]]  # It waits for as long as some rank makes progress.
    report_progress: Callable[[], None] = desync.report_progress  # Call it during a long step.

    def share(self, step: Callable[[], T]) -> list[T]:
        """Every rank's result of `step`. If any fails, all raise the first one's error."""
        result, error = None, None
        try:
            with desync.slow_work():
                result = step()
        except Exception as caught:
            error = caught
        reports = self.exchange((result, None if error is None else _portable(error)))
        for rank, (_, failure) in enumerate(reports):
            if error is not None and rank == self.rank:
                raise error
            if failure is not None:
                failure.add_note(f"This happened on rank {rank}.")
                raise failure from error
        return [result for result, _ in reports]

    def run(self, step: Callable[[], T]) -> T:
        """As `share`, but the result stays on this rank."""
        results: list[T] = []
        self.share(lambda: results.append(step()))
        return results.pop()

    def first(self, step: Callable[[], T]) -> T:
        """Only the first rank takes the step. All get its result."""
        results: list[Any] = self.share(step if self.rank == 0 else lambda: None)
        return results[0]

    def folder(self, path: Any) -> Path:
        """The one folder that all ranks mean by `path`, safe from a later `chdir`."""
        folders = self.share(lambda: _resolve(path))
        for rank, folder in enumerate(folders):
            if folder != folders[0]:
                raise ValueError(
                    f"rank 0 was given the path {folders[0]}, but rank {rank} was given {folder}. "
                    "A checkpoint is one folder: pass the same path on every rank."
                )
        return folders[0]


def _resolve(path: Any) -> Path:
    if isinstance(path, str) and (not path or "://" in path):
        raise ValueError(f"the path {path!r} is not a folder on a mounted file system.")
    return Path(path).resolve()


def _portable(error: Exception) -> Exception:
    """A copy of `error` that is sure to survive pickling."""
    if isinstance(error, DamagedCheckpoint):
        return DamagedCheckpoint(str(error))
    if isinstance(error, OSError) and error.errno is not None:
        return OSError(error.errno, error.strerror, error.filename)
    kinds = (OSError, TypeError, ValueError, RuntimeError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), None)
    return kind(str(error)) if kind else RuntimeError(f"{type(error).__name__}: {error}")


def team_of(mesh: ShardMesh, caller: str) -> Team:
    """`caller` is the function of tsharded that errors will say a rank was in."""
    return Team(mesh.rank, partial(desync.gather_after_work, mesh, f"in tsharded.{caller}"))


def side_team_of(mesh: ShardMesh) -> Team:
    """The same ranks over a gloo group of their own, for a thread that runs beside training.

    torch is not told of the group. So ranks outside the mesh need not help to make it, and a save
    outlives the `destroy_process_group` at the end of a script.
    """
    if mesh.is_trivial:
        return team_of(mesh, "save")
    groups, key = _side_groups.setdefault(mesh.axes[-1].group, {}), tuple(mesh.members())
    if key not in groups:
        prefix = mesh.all_gather_object(f"tsharded-{secrets.token_hex(8)}")[0]
        store = dist.PrefixStore(prefix, mesh.store())
        groups[key] = dist.ProcessGroupGloo(store, mesh.rank, mesh.size, _PATIENCE)
    rounds = _Rounds(groups[key])
    return Team(mesh.rank, rounds.exchange, rounds.report_progress)


class _Rounds:
    """Exchanges that outlast the group's timeout for as long as every rank makes progress.

    A rank that is still working says so in an all-gather now and then. Those that have finished
    offer their value again in each, until all have.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._last_round = time.monotonic()

    def report_progress(self) -> None:
        desync.report_progress()
        if time.monotonic() - self._last_round > _PATIENCE.total_seconds() / _ROUNDS_IN_PATIENCE:
            self._round([])

    def exchange(self, value: Any) -> list[Any]:
        while True:
            offers = self._round([value])
            if all(offers):
                return [offer[0] for offer in offers]

    def _round(self, offer: list[Any]) -> list[list[Any]]:
        offers = _exchange(self._group, offer)
        self._last_round = time.monotonic()
        return offers


def _exchange(group: Any, value: Any) -> list[Any]:
    """`all_gather_object`, which takes only the groups that torch knows."""

    def gather(own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(group.size())]
        group.allgather([parts], [own]).wait()
        return parts

    data = pickle.dumps(value)
    longest = max(map(int, gather(torch.tensor([len(data)], device="cpu"))))
    padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
    return [pickle.loads(part.numpy().tobytes()) for part in gather(padded)]
