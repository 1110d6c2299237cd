"""Opens one file, finds its format, and hands it to that format's reader."""

import io
import itertools
import json
import os
import re
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path, PurePath
from typing import IO

from tsharded.cli.data.reading.items import KNOWN_FIELDS, Record, Text
from tsharded.cli.data.reading.json_records import DECODER, read_json
from tsharded.cli.data.reading.tables import read_table, starts_with_header
from tsharded.cli.data.reading.text import decode
from tsharded.cli.errors import UserError, first_line

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".tab")
_COLUMNAR = (".parquet", ".arrow", ".feather")
DATA_SUFFIXES = (*_JSON, *_TABLES, *_COLUMNAR, ".txt", ".text", ".md", ".rst")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")

_SAMPLE_BYTES = 2**22  # From which the encoding is found.
_BLOCK_BYTES = 2**20
_HEAD = 2**16  # Characters from which records are told from prose.

_COLUMNAR_MAGIC = re.compile(rb"PAR1(\x15|.*\x00)|ARROW1\x00|\xff{4}", re.DOTALL)
_SPREADSHEET = "If it is a spreadsheet, save it as CSV UTF-8"
_FOREIGN = {
    rb"PK\x03\x04": f"a zip archive, as .xlsx, .ods and .docx files are. {_SPREADSHEET}. Save a "
    "document as plain text, and unpack any other archive",
    rb"\xd0\xcf\x11\xe0": f"an Office file. {_SPREADSHEET}, and otherwise as plain text",
    rb".{257}ustar(\x00|  \x00)": "a tar archive. Unpack it, and name its folder",
    rb"%PDF-\d\.\d\s+%[\x80-\xff]": "a PDF file. Extract its text, as with pdftotext",
}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_OPENING = re.compile(r'\s*(?:\[\s*)?(?=\{\s*["}])')
_NEXT_RECORD = re.compile(r"\s*(?:,?\s*\{|\]?\s*\Z)")


def format_suffix(name: str) -> str:
    """The suffix that names the format, such as ".jsonl" for "A.JSONL.gz"."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix


def read_file(path: Path, name: str, tables_as_text: bool) -> Iterator[Record | Text]:
    """Read the file or pipe at `path`, which messages call `name`."""
    with closing(_blocks(path, name)) as rest:
        sample = next(rest)
        if _COLUMNAR_MAGIC.match(sample):
            from tsharded.cli.data.reading.columnar import read_columns  # It imports pyarrow.

            with _seekable(path, name, sample, rest) as file:
                yield from read_columns(name, file)
        else:
            _refuse_foreign(name, sample)
            yield from _read_text(name, decode(name, sample, rest), tables_as_text)


def _blocks(path: Path, name: str) -> Generator[bytes, None, None]:
    """The file's bytes, unpacked if they are compressed. The first block is the sample."""
    from xopen import xopen

    try:
        # Given a descriptor, xopen goes by the first bytes and not by a suffix, which may lie. The
        # second buffer waits for those bytes, if a pipe delivers them one by one.
        with (
            os.fdopen(os.open(path, os.O_RDONLY), "rb") as packed,
            xopen(io.BufferedReader(packed), "rb", threads=0) as file,
        ):
            yield file.read(_SAMPLE_BYTES)
            yield from iter(lambda: file.read(_BLOCK_BYTES), b"")
    except Exception as error:  # Each kind of compression has errors of its own.
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"cannot read {name}: {error.strerror}.") from error
        raise UserError(
            f"cannot unpack {name}: {first_line(error)}. Check that it was copied whole."
        ) from error


@contextmanager
def _seekable(path: Path, name: str, sample: bytes, rest: Iterator[bytes]) -> Iterator[IO[bytes]]:
    """Parquet has its index at the end, so a pipe or a compressed file is first copied to disk."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(sample)) == sample:
                file.seek(0)
                yield file
                return
    with tempfile.TemporaryFile() as copy:
        try:
            copy.writelines(itertools.chain([sample], rest))
            copy.seek(0)
        except OSError as error:
            raise UserError(
                f"cannot copy {name} to {tempfile.gettempdir()}: {error.strerror}. Save it as a "
                "file that is not compressed, or set TMPDIR."
            ) from error
        yield copy


def _refuse_foreign(name: str, sample: bytes) -> None:
    for magic, advice in _FOREIGN.items():
        if re.match(magic, sample, re.DOTALL):
            raise UserError(f"{name} is {advice}.")
    if sample.startswith(_LFS_POINTER):
        raise UserError(f"{name} only points to data in Git LFS. Fetch that with `git lfs pull`.")


def _read_text(name: str, rest: Iterator[str], tables_as_text: bool) -> Iterator[Record | Text]:
    head = ""
    for chunk in rest:
        head += chunk
        if len(head) >= _HEAD:
            break
    chunks = itertools.chain([head], rest)
    suffix = format_suffix(name)
    if suffix in _JSON or _starts_with_record(head[:_HEAD], strictly=tables_as_text):
        yield from read_json(name, chunks)
    elif tables_as_text:
        yield from _prose(name, head, chunks)
    elif suffix in _COLUMNAR:
        raise UserError(f"{name} is not Parquet or Arrow. Give it the suffix of its format.")
    elif suffix in _TABLES or starts_with_header(head, columns=2 if suffix else 1):
        yield from read_table(name, chunks)
    else:
        yield from _prose(name, head, chunks)


def _prose(name: str, head: str, chunks: Iterator[str]) -> Iterator[Text]:
    if head.strip() or len(head) >= _HEAD:
        yield Text(name, chunks)


def _starts_with_record(head: str, strictly: bool) -> bool:
    """Whether a file with no JSON suffix, such as a pipe, holds JSON records and not prose.

    `strictly` counts a first record that is spread over lines only if it has "text" or "messages".
    """
    opening = _OPENING.match(head)
    if not opening:
        return False
    try:
        record, end = DECODER.raw_decode(head, opening.end())
    except json.JSONDecodeError as error:
        # The first record may be longer than the head, which then ends in a string or in a word.
        is_cut = error.msg.startswith("Unterminated string") or error.pos > len(head) - 16
        return is_cut and len(head) == _HEAD
    except (ValueError, RecursionError):
        return False
    fills_a_line = head[:end].strip() == head.lstrip().partition("\n")[0].rstrip()
    if fills_a_line or "text" in record or "messages" in record:
        return True
    is_known = any(field.lower() in KNOWN_FIELDS for field in record)
    return not strictly and (is_known or bool(_NEXT_RECORD.match(head, end)))
