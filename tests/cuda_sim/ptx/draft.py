"""An instruction while it is being decoded from a statement.

A rule takes the modifiers and operands that it understands, and `finish` refuses any that are left.
So nothing in a statement can be ignored by accident.
"""

from collections.abc import Collection

from . import native
from .errors import PtxError
from .native import NO_REGISTER, Flag, Rounding, Type
from .parser import Address, Operand, Statement, integer
from .registers import Registers


def _floats(name: str, bits: int, mantissa_bits: int) -> dict[str, Type]:
    return {
        name: Type(bits, parts=1, mantissa_bits=mantissa_bits),
        f"{name}x2": Type(bits, parts=2, mantissa_bits=mantissa_bits),
    }


TYPES = {
    "pred": Type(bits=1, parts=1),
    **{
        f"{kind}{bits}": Type(bits, parts=1, is_signed=kind == "s")
        for kind in "bus"
        for bits in (8, 16, 32, 64)
    },
    "u16x2": Type(bits=16, parts=2),
    "s16x2": Type(bits=16, parts=2, is_signed=True),
    "f64": Type(bits=64, parts=1, mantissa_bits=52),
    **_floats("f32", bits=32, mantissa_bits=23),
    **_floats("f16", bits=16, mantissa_bits=10),
    **_floats("bf16", bits=16, mantissa_bits=7),
    **_floats("e4m3", bits=8, mantissa_bits=3),
    **_floats("e5m2", bits=8, mantissa_bits=2),
}

BITS = ("b16", "b32", "b64")
SIGNED = ("s16", "s32", "s64")
INTEGERS = ("u16", "u32", "u64", *SIGNED)
HALVES = ("f16", "f16x2", "bf16", "bf16x2")
FLOATS = (*HALVES, "f32", "f32x2", "f64")


class Draft:
    def __init__(self, statement: Statement, registers: Registers) -> None:
        self.opcode = statement.opcode
        self.scope = statement.scope
        self.registers = registers
        self.modifiers = list(statement.modifiers)  # Those not yet taken, like `operands`.
        self.operands = list(statement.operands)
        self.numbers: list[int] = []  # The registers of the instruction's operands.
        self.instruction = native.Instruction(guard=NO_REGISTER, members=NO_REGISTER)
        if statement.guard:
            self.instruction.guard = registers.input(statement.guard.lstrip("!"), self.scope)
            self.instruction.is_negated = statement.guard.startswith("!")

    def finish(self, handler: str) -> native.Instruction:
        if self.modifiers:
            raise PtxError(f"unknown modifier .{self.modifiers[0]}")
        if self.operands:
            raise PtxError("too many operands")
        self.instruction.execute = native.handler(handler)
        self.instruction.operands[: len(self.numbers)] = self.numbers
        return self.instruction

    def optional(self, *choices: str) -> str | None:
        """Takes the first modifier that is one of these."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def required(self, *choices: str) -> str:
        modifier = self.optional(*choices)
        if modifier is None:
            raise PtxError(f"unknown form: expected one of .{' .'.join(choices)}")
        return modifier

    def type(self, choices: Collection[str]) -> str:
        name = self.required(*choices)
        self.instruction.type = TYPES[name]
        return name

    def rounding(self, choices: Collection[str] = tuple(Rounding.__members__)) -> str | None:
        name = self.optional(*choices)
        self.instruction.rounding = Rounding[name.removesuffix("i") if name else "rn"]
        return name

    def flags(self, *flags: Flag) -> None:
        for flag in flags:
            if self.optional(flag.name):
                self.instruction.flags |= flag

    def operand(self) -> Operand:
        if not self.operands:
            raise PtxError("too few operands")
        return self.operands.pop(0)

    def names(self, count: int = 1) -> tuple[str, ...]:
        """Takes an operand that is a vector of this length. One name needs no braces."""
        operand = self.operand()
        names = (operand,) if isinstance(operand, str) else operand
        if isinstance(names, Address) or len(names) != count:
            raise PtxError(f"expected an operand of {count} registers")
        return names

    def result(self, count: int = 1) -> None:
        self.numbers += [self.registers.result(name, self.scope) for name in self.names(count)]

    def input(self, count: int = 1) -> None:
        self.numbers += [self.registers.input(name, self.scope) for name in self.names(count)]

    def result_and_inputs(self, inputs: int) -> None:
        self.result()
        for _ in range(inputs):
            self.input()

    def literal(self) -> int:
        (text,) = self.names()
        return integer(text)

    def address_operand(self) -> Address:
        operand = self.operand()
        if not isinstance(operand, Address):
            raise PtxError("expected an address")
        return operand

    def address(self) -> None:
        operand = self.address_operand()
        self.numbers.append(self.registers.input(operand.base, self.scope))
        self.instruction.offset = operand.offset

    def members(self) -> None:
        """Takes the operand that names the lanes that execute the instruction together."""
        (name,) = self.names()
        self.instruction.members = self.registers.input(name, self.scope)

    def whole_warp(self) -> None:
        self.instruction.members = self.registers.constant(0xFFFFFFFF)
