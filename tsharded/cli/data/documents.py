"""Reads the user's files as a stream of documents."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tsharded.cli.data.chat import Chat, as_chat
from tsharded.cli.data.encoding import read_text
from tsharded.cli.data.json_stream import read_records, starts_with_record
from tsharded.cli.errors import UserError

# A text comes in chunks, which must be read before the next document is asked for.
Document = Iterable[str] | Chat

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_HEAD = 2**16  # Characters from which to tell JSON from prose.


def read_documents(paths: Sequence[Path] | None) -> Iterator[Document]:
    """A text file is one document. A JSON file has one for each record.

    With no paths, they are real text that every installation has: the topics of Python's `help()`.
    """
    if paths is None:
        from pydoc_data.topics import topics

        yield from ([text] for text in topics.values())
        return
    for path in paths:
        found = False
        for document in _documents_in(path):
            found = True
            yield document
        if not found:
            raise UserError(f"{path} holds no text. Leave it out.")


def _documents_in(path: Path) -> Iterator[Document]:
    rest, head, whole = read_text(path), "", True
    for chunk in rest:
        head += chunk
        if len(head) >= _HEAD:
            whole = False
            break
    chunks = itertools.chain([head], rest)
    if path.suffix.lower() in _JSON_SUFFIXES or starts_with_record(head[:_HEAD], whole):
        for where, record in read_records(path, chunks):
            if document := _document_of(record, where):
                yield document
    elif head.strip() or not whole:
        yield chunks


def _document_of(record: Any, where: str) -> Document | None:
    if not isinstance(record, dict):
        problem = "is not an object"
    elif isinstance(text := record.get("text"), str) and text.strip():
        _check_unicode(text, where)
        return [text]
    elif record.get("messages") is not None:
        chat = as_chat(record, where)
        _check_unicode(chat.as_json(), where)
        return chat if chat.messages else None
    elif isinstance(text, str):
        return None
    elif "text" in record:
        problem = 'has a "text" that is not a string'
    elif "messages" in record:
        problem = 'has "messages" that are not a list'
    else:
        problem = f'has no "text" or "messages" field, only {json.dumps(list(record)[:8])[:200]}'
    raise UserError(
        f'{where}: this record {problem}. Each must be like {{"text": "..."}} or '
        '{"messages": [{"role": "user", "content": "..."}, ...]}.'
    )


def _check_unicode(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where}: this record has half of a surrogate pair, {text[error.start]!a}. Remove it."
        ) from None
