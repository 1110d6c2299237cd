"""Splits the text of a module with one kernel into declarations and statements."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath

from .errors import PtxError
from .inlining import inline_functions

# Where kernels see the module's own variables. No host memory has such an address.
VARIABLES_ADDRESS = 0x7A << 56


@dataclass(frozen=True)
class Address:
    """An operand in brackets."""

    base: str
    offset: int


# A tuple is a vector `{a, b}`, a pair of results `a|b`, or the arguments of a call.
Operand = str | Address | tuple[str, ...]


@dataclass(eq=False)
class Scope:
    """The names declared in one pair of braces. Inline assembly reuses names in scopes."""

    outer: "Scope | None" = None
    registers: set[str] = field(default_factory=set)
    register_ranges: dict[str, int] = field(default_factory=dict)  # `%r<8>` is {"%r": 8}.
    addresses: dict[str, int] = field(default_factory=dict)  # Of variables and parameters.
    labels: dict[str, int] = field(default_factory=dict)  # The index of the next statement.
    branch_tables: dict[str, list[str]] = field(default_factory=dict)

    def declares_register(self, name: str) -> bool:
        prefix = name.rstrip("0123456789")
        if prefix != name and int(name[len(prefix) :]) < self.register_ranges.get(prefix, 0):
            return True
        return name in self.registers

    def owner_of(self, name: str) -> "Scope":
        """The innermost scope that declares the name."""
        if self.declares_register(name) or name in self.addresses or name in self.labels:
            return self
        if self.outer is None:
            raise PtxError(f"unknown name {name}")
        return self.outer.owner_of(name)


@dataclass(frozen=True)
class Statement:
    guard: str | None  # `%p1` or `!%p1`.
    opcode: str
    modifiers: list[str]
    operands: list[Operand]
    scope: Scope
    text: str
    location: str | None  # The file and line of the Python that it was compiled from.

    def __str__(self) -> str:
        return f"`{' '.join(self.text.split())}`" + (f" ({self.location})" if self.location else "")


@dataclass
class Kernel:
    name: str = ""
    parameters: list[tuple[int, int]] = field(default_factory=list)  # Offset and size.
    required_threads: int | None = None
    max_threads: int = 1024
    variables: bytearray = field(default_factory=bytearray)
    local_bytes: int = 0
    statements: list[Statement] = field(default_factory=list)


_NAME = r"[%$\w]+"
_TYPE = r"\.[busf](?P<bits>8|16|32|64)"
_VARIABLE = rf"(?:\.align (?P<align>\d+) )?{_TYPE} (?P<name>{_NAME})(?:\[(?P<length>\d+)\])?"
_POINTER_HINT = r" \.ptr(?: \.global)?(?: \.align \d+)?"
_REGISTER_TYPE = r"\.(?:pred|[busf](?:8|16|32|64)|b?f16(?:x2)?)"

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DEBUG_SECTION = re.compile(r"\.section\s+\.debug_\w+\s*\{[^}]*\}")
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"[^\n]*')
_ENTRY = re.compile(
    rf"(?:\.visible\s+)?\.entry\s+({_NAME})\s*\(([^)]*)\)([^{{]*)\{{(.*)\}}", re.DOTALL
)
_BODY_ITEM = re.compile(
    rf"""\s*(?:
        \.loc\s+(?P<file>\d+)\s+(?P<line>\d+)[^\n]*
        | (?P<brace>[{{}}])
        | (?P<label>{_NAME})\s*:
        | (?P<statement>[^;]*);
        | (?P<unfinished>\S[^\n]*)
    )""",
    re.VERBOSE,
)
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,]+")


def parse(text: str) -> Kernel:
    files = {number: PurePath(path).name for number, path in _FILE.findall(text)}
    text = _DEBUG_SECTION.sub("", _COMMENT.sub("", _FILE.sub("", text)))
    text = inline_functions(text)
    entry = _ENTRY.search(text)
    if entry is None or text.count(".entry") != 1:
        raise PtxError("a module must have exactly one .entry")
    name, parameters, attributes, body = entry.groups()

    kernel = Kernel(name)
    scope = Scope()
    _parse_module(text[: entry.start()] + text[entry.end() :], kernel, scope)
    _parse_parameters(parameters, kernel, scope)
    _parse_attributes(attributes, kernel)
    _parse_body(body, kernel, scope, files)
    return kernel


def _squeeze(text: str) -> str:
    return " ".join(text.split())


def _unknown(directive: str) -> PtxError:
    return PtxError(f"unknown directive `{directive[:100]}`")


def _place(variable: re.Match[str], used: int) -> tuple[int, int]:
    """The offset and the size of a variable that follows `used` bytes of others."""
    element = int(variable["bits"]) // 8
    alignment = int(variable["align"] or element)
    return used + -used % alignment, element * int(variable["length"] or 1)


def _parse_module(text: str, kernel: Kernel, scope: Scope) -> None:
    text = re.sub(
        r"\.version\s+[\d.]+|\.target\s+sm_90a?\b(, debug)?|\.address_size\s+64", "", text
    )
    for directive in filter(None, map(_squeeze, text.split(";"))):
        if found := re.fullmatch(rf"\.extern \.shared \.align \d+ \.b8 ({_NAME})\[\]", directive):
            scope.addresses[found[1]] = 0
        elif found := re.fullmatch(rf"\.global {_VARIABLE}(?: = \{{(?P<values>.*)\}})?", directive):
            offset, size = _place(found, len(kernel.variables))
            element = int(found["bits"]) // 8
            values = found["values"].split(",") if found["values"] else []
            data = b"".join(integer(v.strip()).to_bytes(8, "little")[:element] for v in values)
            kernel.variables = kernel.variables.ljust(offset, b"\0") + data.ljust(size, b"\0")
            scope.addresses[found["name"]] = VARIABLES_ADDRESS + offset
        elif not re.fullmatch(r"\.extern \.func __assertfail ?\([^)]*\)( ?\.noreturn)?", directive):
            raise _unknown(directive)


def _parse_parameters(text: str, kernel: Kernel, scope: Scope) -> None:
    used = 0
    for directive in filter(None, map(_squeeze, text.split(","))):
        found = re.fullmatch(rf"\.param {_VARIABLE}", re.sub(_POINTER_HINT, "", directive))
        if found is None:
            raise _unknown(directive)
        offset, size = _place(found, used)
        kernel.parameters.append((offset, size))
        scope.addresses[found["name"]] = offset
        used = offset + size


def _parse_attributes(text: str, kernel: Kernel) -> None:
    for directive in map(_squeeze, re.findall(r"\S[^.]*", text)):
        if found := re.fullmatch(r"\.reqntid (\d+)(, 1)*", directive):
            kernel.required_threads = int(found[1])
        elif found := re.fullmatch(r"\.maxntid (\d+)(, 1)*", directive):
            kernel.max_threads = int(found[1])
        # These two only steer the allocation of registers.
        elif not re.fullmatch(r"\.(maxnreg|minnctapersm) \d+", directive):
            raise _unknown(directive)


def _parse_body(text: str, kernel: Kernel, module: Scope, files: dict[str, str]) -> None:
    scope = Scope(module)
    label = ""
    location = None
    for item in _BODY_ITEM.finditer(text):
        statement = item["statement"]
        if item["file"]:
            location = f"{files.get(item['file'], '?')}:{item['line']}"
        elif item["brace"] == "{":
            scope = Scope(scope)
        elif item["brace"] == "}":
            if scope.outer is None or scope.outer is module:
                raise PtxError("a brace closes a scope that is not open")
            scope = scope.outer
        elif item["label"]:
            label = item["label"]
            scope.labels[label] = len(kernel.statements)
        elif item["unfinished"]:
            raise PtxError(f"`{item['unfinished']}` does not end in a semicolon")
        elif statement.startswith(".branchtargets"):
            scope.branch_tables[label] = re.findall(_NAME, statement)[1:]
        elif statement.startswith("."):
            _parse_declaration(_squeeze(statement), kernel, scope)
        elif statement:
            kernel.statements.append(_parse_instruction(statement, scope, location))
    # A kernel may run off its end, and a label may stand there.
    kernel.statements.append(_parse_instruction("ret", scope, None))


def _parse_declaration(directive: str, kernel: Kernel, scope: Scope) -> None:
    # A call's argument is stored and then passed, so a register serves for it.
    if found := re.fullmatch(rf"\.(?:reg|param) ?{_REGISTER_TYPE} (.*)", directive):
        for name in found[1].replace(" ", "").split(","):
            if numbered := re.fullmatch(rf"({_NAME})<(\d+)>", name):
                scope.register_ranges[numbered[1]] = int(numbered[2])
            else:
                scope.registers.add(name)
    elif found := re.fullmatch(rf"\.local {_VARIABLE}", directive):
        offset, size = _place(found, kernel.local_bytes)
        scope.addresses[found["name"]] = offset
        kernel.local_bytes = offset + size
    # These are hints to ptxas, and change no result.
    elif not re.fullmatch(r'\.pragma "(nounroll|used_bytes_mask \w+)"', directive):
        raise _unknown(directive)


def _parse_instruction(text: str, scope: Scope, location: str | None) -> Statement:
    found = _INSTRUCTION.fullmatch(text)
    if found is None:
        raise PtxError(f"cannot parse `{_squeeze(text)}`")
    guard, name, rest = found.groups()
    opcode, *modifiers = name.split(".")
    operands = [_parse_operand(each) for each in _OPERAND.findall("".join(rest.split()))]
    return Statement(guard, opcode, modifiers, operands, scope, text, location)


def _parse_operand(text: str) -> Operand:
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(base, integer(offset or "0"))
    if text[0] in "{(":
        return tuple(text[1:-1].split(","))
    if "|" in text:
        return tuple(text.split("|"))
    return text


def integer(text: str) -> int:
    """The 64 bits of a decimal or hexadecimal literal."""
    try:
        return int(text.removesuffix("U"), 0) % 2**64
    except ValueError:
        raise PtxError(f"unknown literal {text}") from None
