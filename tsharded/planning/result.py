"""What `plan` returns, and its table."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tsharded.planning.gpus import GIB, MIB
from tsharded.runtime.unit import Unit

PRECISION_FIELDS = ("master", "frozen")  # Those that an alternative may change.


@dataclass(frozen=True)
class Units:
    """A group of units that are alike. The figures are those of one unit."""

    path: str  # With * for a number, and empty for the root.
    count: int
    parameters: int
    gathered_bytes: int
    transport: str  # "packed", "direct" or "mixed".


@dataclass(frozen=True)
class Alternative:
    """A run that fits, and how it differs from the one that was asked for."""

    changes: dict[str, Any]  # Keywords of `plan`, and `PRECISION_FIELDS`.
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
    """Format the plan as tables. `spell` turns the changes of an alternative into text."""
    plural = "s" if plan.batch_size > 1 else ""
    length = f" of {plan.seq_len:,} tokens" if plan.seq_len else ""
    lines = [
        f"{plan.model}, {plan.parameters:,} parameters, on {plan.world_size:,} x {plan.gpu}",
        f"A step has {plan.batch_size:,} row{plural}{length}",
        *_units_table(plan),
        *_memory_table(plan),
        *_step_table(plan),
        "",
    ]
    spare = plan.capacity_bytes - plan.peak_bytes - plan.reserve_bytes
    if plan.fits:
        lines.append(f"It fits, with {_size(spare)} to spare.")
    else:
        lines.append(f"It does not fit, by {_size(-spare)}.")
    if plan.alternatives:
        table = [["These fit, the cheapest first", "Needs", "Step"]]
        for each in plan.alternatives:
            needed = each.peak_bytes + each.reserve_bytes
            table.append([spell(each.changes), _size(needed), _time(each.step_seconds)])
        lines += _align(table)
    return "\n".join(lines + plan.notes)


def _units_table(plan: Plan) -> list[str]:
    table = [["Unit", "Count", "Parameters", "Gathered", "Transport"]]
    for units in plan.units:
        figures = [str(units.count), f"{units.parameters:,}", _size(units.gathered_bytes)]
        table.append([units.path or "(root)", *figures, units.transport])
    return _align(table)


def _memory_table(plan: Plan) -> list[str]:
    sizes = plan.memory | {"peak": plan.peak_bytes}
    sizes |= {f"reserve: {holder}": size for holder, size in plan.reserve.items()}
    sizes["the run needs"] = plan.peak_bytes + plan.reserve_bytes
    sizes["the card has"] = plan.capacity_bytes
    if plan.host_bytes:
        sizes["offloaded to the host"] = plan.host_bytes
    table = [["Memory of one GPU", "Counted"]]
    table += [[name, _size(size)] for name, size in sizes.items()]
    return _align(table)


def _step_table(plan: Plan) -> list[str]:
    speed = plan.batch_size * (plan.seq_len or 1) / plan.world_size / plan.step_seconds
    counted = "tokens" if plan.seq_len else "rows"
    table = [
        ["A step", "Modelled"],
        ["time", _time(plan.step_seconds)],
        [f"{counted} a second for each GPU", f"{speed:,.0f}"],
        ["sent by each GPU", _size(plan.sent_bytes)],
        ["communication exposed", f"{plan.exposed_share:.0%}"],
    ]
    return _align(table)


def list_units(units: Sequence[Unit], copies: Mapping[str, int]) -> list[Units]:
    """Group the units that are alike. `copies` says, by path, how many units each stands for."""
    groups: defaultdict[Units, list[str]] = defaultdict(list)
    for unit in units:
        transports = {"direct" if param.direct else "packed" for param in unit.params}
        group = Units(
            path=re.sub(r"\b\d+\b", "*", unit.path),
            count=1,
            parameters=sum(math.prod(param.shape) for param in unit.params),
            gathered_bytes=sum(span.total for span in unit.compute_layout.spans),
            transport=transports.pop() if len(transports) == 1 else "mixed",
        )
        groups[group] += [unit.path] * copies[unit.path]
    return [
        replace(group, path=group.path if len(paths) > 1 else paths[0], count=len(paths))
        for group, paths in groups.items()
    ]


def _as_keywords(changes: Mapping[str, Any]) -> str:
    return ", ".join(
        f"Precision({name}={value!r})" if name in PRECISION_FIELDS else f"{name}={value!r}"
        for name, value in changes.items()
    )


def _align(table: list[list[str]]) -> list[str]:
    """A blank line, and the table's lines: the first column to the left, the rest to the right."""
    name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = [""]
    for name, *cells in table:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join([name.ljust(name_width), *aligned]))
    return lines


def _size(size: int) -> str:
    return f"{size / GIB:,.2f} GiB" if size >= GIB / 10 else f"{size / MIB:.2f} MiB"


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
