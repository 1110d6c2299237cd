"""Rules for instructions that compute on one thread's registers. Each returns a handler's name."""

from .draft import BITS, FLOATS, HALVES, INTEGERS, SIGNED, TYPES, Draft
from .errors import PtxError
from .native import Flag, Outcome, Rounding

_WORDS = ("b32", "b64")
_PACKED_INTEGERS = ("u16x2", "s16x2")
_MOVABLE = (*BITS, *INTEGERS, "f32", "f64")

# Opcode: the number of inputs, and the types.
INTEGER_FORMS = {
    "add": (2, INTEGERS + _PACKED_INTEGERS),
    "min": (2, INTEGERS + _PACKED_INTEGERS),
    "max": (2, INTEGERS + _PACKED_INTEGERS),
    "sub": (2, INTEGERS),
    "mul": (2, INTEGERS),
    "mad": (3, INTEGERS),
    "div": (2, INTEGERS),
    "rem": (2, INTEGERS),
    "neg": (1, SIGNED),
    "abs": (1, SIGNED),
    "and": (2, (*BITS, "pred")),
    "or": (2, (*BITS, "pred")),
    "xor": (2, (*BITS, "pred")),
    "not": (1, (*BITS, "pred")),
    "lop3": (4, ("b32",)),
    "shl": (2, BITS),
    "shr": (2, BITS + INTEGERS),
    "shf": (3, ("b32",)),
    "bfe": (3, ("u32", "u64", "s32", "s64")),
    "bfi": (4, _WORDS),
    "prmt": (3, ("b32",)),
    "brev": (1, _WORDS),
    "clz": (1, _WORDS),
    "popc": (1, _WORDS),
    "selp": (3, _MOVABLE),
}

FLOAT_FORMS = {
    "add": (2, FLOATS),
    "sub": (2, FLOATS),
    "mul": (2, FLOATS),
    "fma": (3, FLOATS),
    "min": (2, FLOATS),
    "max": (2, FLOATS),
    "neg": (1, FLOATS),
    "abs": (1, FLOATS),
    "copysign": (2, ("f32", "f64")),
    "div": (2, ("f32", "f64")),
    "rcp": (1, ("f32", "f64")),
    "sqrt": (1, ("f32", "f64")),
    "rsqrt": (1, ("f32", "f64")),
    "ex2": (1, ("f32", *HALVES)),
    "tanh": (1, ("f32", *HALVES)),
    "lg2": (1, ("f32",)),
    "sin": (1, ("f32",)),
    "cos": (1, ("f32",)),
}

_ORDERED = {
    "eq": Outcome.EQUAL,
    "ne": Outcome.LESS | Outcome.GREATER,
    "lt": Outcome.LESS,
    "le": Outcome.LESS | Outcome.EQUAL,
    "gt": Outcome.GREATER,
    "ge": Outcome.GREATER | Outcome.EQUAL,
}
_UNSIGNED_COMPARISONS = {
    **_ORDERED,
    "lo": _ORDERED["lt"],
    "ls": _ORDERED["le"],
    "hi": _ORDERED["gt"],
    "hs": _ORDERED["ge"],
}
_FLOAT_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": outcomes | Outcome.UNORDERED for name, outcomes in _ORDERED.items()},
    "num": Outcome.LESS | Outcome.EQUAL | Outcome.GREATER,
    "nan": Outcome.UNORDERED,
}

_CONVERTIBLE = ("u8", "s8", *INTEGERS, *HALVES, "f32", "f64", "e4m3x2", "e5m2x2")
_TO_INTEGRAL = ("rni", "rzi", "rmi", "rpi")


def compute(draft: Draft) -> str:
    """Any opcode of the two tables of forms."""
    if "cc" in draft.modifiers and draft.opcode in ("add", "sub", "mad"):
        return compute_with_carry(draft)
    is_float = any(modifier in FLOATS for modifier in draft.modifiers)
    if draft.opcode in FLOAT_FORMS and (is_float or draft.opcode not in INTEGER_FORMS):
        return _compute_floats(draft)
    return _compute_integers(draft)


def _compute_integers(draft: Draft) -> str:
    opcode = draft.opcode
    inputs, types = INTEGER_FORMS[opcode]
    type_name = draft.type(types)
    draft.result_and_inputs(inputs)
    if type_name in _PACKED_INTEGERS:
        return f"{opcode}.x2"
    if opcode in ("mul", "mad") and draft.required("lo", "wide", "hi") == "hi":
        return f"{opcode}.hi"
    if opcode == "shf":
        return f"shf.{draft.required('l', 'r')}.{draft.required('clamp', 'wrap')}"
    return opcode


