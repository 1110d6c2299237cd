"""Turns a file's bytes into text. chardet names the encoding, and Python's codecs decode it."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from functools import cache

from tsharded.cli.errors import UserError, say

BYTE_ORDER_MARK = "\ufeff"

# What Windows and Unix tools write today. Each further candidate would be one more wrong guess.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5"),
)

# Bytes that cannot be decoded become a NUL, which no text holds. One search then finds both.
_AS_NUL = "tsharded.as_nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def decode(name: str, sample: bytes, rest: Iterator[bytes]) -> Iterator[str]:
    """Yield the text in chunks, with "\\n" for every line end and no byte-order marks."""
    encoding = _encoding_of(sample)
    if not encoding.startswith("utf"):
        _announce(name, encoding)
    decoder = codecs.getincrementaldecoder(encoding)(_AS_NUL)
    lines = io.IncrementalNewlineDecoder(decoder, translate=True)
    line = 1
    previous = "\n"
    for block in itertools.chain([sample], rest, [b""]):
        text = lines.decode(block, final=not block)
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UserError(
                f"{name}, line {line}: this is not {encoding.upper()} text, since it has a NUL or "
                "a byte of another encoding. Save the file as UTF-8, or as Parquet."
            )
        # Files that were joined with `cat` have a mark wherever one began.
        text = re.sub(f"\n{BYTE_ORDER_MARK}+", "\n", previous + text)[1:]
        if text:
            line += text.count("\n")
            previous = text[-1]
            yield text


def _encoding_of(sample: bytes) -> str:
    import chardet

    found = chardet.detect(sample, max_bytes=len(sample) or 1, include_encodings=_ENCODINGS)
    encoding = codecs.lookup(found["encoding"] or "utf-8").name
    if encoding.startswith(("utf-16", "utf-32")):
        return encoding
    return "utf-8" if encoding.startswith("utf-8") or _is_mostly_utf_8(sample) else encoding


def _is_mostly_utf_8(sample: bytes) -> bool:
    """Whether a code page would garble more characters than it would save.

    chardet names one for UTF-8 with a single damaged byte, which must be an error. It also does for
    ASCII that quotes a charset, although the rest of the file may be UTF-8.
    """
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample)
    above_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 2 * text.count("\ufffd") <= above_ascii


@cache  # A file is read twice.
def _announce(name: str, encoding: str) -> None:
    say(f"{name} is not UTF-8, and is read as {encoding}. If letters look wrong, save it as UTF-8.")
