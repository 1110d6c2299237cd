"""Reads the values in a record, which a table holds as strings and JSON as what they are."""

import ast
import json
import math
from collections.abc import Mapping
from typing import Any

from tsharded.cli.errors import UserError


def is_empty(value: object) -> bool:
    """Whether `value` is what a table has for a field that only other rows fill."""
    if isinstance(value, str):
        return not value.strip()
    return is_null(value) or (isinstance(value, list | dict) and not value)


def is_null(value: object) -> bool:
    """pandas writes a missing value as the number NaN. The string "NaN" is text."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def has_items(value: object) -> bool:
    """Whether a field that would be a list is filled. A table's cell may hold an empty one."""
    return not is_empty(value) and str(value).strip() != "[]"


def is_false(value: object) -> bool:
    """Whether `value` is false or zero, in JSON or in a spreadsheet's cell."""
    return str(value).strip().lower() in ("false", "0", "0.0")


def spellings(fields: Mapping[str, Any]) -> dict[str, str]:
    """Map each name, in lower case and without spaces around it, to the name as it is written."""
    return {name.strip().lower(): name for name in sorted(fields, key=str.islower)}


def filled(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that are not null, by their names in lower case."""
    named = {name: fields[written] for name, written in spellings(fields).items()}
    return {name: value for name, value in named.items() if not is_null(value)}


def as_text(value: object, what: str) -> str:
    if is_null(value):
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float):
        return str(value)
    raise UserError(f"{what} is a {type(value).__name__}, not text. Save it as a string.")


def as_structure(value: Any, what: str) -> Any:
    """Return a list or an object that may have been saved as a string, as JSON or by pandas."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        try:
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise UserError(
                f"{what} is a string that is not valid JSON ({error}). It begins {value[:40]!r}."
            ) from None
