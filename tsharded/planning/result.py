"""What `plan` returns, and its table."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tsharded.planning.gpus import GIB
from tsharded.runtime.unit import Unit


@dataclass(frozen=True)
class Units:
    """Units that are alike. The figures are those of one."""

    path: str  # With * for a number, and empty for the root.
    count: int
    parameters: int
    gathered_bytes: int
    transport: str  # "packed", "direct" or "mixed".


@dataclass(frozen=True)
class Alternative:
    changes: dict[str, Any]  # Keywords of `plan`, but "master" is a field of `Precision`.
    peak_bytes: int
    step_seconds: float
    reserve_bytes: int


@dataclass(frozen=True)
class Plan:
    """Sizes are those of one GPU in one step. `dataclasses.asdict` gives what `--json` prints."""

    model: str
    parameters: int
    gpu: str
    world_size: int
    batch_size: int
    seq_len: int | None
    units: list[Units]
    memory: dict[str, int]  # Bytes by kind, at the moment of the peak.
    peak_bytes: int
    reserve: dict[str, int]  # Bytes beside the peak, by who holds them.
    reserve_bytes: int
    capacity_bytes: int
    fits: bool
    host_bytes: int  # What `offload` keeps in host memory.
    sent_bytes: int
    step_seconds: float
    exposed_share: float  # Of the time that communication takes, the share that compute waits.
    alternatives: list[Alternative]  # If it does not fit: those that do, the cheapest first.
    notes: list[str]

    def __repr__(self) -> str:
        return describe(self, _as_keywords)


def describe(plan: Plan, spell: Callable[[Mapping[str, Any]], str]) -> str:
    """The table. `spell` turns the changes of an alternative into text."""
    rows = f"{plan.batch_size:,} row{'s' * (plan.batch_size > 1)}"
    length = f" of {plan.seq_len:,} tokens" if plan.seq_len else ""
    lines = [
        f"{plan.model}, {plan.parameters:,} parameters, on {plan.world_size:,} x {plan.gpu}",
        f"A step has {rows}{length}",
    ]
    lines += _table(
        ("Unit", "Count", "Parameters", "Gathered", "Transport"),
        *(
            (
                u.path or "(root)",
                u.count,
                f"{u.parameters:,}",
                _size(u.gathered_bytes),
                u.transport,
            )
            for u in plan.units
        ),
    )
    sizes = plan.memory | {"peak": plan.peak_bytes}
    sizes |= {f"reserve: {holder}": size for holder, size in plan.reserve.items()}
    sizes["the run needs"] = plan.peak_bytes + plan.reserve_bytes
    lines += _table(
        ("Memory of one GPU", "Counted"),
        *((name, _size(size)) for name, size in sizes.items()),
        ("the card has", _size(plan.capacity_bytes)),
        *([("offloaded to the host", _size(plan.host_bytes))] if plan.host_bytes else []),
    )
    tokens = plan.batch_size * (plan.seq_len or 1) / plan.world_size / plan.step_seconds
    lines += _table(
        ("A step", "Modelled"),
        ("time", _time(plan.step_seconds)),
        (f"{'tokens' if plan.seq_len else 'rows'} a second for each GPU", f"{tokens:,.0f}"),
        ("sent by each GPU", _size(plan.sent_bytes)),
        ("communication exposed", f"{plan.exposed_share:.0%}"),
    )
    spare = plan.capacity_bytes - plan.peak_bytes - plan.reserve_bytes
    if plan.fits:
        lines += ["", f"It fits, with {_size(spare)} to spare."]
    else:
        lines += ["", f"It does not fit, by {_size(-spare)}."]
    if plan.alternatives:
        lines += _table(
            ("These fit, the cheapest first", "Needs", "Step"),
            *(
                (
                    spell(each.changes),
                    _size(each.peak_bytes + each.reserve_bytes),
                    _time(each.step_seconds),
                )
                for each in plan.alternatives
            ),
        )
    return "\n".join(lines + plan.notes)


def list_units(units: Sequence[Unit], copies: Mapping[str, int]) -> list[Units]:
    counts: dict[tuple[str, int, int, str], list[Any]] = {}
    for unit in units:
        ways = {"direct" if param.direct else "packed" for param in unit.params}
        key = (
            re.sub(r"\b\d+\b", "*", unit.path),
            sum(math.prod(param.shape) for param in unit.params),
            sum(span.total for span in unit.cargo.layout.spans),
            ways.pop() if len(ways) == 1 else "mixed",
        )
        counts.setdefault(key, []).extend([unit.path] * copies[unit.path])
    return [
        Units(key[0] if len(paths) > 1 else paths[0], len(paths), *key[1:])
        for key, paths in counts.items()
    ]


def _as_keywords(changes: Mapping[str, Any]) -> str:
    return ", ".join(
        f"Precision(master={value!r})" if name == "master" else f"{name}={value!r}"
        for name, value in changes.items()
    )


def _table(*rows: Sequence[Any]) -> list[str]:
    first, *widths = (max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True))
    return [""] + [
        "  ".join([str(name).ljust(first), *map(str.rjust, map(str, cells), widths)])
        for name, *cells in rows
    ]


def _size(size: int) -> str:
    return f"{size / GIB:,.2f} GiB" if size >= GIB / 10 else f"{size / (1 << 20):.2f} MiB"


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
