import gzip
import json
import os
import random
import threading
import tracemalloc

import pytest

from tsharded.cli.data import documents, encoding, json_stream
from tsharded.cli.data.chat import Chat
from tsharded.cli.data.documents import read_documents
from tsharded.cli.data.token_file import survey
from tsharded.cli.errors import UserError

TEXTS = ["Grüße,\nworld", "line\u2028separator 😀", '{"looks": "like JSON"}']
RECORDS = [{"id": -1.5e30, "ok": False, "text": each} for each in TEXTS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    found = read_documents([tmp_path / name])
    return [each.messages if isinstance(each, Chat) else "".join(each) for each in found]


@pytest.fixture(params=[1, 7, 2**20], ids="chunks of {}".format)
def chunks(request, monkeypatch):
    """Puts the end of a chunk inside every character, line end, escape and word."""
    if request.param < 100:
        monkeypatch.setattr(encoding, "CHUNK", request.param)
        monkeypatch.setattr(encoding, "_SAMPLE", 12)
        monkeypatch.setattr(documents, "_HEAD", 12)


FORMS = {
    "plain.jsonl": LINES.encode(),
    "windows.JSONL": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.jsonl": LINES.replace("\n", "\r").encode(),
    "powershell.jsonl": LINES.encode("utf-16"),
    "no-mark-le.jsonl": LINES.encode("utf-16-le"),
    "no-mark-be.jsonl": LINES.encode("utf-16-be"),
    "wide.jsonl": LINES.encode("utf-32"),
    "spaced.ndjson": ("\n" + LINES.replace("\n", " \n\n")).rstrip().encode(),
    "joined.jsonl": b"".join(json.dumps(r).encode("utf-8-sig") for r in RECORDS),
    "pretty.jsonl": "\n".join(json.dumps(r, indent=2) for r in RECORDS).encode(),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "one-line.json": json.dumps([*RECORDS, {"text": " "}, {"messages": []}]).encode(),
    "misnamed.txt": LINES.encode(),
    "misnamed-array.txt": json.dumps(RECORDS, indent=2).encode(),
}


@pytest.mark.usefixtures("chunks")
@pytest.mark.parametrize("name", FORMS)
def test_json_gives_the_same_texts_however_it_was_saved(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]) == TEXTS
    read(tmp_path, "clean.jsonl", LINES.encode())
    assert survey([tmp_path / name]) == survey([tmp_path / "clean.jsonl"])


@pytest.mark.usefixtures("chunks")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_text_file_is_one_document(tmp_path, encoding):
    data = "[a] é\r\n\r\nb\rc\n\ufeffd 😀\r".encode(encoding)
    assert read(tmp_path, "a.md", data) == ["[a] é\n\nb\nc\nd 😀\n"]


def test_a_chat_is_the_same_with_parts_and_with_a_tables_nulls(tmp_path):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    messy = {"text": None, "messages": [CHAT[0] | {"content": parts, "name": None}, CHAT[1]]}
    assert read(tmp_path, "a.json", json.dumps([{"messages": CHAT}, messy]).encode()) == [CHAT] * 2


@pytest.mark.usefixtures("chunks")
@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "fine\r\nand fine\rcafé".encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.txt", "a\nb".encode("utf-16")[:-1], "line 2: this is not UTF-16"),
        ("a.txt", "да нет".encode("utf-16-le"), "line 1: there is a NUL byte"),
        ("a.txt", b"one\ntwo\nthree and\0", "line 3: there is a NUL byte"),
        ("a.jsonl.gz", gzip.compress(LINES.encode()), "unpack it"),
        ("a.txt", b" \n", "holds no text"),
        ("a.json", b"[]", "holds no text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: this record is not valid JSON"),
        ("a.json", b'[\n{\n"text": "a",\n}]', "line 2, item 1: .* not valid JSON .* line [34]"),
        ("a.json", b'[{"text": "a"},\n', "line 2: the file ends inside an array"),
        ("a.json", b'[{"text": "a"}\n{"text": "a"}]', "line 2: .* comma"),
        ("a.jsonl", b'{"text": "a"}\n{"prompt": ""}', 'line 2.*no "text" or "messages".*prompt'),
        ("a.jsonl", b'{"text": null}', "not a string"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("a.json", b'[{"text": "a"}, "b"]', "item 2: this record is not an object"),
        ("a.jsonl", b'{"messages": "Hi"}', "line 1: .* not a list"),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', 'line 1: message 1 has no "role"'),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"image": 1}]}]}', "all text"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, data, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, name, data)


def test_a_folder_or_a_missing_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="is a folder"):
        survey([tmp_path])
    with pytest.raises(UserError, match=r"cannot read .*nothing\.txt"):
        survey([tmp_path / "nothing.txt"])


def test_a_record_past_the_limit_is_refused_without_reading_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_RECORD", 1000)
    fits = json.dumps({"text": "a" * 988})
    assert read(tmp_path, "a.jsonl", fits.encode()) == ["a" * 988]

    def endless():
        yield fits + '\n{"text": "'
        yield from ["a" * 100] * 11
        pytest.fail("read on past the limit")

    with pytest.raises(UserError, match="line 2: this record has more than 1,000 characters"):
        list(json_stream.read_records(tmp_path, endless()))


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_a_large_file_of_one_line_is_never_held_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(encoding, "CHUNK", 2**14)
    words = random.Random(0).randbytes(1000).hex()
    data = json.dumps([{"text": words}] * 4000) if name == "a.json" else words * 4000
    (tmp_path / name).write_text(data)
    tracemalloc.start()
    try:
        size = sum(len(chunk) for each in read_documents([tmp_path / name]) for chunk in each)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 8_000_000
    assert peak < 500_000


def test_a_pipe_is_read_only_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[LINES.encode()], daemon=True).start()
    assert survey([pipe]) is None
    assert ["".join(each) for each in read_documents([pipe])] == TEXTS
