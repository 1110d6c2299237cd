"""`--config FILE.yaml`: turns a file of options into flags, so that both pass the same checks.

The file is parsed into YAML's nodes and never into values. So each value keeps its line and its
spelling, and YAML's own guesses, such as that 1e-4 is a string and 010 is 8, play no part.
"""

import argparse
import copy
import difflib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tsharded.cli.data.reading.text import decode
from tsharded.cli.errors import UserError

MAX_BYTES = 2**20

_YAML_TAG = "tag:yaml.org,2002:"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXAMPLE = "Write one option to a line, such as `lr: 1e-4`."


def flags_from_config(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> list[str]:
    """Return the flags in the file that `arguments` name, apart from those that they override."""
    flags = _Flags(parser)
    given = flags.given_in(arguments)
    path = given.get("config")
    if path is None:
        return []
    overridden = flags.with_rivals(set(given))
    lines: dict[str, int] = {}
    result = []
    for key, value in _entries(path):
        line = key.start_mark.line + 1
        try:
            action, words = flags.spell(key.value, value)
        except ValueError as error:
            raise UserError(f"{path}, line {line}: {error}") from error
        if action.dest in lines:
            raise UserError(
                f"{path}, line {line}: {key.value} was set on line {lines[action.dest]} too. Keep "
                "one of the two."
            )
        lines[action.dest] = line
        if action.dest not in overridden:
            result += words
    return result


def _entries(path: Path) -> Iterator[tuple[Any, Any]]:
    """The nodes of each key and its value."""
    import yaml

    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} has more than {MAX_BYTES:,} bytes. Is it meant for --data?")
    text = "".join(decode(str(path), data, iter(())))
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"{path}, line {mark.line + 1}" if mark else path
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise UserError(f"{where}: this is not valid YAML ({cause}). {_EXAMPLE}") from error
    except (yaml.YAMLError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} is not valid YAML ({cause}). {_EXAMPLE}") from error
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} holds no options. {_EXAMPLE}")
    for key, value in root.value:
        if key.id != "scalar":
            raise UserError(f"{path}, line {key.start_mark.line + 1}: this is no name. {_EXAMPLE}")
        yield key, value


class _Flags:
    """A parser's flags. argparse lists them only in attributes whose names are private."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        # This copy requires nothing and has no defaults, so it returns just what it was given.
        self._parser = copy.deepcopy(parser)
        self._parser.exit_on_error = False  # type: ignore[attr-defined]
        self._parser.format_help = parser.format_help  # type: ignore[method-assign]
        self._parser.format_usage = parser.format_usage  # type: ignore[method-assign]
        self._error = parser.error
        self._actions: dict[str, argparse.Action] = {}
        for action in self._parser._actions:
            action.required = False
            action.default = argparse.SUPPRESS
            if action.dest not in ("help", "config"):
                self._actions |= {name.lstrip("-"): action for name in action.option_strings}

    def given_in(self, arguments: Sequence[str]) -> dict[str, Any]:
        try:
            return vars(self._parser.parse_known_args(arguments)[0])
        except argparse.ArgumentError as error:
            self._error(str(error))

    def with_rivals(self, given: set[str]) -> set[str]:
        """Add the flags that cannot go together with the `given` ones."""
        groups = self._parser._mutually_exclusive_groups
        rivals = [{action.dest for action in group._group_actions} for group in groups]
        return given.union(*(each for each in rivals if each & given))

    def spell(self, key: str, node: Any) -> tuple[argparse.Action, list[str]]:
        """Return the flag of `key` and its words on a command line, or raise `ValueError`."""
        name = re.sub(r"[-_\s]+", "-", key.lower()).strip("-")
        is_negated = name not in self._actions and f"no-{name}" in self._actions  # `fuse: false`
        if is_negated:
            name = f"no-{name}"
        if name not in self._actions:
            (nearest,) = difflib.get_close_matches(name, self._actions, n=1, cutoff=0)
            raise ValueError(
                f"{key[:80]!r} is no option. The nearest is {nearest}, and `tsharded train --help` "
                "lists them all."
            )
        action = self._actions[name]
        words = _words(f"--{name}", action, node, is_negated)
        try:
            _, unknown = self._parser.parse_known_args(words)
        except argparse.ArgumentError as error:
            raise ValueError(f"{key}: {error.message}.") from error
        if unknown:
            raise ValueError(f"{key} cannot take the value {unknown[0]!r}.")
        return action, words


def _words(flag: str, action: argparse.Action, node: Any, is_negated: bool) -> list[str]:
    nargs = action.nargs
    if node.tag == f"{_YAML_TAG}null":  # An empty value leaves the default.
        return []
    if node.id == "sequence" and nargs not in (None, 0, "?"):
        values = [_text(flag, each) for each in node.value]
        for value in values:
            if value.startswith("--"):
                raise ValueError(
                    f"{flag} cannot take the value {value!r}, which looks like a flag."
                )
        return [flag, *values] if values else []
    text = _text(flag, node)
    is_on = _BOOLEANS.get(text.lower())
    if nargs == 0 and is_on is None:
        raise ValueError(f"{flag} is true or false, and not {text!r}.")
    if nargs in (0, "?") and is_on is not None:
        opposites = [name for name in action.option_strings if name != flag]
        has_opposite = isinstance(action, argparse.BooleanOptionalAction)
        return [flag] if is_on != is_negated else opposites if has_opposite else []
    return [f"{flag}={text}"]


def _text(flag: str, node: Any) -> str:
    if node.id != "scalar":
        raise ValueError(f"{flag} takes a plain value here, and not a {node.id}. {_EXAMPLE}")
    if not re.fullmatch(f"{_YAML_TAG}[a-z]+", node.tag):
        raise ValueError(f"{flag} has the tag {node.tag}, which is unknown. Write its value out.")
    # A shell would have done this for a flag.
    return os.path.expanduser(node.value) if node.value.startswith("~/") else node.value  # noqa: PTH111