def _compute_floats(draft: Draft) -> str:
    opcode = draft.opcode
    inputs, types = FLOAT_FORMS[opcode]
    type_name = draft.type(types)
    draft.result_and_inputs(inputs)
    draft.flags(Flag.ftz)
    # The interpreter computes in doubles, so it cannot round a double any other way.
    roundings = ("rn",) if type_name == "f64" else tuple(Rounding.__members__)

    if opcode in ("add", "sub", "mul", "fma"):
        draft.rounding(roundings)
        draft.flags(Flag.sat, Flag.relu)
    elif opcode in ("div", "rcp", "sqrt"):
        if not draft.rounding(roundings):
            approximation = draft.required("approx", "full")
            if opcode == "div" and approximation == "approx":
                return "div.approx.float"
    elif opcode in ("min", "max"):
        if draft.optional("NaN"):
            return f"{opcode}.NaN.float"
    elif opcode not in ("neg", "abs", "copysign"):
        draft.required("approx")

    is_plain = not draft.instruction.flags and draft.instruction.rounding == Rounding.rn
    if type_name == "f32" and is_plain and opcode in ("add", "sub", "mul", "div", "fma"):
        return f"{opcode}.f32"
    if type_name == "f64" and opcode in ("add", "sub", "fma"):
        return f"{opcode}.f64"
    return f"{opcode}.float"


def compute_with_carry(draft: Draft) -> str:
    """addc, subc and madc read the carry, and .cc sets it. sin and cos use them on large angles."""
    opcode = draft.opcode.removesuffix("c")
    registers = draft.registers
    draft.type(("u32", "u64", "s32", "s64"))
    draft.result_and_inputs(2)
    if opcode == "mad":
        draft.input()
        opcode = f"mad.{draft.required('lo', 'hi')}"
    else:
        draft.numbers.append(registers.constant(0))
    draft.numbers.append(registers.carry if draft.opcode.endswith("c") else registers.constant(0))
    draft.numbers.append(registers.carry if draft.optional("cc") else registers.discard)
    return f"{opcode}.carry"


def compare(draft: Draft) -> str:
    type_name = draft.type((*BITS, *INTEGERS, *FLOATS))
    if type_name in FLOATS:
        draft.flags(Flag.ftz)
        comparisons = _FLOAT_COMPARISONS
    else:
        comparisons = _ORDERED if type_name in SIGNED else _UNSIGNED_COMPARISONS
    draft.instruction.outcomes = comparisons[draft.required(*comparisons)]
    draft.result(TYPES[type_name].parts)
    draft.input()
    draft.input()
    return "setp.float" if type_name in FLOATS else "setp"


def move(draft: Draft) -> str:
    draft.type((*_MOVABLE, "pred"))
    if len(draft.operands) != 2:
        raise PtxError("expected two operands")
    results, inputs = (len(each) if isinstance(each, tuple) else 1 for each in draft.operands)
    if (results, inputs) not in ((1, 1), (1, 2), (1, 4), (2, 1), (4, 1)):
        raise PtxError("expected a vector of 2 or 4 registers on one side at most")
    draft.result(results)
    draft.input(inputs)
    draft.instruction.count = results * inputs
    if results > 1:
        return "mov.unpack"
    return "mov.pack" if inputs > 1 else "mov"


def convert(draft: Draft) -> str:
    target_name = draft.type(_CONVERTIBLE)
    source_name = draft.required(*_CONVERTIBLE)
    target = TYPES[target_name]
    source = draft.instruction.source = TYPES[source_name]
    if target.parts < source.parts or (target.parts > 1 and not source.mantissa_bits):
        raise PtxError("unknown conversion")
    draft.result_and_inputs(target.parts // source.parts)

    if not source.mantissa_bits and not target.mantissa_bits:
        return "cvt.integer.integer"
    draft.flags(Flag.ftz)
    if not target.mantissa_bits:
        if not draft.rounding(_TO_INTEGRAL):
            raise PtxError("a conversion to an integer needs .rni, .rzi, .rmi or .rpi")
        draft.optional("sat")  # Such a conversion saturates with or without it.
        return "cvt.integer.float"

    draft.flags(Flag.sat)
    if source_name == target_name and draft.rounding(_TO_INTEGRAL):
        return "cvt.integral.float"
    draft.rounding(("rn",) if target_name == "f64" else tuple(Rounding.__members__))
    if not source.mantissa_bits:
        return "cvt.float.integer"
    if target.bits <= 16:
        draft.flags(Flag.relu, Flag.satfinite)
    if target.bits == 8 and not draft.instruction.flags & Flag.satfinite:
        raise PtxError("a conversion to fp8 needs .satfinite")
    if (target_name, source_name) == ("f32", "bf16") and not draft.instruction.flags:
        return "cvt.f32.bf16"
    return "cvt.float.float"


RULES = {
    **dict.fromkeys([*INTEGER_FORMS, *FLOAT_FORMS], compute),
    **dict.fromkeys(["addc", "subc", "madc"], compute_with_carry),
    "setp": compare,
    "mov": move,
    "cvt": convert,
}
