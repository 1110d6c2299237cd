"""Prints a benchmark's rows as a table, and saves them with the hardware and versions."""

import json
import os
import platform
import re
import sys
import time
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

from perf.timing import SIMULATED

RESULTS = Path(__file__).parent / "results"
SIMULATOR = "simulated GPU"

Row = Mapping[str, Any]


def add_out(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the JSON")
    return parser


def print_table(rows: Sequence[Row]) -> None:
    if not rows:
        return
    names = list(dict.fromkeys(name for row in rows for name in row if row[name] is not None))
    lines = [names, *([_cell(row.get(name, "")) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def save(name: str, device: torch.device, folder: Path, **results: Any) -> None:
    path = path_of(name, device, folder)
    # What the simulator counts, such as memory, may be kept if it is labelled so.
    if results.get("method") != "simulated":
        refuse_a_rehearsal(folder)
    write(path, describe(device) | results)
    print(f"Saved {path}")


def refuse_a_rehearsal(folder: Path) -> None:
    """Exits if this is the simulator, whose times would pass for measurements in `folder`."""
    if SIMULATED and folder.resolve().is_relative_to(RESULTS.resolve()):
        sys.exit(f"A rehearsal measures nothing, so it cannot write to {RESULTS}. Pass --out.")


def path_of(name: str, device: torch.device, folder: Path) -> Path:
    """One file for each benchmark and card, so that a new run replaces the old one."""
    card = _card(device) if device.type == "cuda" else "cpu"
    return folder / f"{name}-{re.sub(r'[^a-z0-9]+', '-', card.lower()).strip('-')}.json"


def describe(device: torch.device) -> dict[str, Any]:
    """The hardware, the date and the versions."""
    hardware = f"{os.cpu_count()} {platform.machine()} CPU cores"
    versions: dict[str, str | None] = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    if device.type == "cuda":
        hardware = f"{torch.cuda.device_count()} x {_card(device)}, {hardware}"
        versions["cuda"] = torch.version.cuda
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return {"hardware": hardware, "date": time.strftime("%Y-%m-%d"), "versions": versions}


def _card(device: torch.device) -> str:
    return SIMULATOR if SIMULATED else torch.cuda.get_device_name(device)


def write(path: Path, record: Mapping[str, Any]) -> None:
    """Replaces the file in one step, so that a run that is killed leaves a whole one."""
    # A list of numbers stays on one line.
    numbers = r"\[\n[-\d.,e\s]+\]"
    text = re.sub(numbers, lambda m: "".join(m[0].split()), json.dumps(record, indent=1))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text + "\n", encoding="utf-8")
    partial.replace(path)
