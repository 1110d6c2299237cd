"""Saves data in a file, and reads it back."""

import pytest

from tsharded.cli.data import reading
from tsharded.cli.data.reading import Text, formats


def contents(source, **options):
    """Each record's fields, and each text as one string."""
    items = reading.read(source, **options)
    return ["".join(each.chunks) if isinstance(each, Text) else each.fields for each in items]


def read(folder, name, data, **options):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return contents(folder / name, **options)


@pytest.fixture(params=[1, 7, None], ids="blocks of {}".format)
def blocks(request, monkeypatch):
    """Puts the end of a block inside every character, line end, escape and word."""
    if request.param:
        decode = formats.decode

        def in_small_chunks(*arguments):
            for chunk in decode(*arguments):
                yield from (
                    chunk[at:][: request.param] for at in range(0, len(chunk), request.param)
                )

        monkeypatch.setattr(formats, "decode", in_small_chunks)
        monkeypatch.setattr(formats, "_BLOCK_BYTES", request.param)
        monkeypatch.setattr(formats, "_SAMPLE_BYTES", 64)
        monkeypatch.setattr(formats, "_HEAD", 32)
