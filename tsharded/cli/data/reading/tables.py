"""Reads CSV and TSV files as spreadsheets save them. Python's `csv` leaves every cell a string."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tsharded.cli.data.reading import items
from tsharded.cli.data.reading.items import KNOWN_FIELDS, Record, too_long
from tsharded.cli.errors import UserError

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel reads it, and hides it.
_LINES_TO_HEADER = 50
_MAX_HEADER = 2**16  # Characters.


class _Header(NamedTuple):
    line: int  # From 0.
    names: list[str]
    dialect: dict[str, Any]  # Keywords for `csv.reader`.

    @property
    def known(self) -> int:
        return sum(name.lower() in KNOWN_FIELDS for name in self.names)

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))


def starts_with_header(head: str, columns: int) -> bool:
    """Whether text of an unknown format is a table of `columns` or more columns, and not prose."""
    first = head[:_MAX_HEADER].partition("\n")[0]
    if _SEPARATOR_LINE.fullmatch(first):
        return True
    header = _as_header(0, first, _SEPARATORS)
    # "Answer, said he" and "Question" open a text, and "id,text" and "messages" a table.
    if header.filled == 1:
        return columns == 1 and header.names[0] in ("text", "messages", "conversations")
    return header.known > 1 or (header.known == 1 and not any(" " in n for n in header.names))


def read_table(name: str, chunks: Iterator[str]) -> Iterator[Record]:
    lines = _lines(name, chunks)
    top = list(itertools.islice(lines, _LINES_TO_HEADER))
    if top and top[0].startswith("```"):
        raise UserError(f"{name}, line 1: the table is in a Markdown code fence. Remove that.")
    separators = _SEPARATORS
    if top and (hint := _SEPARATOR_LINE.fullmatch(top[0])):
        separators = hint[1]
        del top[0]
    header = _find_header(top, separators)
    rows = _rows(name, itertools.chain(top[header.line :], lines), header)
    names: list[str] = []
    for where, cells in rows:
        if not names:
            names = _checked_names(where, cells)
        elif not _repeats_header(cells, names):
            yield Record(where, _fields(where, cells, names), from_table=True)


def _find_header(lines: Sequence[str], separators: str) -> _Header:
    """The first line, unless that is a title above one that has more of the known fields."""
    best = None
    above: list[str] = []
    for number, line in enumerate(lines):
        header = _as_header(number, line, separators)
        if line.startswith("# ") and not header.known:  # Details of an export.
            continue
        if best is None:
            best = header if header.filled else None
        elif header.known and (header.known, header.filled) > (best.known, best.filled):
            best = header if _is_title(above, header) else best
        if line.count('"') % 2:  # The next line is inside a cell.
            break
        above.append(line[:_MAX_HEADER])
    return best or _as_header(0, "", separators)


def _is_title(lines: list[str], header: _Header) -> bool:
    """Whether the `lines` above `header` are a title. If they are data, so is that line."""
    widths = [sum(map(bool, cells)) for cells in csv.reader(lines, **header.dialect)]
    return widths[-1] == 0 if header.filled == 1 else max(widths) < header.filled


def _as_header(number: int, line: str, separators: str) -> _Header:
    """Only the header is shown to the sniffer. Prose and JSON in the cells would mislead it."""
    line = line[:_MAX_HEADER].rstrip("\n")
    dialect: dict[str, Any]
    try:
        found = csv.Sniffer().sniff(line, separators)
        dialect = {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}
    except csv.Error:  # There is one column, so commas and semicolons belong to its values.
        dialect = {"delimiter": "\0"}
    cells = next(csv.reader([line], **dialect))
    return _Header(number, [cell.strip() for cell in cells], dialect)


def _lines(name: str, chunks: Iterator[str]) -> Iterator[str]:
    count = 0
    unfinished = ""
    for chunk in chunks:
        for line in io.StringIO(chunk):
            unfinished += line
            if len(unfinished) > items.MAX_RECORD:
                raise too_long(f"{name}, line {count + 1}")
            if line.endswith("\n"):
                count += 1
                yield unfinished
                unfinished = ""
    if unfinished:
        yield unfinished


def _rows(name: str, lines: Iterator[str], header: _Header) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not empty, numbered as a spreadsheet shows them."""
    csv.field_size_limit(items.MAX_RECORD)
    row = header.line + 1
    try:
        for cells in csv.reader(lines, strict=True, **header.dialect):
            if any(cell.strip() for cell in cells):
                yield f"{name}, row {row}", cells
            row += 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{name}, row {row}") from error
        raise UserError(
            f"{name}, row {row}: a cell starts with a quote, and does not end with one. Put the "
            'whole cell in quotes and double those within it, as in """Hello,"" she said".'
        ) from error


def _checked_names(where: str, cells: list[str]) -> list[str]:
    """The columns' names, up to the last one that has a name."""
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    name, count = Counter(filter(None, names)).most_common(1)[0]
    if count > 1:
        raise UserError(
            f"{where}: {count} columns are named {name[:80]!r}. The first row must give each "
            "column a name of its own."
        )
    return names


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """Files that were joined with `cat` have a header wherever one began."""
    if _SEPARATOR_LINE.fullmatch(",".join(cells)):
        return True
    return [cell.strip() for cell in cells[: len(names)]] == names


def _fields(where: str, cells: list[str], names: list[str]) -> dict[str, str]:
    if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
        raise UserError(
            f"{where}: this row has {len(cells)} cells, and the header {len(names)}. "
            "Put quotes around each cell that holds a separator or a line break, name every "
            f"column, and remove any rows above the header, taken to be {str(names)[:200]}."
        )
    # A column without a name, such as the index that pandas writes, is known by its number.
    columns = enumerate(zip(names, cells, strict=False), 1)
    return {name or f"column {n}": cell for n, (name, cell) in columns if name or cell}
