"""Text and JSON, in every encoding and compression."""

import bz2
import copy
import gzip
import io
import json
import lzma
import math
import os
import pickle
import random
import tarfile
import threading
import tracemalloc
import zipfile
from pydoc_data.topics import topics

import pyarrow as pa
import pytest

from tests.cli.reading import blocks, contents, read  # noqa: F401
from tsharded.cli.data import reading
from tsharded.cli.data.reading import formats, items
from tsharded.cli.data.reading.json_records import read_json
from tsharded.cli.errors import UserError

TEXTS = ["Grüße,\nworld", "line\u2028separator 😀", '{"looks": "like JSON"}', "NaN \\ud \ufeff}"]
RECORDS = [{"id": -1.5e30, "ok": False, "text": each} for each in TEXTS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ARRAY = json.dumps(RECORDS, indent=2)

FORMS = {
    "plain.jsonl": LINES.encode(),
    "windows.JSONL": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.jsonl": LINES.replace("\n", "\r").encode(),
    "powershell.jsonl": LINES.encode("utf-16"),
    "no-mark-le.jsonl": LINES.encode("utf-16-le"),
    "no-mark-be.jsonl": LINES.encode("utf-16-be"),
    "wide.jsonl": LINES.encode("utf-32"),
    "wide-no-mark.jsonl": LINES.encode("utf-32-be"),
    "spaced.ndjson": ("\n" + LINES.replace("\n", " \xa0\n\n")).rstrip().encode(),
    "joined.jsonl": b"".join(json.dumps(r).encode("utf-8-sig") for r in RECORDS),
    "pretty.jsonl": "\n".join(json.dumps(r, indent=2) for r in RECORDS).encode(),
    "array.json": ARRAY.encode(),
    "one-line.json": json.dumps(RECORDS).encode(),
    "arrays.json": f"{json.dumps(RECORDS[:1])}[]\n{json.dumps(RECORDS[1:])}".encode(),
    "misnamed.txt": LINES.encode(),
    "misnamed-array.txt": ARRAY.encode(),
    "a.jsonl.GZ": gzip.compress(LINES.encode("utf-16")),
    "joined.jsonl.gz": gzip.compress(LINES[:9].encode()) + gzip.compress(LINES[9:].encode()),
    "a.json.bz2": bz2.compress(ARRAY.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "packed-unnoticed.jsonl": gzip.compress(LINES.encode()),
    "unpacked-by-a-browser.jsonl.gz": LINES.encode(),
}


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("name", FORMS)
def test_json_gives_the_same_records_however_it_was_saved(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]) == RECORDS
    assert read(tmp_path, name, FORMS[name], tables_as_text=True) == RECORDS


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("frame", ["%s\n", "[%s]"])
def test_values_are_as_they_were_written(tmp_path, frame):
    numbers = ["1.50", "1e5", "1E-07", "-0.0", "12345678901234567890123", "NaN", "-Infinity"]
    numbers.append("1e" + "9" * 30)
    strings = ["007", "NA", "null", "42", "2024-01-02", "\ud83d", "\ude00 a"]
    record = f'{{"numbers": [{", ".join(numbers)}], "strings": {json.dumps(strings)}}}'
    (found,) = read(tmp_path, "a.json", frame % record)
    assert found["strings"] == strings
    for each in (found, copy.deepcopy(found), pickle.loads(pickle.dumps(found))):
        assert list(map(str, each["numbers"])) == numbers
    assert math.isnan(found["numbers"][5])
    # The digest of a run's data is taken from this.
    assert json.dumps(found) == json.dumps(json.loads(record))


@pytest.mark.usefixtures("blocks")
def test_a_record_knows_its_place(tmp_path):
    (path := tmp_path / "a.json").write_text('{"a": 1}\n\n{\n"b": {}}\n[{},\n\n {"c": [{}]}]\n{}')
    places = ["line 1", "line 3", "line 5, item 1", "line 7, item 2", "line 8"]
    assert [each.where for each in reading.read(path)] == [f"{path}, {each}" for each in places]


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_text_file_is_one_text(tmp_path, encoding):
    data = ("[a] é\r\n\r\nb\rc\n\ufeffd 😀\r" * 9).encode(encoding)
    assert read(tmp_path, "a.md", data) == ["[a] é\n\nb\nc\nd 😀\n" * 9]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Le garçon a déjà mangé sa crème brûlée à l\u2019hôtel, pour 5 €."),
        ("cp1252", "The tide is high. " * 20_000 + "We met at the café, and it\u2019s fine."),
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy, když přišel večer domů."),
        ("cp1251", "Вчера вечером мы долго гуляли по городу и говорили о книгах."),  # noqa: RUF001
        ("cp932", "今日は天気がいいので、公園へ散歩に行きました。とても楽しかったです。"),
        ("gbk", "今天天气很好。我们一起去公园散步。然后回家吃饭。"),
    ],
    ids=lambda value: value[:6],
)
def test_a_windows_code_page_is_read_and_named(tmp_path, capsys, encoding, text):
    assert read(tmp_path, "a.txt", text.encode(encoding)) == [text]
    assert "a.txt is not UTF-8, and is read as" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_long_wide_text_needs_no_mark(tmp_path, encoding):
    text = "".join(topics.values())
    assert read(tmp_path, "a.txt", text.encode(encoding)) == [text]


