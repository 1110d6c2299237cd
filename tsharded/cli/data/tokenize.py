"""Tokenizes documents of any length in bounded memory."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tsharded.cli.data.chat import Chat
from tsharded.cli.data.documents import Document

# In characters. A tokenizer needs some hundred bytes for each, so a long text goes in pieces.
PIECE = 2**15
CONTEXT = 256
_BATCH = 2**19
_WORD_END = re.compile(r"(?<=\S)\s")


class _Piece(NamedTuple):
    text: str
    known: Sequence[int]  # The tokens of the start of `text`, which repeats the piece before.
    before: Sequence[int]
    after: Sequence[int] | None  # None unless it ends a document.


def tokenize(documents: Iterable[Document], tokenizer: Any) -> Iterator[list[int]]:
    """The tokens of all documents, each closed by one end-of-text token, in runs of any length."""
    end, last = tokenizer.eos_token_id, None
    for pieces in _batched(_pieces(documents, tokenizer)):
        run: list[int] = []
        for piece, ids in zip(pieces, _encode(tokenizer, [p.text for p in pieces]), strict=True):
            # Some tokenizers add a first token that the text already has.
            before = [] if ids[: len(piece.before)] == piece.before else piece.before
            run += [*before, *ids[len(piece.known) :], *(piece.after or ())]
            last = run[-1] if run else last
            if piece.after is not None and end is not None and last != end:
                run.append(last := end)
        yield run


def _pieces(documents: Iterable[Document], tokenizer: Any) -> Iterator[_Piece]:
    frame = _special_tokens(tokenizer)
    for document in documents:
        before: Sequence[int]
        after: Sequence[int] | None
        before, after = frame
        if not isinstance(document, Chat):
            chunks = document
        elif not tokenizer.chat_template:
            chunks = [document.plain()]
        else:
            chunks = [text := document.templated(tokenizer)]
            closed = tokenizer.eos_token and text.rstrip().endswith(tokenizer.eos_token)
            before, after = [], None if closed else []
        # Where the cuts fall depends on the text alone, not on the chunks that it came in.
        text, start = "", 0
        known: list[int] = []
        for chunk in chunks:
            text, start = text[start:] + chunk, 0
            while len(text) - start > PIECE + CONTEXT:
                cut, context = _cut(text, start + PIECE, tokenizer)
                yield _Piece(text[start:cut], known, before, None)
                start, known, before = cut - CONTEXT * bool(context), context, []
        yield _Piece(text[start:], known, before, after)


def _cut(text: str, limit: int, tokenizer: Any) -> tuple[int, list[int]]:
    """A place up to `limit` that no token crosses, and the tokens of the context before it.

    The next piece starts with that context, since a tokenizer treats the start of a text specially.
    """
    words = [match.start() for match in _WORD_END.finditer(text, limit - PIECE // 8, limit)]
    for cut in itertools.chain(words[:-9:-1], range(limit, limit - 32, -1)):
        start = cut - CONTEXT
        context, both = _encode(tokenizer, [text[start:cut], text[start : cut + CONTEXT]])
        if context and both[: len(context)] == context:
            return cut, context
    return limit, []


def _batched(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece.text) + 64) >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after every text."""
    sample = "Some text."
    framed, (bare,) = tokenizer(sample)["input_ids"], _encode(tokenizer, [sample])
    start = next(at for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    return tokenizer(texts, **options)["input_ids"]
