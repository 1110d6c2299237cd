"""CSV and TSV as spreadsheets save them, and Parquet and Arrow."""

import csv
import datetime
import decimal
import gzip
import io
import os
import threading

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tests.cli.reading import blocks, contents, read  # noqa: F401
from tsharded.cli.data import reading
from tsharded.cli.data.reading import items
from tsharded.cli.errors import UserError

ROWS = [
    ["007", "NA"],
    ["null", "1.50"],
    ["2024-01-02", ""],
    [" a; b; c; d ", 'She said "é, or\tnot"'],
    ["two\nlines\n\nQuestion,Answer", '[{"role": "user"}]'],
    ["'single'", "back\\slash"],
]
HEADER = ["Prompt", "completion"]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def table(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


FORMS = {
    "plain.csv": table(),
    "windows.CSV": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "a.tsv": table(delimiter="\t"),
    "commas.tsv": table(),
    "unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "no-suffix": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL, delimiter=";"),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": table([["Our data, cleaned", ""], ["", ""], HEADER, *ROWS], delimiter=";"),
    "title-that-is-a-field.csv": "Conversations\n\n" + table(),
    "export.csv": "# Exported: May 1, 2024\n# Source: here\n" + table(delimiter=";"),
    "empty-rows.csv": table([[], HEADER, *ROWS[:2], ["", ""], [" "], *ROWS[2:], ["", ""], []]),
    "empty-columns.csv": table([["", *row, "", ""] for row in (HEADER, *ROWS)]),
    "padded-names.csv": table([["Prompt ", "completion "], *ROWS]),
    "joined.csv": "\ufeff" + table([HEADER, *ROWS[:2]]) + "\ufeff" + table([HEADER, *ROWS[2:]]),
    "a.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("name", FORMS)
def test_a_table_gives_the_same_strings_however_it_was_saved(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]) == RECORDS


@pytest.mark.parametrize(
    ("text", "records"),
    [
        ("q;a\nsystem;answer\n", [{"q": "system", "a": "answer"}]),
        (",q,a\n0,x,y\n", [{"column 1": "0", "q": "x", "a": "y"}]),
        ('text\na, b; c\n"d\ne"\ntext me\n', [{"text": t} for t in ("a, b; c", "d\ne", "text me")]),
        ("My notes\n\ntext\na\n", [{"text": "a"}]),
        ("text,id\n" + "a" * 200_000 + ",1", [{"text": "a" * 200_000, "id": "1"}]),
    ],
    ids=["other names", "an index", "one column", "one column under a title", "a huge cell"],
)
def test_other_tables(tmp_path, text, records):
    assert read(tmp_path, "a.csv", text) == records


def test_rows_are_numbered_as_in_a_spreadsheet(tmp_path):
    (path := tmp_path / "a.csv").write_text('Title,\ntext,id\n"a\nb",1\n\nc,2\n')
    found = [(each.where, each.from_table) for each in reading.read(path)]
    assert found == [(f"{path}, row 3", True), (f"{path}, row 5", True)]


@pytest.mark.parametrize("text", ["Answer, said he\nand left", "Question\nWhy?", "a,b\n1,2"])
def test_prose_is_no_table(tmp_path, text):
    assert read(tmp_path, "a.txt", text) == [text]


def test_an_old_run_reads_a_table_as_prose(tmp_path):
    assert read(tmp_path, "a.csv", table(), tables_as_text=True) == [table()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "prompt,completion\na,b, and c\n",
            "row 2: this row has 3 cells, and the header 2",
        ),
        ("prompt,completion\na,b\nand c\n", "row 3: this row has 1"),
        ("Title,\nq,a\n", "row 2: .* remove any rows above the header"),
        ('prompt\tcompletion\na\t"Hi," he said\n', "row 2: a cell starts with a quote"),
        ('prompt,completion\na,b\nc,"d\ne,f\n', "row 3: a cell starts with a quote"),
        ("```csv\ntext\na\n```", "line 1: .* code fence"),
        ("text,text\na,b\n", "row 1: 2 columns are named 'text'"),
        ("text\n" + "a" * 1001, "line 2: this record has more than 1,000 characters"),
        ('text\n"' + "a\n" * 600, "row 2: this record has more than 1,000 characters"),
    ],
    ids=range(9),
)
def test_an_ambiguous_table_is_refused_with_its_place(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(items, "MAX_RECORD", 1000)
    with pytest.raises(UserError, match=f"a.csv, {message}"):
        read(tmp_path, "a.csv", text)


def columnar(kind, data):
    file = io.BytesIO()
    if kind == "parquet":
        pq.write_table(data, file, row_group_size=100)
    else:
        with (pa.ipc.new_file if kind == "feather" else pa.ipc.new_stream)(file, data.schema) as to:
            to.write(data)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather"])
@pytest.mark.parametrize("way", ["file", "compressed", "pipe"])
def test_parquet_and_arrow_give_their_rows(tmp_path, kind, way):
    records = [row | {"messages": [{"role": "user", "n": n}]} for n in range(30) for row in RECORDS]
    data = columnar(kind, pa.Table.from_pylist(records))
    if way == "pipe":
        os.mkfifo(pipe := tmp_path / "pipe")
        threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
        assert contents(pipe) == records
    elif way == "compressed":
        assert read(tmp_path, f"a.{kind}.gz", gzip.compress(data)) == records
    else:
        assert read(tmp_path, f"a.{kind.upper()}", data) == records


def test_typed_columns_become_plain_values(tmp_path):
    columns = {
        "day": [datetime.date(2024, 1, 2)],
        "price": [decimal.Decimal("1.50")],
        "share": pa.array([0.1], pa.float32()),
        "map": pa.array([[("a", "b")]], pa.map_(pa.string(), pa.string())),
        "mixed": pa.array(['["007", 1.50]'], pa.json_()),
    }
    (found,) = read(tmp_path, "a.parquet", columnar("parquet", pa.table(columns)))
    assert found == {
        "day": "2024-01-02",
        "price": 1.5,
        "share": 0.1,
        "map": {"a": "b"},
        "mixed": ["007", 1.5],
    }
    assert str(found["price"]) == str(found["mixed"][1]) == "1.50"
