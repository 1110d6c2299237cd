"""Reads Parquet and Arrow files with pyarrow, a few rows at a time."""

import datetime
import decimal
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tsharded.cli.data.reading.items import Record, WrittenFloat
from tsharded.cli.data.reading.json_records import DECODER
from tsharded.cli.errors import UserError, first_line

_ROWS = 64  # Turned into Python values at a time.
_BUFFER_BYTES = 2**20  # Without a buffer pyarrow reads a whole row group, which may be the file.


def read_columns(name: str, file: IO[bytes]) -> Iterator[Record]:
    row = 1
    try:
        for batch in _batches(file):
            for start in range(0, len(batch), _ROWS):
                for fields in batch.slice(start, _ROWS).to_pylist(maps_as_pydicts="strict"):
                    plain = {
                        each.name: _plain(fields[each.name], each.type) for each in batch.schema
                    }
                    yield Record(f"{name}, row {row}", plain)
                    row += 1
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise UserError(
            f"{name}, row {row}: this is not valid Parquet or Arrow ({first_line(error)}). Check "
            "that the file was copied whole."
        ) from error


def _batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    magic = file.read(4)
    file.seek(0)
    if magic == b"PAR1":
        parquet = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        yield from parquet.iter_batches(_ROWS, use_threads=False)
    elif magic == b"ARRO":
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)


def _from_json(text: str) -> Any:
    """`datasets` leaves the quotes off a string that looks like JSON to it, as 007 and null do."""
    try:
        value = DECODER.decode(text)
    except (ValueError, RecursionError):
        return text
    return text if value is None else value


def _plain(value: Any, kind: pa.DataType) -> Any:
    """`value` as JSON would hold it. Bytes stay bytes."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):  # `datasets` stores values of mixed types so.
        return _from_json(value)
    if pa.types.is_struct(kind):
        # A struct has the fields of all rows, so one tool call would get the arguments of another.
        filled = [field for field in kind if value[field.name] is not None]
        return {field.name: _plain(value[field.name], field.type) for field in filled}
    if pa.types.is_map(kind):
        return {key: _plain(each, kind.item_type) for key, each in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(each, kind.value_type) for each in value]
    if pa.types.is_float32(kind):  # As a float64, its 0.1 would be 0.10000000149011612.
        return float(str(np.float32(value)))
    if isinstance(value, decimal.Decimal):
        return WrittenFloat(f"{value:f}")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    return value
