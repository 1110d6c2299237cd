"""Stage 2 of `make gpu`: each kernel beside ATen, a plain copy and its compiled twin."""

import argparse
import sys
from typing import Any, NamedTuple

from perf import bandwidth, sweep
from perf.journal import Journal, serve
from perf.report import print_table
from perf.runner import Batch
from perf.stage import Stage, conclude, parser_for, patience
from perf.timing import ON_GPU, SIMULATED

# Blocks and numbers of ranks, the most important first.
if SIMULATED:
    SIZES = [("minute", 2)]
elif ON_GPU:
    SIZES = [("llama-8b", 8), ("llama-70b", 8), ("llama-8b", 64), ("llama-70b", 64)]
else:
    SIZES = [("tiny", 2)]

_SHOWN = ("kernel", "block", "ranks", "us", "GB/s", "share of copy", "speed-up", "host us")


class Case(NamedTuple):
    kernel: str
    block: str
    ranks: int
    twin: bool

    @property
    def name(self) -> str:
        return f"{self.kernel}: {self.block} on {self.ranks} ranks{', twin' if self.twin else ''}"


def cases(sizes: list[tuple[str, int]], twin: bool = False) -> dict[str, Case]:
    found = (Case(kernel, *size, twin) for size in sizes for kernel in bandwidth.jobs())
    return {case.name: case for case in found}


def do(name: str) -> dict[str, Any]:
    kernel, block, ranks, twin = (cases(SIZES) | cases(SIZES, twin=True))[name]
    job = bandwidth.build(kernel, block, ranks)
    figures = bandwidth.compiled_twin(job) if twin else bandwidth.beside_aten(job)
    return {"kernel": kernel, "block": block, "ranks": ranks} | figures


def table(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One line for each kernel and size, with its twin's time."""
    lines: dict[tuple[str, str, int], dict[str, Any]] = {}
    for row in rows:
        line = lines.setdefault((row["kernel"], row["block"], row["ranks"]), {})
        line |= {key: row[key] for key in (*_SHOWN, "compiled twin us") if key in row}
    return list(lines.values())


def run(options: argparse.Namespace) -> bool:
    """The main size, the sweep, the other sizes, and last the twins, which compile slowly."""
    # The twins of the copies take longest to compile, so the order is reversed.
    twins = [] if options.no_compile else list(reversed(cases(SIZES[:1], twin=True)))
    first, *others = (
        Batch(list(group), ["-m", "perf.kernels"], patience(90))
        for group in (cases(SIZES[:1]), cases(SIZES[1:]), twins)
    )
    stage = Stage("kernels", options, sweep.settings())
    stage.plan(name for batch in (first, *others) for name in batch.names)
    swept = sweep.planned(options) if options.sweep else None
    stage.run([first])
    if swept:
        sweep.run(swept)
    stage.run(others)
    print_table(table(stage.passed()))
    if swept:
        print_table(sweep.winners(list(swept.rows.values())))
    return conclude(stage, swept) if swept else conclude(stage)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--sweep", action="store_true", help="also run perf.sweep, in that time")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled twins")
    options = parser.parse_args()
    if options.journal:
        serve(Journal(options.journal), do)
        return
    if not ON_GPU:
        print("No GPU: these are times of Triton's interpreter, and say nothing of speed.")
    sys.exit(0 if run(options) else 1)


if __name__ == "__main__":
    main()
