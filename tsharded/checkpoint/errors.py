"""What can be wrong with a checkpoint."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


class DamagedCheckpoint(OSError):
    """A file of a checkpoint is missing, cut short, altered or unsafe to read."""


def damaged(file: Path, problem: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"{file} {problem}. The checkpoint is damaged or incomplete: load an earlier one, or copy "
        "this one again."
    )


@contextmanager
def parsing(file: Path) -> Iterator[None]:
    """Report any error in the block as damage to `file`, except a failure of the disk or memory."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise damaged(file, f"is not valid ({type(error).__name__}: {error})") from error


def summarize(problems: Sequence[str]) -> str:
    """The first five problems, and how many more there are."""
    more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
    return "; ".join(problems[:5]) + more


def check_fit(problems: Sequence[str], what: str, advice: str) -> None:
    """Raise if there are `problems`. `what` is "model" or "optimizer"."""
    if problems:
        raise ValueError(
            f"the checkpoint does not fit the {what}, and nothing was loaded: "
            f"{summarize(problems)}. {advice}"
        )
