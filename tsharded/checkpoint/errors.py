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
    """Blame `file` for whatever its contents provoke. A failure of the machine is not damage."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise damaged(file, f"is not valid ({type(error).__name__}: {error})") from error


def check_fit(problems: Sequence[str], what: str, advice: str) -> None:
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(
            f"the checkpoint does not fit the {what}, and nothing was loaded: "
            f"{'; '.join(problems[:5])}{more}. {advice}"
        )
