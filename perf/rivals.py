"""Finds the other libraries that the benchmarks compare with: installed, or carried as wheels."""

import zipfile
from importlib.util import find_spec
from pathlib import Path

from perf.journal import SKIPPED, failure
from perf.runner import ROOT
from perf.stage import Stage

WHEELS = ROOT / ".wheels"  # `make gpu-wheels` fills it.


def paths_for(
    stage: Stage, job: str, package: str | None, wheels: Path, scratch: Path
) -> list[Path] | None:
    """The `paths` of a job's package. If it cannot be had, the stage is told, and this is None."""
    try:
        return paths(package, wheels, scratch) if package else []
    except ModuleNotFoundError as error:
        stage.add({"job": job, "outcome": SKIPPED, "cause": str(error)})
    except ImportError as error:
        stage.add({"job": job} | failure(str(error)))
    return None


def paths(package: str, wheels: Path, scratch: Path) -> list[Path]:
    """The folders that a process needs on its path to import `package`.

    A wheel comes before an installed copy. It is unpacked into a folder of its own, because
    transformers imports torchao wherever it finds it: a broken one would fail every contender.
    """
    wheel = max(wheels.glob(f"{package}-*.whl"), default=None)
    if wheel is None:
        if find_spec(package) is None:
            raise ModuleNotFoundError(f"{package} is not installed, and has no wheel in {wheels}")
        return []
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch / package)
    except zipfile.BadZipFile as error:
        raise ImportError(f"{wheel} is broken ({error}). Run `make gpu-wheels` again.") from error
    return [scratch / package]
