"""Numbers a kernel's registers. A constant gets a register too, so every operand is a number."""

import re

from .errors import PtxError
from .parser import Scope, integer

# They come first, in the order of `Special` in interpreter/launch.cpp.
SPECIAL_REGISTERS = (
    "%tid.x",
    "%laneid",
    "%warpid",
    "%ntid.x",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
)
# Triton's blocks have one dimension.
_FIXED_REGISTERS = {"%tid.y": 0, "%tid.z": 0, "%ntid.y": 1, "%ntid.z": 1}
_FLOAT_LITERAL = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")


class Registers:
    def __init__(self) -> None:
        self.count = len(SPECIAL_REGISTERS)
        self.constants: list[tuple[int, int]] = []  # Register and value.
        self._by_value: dict[int, int] = {}
        self._by_name: dict[tuple[Scope, str], int] = {}
        self.discard = self._allocate()  # For results that nothing reads.
        self.carry = self._allocate()  # The flag that `add.cc` sets and `addc` reads.

    def result(self, name: str, scope: Scope) -> int:
        """The register that an instruction writes. `_` discards the result."""
        if name == "_":
            return self.discard
        return self._named(scope.owner_of(name), name)

    def input(self, name: str, scope: Scope) -> int:
        """The register that holds a variable, a literal, or the address that a name stands for."""
        if _FLOAT_LITERAL.fullmatch(name):
            return self.constant(int(name[2:], 16))
        if name.removeprefix("-")[:1].isdigit():
            return self.constant(integer(name))
        if name in SPECIAL_REGISTERS:
            return SPECIAL_REGISTERS.index(name)
        if name in _FIXED_REGISTERS:
            return self.constant(_FIXED_REGISTERS[name])
        owner = scope.owner_of(name)
        if name in owner.addresses:
            return self.constant(owner.addresses[name])
        return self._named(owner, name)

    def constant(self, value: int) -> int:
        if value not in self._by_value:
            self._by_value[value] = self.table([value])
        return self._by_value[value]

    def table(self, values: list[int]) -> int:
        """The first of consecutive registers that hold these values."""
        first = self.count
        self.constants += [(self._allocate(), value) for value in values]
        return first

    def _named(self, owner: Scope, name: str) -> int:
        if (owner, name) not in self._by_name:
            if not owner.declares_register(name):
                raise PtxError(f"{name} is not a register")
            self._by_name[owner, name] = self._allocate()
        return self._by_name[owner, name]

    def _allocate(self) -> int:
        self.count += 1
        return self.count - 1