@pytest.mark.parametrize(
    "text",
    [
        '<meta charset="windows-1252"> café',
        '<?xml version="1.0" encoding="windows-1251"?> да',
        "# -*- coding: cp1252 -*-\nname = 'é'",
        "cafÃ© was garbled before it came here",
        "+AGE- ~{<:Ky2;S{#,~} \x1b$B$3$s\x1b(B é",
        "\x01\x02\x03 é \x1b[32mgreen\x1b[0m",
        "BM is a prefix, as is this é",
        "%PDF-1.4 is how such a file starts é",
        "PAR1 is how Parquet starts",
        '<meta charset="windows-1252">' + "a" * 5000 + "é",
        "\x1b[0m" + "a" * 5000 + "é",
        "é",
        "a" * 5000 + "é",
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_valid_utf_8_is_never_taken_for_something_else(tmp_path, monkeypatch, text):
    monkeypatch.setattr(formats, "_SAMPLE_BYTES", 5001)
    assert read(tmp_path, "a.txt", text) == [text]


@pytest.mark.parametrize(
    ("text", "is_json", "was_json"),
    [
        ('{"title": "Notes"} heads this page.\nMore.', False, False),
        ("[1] A footnote.", False, False),
        ('{"a": 1}\n{"a": 2}\n', True, True),
        ('[\n{"Instruction": "a", "output": "b"}\n]', True, False),
        ('[\n{"q": "a"},\n{"q": "b"}\n]', True, False),
    ],
)
def test_json_is_told_from_prose_and_an_old_run_keeps_its_prose(tmp_path, text, is_json, was_json):
    assert (read(tmp_path, "a.txt", text) != [text]) == is_json
    assert (read(tmp_path, "a.txt", text, tables_as_text=True) != [text]) == was_json


def archive(kind):
    data = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(data, "w") as file:
            file.writestr("xl/workbook.xml", "")
    else:
        with tarfile.open(fileobj=data, mode="w:gz") as file:
            file.addfile(tarfile.TarInfo("a.txt"))
    return data.getvalue()


BAD_FILES = [
    ("a.txt", b"fine\r\n" * 20 + "café".encode("cp1252"), "line 21: this is not UTF-8"),
    ("a.txt", "déjà vu\ncaf".encode() + b"\xe9 au lait", "line 2: this is not UTF-8"),
    ("a.txt", "a\nb".encode("utf-16")[:-1], "line 2: this is not UTF-16"),
    ("a.txt", b"one\ntwo\nthree and\0", "line 3: .* NUL"),
    ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "line 1: .* Save the file as UTF-8"),
    ("a.xlsx", archive("zip"), "save it as CSV UTF-8"),
    ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0", "save it as CSV UTF-8"),
    ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.parquet", b"some text", "is not Parquet"),
    ("a.parquet", b"PAR1\x15\x04\x15", "row 1: this is not valid Parquet"),
    ("a.tar.gz", archive("tar"), "Unpack it"),
    ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "copied whole"),
    ("a.jsonl.zst", FORMS["a.jsonl.zst"][:-9], "copied whole"),
    ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: this record is not valid JSON"),
    ("a.jsonl", b'{"text": "a"\n{"text": "b"}', "line 1: this record is not valid JSON"),
    ("a.jsonl", b'{"text": "a"},\n{"text": "b"}', "line 2: this is not valid JSON"),
    ("a.jsonl", b'{"text": "a"}\nand so on\n{"text": "b"}', "line 2: .* near 'and so on"),
    ("a.json", b'[\n{\n"text": "a",\n}]', "line 2, item 1: .* not valid JSON .* line [34]"),
    ("a.json", b'[{"text": "a"},\n', "line 2: the array breaks off after item 1"),
    ("a.json", b'[{"text": "a"},]', "line 1: the array breaks off after item 1"),
    ("a.json", b'[{"text": "a"}\n{"text": "a"}]', "line 2: .* ','"),
    ("a.json", b'[{"text": "a"}, "b"]', "item 2: this record is not an object"),
    ("a.json", b'[[{"text": "a"}]]', "item 1: this record is not an object"),
    ("a.json", b'{"a": ' + b"[" * 9999 + b"{}", "line 1: .* nested more than 200 deep"),
    ("a.json", b'{"a": ' + b"1" * 5000 + b"}", "line 1: .* not valid JSON .*digits"),
]


