"""Brings tools and calls of them, in their common spellings, to the one that templates take."""

from typing import Any

from tsharded.cli.data.values import as_structure, filled, is_empty
from tsharded.cli.errors import UserError

_ARGUMENTS = ("arguments", "parameters", "args", "input")


def as_calls(value: Any, what: str) -> list[dict[str, Any]]:
    """Read one call or a list of them, either of which may be a string of JSON."""
    return [_call(each, what) for each in _objects(value, what)]


def as_tools(value: Any, what: str) -> list[dict[str, Any]]:
    """Read the schemas of the tools that a conversation may call."""
    tools = _objects(value, what)
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]


def name_of(tool: dict[str, Any]) -> str:
    """The name in a call or in a schema."""
    function = tool.get("function")
    return str((function if isinstance(function, dict) else tool).get("name") or "")


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = None if is_empty(value) else as_structure(value, what)
    if is_empty(value):
        return []
    objects = [as_structure(each, what) for each in (value if isinstance(value, list) else [value])]
    if not all(isinstance(each, dict) for each in objects):
        raise UserError(f'{what} must be objects, each with a "name".')
    return objects


def _call(given: dict[str, Any], what: str) -> dict[str, Any]:
    outer = filled(given)
    inner = as_structure(outer.get("function", outer), what)
    function = filled(inner) if isinstance(inner, dict) else {}
    if not isinstance(function.get("name"), str):
        raise UserError(
            f'{what} has no "name". Each must be like {{"name": "tide", "arguments": {{...}}}}.'
        )
    arguments = next((function[name] for name in _ARGUMENTS if name in function), None)
    # Templates write the arguments as JSON, so those that are JSON already would be quoted twice.
    arguments = {} if is_empty(arguments) else as_structure(arguments, f"{what}: the arguments")
    if not isinstance(arguments, dict):
        raise UserError(f"{what} has arguments that are not an object. Give each one a name.")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": outer["id"], **call} if "id" in outer else call
