"""Rules for branches, barriers and exchanges among lanes. Each returns a handler's name."""

from .draft import Draft
from .errors import PtxError
from .parser import Scope


def _target(label: str, scope: Scope) -> int:
    owner = scope.owner_of(label)
    if label not in owner.labels:
        raise PtxError(f"{label} is not a label")
    return owner.labels[label]


def branch(draft: Draft) -> str:
    draft.optional("uni")  # A promise that no lanes diverge, which the interpreter does not need.
    (label,) = draft.names()
    draft.instruction.offset = _target(label, draft.scope)
    return "bra"


def branch_by_index(draft: Draft) -> str:
    draft.required("idx")
    draft.optional("uni")
    draft.input()
    (table,) = draft.names()
    labels = draft.scope.owner_of(table).branch_tables.get(table)
    if not labels:
        raise PtxError(f"{table} is not a list of branch targets")
    draft.numbers.append(draft.registers.table([_target(each, draft.scope) for each in labels]))
    draft.instruction.count = len(labels)
    return "brx"


def leave(draft: Draft) -> str:
    """ret and exit, which are alike in a kernel."""
    draft.optional("uni")
    return "ret"


def call(draft: Draft) -> str:
    draft.optional("uni")
    if draft.operand() != "__assertfail":
        raise PtxError("unknown function: only __assertfail and the module's own can be called")
    draft.input(5)
    return "assertfail"


def barrier(draft: Draft) -> str:
    """bar and barrier, for the whole block or within a warp."""
    draft.required("sync")
    if draft.optional("warp"):
        draft.members()
        return "fence"  # Waiting for the members is all that it does.
    draft.optional("cta")
    draft.optional("aligned")
    if draft.literal() != 0 or draft.operands:
        raise PtxError("unknown barrier: only barrier 0 of the whole block is simulated")
    draft.whole_warp()
    return "bar"


def shuffle(draft: Draft) -> str:
    draft.required("sync")
    draft.type(("b32",))
    if draft.operands and isinstance(draft.operands[0], str):
        draft.operands[0] = (draft.operands[0], "_")  # The predicate is optional.
    draft.result(2)
    for _ in range(3):
        draft.input()
    draft.members()
    return f"shfl.{draft.required('up', 'down', 'bfly', 'idx')}"


def reduce(draft: Draft) -> str:
    draft.required("sync")
    operation = draft.required("add", "min", "max", "and", "or", "xor")
    draft.type(("u32", "s32") if operation in ("add", "min", "max") else ("b32",))
    draft.result_and_inputs(1)
    draft.members()
    return f"redux.{operation}"


def vote(draft: Draft) -> str:
    draft.required("sync")
    mode = draft.required("all", "any", "uni", "ballot")
    draft.type(("b32",) if mode == "ballot" else ("pred",))
    draft.result_and_inputs(1)
    draft.members()
    return f"vote.{mode}"


RULES = {
    "bra": branch,
    "brx": branch_by_index,
    "ret": leave,
    "exit": leave,
    "trap": lambda draft: "trap",
    "call": call,
    "bar": barrier,
    "barrier": barrier,
    "shfl": shuffle,
    "redux": reduce,
    "vote": vote,
}
