"""Rules for instructions that address memory. Each returns a handler's name."""

from .draft import BITS, HALVES, INTEGERS, TYPES, Draft
from .errors import PtxError
from .native import Space
from .parser import Address

_SPACES = {
    "global": Space.GLOBAL,
    "shared": Space.SHARED,
    "shared::cta": Space.SHARED,
    "local": Space.LOCAL,
    "param": Space.PARAMETER,
    "param::entry": Space.PARAMETER,
}
_STORABLE = ("b8", "u8", "s8", *BITS, *INTEGERS, "f32", "f64")

# Every access takes effect at once and for all threads, which satisfies each of these.
_ORDERINGS = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel")
_SCOPES = ("cta", "cluster", "gpu", "sys")

# These steer the caches, and change no value. An access may have one of each group.
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last")
_CACHE_HINTS = (
    ("ca", "cg", "cs", "lu", "cv", "wb", "wt"),
    ("nc",),
    ("L1::no_allocate", *(f"L1::{eviction}" for eviction in _EVICTIONS)),
    ("L2::64B", "L2::128B", "L2::256B"),
)

_WORD_INTEGERS = ("u32", "u64", "s32", "s64")
_ATOMIC_TYPES = {
    "add": (*_WORD_INTEGERS, *HALVES, "f32", "f64"),
    "min": _WORD_INTEGERS,
    "max": _WORD_INTEGERS,
    "and": ("b32", "b64"),
    "or": ("b32", "b64"),
    "xor": ("b32", "b64"),
    "exch": ("b32", "b64"),
    "cas": BITS,
}


def _take_access(draft: Draft, types: tuple[str, ...]) -> tuple[str, int]:
    """Takes what all accesses have in common. Returns the type and the vector's length."""
    type_name = draft.type(types)
    vector = draft.optional("v2", "v4", "v8")
    count = draft.instruction.count = int(vector[1:]) if vector else 1
    if count * TYPES[type_name].bits * TYPES[type_name].parts > 128:
        raise PtxError("sm_90 moves 16 bytes at most")
    # A generic address is a global one, because `convert_address` makes no other kind.
    draft.instruction.space = _SPACES[draft.optional(*_SPACES) or "global"]
    draft.optional(*_ORDERINGS)
    draft.optional(*_SCOPES)
    _take_cache_hints(draft)
    return type_name, count


def _take_cache_hints(draft: Draft) -> None:
    for group in _CACHE_HINTS:
        draft.optional(*group)
    if draft.optional("L2::cache_hint") and draft.operands:
        draft.operands.pop()  # The policy.


def load(draft: Draft) -> str:
    type_name, count = _take_access(draft, _STORABLE)
    draft.result(count)
    if draft.instruction.space == Space.PARAMETER and _addresses_an_argument(draft):
        return _load_argument(draft, type_name, count)
    draft.address()
    return f"ld.{count * TYPES[type_name].bits // 8}"


def _addresses_an_argument(draft: Draft) -> bool:
    """Whether it is an argument or result of a call, and not one of the kernel's parameters."""
    address = draft.operands[0] if draft.operands else None
    if not isinstance(address, Address):
        return False
    return address.base in draft.scope.owner_of(address.base).registers


def _load_argument(draft: Draft, type_name: str, count: int) -> str:
    address = draft.address_operand()
    if address.offset or count > 1:
        raise PtxError("expected a whole argument of a call")
    draft.numbers.append(draft.registers.input(address.base, draft.scope))
    # Like any load, it widens the value to the size of its register.
    kind = "s" if TYPES[type_name].is_signed else "u"
    draft.instruction.source = TYPES[f"{kind}{TYPES[type_name].bits}"]
    draft.instruction.type = TYPES[f"{kind}64"]
    return "cvt.integer.integer"


def store(draft: Draft) -> str:
    type_name, count = _take_access(draft, _STORABLE)
    if draft.instruction.space == Space.PARAMETER:
        return _store_argument(draft)
    draft.address()
    draft.input(count)
    return f"st.{count * TYPES[type_name].bits // 8}"


