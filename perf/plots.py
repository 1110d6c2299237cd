"""Draws the docs' pictures from the JSON in perf/results."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from perf.journal import PASSED
from perf.report import RESULTS

DOCS = Path(__file__).parent.parent / "docs"


def _rows(path: Path) -> list[dict[str, Any]]:
    rows = json.loads(path.read_text("utf-8"))["rows"]
    return [row for row in rows if row.get("outcome", PASSED) == PASSED]


def _bars(path: Path, groups: dict[str, dict[str, float]], label: str) -> None:
    """A group of bars for each key, and a line at 1."""
    series = list(dict.fromkeys(name for bars in groups.values() for name in bars))
    height = 1 + 0.22 * len(groups) * (len(series) + 1)
    figure = Figure(figsize=(8, height), layout="constrained")
    axes, width = figure.subplots(), 1 / (len(series) + 1)
    for index, name in enumerate(series):
        places = [i + width * (index - (len(series) - 1) / 2) for i in range(len(groups))]
        values = [bars.get(name, 0) for bars in groups.values()]
        axes.bar_label(axes.barh(places, values, width, label=name), fmt="%.2f", padding=2)
    axes.axvline(1, color="0.4", linewidth=1)
    axes.set(yticks=range(len(groups)), yticklabels=list(groups), xlabel=label)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    figure.legend(loc="outside upper center", ncols=len(series), frameon=False)
    figure.savefig(path, dpi=90)
    print(f"Saved {path}")


def without_a_gpu(results: Path, docs: Path) -> None:
    def shares(rows: list[dict[str, Any]], key: str) -> dict[str, float]:
        names = ("packed", "direct")
        ours = {n: row for n in names for row in rows if row["runtime"].endswith(n)}
        return {name: row[key] / rows[0][key] for name, row in ours.items()}

    counts, host, steps = (_rows(results / f"{n}-cpu.json") for n in ("counts", "host", "steps-2"))
    groups = {
        "memory traffic (counted)": shares(counts, "memory bytes a parameter"),
        "bytes sent (counted)": shares(counts, "bytes sent a parameter"),
        "peak memory (counted)": shares(counts, "peak bytes"),
        "host time (measured)": shares(host, "share of FSDP2's"),
        "step on 2 CPU ranks (measured)": shares(steps, "ms"),
    }
    _bars(docs / "beside-fsdp2.png", groups, "share of FSDP2's: less is better")


def on_gpus(results: Path, docs: Path) -> None:
    for path in sorted(results.glob("*.json")):
        if path.stem.endswith(("-cpu", "-simulated-gpu")):
            continue
        groups: dict[str, dict[str, float]] = {}
        if path.stem.startswith("kernels-"):
            label = "share of a plain copy's bandwidth"
            for row in _rows(path):
                if "share of copy" in row:
                    shape = f"{row['block']}, {row['ranks']} ranks"
                    groups.setdefault(row["kernel"], {})[shape] = row["share of copy"]
        elif path.stem.startswith("steps-"):
            label = "times as fast as FSDP2 in bf16"
            times = {row["runtime"]: row["ms"] for row in _rows(path) if "ms" in row}
            if baseline := times.get("FSDP2 bf16"):
                groups = {runtime: {"speed": baseline / ms} for runtime, ms in times.items()}
        if groups:
            _bars(docs / f"{path.stem}.png", groups, label)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--docs", type=Path, default=DOCS)
    options = parser.parse_args()
    without_a_gpu(options.results, options.docs)
    on_gpus(options.results, options.docs)


if __name__ == "__main__":
    main()
