"""Finds the files behind a name: a file, a pipe, a folder or a dataset on the hub."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tsharded.cli.data.reading.folders import files_in_folder
from tsharded.cli.data.reading.formats import DATA_SUFFIXES, format_suffix, read_file
from tsharded.cli.data.reading.hub import files_on_hub
from tsharded.cli.data.reading.items import Record, Text
from tsharded.cli.data.reading.splits import Selection
from tsharded.cli.errors import UserError

_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)


def read(
    source: Path, *, is_held_out: bool = False, tables_as_text: bool = False
) -> Iterator[Record | Text]:
    """Yield all that `source` holds, in a fixed order and in bounded memory, or raise `UserError`.

    Args:
        source: A file, a pipe, a folder or a dataset on the hub. After the last two, `:SPLIT` or
            `:CONFIGURATION:SPLIT` chooses a part other than the default.
        is_held_out: The default is the validation or test split, and not the train split.
        tables_as_text: Read as prose what the first release read so, for the runs that it started:
            tables, and JSON without that suffix whose first record has other fields than it knew.
    """
    for path, name in _files(source, is_held_out):
        yield from read_file(path, name, tables_as_text)


def can_read_twice(source: Path) -> bool:
    """False for a pipe or a terminal, whose data is gone once it has been read."""
    return not (os.path.exists(source) and (source.is_fifo() or source.is_char_device()))  # noqa: PTH110


def _files(source: Path, is_held_out: bool) -> Iterable[tuple[Path, str]]:
    """Each file's path, and its name for messages. What is on disk comes before the hub."""
    # Unlike those of `Path`, these tests do not raise for a name that is too long or forbidden.
    exists = os.path.lexists
    is_folder = os.path.isdir
    selection = Selection(str(source)) if exists(source) else Selection.parse(str(source))
    selection = selection._replace(is_held_out=is_held_out)
    if is_folder(selection.name):
        return [(path, str(path)) for path in files_in_folder(selection)]
    if selection.split is not None and exists(selection.name):
        raise UserError(f"{selection.name} is a file, which has no splits. Leave out the colon.")
    # A name within a folder that is there, or with a suffix of data, is a mistyped file's.
    on_hub = _HUB_NAME.fullmatch(selection.name)
    if on_hub and not exists(on_hub[1]) and format_suffix(selection.name) not in DATA_SUFFIXES:
        return files_on_hub(selection)
    return [(source, str(source))]
