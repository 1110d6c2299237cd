"""Finds the records in a stream of JSON text, holding one at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tsharded.cli.data.encoding import MARK
from tsharded.cli.errors import UserError

MAX_RECORD = 64_000_000  # Characters.
FIELDS = ("text", "messages")

_SPACE = re.compile(rf"[\s{MARK}]*")
_OPENING = re.compile(r'\s*(?:\[\s*)?(?=\{\s*["}])')
_decode = json.JSONDecoder().raw_decode


def starts_with_record(head: str, whole: bool) -> bool:
    """Whether a file that begins with `head`, or is just that if `whole`, is JSON and not prose."""
    if not (opening := _OPENING.match(head)):
        return False
    try:
        record, end = _decode(head, opening.end())
    except (ValueError, RecursionError) as error:
        return not whole and _needs_more(error)
    fills_a_line = head[:end].strip() == head.lstrip().partition("\n")[0].rstrip()
    return fills_a_line or any(field in record for field in FIELDS)


def read_records(path: Path, chunks: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Each record and its place. They stand one to a line, spread over lines, or in arrays."""
    cursor = _Cursor(chunks)
    while first := cursor.peek():
        if first != "[":
            where = f"{path}, line {cursor.line}"
            yield where, cursor.value(where)
            continue
        cursor.skip()
        item = 0
        while cursor.peek() != "]":
            if item and cursor.peek() == ",":
                cursor.skip()
            elif item and cursor.peek():
                raise UserError(
                    f"{path}, line {cursor.line}: this is not valid JSON. Put a comma or a ] after "
                    f"item {item}."
                )
            if not cursor.peek():
                raise UserError(
                    f"{path}, line {cursor.line}: the file ends inside an array, after item "
                    f"{item}. Check that it was copied whole."
                )
            item += 1
            where = f"{path}, line {cursor.line}, item {item}"
            yield where, cursor.value(where)
        cursor.skip()


class _Cursor:
    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._at = chunks, "", 0
        self.line = 1

    def peek(self) -> str:
        """Move to the next character that is not a space and return it, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._move(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def value(self, where: str) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if _needs_more(error):
                    _check_size(len(self._text) - self._at, where)
                    if self._read_more():
                        continue
                raise UserError(
                    f"{where}: this record is not valid JSON ({self._explain(error)}). Write one "
                    'object to a line, such as {"text": "..."}.'
                ) from error
            _check_size(end - self._at, where)
            self._move(end)
            return value

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long record is parsed only a few times."""
        parts = [self._text[self._at :]]
        wanted = min(len(parts[0]), MAX_RECORD - len(parts[0]))
        for chunk in self._chunks:
            parts.append(chunk)
            if (wanted := wanted - len(chunk)) < 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _explain(self, error: Exception) -> str:
        if not isinstance(error, json.JSONDecodeError):
            return str(error)
        start = len(error.doc) - len(self._text) + self._at
        line = self.line + error.doc.count("\n", start, error.pos)
        near = error.doc[max(start, error.pos - 20) : error.pos + 20]
        return f"{error.msg.removesuffix(' at')} on line {line}, near {near!r}"


def _needs_more(error: Exception) -> bool:
    """Whether the text may only have ended too soon, perhaps inside a word or an escape."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or error.pos > len(error.doc) - 16
    )


def _check_size(size: int, where: str) -> None:
    if size > MAX_RECORD:
        raise UserError(
            f"{where}: this record has more than {MAX_RECORD:,} characters. Split it into several, "
            "or save its text as a text file, which may have any size."
        )
