"""Decodes a file a chunk at a time, however it was saved."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from tsharded.cli.errors import UserError

CHUNK = 2**20
MARK = "\ufeff"

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_SAMPLE = 4096
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def read_text(path: Path) -> Iterator[str]:
    """The file's text, with "\\n" for every line end and no byte-order marks. Pipes work too."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name its files, as in {path / '*.txt'}")
    try:
        with path.open("rb") as file:
            yield from _decode(path, file)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check its name.") from error


def _decode(path: Path, file: io.BufferedIOBase) -> Iterator[str]:
    data = file.read(_SAMPLE)
    encoding = _encoding(data)
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, previous = 1, "\n"
    while True:
        try:
            text = newlines.decode(decoder.decode(data, final=not data), final=not data)
        except UnicodeDecodeError as error:
            good = error.object[: error.start].decode(encoding)
            line += newlines.decode(good, final=True).count("\n")
            raise UserError(
                f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as "
                "UTF-8, and unpack it if it is compressed."
            ) from error
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UserError(
                f"{path}, line {line}: there is a NUL byte, so this is not UTF-8 text. Save the "
                "file as UTF-8."
            )
        # Files that were joined with `cat` have a mark wherever one began.
        if text := re.sub(f"\n{MARK}+", "\n", previous + text)[1:]:
            line, previous = line + text.count("\n"), text[-1]
            yield text
        if not data:
            return
        data = file.read(CHUNK)


def _encoding(sample: bytes) -> str:
    for encoding in _WIDE:
        if sample.startswith(MARK.encode(encoding)):
            return encoding
    # Text that is mostly ASCII in a wide encoding is full of NULs, so it cannot be UTF-8, and in
    # the other byte order it would not be ASCII.
    for encoding in _WIDE:
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(sample)
        except UnicodeDecodeError:
            continue
        if 2 * sum(map(str.isascii, text)) > len(text) and not _CONTROL.search(text):
            return encoding
    return "utf-8"
