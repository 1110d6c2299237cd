"""Reads the user's data as a stream of documents."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tsharded.cli.data.examples import Conversation, Example
from tsharded.cli.data.format_1 import Chat, meaning_in_format_1
from tsharded.cli.data.reading import Record, Text, can_read_twice, read
from tsharded.cli.data.records import Fields, meaning_of
from tsharded.cli.data.tally import Tally
from tsharded.cli.errors import UserError

# A text comes in chunks, which must be read before the next document is asked for.
Document = Iterable[str] | Example | Chat


@dataclass(frozen=True)
class Data:
    """Where some data is, and how to read it."""

    # With none, it is real text that every installation has: the topics of Python's `help()`.
    sources: Sequence[Path] | None
    fields: Mapping[str, str] = field(default_factory=dict)  # As `--fields` gives them.
    run_format: int = 2  # Of the run that the data was first read for. See format_1.py.
    is_held_out: bool = False


class Documents:
    """One pass over some data: a text file is one document, and so is each record."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._hash = hashlib.sha256()
        self.tally = Tally()

    @property
    def digest(self) -> str:
        """Of the documents that have been read, however their files were saved."""
        return self._hash.hexdigest()

    def __iter__(self) -> Iterator[Document]:
        if self._data.sources is None:
            from pydoc_data.topics import topics

            yield from (self._text([text]) for text in topics.values())
            return
        for source in self._data.sources:
            found = False
            for item in read(
                source,
                is_held_out=self._data.is_held_out,
                tables_as_text=self._data.run_format == 1,
            ):
                document = self._text(item.chunks) if isinstance(item, Text) else self._of(item)
                if document is not None:
                    found = True
                    yield document
            if not found:
                raise UserError(f"{source} holds no text to train on. Leave it out.")

    def _of(self, record: Record) -> Document | None:
        meaning: Example | Chat | str | None
        if self._data.run_format == 1:
            meaning = meaning_in_format_1(record.fields, record.where)
        else:
            fields = Fields(record.where, record.fields, self._data.fields)
            meaning = meaning_of(fields)
            self.tally.note_fields(fields.used, fields.unused())
        if meaning is None:
            self.tally.empty += 1
            return None
        if isinstance(meaning, str):
            _encoded(meaning, record.where)
            return self._text([meaning])
        # UTF-8 has neither this byte nor the one that marks the start of a text.
        self._hash.update(b"\xfe" + _encoded(meaning.as_json(), record.where))
        if isinstance(meaning, Chat):
            self.tally.texts += 1
        elif isinstance(meaning, Conversation):
            self.tally.conversations += 1
        else:
            self.tally.completions += 1
        return meaning

    def _text(self, chunks: Iterable[str]) -> Iterator[str]:
        self.tally.texts += 1
        self._hash.update(b"\xff")
        for chunk in chunks:
            self._hash.update(chunk.encode())
            yield chunk


def survey(data: Data) -> Documents | None:
    """Check the data, far sooner than tokenizing would, and return that finished pass over it.

    A pipe can be read only once. If there is one, the rest is checked, and the result is None.
    """
    sources = data.sources and list(filter(can_read_twice, data.sources))
    documents = Documents(replace(data, sources=sources))
    for document in documents:
        if not isinstance(document, Example | Chat):
            for _ in document:  # A text is checked and hashed as its chunks are read.
                pass
    return documents if sources == data.sources else None


def _encoded(text: str, where: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where}: this record has half of a surrogate pair, {text[error.start]!a}. Remove it."
        ) from None
