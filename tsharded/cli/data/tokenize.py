"""Tokenizes texts of any length in bounded memory."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tsharded.cli.data.format_1 import Chat

Text = Iterable[str] | Chat  # A text comes in chunks.

# Sizes in characters. A tokenizer needs some hundred bytes for each, so a long text goes in pieces.
PIECE = 2**15
CONTEXT = 256  # How much of the piece before is tokenized again. See `_cut`.
_BATCH = 2**19  # Of the pieces that go to the tokenizer in one call.
_PIECE_OVERHEAD = 64  # What a piece counts beside its text, so that tiny ones fill a batch too.

_WORD_END = re.compile(r"(?<=\S)\s")


class _Piece(NamedTuple):
    text: str
    context: Sequence[int]  # The tokens of the start of `text`, which repeats the piece before.
    prefix: Sequence[int]  # Special tokens, if it starts a document.
    suffix: Sequence[int] | None  # Special tokens if it ends a document, and None if it does not.


def tokenize(documents: Iterable[Text], tokenizer: Any) -> Iterator[list[int]]:
    """Yield the tokens of all documents, in lists of any length.

    Each document is closed by exactly one end-of-text token, if the tokenizer has one.
    """
    eos = tokenizer.eos_token_id
    last_token = None
    for pieces in _batched(_pieces(documents, tokenizer)):
        tokens: list[int] = []
        encoded = _encode(tokenizer, [piece.text for piece in pieces])
        for piece, ids in zip(pieces, encoded, strict=True):
            if ids[: len(piece.prefix)] != piece.prefix:  # The text may start with them itself.
                tokens += piece.prefix
            tokens += ids[len(piece.context) :]
            tokens += piece.suffix or ()
            if tokens:
                last_token = tokens[-1]
            if piece.suffix is not None and eos is not None and last_token != eos:
                tokens.append(eos)
                last_token = eos
        yield tokens


def _pieces(documents: Iterable[Text], tokenizer: Any) -> Iterator[_Piece]:
    prefix, suffix = _special_tokens(tokenizer)
    for document in documents:
        if not isinstance(document, Chat):
            yield from _split(document, tokenizer, prefix, suffix)
        elif not tokenizer.chat_template:
            yield from _split([document.plain()], tokenizer, prefix, suffix)
        else:
            # A template writes its own special tokens. One that ends in the end-of-text token and
            # a newline must not get a second.
            text = document.templated(tokenizer)
            is_closed = tokenizer.eos_token and text.rstrip().endswith(tokenizer.eos_token)
            yield from _split([text], tokenizer, prefix=[], suffix=None if is_closed else [])


def _split(
    chunks: Iterable[str], tokenizer: Any, prefix: Sequence[int], suffix: Sequence[int] | None
) -> Iterator[_Piece]:
    """Cut one document into pieces. The cuts depend on its text alone, and not on its `chunks`."""
    text = ""
    start = 0
    context: list[int] = []
    for chunk in chunks:
        text = text[start:] + chunk
        start = 0
        while len(text) - start > PIECE + CONTEXT:
            cut, next_context = _cut(text, start + PIECE, tokenizer)
            yield _Piece(text[start:cut], context, prefix, suffix=None)
            start = cut - CONTEXT if next_context else cut
            context = next_context
            prefix = []
    yield _Piece(text[start:], context, prefix, suffix)


def _cut(text: str, limit: int, tokenizer: Any) -> tuple[int, list[int]]:
    """Find a place up to `limit` that no token crosses, and the tokens of the context before it.

    The next piece starts with that context, since a tokenizer treats the start of a text specially.
    It tries the last 8 ends of words, and then the last 32 characters.
    """
    word_ends = [match.start() for match in _WORD_END.finditer(text, limit - PIECE // 8, limit)]
    for cut in itertools.chain(reversed(word_ends[-8:]), range(limit, limit - 32, -1)):
        start = cut - CONTEXT
        context, both = _encode(tokenizer, [text[start:cut], text[start : cut + CONTEXT]])
        if context and both[: len(context)] == context:
            return cut, context
    return limit, []


def _batched(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + _PIECE_OVERHEAD
        if size >= _BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after every text."""
    sample = "Some text."
    framed = tokenizer(sample)["input_ids"]
    (bare,) = _encode(tokenizer, [sample])
    start = next(at for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return encoded["input_ids"]
