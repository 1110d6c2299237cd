"""Reads data as people have it, as a stream of records and texts. It gives them no meaning.

`sources` finds the files behind a name, and `formats` hands each to the reader of its format.
"""

from tsharded.cli.data.reading.items import Record, Text
from tsharded.cli.data.reading.sources import can_read_twice, read

__all__ = ["Record", "Text", "can_read_twice", "read"]