def _store_argument(draft: Draft) -> str:
    """The parser has made a register of each argument of a call."""
    address = draft.address_operand()
    if address.offset:
        raise PtxError("expected a whole argument of a call")
    draft.numbers.append(draft.registers.result(address.base, draft.scope))
    draft.input()
    return "mov"


def atomic(draft: Draft) -> str:
    """atom, and red, which is atom without a result."""
    operation = draft.required(*_ATOMIC_TYPES)
    type_name, count = _take_access(draft, _ATOMIC_TYPES[operation])
    if draft.instruction.space not in (Space.GLOBAL, Space.SHARED):
        raise PtxError("an atomic needs global or shared memory")
    if draft.opcode == "red":
        draft.operands.insert(0, ("_",) * count)
    draft.result(count)
    draft.address()
    draft.input(count)
    if operation == "cas":
        draft.input()
    if type_name in HALVES:
        draft.required("noftz")
    if type_name == "f32" and draft.instruction.space == Space.GLOBAL:
        return "atom.add.ftz.float"  # The adders in the L2 cache flush subnormals.
    return "atom.add.float" if TYPES[type_name].mantissa_bits else f"atom.{operation}"


def copy_asynchronously(draft: Draft) -> str:
    """cp.async, with which Triton pipelines the loads of a loop that has `num_stages`."""
    draft.required("async")
    if step := draft.optional("commit_group", "wait_group"):
        if step == "wait_group":
            draft.instruction.count = draft.literal()
        draft.whole_warp()  # The interpreter counts groups by warp, and a GPU by thread.
        return f"cp.async.{step}"

    draft.instruction.space = _SPACES[draft.required("shared", "shared::cta")]
    draft.required("global")
    _take_cache_hints(draft)
    draft.address()
    source = draft.address_operand()
    draft.numbers.append(draft.registers.input(source.base, draft.scope))
    size = draft.instruction.count = draft.literal()
    if size not in (4, 8, 16):
        raise PtxError("a copy has 4, 8 or 16 bytes")
    if not draft.operands:
        draft.operands.append(str(size))
    if str(draft.operands[0]).startswith("%p"):
        raise PtxError("unknown form: the last operand must be a size, not a predicate")
    draft.input()
    draft.numbers.append(draft.registers.constant(source.offset))
    return "cp.async"


def move_matrices(draft: Draft) -> str:
    """ldmatrix and stmatrix."""
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        draft.required(modifier)
    draft.instruction.space = _SPACES[draft.required("shared", "shared::cta")]
    count = draft.instruction.count = int(draft.required("x1", "x2", "x4")[1:])
    if draft.opcode == "ldmatrix":
        draft.result(count)
        draft.address()
    else:
        draft.address()
        draft.input(count)
    draft.whole_warp()
    return f"{draft.opcode}.trans" if draft.optional("trans") else draft.opcode


def convert_address(draft: Draft) -> str:
    """cvta between global and generic addresses, which are equal."""
    draft.optional("to")
    draft.required("global")
    draft.type(("u64",))
    draft.result_and_inputs(1)
    return "mov"


def create_policy(draft: Draft) -> str:
    """A cache policy is opaque, and only `L2::cache_hint` takes one, so any value serves."""
    draft.required("fractional")
    draft.required(*(f"L2::{eviction}" for eviction in _EVICTIONS))
    draft.optional("L2::evict_first", "L2::evict_unchanged")
    draft.type(("b64",))
    draft.result()
    if draft.operands:
        draft.operand()  # The fraction of accesses that the policy applies to.
    draft.numbers.append(draft.registers.constant(0))
    return "mov"


def fence(draft: Draft) -> str:
    """fence and membar."""
    draft.optional("sc", "acq_rel")
    draft.required(*_SCOPES, "gl")
    return "fence"


RULES = {
    "ld": load,
    "st": store,
    "atom": atomic,
    "red": atomic,
    "cp": copy_asynchronously,
    "ldmatrix": move_matrices,
    "stmatrix": move_matrices,
    "cvta": convert_address,
    "createpolicy": create_policy,
    "fence": fence,
    "membar": fence,
}
