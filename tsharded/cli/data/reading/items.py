"""What the readers yield, and the limits that they share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tsharded.cli.errors import UserError

MAX_RECORD = 64_000_000  # Characters, of a JSON record or of a table's line or cell.
MAX_NESTING = 200  # Lists and objects within each other, in a JSON record.

# These names tell records from prose, and a table's header from a title. Any others are read too.
KNOWN_FIELDS = frozenset(
    {"text", "messages", "conversations", "conversation", "instruction", "input", "output"}
    | {"prompt", "completion", "response", "question", "answer", "system"}
)


@dataclass(frozen=True)
class Record:
    """A JSON object, or a row of a table.

    Attributes:
        where: The file and the place, such as "a.jsonl, line 7" or "a.csv, row 3".
        fields: Plain Python values. The `str` of a number is the number as it was written.
        from_table: Whether it is from a CSV or TSV file, where every value is a string.
    """

    where: str
    fields: dict[str, Any]
    from_table: bool = False


@dataclass(frozen=True)
class Text:
    """A file of prose. Its chunks must be read before the next item is asked for."""

    where: str
    chunks: Iterable[str]


class WrittenFloat(float):
    """A float whose `str` is its spelling in the file, so that an answer of 1.50 stays 1.50."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: this record has more than {MAX_RECORD:,} characters. Split it into several, or "
        "save its text as a text file, which may have any size."
    )
