"""Lists the data files of a folder, also of one that `datasets` wrote with `save_to_disk`."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tsharded.cli.data.reading.splits import Selection, choose_files, choose_split
from tsharded.cli.errors import UserError, first_line


def files_in_folder(selection: Selection) -> list[Path]:
    folder = Path(selection.name)
    try:
        saved = _saved_splits(folder)
        if saved and selection.configuration is None:
            names = choose_split(selection, saved)
        else:
            names = choose_files(selection, list(_walk(folder)), _configurations(folder))
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}.") from error
    return [folder / name for name in names]


def _walk(folder: Path) -> Iterator[str]:
    """The files below `folder`, by their paths within it. Links are followed, each folder once."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(parent)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if here.resolve() in seen:
            folders.clear()
            continue
        seen.add(here.resolve())
        for name in _saved_files(here) or files:
            yield str((here / name).relative_to(folder))


def _saved_splits(folder: Path) -> dict[str, list[str]]:
    """The files of each split, if `save_to_disk` has written this folder."""
    if not (folder / "dataset_dict.json").exists():
        files = _saved_files(folder)
        return {"train": files} if files else {}
    return {
        split: [f"{split}/{name}" for name in _saved_files(folder / split)]
        for split in _listed(folder / "dataset_dict.json", "splits")
    }


def _saved_files(folder: Path) -> list[str]:
    """The Arrow files that `save_to_disk` listed. Others beside them are caches of `map`."""
    if not ((folder / "state.json").exists() and (folder / "dataset_info.json").exists()):
        return []
    return _listed(folder / "state.json", "_data_files", "filename")


def _listed(file: Path, key: str, field: str | None = None) -> list[str]:
    try:
        return [str(each[field] if field else each) for each in json.loads(file.read_bytes())[key]]
    except (ValueError, TypeError, LookupError) as error:
        raise UserError(f"{file} is damaged ({first_line(error)}). Save the data again.") from error


def _configurations(folder: Path) -> Any:
    """The configurations in the dataset card of a folder that was downloaded from the hub."""
    from huggingface_hub.repocard import metadata_load
    from yaml import YAMLError

    try:
        return (metadata_load(folder / "README.md") or {}).get("configs")
    except (FileNotFoundError, ValueError, YAMLError):  # Any other README is no dataset card.
        return None
