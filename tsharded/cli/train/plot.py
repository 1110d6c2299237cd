"""Draws a run from its records."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Lines = dict[str, list[tuple[int, float]]]  # The steps and values of each line, by its label.

_MAX_TITLE = 110  # Characters that fit.


def draw(path: Path, title: str, records: Iterable[dict[str, Any]], rollbacks: list[int]) -> None:
    # The user's own style may ask for TeX, and the font lacks some scripts.
    with style.context("default"), warnings.catch_warnings(action="ignore"):
        figure_of(title, records, rollbacks).savefig(path, dpi=90)


def figure_of(title: str, records: Iterable[dict[str, Any]], rollbacks: list[int]) -> Figure:
    """Make a panel for each quantity. `rollbacks` are the steps that the run went back to."""
    panels: dict[str, Lines] = defaultdict(lambda: defaultdict(list))
    skipped = []
    last_step = 1
    for record in records:
        last_step = record["step"]
        if record.get("grad_norm") is None:
            skipped.append(last_step)
        for panel, line, value in _points(record):
            lines = panels[panel]  # Made even without a value, to keep the panels in order.
            if value is not None:
                lines[line].append((last_step, value))

    shown = {name: lines for name, lines in panels.items() if lines or name == "Loss"}
    rows = max(1, math.ceil(len(shown) / 2))
    figure = Figure(figsize=(11, 0.5 + 2.7 * rows), layout="constrained")
    figure.suptitle(_printable(title), parse_math=False)
    for place, (name, lines) in enumerate(shown.items(), 1):
        axes = figure.add_subplot(rows, 2, place, xlabel="step", xlim=(0, last_step + 0.5))
        axes.set_title(name, loc="left", fontsize=11)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        for label, points in lines.items():
            marker = "." if len(points) <= 30 else ""
            axes.plot(*zip(*points, strict=True), marker=marker, linewidth=1.2, label=label)
        if name == "Loss":
            _mark(axes, skipped, "skipped", color="tab:red", alpha=0.5)
            _mark(axes, rollbacks, "rolled back to", color="black", linestyles="dashed")
        elif name == "Gradient norm" and _needs_log_scale([norm for _, norm in lines[""]]):
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
        if axes.get_legend_handles_labels()[1]:
            axes.legend(loc="best", fontsize=8)
    return figure


def _points(record: dict[str, Any]) -> Iterable[tuple[str, str, float | None]]:
    """Yield the panel, the line and the value of each number in a record."""
    yield "Loss", "training", record["loss"]
    yield "Loss", "held out", record.get("eval_loss")
    yield "Gradient norm", "", record.get("grad_norm")
    yield "Learning rate", "", record.get("lr")
    yield "Tokens a second", "", record.get("tokens_per_second")
    memory = "Memory of rank 0, GiB"
    yield memory, "peak", record.get("peak_memory_bytes", 0) / 2**30
    stats = record.get("stats")
    if not stats:
        return
    for kind in ("shards", "optimizer"):
        yield memory, kind, stats["memory_bytes"][kind] / 2**30
    for kind in ("gather", "reduce"):
        waited = stats[f"{kind}_wait_seconds"]
        if waited is not None:
            yield "Waits of rank 0, % of the time", kind, 100 * waited / stats["seconds"]
    for kind in ("weight", "input", "gradient"):
        figures = [layer[kind] for layer in stats["fp8"].values() if layer[kind]]
        for end, words in (("underflow", "underflow"), ("saturated", "saturate")):
            worst = max((100 * each[end] for each in figures), default=None)
            yield f"fp8 values that {words}, % in the worst layer", kind, worst


def _needs_log_scale(values: list[float]) -> bool:
    return max(values) > 30 * min(values) > 0


def _mark(axes: Axes, steps: list[int], label: str, **look: Any) -> None:
    if steps:
        axes.vlines(steps, 0, 1, transform=axes.get_xaxis_transform(), label=label, **look)


def _printable(text: str) -> str:
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return text if len(text) <= _MAX_TITLE else "..." + text[-_MAX_TITLE:]
