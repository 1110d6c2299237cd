"""Steps that all ranks take together, so that one rank's error is raised on every rank."""

import atexit
import pickle
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from tsharded.checkpoint.errors import DamagedCheckpoint
from tsharded.crowd import Crowd

T = TypeVar("T")

_PATIENCE = timedelta(hours=1)  # For the slowest rank's disk. A rank that dies is noticed at once.

_side_groups: WeakKeyDictionary[dist.ProcessGroup, Any] = WeakKeyDictionary()
atexit.register(_side_groups.clear)  # gloo's threads can abort a process that exits under them.


@dataclass(frozen=True)
class Team:
    rank: int
    exchange: Callable[[Any], list[Any]]

    def share(self, step: Callable[[], T]) -> list[T]:
        """Every rank's result of `step`. If any fails, all raise the first one's error."""
        result, error = None, None
        try:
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


def team_of(ranks: Crowd) -> Team:
    return Team(ranks.rank, ranks.exchange)


def side_team_of(ranks: Crowd) -> Team:
    """The same ranks over a gloo group of their own, for a thread that runs beside training.

    torch is not told of the group. So ranks outside the mesh need not help to make it, and a save
    outlives the `destroy_process_group` at the end of a script.
    """
    if ranks.alone:
        return team_of(ranks)
    groups, key = _side_groups.setdefault(ranks.axes[-1].group, {}), tuple(ranks.members())
    if key not in groups:
        prefix = ranks.exchange(f"tsharded-{secrets.token_hex(8)}")[0]
        store = dist.PrefixStore(prefix, ranks.store())
        groups[key] = dist.ProcessGroupGloo(store, ranks.rank, ranks.world, _PATIENCE)
    return Team(ranks.rank, partial(_exchange, groups[key]))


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
