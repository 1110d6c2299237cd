"""Replaces each call of a module's own functions by a copy of the function's body.

Triton inlines nearly everything itself, but not all of libdevice: fp64 `pow` stays a call.
"""

import re
from dataclasses import dataclass

from .errors import PtxError

_NAME = r"[%$\w]+"
_HEADER = re.compile(
    rf"""(?P<extern>\.extern\s+)?(?:\.(?:visible|weak)\s+)?\.func\s*
    (?:\((?P<results>[^)]*)\))?\s*(?P<name>{_NAME})\s*\((?P<parameters>[^)]*)\)
    \s*(?:\.noreturn\s*)?(?P<end>[;{{])""",
    re.VERBOSE,
)
_CALL = re.compile(
    rf"""(?P<guard>@!?{_NAME}\s+)?\bcall(?:\.uni)?\s*
    (?:\((?P<results>[^)]*)\)\s*,)?\s*(?P<name>{_NAME})\s*(?:,\s*\((?P<arguments>[^)]*)\))?\s*;""",
    re.VERBOSE,
)
_RETURN = re.compile(r"\bret(\.uni)?\s*;")


@dataclass(frozen=True)
class _Function:
    results: list[str]
    parameters: list[str]
    body: str


def inline_functions(text: str) -> str:
    """The module without its functions. `text` has no comments."""
    functions: dict[str, _Function] = {}
    position = 0
    while header := _HEADER.search(text, position):
        end = header.end()
        if header["extern"]:  # The parser decides whether it knows this one.
            position = end
            continue
        if header["end"] == "{":  # Or else it is only declared here.
            end = _end_of_block(text, end)
            body = text[header.end() : end - 1]
            results = _formal_names(header["results"])
            functions[header["name"]] = _Function(
                results, _formal_names(header["parameters"]), body
            )
        position = header.start()
        text = text[:position] + text[end:]
    return _inline_calls(text, functions, callers=()) if functions else text


def _end_of_block(text: str, start: int) -> int:
    """The position after the brace that closes the one before `start`."""
    depth = 1
    for brace in re.finditer(r"[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return start + brace.end()
    raise PtxError("a function has no closing brace")


def _items(text: str | None) -> list[str]:
    return [" ".join(item.split()) for item in (text or "").split(",") if item.strip()]


def _formal_names(text: str | None) -> list[str]:
    names = []
    for item in _items(text):
        found = re.fullmatch(rf"\.param \.[busf](?:8|16|32|64) ({_NAME})", item)
        if found is None:
            raise PtxError(f"unknown parameter `{item}`: a function takes and returns only scalars")
        names.append(found[1])
    return names


def _inline_calls(text: str, functions: dict[str, _Function], callers: tuple[str, ...]) -> str:
    def inline(call: re.Match[str]) -> str:
        name = call["name"]
        if name not in functions:
            return call[0]
        if name in callers or call["guard"]:
            raise PtxError(f"unknown form: a recursive or predicated call of {name}")
        function = functions[name]
        results = _items(call["results"])
        arguments = _items(call["arguments"])
        if (len(results), len(arguments)) != (len(function.results), len(function.parameters)):
            raise PtxError(f"a call of {name} has the wrong number of arguments or results")

        # The copy has a scope of its own. Its caller may use the same names for what it passes, so
        # values cross over in registers that neither of them can name.
        inputs = [f"$inlined_input{index}" for index in range(len(arguments))]
        outputs = [f"$inlined_output{index}" for index in range(len(results))]
        body = _RETURN.sub("bra $inlined_end;", function.body)
        lines = [
            "{",
            *_declarations(inputs + outputs),
            *_moves(inputs, arguments),
            "{",
            *_declarations(function.parameters + function.results),
            *_moves(function.parameters, inputs),
            "{",
            _inline_calls(body, functions, (*callers, name)),
            "}",
            "$inlined_end:",
            *_moves(outputs, function.results),
            "}",
            *_moves(results, outputs),
            "}",
        ]
        return "\n".join(lines)

    return _CALL.sub(inline, text)


def _declarations(names: list[str]) -> list[str]:
    return [f".reg .b64 {name};" for name in names]


def _moves(targets: list[str], sources: list[str]) -> list[str]:
    return [f"mov.b64 {target}, {source};" for target, source in zip(targets, sources, strict=True)]
