"""Chooses the files of one split, among those of a folder or of a dataset on the hub."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from tsharded.cli.data.reading.formats import DATA_SUFFIXES, format_suffix
from tsharded.cli.errors import UserError, say

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# What describes data, or what tools leave beside it.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)([._-].*)?|_success|~\$.*"
    r"|(dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)
_NAMES_SHOWN = 5


class Selection(NamedTuple):
    """What `NAME`, `NAME:SPLIT` or `NAME:CONFIGURATION:SPLIT` asks for."""

    name: str
    configuration: str | None = None
    split: str | None = None
    is_held_out: bool = False  # For evaluation, so that the default is not the train split.

    @classmethod
    def parse(cls, source: str) -> "Selection":
        name, *parts = source.rsplit(":", 2)
        split = parts.pop() if parts else None
        return cls(name, parts[0] if parts else None, split)


def choose_files(selection: Selection, names: Sequence[str], configurations: Any) -> list[str]:
    """Return those of the files `names` that are to be read, in order.

    `configurations` is the entry `configs` of a dataset card, if there is one.
    """
    names = sorted(filter(_may_be_data, names))
    if configurations or selection.configuration:
        try:
            splits = _declared_splits(selection, names, configurations or [])
        except (TypeError, LookupError, AttributeError) as error:
            raise UserError(
                f"the configs in {selection.name}/README.md are not as the hub defines them. Name "
                "the data files themselves."
            ) from error
    else:
        splits = _splits_by_name(_with_data_suffix(selection.name, names), selection.split)
    files = choose_split(selection, splits)
    if not files:
        raise UserError(
            f"{selection.name} has no data files. Their names end in {', '.join(DATA_SUFFIXES)}. "
            "Name any other file by itself."
        )
    return files


def choose_split(selection: Selection, splits: dict[str, list[str]]) -> list[str]:
    """The files of the split that was asked for, or of the only one, or of the usual one."""
    if selection.split is None and len(splits) == 1:
        return next(iter(splits.values()))
    split = selection.split or (_held_out_split(splits) if selection.is_held_out else "train")
    if split not in splits:
        prefix = ":".join(filter(None, [selection.name, selection.configuration]))
        raise UserError(
            f"{selection.name} has no split {split!r}, only {_some(list(splits))}. Choose one, as "
            f"in {prefix}:{next(iter(splits))}"
        )
    if selection.split is None:
        others = [name for files in splits.values() for name in files if name not in splits[split]]
        _say_once(f"Reading the {split} split of {selection.name}, and not {_some(others)}.")
    return splits[split]


def _held_out_split(splits: Iterable[str]) -> str:
    """The first split with a name such as "validation", or else one such as "test_sft"."""
    for kind in ("validation", "test"):
        for split in splits:
            if _split_named_in(split) == kind:
                return split
    return "validation"


def _split_named_in(name: str) -> str:
    words = re.findall("[a-z]+", name.lower())
    named = [_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD]
    return named[-1] if named else "train"


def _may_be_data(name: str) -> bool:
    parts = PurePosixPath(name).parts
    is_hidden = any(part.startswith((".", "__")) for part in parts)
    is_about_data = _NOT_DATA.fullmatch(parts[-1]) and format_suffix(name) in (
        *("", ".md", ".rst", ".txt", ".json", ".cff", ".xlsx"),
    )
    return not (is_hidden or is_about_data)


def _with_data_suffix(source: str, names: list[str]) -> list[str]:
    others = [name for name in names if format_suffix(name) not in DATA_SUFFIXES]
    if others:
        _say_once(f"In {source}, these have no suffix of data and are left out: {_some(others)}.")
    return [name for name in names if format_suffix(name) in DATA_SUFFIXES]


def _splits_by_name(names: list[str], asked: str | None) -> dict[str, list[str]]:
    """Sort files such as train.jsonl and test/part-1.csv into splits, by their names."""
    splits: dict[str, list[str]] = {}
    for name in names:
        splits.setdefault(_split_named_in(name), []).append(name)
    if asked in _SPLIT_OF_WORD and _SPLIT_OF_WORD[asked] in splits:  # Such as "dev" for dev.jsonl.
        splits[asked] = splits[_SPLIT_OF_WORD[asked]]
    return splits or {"train": []}


def _declared_splits(
    selection: Selection, names: list[str], configurations: list[dict[str, Any]]
) -> dict[str, list[str]]:
    configuration = _choose_configuration(selection, configurations)
    folder = PurePosixPath(configuration.get("data_dir") or "")

    def matching(patterns: str | list[str]) -> list[str]:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        return [name for name in names if any(_matches(name, folder / each) for each in patterns)]

    declared = configuration.get("data_files")
    if not declared:
        files = _with_data_suffix(selection.name, matching("**"))
        return _splits_by_name(files, selection.split)
    if isinstance(declared, list) and isinstance(declared[0], dict):
        return {str(each["split"]): matching(each["path"]) for each in declared}
    return {"train": matching(declared)}


def _matches(name: str, pattern: PurePosixPath) -> bool:
    """Match as the hub does, where only ** reaches into folders."""
    if "**" in str(pattern):
        return fnmatch.fnmatchcase(name, str(pattern).replace("**/", "*"))
    return PurePosixPath("/", name).match(f"/{pattern}")


def _choose_configuration(
    selection: Selection, configurations: list[dict[str, Any]]
) -> dict[str, Any]:
    by_name = {str(each["config_name"]): each for each in configurations}
    defaults = [name for name, each in by_name.items() if each.get("default") or len(by_name) == 1]
    name = selection.configuration or next(iter(defaults), "default")
    if name in by_name:
        return by_name[name]
    if not by_name:
        raise UserError(f"{selection.name} has no configurations. Leave out {name!r}.")
    raise UserError(
        f"{selection.name} has no configuration {name!r}, only {_some(list(by_name))}. Choose "
        f"one, as in {selection.name}:{next(iter(by_name))}:{selection.split or 'train'}"
    )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


_say_once = cache(say)  # Data is read twice.