@pytest.mark.parametrize("block", [3, 2**20])
@pytest.mark.parametrize(("name", "data", "message"), BAD_FILES, ids=[e[2] for e in BAD_FILES])
def test_a_bad_file_is_refused_with_its_place(tmp_path, monkeypatch, block, name, data, message):
    monkeypatch.setattr(formats, "_BLOCK_BYTES", block)
    monkeypatch.setattr(formats, "_SAMPLE_BYTES", 512 if "tar" in name else 64)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, name, data)


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.csv", "a.jsonl.gz"])
@pytest.mark.parametrize("data", ["", " \n", "\ufeff"])
def test_an_empty_file_holds_nothing(tmp_path, name, data):
    assert read(tmp_path, name, data) == []


def test_a_record_past_the_limit_is_refused_without_reading_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(items, "MAX_RECORD", 1000)
    fits = json.dumps({"text": "a" * 988})
    assert read(tmp_path, "a.jsonl", fits) == [{"text": "a" * 988}]

    def endless():
        yield fits + '\n{"text": "'
        yield from ["a" * 100] * 11
        pytest.fail("read on past the limit")

    with pytest.raises(UserError, match="line 2: this record has more than 1,000 characters"):
        list(read_json("a.jsonl", endless()))


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.csv"])
def test_a_large_file_is_never_held_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(formats, "_BLOCK_BYTES", 2**14)
    monkeypatch.setattr(formats, "_SAMPLE_BYTES", 2**14)
    words = random.Random(0).randbytes(1000).hex()
    read(tmp_path, name, f'{{"text": "{words}"}}')  # Imports the libraries.
    data = {
        "a.txt": words * 4000,
        "a.json": json.dumps([{"text": words}] * 4000),
        "a.csv": "text\n" + f"{words}\n" * 4000,
    }
    (tmp_path / name).write_text(data[name])
    tracemalloc.start()
    try:
        texts = (
            each.chunks if name == "a.txt" else each.fields.values()
            for each in reading.read(tmp_path / name)
        )
        size = sum(len(chunk) for text in texts for chunk in text)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 8_000_000
    assert peak < 1_000_000


@pytest.mark.parametrize("name", ["plain.jsonl", "array.json", "powershell.jsonl", "a.jsonl.xz"])
def test_a_pipe_is_read_once_however_slowly_it_fills(tmp_path, name):
    def trickle():
        with pipe.open("wb", buffering=0) as file:
            for byte in FORMS[name]:
                file.write(bytes([byte]))

    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=trickle, daemon=True).start()
    assert not reading.can_read_twice(pipe)
    assert reading.can_read_twice(tmp_path)
    assert contents(pipe) == RECORDS
