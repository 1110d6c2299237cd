"""Reads JSON records, whether they stand one to a line, are spread over lines, or are in arrays.

Two libraries share the work. ijson follows the stream, checks its grammar and says when a record is
complete. Python's `json` then reads that record, because ijson's own values are not as written: it
respells 1e5, turns half a surrogate pair into "?", and refuses the NaN that Python programs write.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tsharded.cli.data.reading import items
from tsharded.cli.data.reading.items import Record, WrittenFloat, too_long
from tsharded.cli.data.reading.text import BYTE_ORDER_MARK
from tsharded.cli.errors import UserError, first_line

DECODER = json.JSONDecoder(parse_float=WrittenFloat, parse_constant=WrittenFloat)

_ADVICE = 'Write one object to a line, such as {"text": "..."}.'
_BETWEEN_RECORDS = re.compile(rf"[\s{BYTE_ORDER_MARK},\[\]]*")
_UNUSUAL_SPACE = re.compile(rf"[^\S \n]|{BYTE_ORDER_MARK}")
# An integer that is too long for Python makes ijson 3.6 crash the process.
_LONG_NUMBER = re.compile("[0-9][0-9]{8,}")
_STAND_INS = {"NaN": "0", "Infinity": "0", r"\ud": r"\u0", r"\uD": r"\u0"}


def read_json(name: str, chunks: Iterator[str]) -> Iterator[Record]:
    import ijson

    unread = _Unread(name)
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    parser.send(b"[]")  # Otherwise an empty file would count as one that breaks off.
    try:
        for piece in unread.pieces(chunks):
            parser.send(_in_strict_json(piece))
            yield from unread.records(events)
        parser.close()
    except ijson.JSONError as error:
        yield from unread.records(events)
        raise unread.invalid(error) from error
    yield from unread.records(events)


def _in_strict_json(piece: str) -> bytes:
    """The text for ijson, with stand-ins for what it refuses. Its values are not used."""
    for refused, stand_in in _STAND_INS.items():
        piece = piece.replace(refused, stand_in)
    piece = _LONG_NUMBER.sub("1111", piece)
    return _UNUSUAL_SPACE.sub(" ", piece).encode()


class _Unread:
    """The text after the last record that has been read, and its place in the file."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._text = ""
        self._start = 0
        self._line = 1  # At `_start`.
        self._item: int | None = None  # The next record's number, if it is in an array.
        self._depth = 0  # Within the next record.

    def pieces(self, chunks: Iterator[str]) -> Iterator[str]:
        """Take in the chunks, and yield them cut after a brace, so that no word is cut in two."""
        waiting = ""
        for chunk in chunks:
            self._text = self._text[self._start :] + chunk
            self._start = 0
            before, brace, waiting = (waiting + chunk).rpartition("}")
            if brace:
                yield before + brace
            self._skip_to_record()
            if len(self._text) - self._start > items.MAX_RECORD:
                raise too_long(self._where())
        if waiting:
            yield waiting

    def records(self, events: list[tuple[str, Any]]) -> Iterator[Record]:
        """Yield the records that ijson's `events` complete, and empty that list."""
        for event, _ in events:
            if event == "start_map" or (event == "start_array" and self._depth):
                self._depth += 1
                if self._depth > items.MAX_NESTING:
                    raise self._refused(f"is nested more than {items.MAX_NESTING} deep")
            elif not self._depth:
                self._follow_array(event)
            elif event in ("end_map", "end_array"):
                self._depth -= 1
                if not self._depth:
                    yield self._take()
        events.clear()

    def invalid(self, error: Exception) -> UserError:
        """Explain ijson's `error`, which has no line. Within a record, `json` finds the place."""
        self._skip_to_record()
        if self._start == len(self._text) and self._item is not None:
            return UserError(
                f"{self._name}, line {self._line}: the array breaks off after item "
                f"{self._item - 1}. Check that the file was copied whole, and that it ends with a "
                "] that follows no comma."
            )
        if self._start < len(self._text):
            self._take()
        cause = first_line(error).partition(": ")[2] or first_line(error)
        return UserError(f"{self._name}, line {self._line}: this is not valid JSON ({cause}).")

    def _follow_array(self, event: str) -> None:
        if event == "start_array" and self._item is None:
            self._item = 1
        elif event == "end_array":
            self._item = None
        else:
            raise self._refused("is not an object")

    def _take(self) -> Record:
        self._skip_to_record()
        where = self._where()
        try:
            fields, end = DECODER.raw_decode(self._text, self._start)
        except json.JSONDecodeError as error:
            line = self._line + self._text.count("\n", self._start, error.pos)
            near = self._text[max(self._start, error.pos - 20) : error.pos + 20]
            cause = f"{error.msg.removesuffix(' at')} on line {line}, near {near!r}"
            raise self._refused(f"is not valid JSON ({cause})") from error
        except (ValueError, RecursionError) as error:  # Such as an integer of 5,000 digits.
            raise self._refused(f"is not valid JSON ({first_line(error)})") from error
        if end - self._start > items.MAX_RECORD:
            raise too_long(where)
        self._move(end)
        if self._item is not None:
            self._item += 1
        return Record(where, fields)

    def _skip_to_record(self) -> None:
        between = _BETWEEN_RECORDS.match(self._text, self._start)
        assert between
        self._move(between.end())

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._start, to)
        self._start = to

    def _where(self) -> str:
        line = f"{self._name}, line {self._line}"
        return line if self._item is None else f"{line}, item {self._item}"

    def _refused(self, problem: str) -> UserError:
        self._skip_to_record()
        return UserError(f"{self._where()}: this record {problem}. {_ADVICE}")
